import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynax as dx
from tests.learning.problems import NILE, NILE_LOG_LIKELIHOOD, NILE_VARIANCES, level


def test_the_nile():
    fit = dx.fit(level(), NILE)
    assert fit.converged is True
    assert fit.status == "converged"
    assert fit.params == pytest.approx(NILE_VARIANCES, rel=1e-5)
    assert fit.log_likelihood == pytest.approx(NILE_LOG_LIKELIHOOD, abs=1e-4)
    assert fit.params["Q"].dtype == fit.log_likelihood.dtype == np.float64
    assert fit.history.shape == (fit.iterations + 1,)
    assert fit.history[-1] == fit.log_likelihood
    assert (np.diff(fit.history) > -1e-10).all()
    assert not jax.config.jax_enable_x64


def test_the_fitted_model_is_wrapped_and_can_be_fitted_further():
    fit = dx.fit(level(), NILE)
    assert float(fit.model.Q) == fit.params["Q"]
    again = dx.fit(fit.model, NILE)
    assert again.converged
    assert again.history[0] == fit.log_likelihood
    assert again.iterations <= 2


@given(st.floats(-12, 8), st.floats(-12, 8))
def test_any_start_reaches_the_maximum_and_no_plateau_passes_for_it(q, r):
    fit = dx.fit(level(1e3 * 10**q, 1e4 * 10**r), NILE)
    assert fit.converged
    assert fit.params == pytest.approx(NILE_VARIANCES, rel=1e-4)


@given(st.floats(-30, 30))
def test_units_change_only_the_units_of_the_answer(exponent):
    unit = 10**exponent
    plain, scaled = dx.fit(level(1, 1), NILE), dx.fit(level(unit**2, unit**2), NILE * unit)
    assert scaled.iterations == plain.iterations
    assert scaled.params["Q"] / unit**2 == pytest.approx(plain.params["Q"], rel=1e-8)


@pytest.mark.parametrize("start", [(1e3, 1e4), (1e-12, 1e-12), (1e-5, 1e10), (1e9, 1e-2)])
def test_float32_jax_data_give_a_float32_jax_fit(start):
    fit = dx.fit(level(*start), jnp.asarray(NILE))
    assert fit.converged
    assert isinstance(fit.params["Q"], jax.Array)
    assert fit.params["Q"].dtype == fit.log_likelihood.dtype == np.float32
    assert jax.tree.map(float, fit.params) == pytest.approx(NILE_VARIANCES, rel=1e-3)


def test_a_variance_whose_best_value_is_zero_converges():
    y = np.random.default_rng(0).normal(size=100) + (-1) ** np.arange(100)
    fit = dx.fit(level(1, 1), y)
    assert fit.converged
    assert fit.params["Q"] < 1e-9
    assert fit.params["R"] == pytest.approx(y.var(ddof=1), rel=1e-5)


def test_two_iterations_are_not_convergence():
    fit = dx.fit(level(1, 1), NILE, max_iterations=2, tolerance=1e-12)
    assert (fit.status, fit.converged, fit.iterations) == ("limit reached", False, 2)
    assert "max_iterations" in fit.summary()


def test_a_likelihood_without_a_maximum_does_not_converge():
    fit = dx.fit(level(1, 1), np.zeros(100))
    assert fit.status == "non-finite"
    assert np.isfinite(fit.log_likelihood)
    assert min(fit.params.values()) > 0


def test_a_second_fit_compiles_nothing(caplog):
    dx.fit(level(), NILE)
    with jax.log_compiles():
        dx.fit(level(3.0, 4.0), NILE[::-1] / 7, tolerance=1e-6, max_iterations=50)
    assert not caplog.records


def test_restarts_follow_the_key():
    def maxima(seed):
        key = jax.random.key(seed)
        return dx.fit(level(1, 1), NILE, restarts=3, key=key, max_iterations=1).maxima

    assert (maxima(0) == maxima(0)).all()
    assert list(maxima(0) == maxima(1)) == [True, False, False, False]


def test_the_summary_reads_the_same_printed_or_at_a_prompt(capsys):
    summary = dx.fit(level(), NILE).summary()
    assert repr(summary) == str(summary)
    assert all(text in summary for text in ("converged", "-633.4646", "1469.18", "15098.5"))
    assert capsys.readouterr() == ("", "")


def test_a_progress_bar_can_be_asked_for(capsys):
    dx.fit(level(), NILE, progress=True)
    assert "Fitting" in capsys.readouterr().err


PLAIN = {"F": 1.0, "H": 1.0, "Q": 1.0, "R": 1.0, "P0": 1.0}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dx.fit(dx.LinearGaussian(**PLAIN), NILE), r"dx\.positive"),
        (lambda: dx.fit(dx.LinearGaussian(**PLAIN, d=dx.free(0, fixed=True)), NILE), "nothing"),
        (lambda: dx.fit(level(), [1.0, np.inf]), "y at step 1"),
        (lambda: dx.fit(level(), [np.nan, np.nan]), "every value is missing"),
        (lambda: dx.fit(level(), NILE, restarts=2), "key="),
        (lambda: dx.fit(level(), NILE, max_iterations=0), "max_iterations"),
        (lambda: dx.fit(level(), NILE, tolerance=-1), "tolerance"),
        (lambda: dx.fit(level(), NILE, optimizer="adam"), "optax"),
        (lambda: jax.vmap(lambda y: dx.fit(level(), y))(NILE[None]), "fit_each"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(dx.InputError, match=message):
        call()


def test_a_start_without_a_likelihood_names_the_step():
    model = dx.LinearGaussian(F=dx.free(1.0), H=1.0, Q=0.0, R=0.0, P0=1.0)
    with pytest.raises(dx.InferenceError, match="step 1"):
        dx.fit(model, [1.0, 2.0, 3.0])
