"""Fits of many kinds of model, against closed forms and statsmodels."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.signal import lfilter
from statsmodels.tsa.statespace.sarimax import SARIMAX

import dynax as dx
from dynax.learning.layout import named_parameters
from tests.learning.problems import NILE, NILE_VARIANCES

NO_STATE = {"F": 0.0, "Q": 0.0, "P0": 0.0}


def arma(ar, ma, variance, mean):
    loads = jnp.array([1, ma])
    return dx.LinearGaussian(
        F=jnp.array([[ar[0], 1], [ar[1], 0]]),
        Q=variance * jnp.outer(loads, loads),
        H=[[1, 0]],
        R=0.0,
        d=mean,
        P0=dx.stationary(),
    )


def test_an_arma_model_matches_statsmodels():
    y = 5 + lfilter([1, 0.4], [1, -1.2, 0.5], np.random.default_rng(0).normal(size=300))
    peer = SARIMAX(y, exog=np.ones(300), order=(2, 0, 1)).fit(disp=False, pgtol=1e-8, factr=10)
    start = {"ar": dx.stable([0, 0]), "ma": dx.stable(0), "variance": dx.positive(1e-6)}
    fit = dx.fit(dx.parametric(arma, **start, mean=dx.free(0)), y)
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(peer.llf, abs=1e-6)
    found = np.hstack([fit.params[name] for name in ("mean", "ar", "ma", "variance")])
    np.testing.assert_allclose(found, peer.params, rtol=1e-3)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-5), (np.float32, 1e-3)])
def test_a_regression_in_wild_units_with_a_full_covariance_is_least_squares(dtype, rtol):
    rng = np.random.default_rng(1)
    x, input_units, units = rng.normal(size=(200, 3)), np.array([1e-6, 1, 1e6]), [1e-3, 1e3]
    y = x @ rng.uniform(1, 2, (3, 2)) + rng.normal(size=(200, 2)) @ [[1, 0.8], [0, 0.6]]
    slopes = np.linalg.lstsq(x, y)[0]
    noise = (y - x @ slopes) * units
    wrapped = {"R": dx.covariance(np.eye(2)), "D": dx.free(np.zeros((2, 3)))}
    model = dx.LinearGaussian(**NO_STATE, H=np.zeros((2, 1)), **wrapped)
    fit = dx.fit(model, (y * units).astype(dtype), inputs=(x * input_units).astype(dtype))
    assert fit.converged
    np.testing.assert_allclose(fit.params["D"], (slopes * units).T / input_units, rtol=rtol)
    np.testing.assert_allclose(fit.params["R"], noise.T @ noise / 200, rtol=rtol)


def test_fixed_entries_stay_exactly_and_the_rest_are_learned():
    y = np.random.default_rng(2).normal(size=(100, 3)) @ np.triu(np.ones((3, 3)))
    fixed = np.array([[0, 0, 1], [0, 0, 1], [1, 1, 1]], bool)
    R = dx.covariance(np.diag([1e-4, 1e4, 0.3]), fixed=fixed)
    fit = dx.fit(dx.LinearGaussian(**NO_STATE, H=np.zeros((3, 1)), R=R), y)
    assert fit.converged
    assert list(fit.params["R"][2]) == [0, 0, 0.3]
    np.testing.assert_allclose(fit.params["R"][:2, :2], y[:, :2].T @ y[:, :2] / 100, rtol=1e-5)
    assert "fixed" in fit.summary()


def test_weights_on_a_simplex_reach_its_edge():
    def mixture(weights):
        return dx.LinearGaussian(**NO_STATE, H=0.0, R=1.0, D=weights[None])

    # With orthonormal inputs, the answer is the projection of y onto the simplex.
    model = dx.parametric(mixture, weights=dx.simplex([0.5, 0.2, 0.3, 0.0]))
    fit = dx.fit(model, [-1.0, 0.9, 0.5, 3.0], inputs=np.eye(4))
    assert fit.converged
    np.testing.assert_allclose(fit.params["weights"], [0, 0.7, 0.3, 0], atol=1e-6)
    assert fit.params["weights"][3] == 0


class Exponential:
    def log_prob(self, value):
        return jnp.where(value < 100, -value, -jnp.inf)


def test_priors_give_the_posterior_mode_on_the_natural_scale():
    y = np.array([1.0, 2.0, 4.0, 5.0])
    mean, variance = dx.free(0, prior=dx.Normal(1.0, 2.0)), dx.positive(1, prior=Exponential())
    fit = dx.fit(dx.LinearGaussian(**NO_STATE, H=0.0, d=mean, R=variance), y)
    d, r = fit.params["d"], fit.params["R"]
    squares = np.sum((y - d) ** 2)
    assert np.sum(y - d) / r == pytest.approx((d - 1) / 4, abs=1e-5)
    assert squares / (2 * r**2) - 2 / r == pytest.approx(1, abs=1e-5)
    assert fit.log_likelihood == pytest.approx(-2 * np.log(2 * np.pi * r) - squares / (2 * r))
    assert fit.log_prior == pytest.approx(-r - (d - 1) ** 2 / 8 - np.log(8 * np.pi) / 2)
    assert fit.history[-1] == pytest.approx(fit.log_likelihood + fit.log_prior)

    outside = dx.positive(200, prior=variance.prior)
    with pytest.raises(dx.InputError, match="R starts"):
        dx.fit(dx.LinearGaussian(**NO_STATE, H=0.0, d=mean, R=outside), y)


def test_a_saddle_is_left_and_a_parameter_without_effect_stays():
    # The gradient in b is exactly 0 at the start, and the diffuse level absorbs any d.
    wrapped = {"b": dx.free(0.0), "d": dx.free(0.0), "R": dx.positive(1.0)}

    def build(b, d, R):
        return dx.LinearGaussian(F=1.0, H=1.0, Q=b**2, d=d, R=R, P0=dx.diffuse())

    fit = dx.fit(dx.parametric(build, **wrapped), NILE)
    assert fit.converged
    assert fit.params["b"] ** 2 == pytest.approx(NILE_VARIANCES["Q"], rel=1e-4)
    assert fit.params["d"] == 0


def test_restarts_find_a_higher_maximum():
    def wave(frequency):
        return dx.LinearGaussian(**NO_STATE, H=0.0, R=1.0, d=lambda t: jnp.sin(frequency * t))

    t = np.linspace(0, 6, 50)
    model, y = dx.parametric(wave, frequency=dx.interval(1.0, 0, 5)), np.sin(3.5 * t)
    assert dx.fit(model, y, inputs=t).params["frequency"] < 3
    fit = dx.fit(model, y, inputs=t, restarts=12, key=jax.random.key(0))
    assert fit.params["frequency"] == pytest.approx(3.5, abs=1e-5)
    assert fit.log_likelihood == pytest.approx(fit.maxima.max())


def test_a_network_of_a_thousand_weights_learns_a_curve():
    def build(net):
        return dx.LinearGaussian(**NO_STATE, H=0.0, R=0.01, d=net)

    u = np.linspace(-2, 2, 60)[:, None]
    net = eqx.nn.MLP(1, 1, 32, 2, jnp.tanh, key=jax.random.key(0))
    model = dx.parametric(build, net=dx.free(net))
    fit = dx.fit(model, np.sin(2 * u), inputs=u, max_iterations=80)
    assert list(fit.params) == ["net"]
    np.testing.assert_allclose(jax.vmap(fit.params["net"])(u), np.sin(2 * u), atol=0.1)


def test_parameters_are_named_as_they_were_passed():
    model = dx.LinearGaussian(
        F=np.eye(2),
        H=[[1.0, 1.0]],
        Q=1.0,
        R=dx.per_step(dx.positive(np.ones(5))),
        P0=dx.diffuse([0], rest=dx.positive(1.0)),
    )
    assert list(named_parameters(model)) == ["R", "P0"]
    nested = dx.parametric(arma, noise={"slow": [dx.positive(1.0)]}, inner=model)
    assert list(named_parameters(nested)) == ["inner.R", "inner.P0", "noise.slow.0"]
