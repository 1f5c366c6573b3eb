"""Published Markov-switching fits, reached from the default starts.

The data and the figures of EViews and Stata are read from statsmodels' own tests.
"""

import functools
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import dynax as dx
from dynax.core.data import Data

with warnings.catch_warnings(action="ignore", category=pytest.PytestUnknownMarkWarning):
    from statsmodels.tsa.regime_switching.tests import test_markov_autoregression as autoregressions
    from statsmodels.tsa.regime_switching.tests import test_markov_regression as regressions

RESULTS = Path(regressions.__file__).parent / "results"
GNP, FEDFUNDS = np.array(autoregressions.rgnp), np.array(regressions.fedfunds)


@functools.cache
def hamilton():
    return dx.fit(dx.markov_switching(2, 4), GNP)


def flat(named, *names):
    """The probabilities of moving to regime 0, and then each of the named parameters."""
    return np.hstack([named["transition_matrix"][:, 0], *(named[x].T.ravel() for x in names)])


def test_hamiltons_estimates():
    fit = hamilton()
    assert fit.converged
    assert fit.observations == 131
    assert fit.log_likelihood == pytest.approx(-181.26339, abs=1e-5)
    values = [0.754673, 0.095915, -0.358811, 1.163516, 0.013486, -0.057521, -0.246983, -0.212923]
    np.testing.assert_allclose(flat(fit.params, "mean", "ar"), values, atol=1e-4)
    assert fit.params["variance"] == pytest.approx(0.591368, abs=1e-4)
    errors = [0.0965189, 0.0377362, 0.2645396, 0.0745187, 0.1199942, 0.137663, 0.1069103, 0.1105311]
    np.testing.assert_allclose(flat(fit.stderr, "mean", "ar"), errors, rtol=1e-3)


@pytest.mark.slow
def test_hamiltons_probabilities_and_durations():
    model = hamilton().model
    for verb, name in [(dx.filter, "filtered"), (dx.smooth, "smoothed")]:
        published = getattr(autoregressions, f"hamilton_ar4_{name}")
        np.testing.assert_allclose(verb(model, GNP).probs[4:, 1], published, atol=2e-5)
    np.testing.assert_allclose(dx.expected_durations(model), [4.076, 10.426], atol=1e-3)


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0.0), (-1e5, 3e7)])
def test_units_change_only_the_units(scale, shift):
    fit, usual = dx.fit(dx.markov_switching(2, 4), scale * GNP + shift), hamilton().params
    mean = (fit.params["mean"] - shift) / scale
    np.testing.assert_allclose(mean, usual["mean"][:: int(np.sign(scale))], atol=1e-4)
    np.testing.assert_allclose(fit.params["ar"], usual["ar"], atol=1e-4)


def test_only_values_with_whole_lags_are_scored():
    y = np.ones((7, 2))
    y[3, 0] = np.nan
    scored = dx.markov_switching(2, 2, series=2).scored(y)
    np.testing.assert_array_equal(scored.T, [[0, 0, 1, 0, 0, 0, 1], [0, 0, 1, 1, 0, 0, 1]])


def test_a_fitted_model_is_saved(tmp_path):
    dx.save(hamilton().model, tmp_path / "hamilton.dynax")
    loaded = dx.load(tmp_path / "hamilton.dynax")
    assert jax.tree.structure(loaded) == jax.tree.structure(hamilton().model)
    np.testing.assert_array_equal(loaded.ar.value, hamilton().params["ar"])


@pytest.mark.slow
def test_federal_funds_rate_around_a_constant():
    fit = dx.fit(dx.markov_switching(2), FEDFUNDS)
    assert fit.log_likelihood == pytest.approx(-508.63592, abs=1e-5)
    values, errors = (
        [0.9820939, 0.0503587, 3.70877, 9.556793],
        [0.0104002, 0.0268434, 0.1767083, 0.2999889],
    )
    np.testing.assert_allclose(flat(fit.params, "mean"), values, atol=1e-4)
    np.testing.assert_allclose(flat(fit.stderr, "mean"), errors, rtol=1e-3)
    assert fit.params["variance"] ** 0.5 == pytest.approx(2.107562, abs=1e-4)
    stata = pd.read_csv(RESULTS / "results_predict_fedfunds.csv")
    for verb, column in [(dx.filter, "const_f1"), (dx.smooth, "const_sm1")]:
        np.testing.assert_allclose(verb(fit.model, FEDFUNDS).probs[:, 0], stata[column], atol=1e-5)


@pytest.mark.slow
def test_federal_funds_rate_on_its_lag():
    fit = dx.fit(dx.markov_switching(2, 1, switching=["intercept", "ar"]), FEDFUNDS)
    assert fit.log_likelihood == pytest.approx(-264.71069, abs=1e-5)
    values = [0.6378175, 0.1306295, 0.724457, -0.0988764, 0.7631424, 1.061174]
    errors = [0.1202616, 0.0495924, 0.2886657, 0.1183838, 0.0337234, 0.0185031]
    np.testing.assert_allclose(flat(fit.params, "intercept", "ar"), values, atol=1e-4)
    np.testing.assert_allclose(flat(fit.stderr, "intercept", "ar"), errors, rtol=1e-3)
    assert fit.params["variance"] ** 0.5 == pytest.approx(0.6915759, abs=1e-4)


