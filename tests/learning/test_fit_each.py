import jax
import numpy as np
import optax
import pytest

import dynax as dx
from dynax.learning import driver
from tests.learning.problems import level, walks

YS = walks(40) * np.logspace(-5, 5, 40)[:, None]


def test_each_fit_equals_the_fit_of_that_series_alone():
    fits = dx.fit_each(level(1, 1), YS)
    assert fits.converged.all()
    assert fits.history.shape == (40, fits.iterations.max() + 1)
    np.testing.assert_array_equal(fits.history[:, -1], fits.log_likelihood)
    for i, y in enumerate(YS):
        alone = dx.fit(level(1, 1), y)
        assert fits.params["Q"][i] == pytest.approx(alone.params["Q"], rel=1e-4)
        assert fits.log_likelihood[i] == pytest.approx(alone.log_likelihood, abs=1e-7)
        assert fits.history[i, 0] == pytest.approx(alone.history[0])


def test_a_bad_series_spoils_no_other():
    ys = YS.copy()
    ys[3, 50], ys[4], ys[5] = np.inf, np.nan, 0.0
    fits, clean = dx.fit_each(level(1, 1), ys), dx.fit_each(level(1, 1), YS)
    assert list(fits.status[3:6]) == ["non-finite", "no data", "non-finite"]
    assert not np.isfinite(fits.log_likelihood[3])
    assert np.isfinite(fits.params["R"]).all()
    good = np.delete(np.arange(40), [3, 4, 5])
    np.testing.assert_allclose(fits.params["R"][good], clean.params["R"][good], rtol=1e-9)
    assert "No data" in fits.summary()


def test_a_batch_in_several_groups_equals_one(monkeypatch, capsys):
    whole = dx.fit_each(level(1, 1), YS)
    monkeypatch.setattr(driver, "_GROUP_NUMBERS", 1)
    grouped = dx.fit_each(level(1, 1), YS, progress=True)
    np.testing.assert_allclose(grouped.history, whole.history)
    assert "/40" in capsys.readouterr().err


def test_the_fitted_models_map_over_their_series():
    fits = dx.fit_each(level(1, 1), YS[18:21])
    found = jax.vmap(dx.log_likelihood)(fits.model, YS[18:21])
    np.testing.assert_allclose(found, fits.log_likelihood, rtol=1e-5)


def test_restarts_are_those_of_a_single_fit():
    options = {"restarts": 2, "key": jax.random.key(0), "max_iterations": 2}
    fits = dx.fit_each(level(1, 1), YS, **options)
    np.testing.assert_allclose(fits.maxima[7], dx.fit(level(1, 1), YS[7], **options).maxima)
    np.testing.assert_array_equal(fits.log_likelihood, fits.maxima.max(axis=1))


def test_an_optax_optimizer_keeps_a_state_for_each_series():
    ys, options = walks(8), {"optimizer": optax.adam(0.1), "max_iterations": 30}
    fits, alone = dx.fit_each(level(1, 1), ys, **options), dx.fit(level(1, 1), ys[5], **options)
    np.testing.assert_allclose(fits.history[5], alone.history)


def test_each_series_has_its_own_inputs():
    u, noise = np.random.default_rng(0).normal(size=(2, 3, 30))
    ys = np.arange(3)[:, None] * u + noise
    model = dx.LinearGaussian(F=0.0, Q=0.0, P0=0.0, H=0.0, R=1.0, D=dx.free(0.0))
    fits = dx.fit_each(model, ys, inputs=u)
    np.testing.assert_allclose(fits.params["D"], (u * ys).sum(1) / (u * u).sum(1), atol=1e-6)
    with pytest.raises(dx.InputError, match=r"\(30,\).*\(3, 30\)"):
        dx.fit_each(model, ys, inputs=u[0])


def test_one_series_is_not_a_batch():
    with pytest.raises(dx.InputError, match=r"\(100,\)"):
        dx.fit_each(level(), YS[0])
