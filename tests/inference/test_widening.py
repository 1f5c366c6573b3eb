"""float32 data under a diffuse start whose states the first steps barely tell apart."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from statsmodels.datasets import co2

import dynax as dx

pytestmark = pytest.mark.slow

Y = co2.load_pandas().data["co2"].to_numpy()[:200].astype(np.float32)


def weekly(noise=0.085):
    return dx.trend(0.002, 1e-7) + dx.seasonal(365.25 / 7, 3, variance=1e-5) + dx.noise(noise)


def assert_agrees(got, want, at=...):
    assert got.mean.dtype == got.cov.dtype == got.log_likelihood.dtype == np.float32
    assert np.all(abs(np.asarray(got.mean)[at] - want.mean) < 2e-3 * want.std)
    assert np.all(abs(np.asarray(got.std)[at] - want.std) < 2e-3 * want.std)
    assert np.asarray(got.log_likelihood)[at] == pytest.approx(want.log_likelihood, abs=1e-3)


def test_a_trend_beside_a_slow_cycle():
    assert_agrees(dx.smooth(weekly(), Y), dx.smooth(weekly(), Y.astype(float)))


@pytest.mark.parametrize("lag", [0, 3])
def test_one_step_at_a_time(lag):
    online, want = dx.Online(weekly(), lag=lag), dx.smooth(weekly(), Y.astype(float))
    online.extend(Y[:2])
    for y in Y[2:]:
        online.step(y)
    got = online.smoothed().mean if lag else online.mean
    assert np.all(abs(got - want.mean[-1 - lag :]) < 1e-6 * want.std[-1 - lag :])
    assert online.log_likelihood == pytest.approx(want.log_likelihood, abs=1e-6)


def test_a_batch_stays_in_float32_with_x64_on(x64):
    noises = np.linspace(0.085, 0.2, 2, dtype=np.float32)
    got = jax.jit(jax.vmap(lambda noise: dx.smooth(weekly(noise), jnp.asarray(Y))))(noises)
    assert_agrees(got, dx.smooth(weekly(), Y.astype(float)), at=0)


def test_the_gradient():
    def slope(y):
        return jax.grad(lambda noise: dx.log_likelihood(weekly(noise), y))(0.085)

    assert slope(jnp.asarray(Y)) == pytest.approx(slope(Y.astype(float)).item(), rel=1e-4)


def test_rounding_to_float32_fixes_no_state_of_a_dummy_trap_in_any_transformation():
    rng = np.random.default_rng(0)
    share, y = rng.uniform(size=30), rng.normal(size=30)
    X = np.c_[np.ones(30), share, 1 - share]

    def smooth(R, y):
        model = dx.LinearGaussian(F=np.eye(3), H=dx.per_step(X), Q=0, R=R, P0=dx.diffuse())
        return dx.smooth(model, y)

    slope = jax.grad(lambda R, y: smooth(R, y).log_likelihood)
    single = jnp.asarray(y, jnp.float32)
    assert np.isinf(smooth(1.0, single).std).all()
    # Two coefficients are fixed, which leaves 28 degrees of freedom.
    squares = np.linalg.lstsq(X[:, :2], y)[1].item()
    got = jax.vmap(jax.jit(slope), (0, None))(jnp.array([1.0, 2.0]), single)
    assert got == pytest.approx([(squares / R - 28) / (2 * R) for R in (1, 2)], rel=1e-4)


def test_a_season_that_is_never_observed_stays_unknown():
    y = np.random.default_rng(0).normal(size=200)
    y[3::6] = np.nan
    model = dx.level(0.1) + dx.seasonal(6, 3, variance=0.0) + dx.noise(1.0)
    got, want = dx.filter(model, y.astype(np.float32)), dx.filter(model, y)
    assert np.isinf(want.std[-1]).any()
    assert np.array_equal(np.isinf(got.std), np.isinf(want.std))
    assert got.log_likelihood == pytest.approx(want.log_likelihood, abs=1e-3)