@pytest.mark.slow
def test_taylor_rule():
    frame = pd.DataFrame({"rate": FEDFUNDS, "gap": regressions.ogap, "inflation": regressions.inf})
    # The first row is only a lag, and has no inflation.
    frame = frame[3:].fillna(0)
    model = dx.markov_switching(
        2, 1, switching=["intercept", "ar"], regressors=["gap", "inflation"]
    )
    fit, names = dx.fit(model, frame["rate"], inputs=frame), ("intercept", "ar", "coefficients")
    assert fit.log_likelihood == pytest.approx(-229.25614, abs=1e-5)
    values = [0.7279288, 0.2114578, 0.6554954, -0.0944924, 0.8314458, 0.9292574]
    errors = [0.0929915, 0.0641179, 0.1373889, 0.1279231, 0.0333236, 0.0270852]
    values += [0.1355425, 0.0343072, -0.0273928, 0.2125275]
    errors += [0.0294113, 0.0240138, 0.0408057, 0.0297351]
    np.testing.assert_allclose(flat(fit.params, *names), values, atol=1e-4)
    np.testing.assert_allclose(flat(fit.stderr, *names), errors, rtol=1e-3)
    assert fit.params["variance"] ** 0.5 == pytest.approx(0.5764495, abs=1e-4)


@pytest.mark.slow
def test_filardos_time_varying_probabilities():
    frame = pd.read_csv(RESULTS / "mar_filardo.csv")
    y, leading = frame["dlip"].to_numpy()[1:], frame["dmdlleading"].to_numpy()[:-1]
    fit = dx.fit(dx.markov_switching(2, 4, transition_regressors=1), y, inputs=leading)
    assert fit.log_likelihood == pytest.approx(-586.5718, abs=1e-4)
    np.testing.assert_allclose(fit.params["mean"], [-0.865888, 0.517298], atol=1e-3)
    slopes = fit.params["transition_matrix.coefficients"][..., 0]
    np.testing.assert_allclose(slopes, [[0, 0.9945672], [-1.7702123, 0]], atol=1e-3)


@pytest.mark.slow
def test_a_switching_vector_autoregression_is_recovered_from_series_with_gaps():
    true = {
        "intercept": np.array([[-1.0, 0.5], [1.5, 0.0]]),
        "ar": np.array([[[0.5, 0.2], [-0.3, 0.4]]]),
        "variance": np.array([[[1.0, 0.5], [0.5, 1.0]], [[0.4, -0.1], [-0.1, 2.0]]]),
        "transition_matrix": np.array([[0.9, 0.1], [0.05, 0.95]]),
    }
    build = functools.partial(
        dx.markov_switching, 2, 1, switching=["intercept", "variance"], series=2
    )
    y = dx.simulate(build(**true), 1200, key=jax.random.key(0))[1]
    y[np.random.default_rng(0).random(y.shape) < 0.05] = np.nan
    fit = dx.fit(build(), dx.Sequences([y[:600], y[600:]]))
    for name, value in true.items():
        assert (abs(fit.params[name] - value) < 4 * fit.stderr[name]).all(), name


def test_regimes_are_renumbered_from_the_lowest_unless_the_user_numbered_them():
    def build(**given):
        return dx.markov_switching(
            3, switching=["mean", "variance"], transition_regressors=1, **given
        )

    matrix, order = np.random.default_rng(0).dirichlet([2, 2, 2], 3), [1, 2, 0]
    given = {"mean": dx.free([5.0, -1.0, 2.0]), "variance": dx.positive([1.0, 2.0, 3.0])}
    fitted, series = build(transition_matrix=dx.simplex(matrix), **given), [Data(GNP[:, None], GNP)]
    ordered = dx.unwrap(build().in_order(fitted, series))
    np.testing.assert_allclose([ordered.mean, ordered.variance], [[-1, 2, 5], [2, 3, 1]])
    np.testing.assert_allclose(ordered.matrix(np.ones(1)), matrix[np.ix_(order, order)], rtol=1e-6)
    assert build(mean=given["mean"]).in_order(fitted, series) is fitted


@pytest.mark.parametrize("y", [[1.0, 2, 3], [2.0] * 9, [0, 1e200, np.inf, 3, 1]])
@pytest.mark.parametrize("form", ["mean", "intercept"])
def test_any_series_has_finite_starts(y, form):
    model = dx.markov_switching(2, 2, switching=[form, "ar", "variance"])
    starts = model.draws([Data(np.c_[y])], 3, np.random.default_rng(0))
    assert len(starts) == 4
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(starts))


@pytest.mark.parametrize("y", [[1.0, 2.0], [np.nan, 1.0, 2.0] * 5])
def test_a_series_without_lags_is_refused(y):
    with pytest.raises(dx.InputError, match="nothing to fit: no observed step comes after 2"):
        dx.fit(dx.markov_switching(2, 2), y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"switching": "slope"}, "switching must name"),
        ({"switching": ["mean", "intercept"]}, "not both"),
        ({"switching": "ar"}, "order is 0"),
        ({"switching": []}, "Nothing switches"),
        ({"mean": 0.0}, r"mean has shape \(\), but must have shape \(2,\)"),
        ({"ar": [0.5]}, "no lags"),
        ({"order": -1}, "order must be"),
        ({"variance": -1.0}, "variance has a negative"),
        ({"transition_matrix": np.eye(3)}, "regimes is 2"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(dx.InputError, match=message):
        dx.markov_switching(**options)
