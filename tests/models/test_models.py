"""The ways to write a model, and simulation from it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from jax import Array

import dynax as dx
from tests.oracles import (
    as_model,
    assert_close,
    dense_posterior,
    dense_smoother,
    over_time,
    random_problem,
    scalar_model,
)


def test_inputs_and_functions_of_them_equal_per_step_arrays():
    arrays, y = random_problem(0, 2, 2, 6)
    rng = np.random.default_rng(1)
    u, B, D = rng.uniform(1, 2, (6, 3)), rng.normal(size=(2, 3)), rng.normal(size=(6, 2, 3))
    functions = {"F": lambda u: u[0] * arrays["F"], "R": lambda u: u[1:]}
    model = dx.LinearGaussian(**arrays | functions, B=B, D=dx.per_step(D))
    varying = {
        "F": u[:, 0, None, None] * arrays["F"],
        "R": u[:, 1:],
        "b": arrays["b"] + u @ B.T,
        "d": arrays["d"] + np.einsum("tmk,tk->tm", D, u),
    }
    post = dx.smooth(model, y, inputs=u)
    want = dense_smoother(over_time(arrays | varying, 6, varying), y)
    assert_close((post.log_likelihood, post.mean, post.cov), want)


def test_a_transition_need_not_be_defined_at_the_first_input():
    def log_likelihood(rate):
        model = scalar_model(Q=lambda u: rate / u["gap"])
        return dx.log_likelihood(model, [1, 2, 3], inputs={"gap": [0, 1, 1]})

    value, slope = jax.value_and_grad(log_likelihood)(1.0)
    assert value == pytest.approx(-5.23159797) and np.isfinite(slope)


def test_stationary_start_solves_the_lyapunov_equation(x64):
    arrays, _ = random_problem(0, 4, 1, 1)
    arrays["F"] = arrays["F"] * 1.111
    start = dx.LinearGaussian(**arrays | {"m0": None, "P0": dx.stationary()}).initial()
    assert_close(
        start.covariance_matrix, scipy.linalg.solve_discrete_lyapunov(arrays["F"], arrays["Q"])
    )
    assert_close(start.mean, np.linalg.solve(np.eye(4) - arrays["F"], arrays["b"]))


@pytest.mark.parametrize("F", [1.0, -1.0, 1.5])
def test_under_a_trace_false_stationarity_gives_nan(F):
    value = jax.jit(lambda F: dx.log_likelihood(scalar_model(F=F, P0=dx.stationary()), [1.0]))(F)
    assert np.isnan(value)


def test_each_state_may_start_by_its_own_rule():
    P0 = dx.diffuse([False, False, True], rest=dx.stationary([0], rest=[7.0]))
    model = dx.LinearGaussian(F=np.diag([0.5, 1, 1]), Q=3.0, H=[1, 1, 1], R=1.0, P0=P0)
    assert_close(dx.Kalman().init(model).cov, np.diag([4, 7, np.inf]))


def test_parametric_model_passes_through_jit_and_grad():
    def build(sd, size):
        return dx.LinearGaussian(F=jnp.eye(size), H=jnp.eye(1, size), Q=1.0, R=sd**2, P0=1.0)

    model, y = dx.parametric(build, sd=1.0, size=2), np.array([1, np.nan, 3])
    value, slope = jax.jit(jax.value_and_grad(dx.log_likelihood))(model, y)
    assert_close((value, slope.params["sd"]), (-3.95368928, 2 * -0.16327), 1e-5)


def test_a_model_keeps_its_own_copy_of_an_array():
    Q = np.ones((1, 1))
    model = scalar_model(Q=Q)
    Q[0, 0] = -5
    assert model.Q[0, 0] == 1


class ByDistributions(dx.StateSpaceModel):
    inner: dx.LinearGaussian

    def initial(self):
        return self.inner.initial()

    def transition(self, x, u):
        return self.inner.transition(x, u)

    def emission(self, x, u):
        return self.inner.emission(x, u)


@pytest.mark.parametrize("wrap", [lambda model: model, ByDistributions])
def test_simulation_has_the_moments_of_the_model(wrap, x64):
    varying, count = ("F", "R", "b"), 20_000
    arrays, y = random_problem(0, 2, 2, 4, varying=varying, missing=1.0, rank_Q=1)
    model, problem = wrap(as_model(arrays, varying)), over_time(arrays, 4, varying)
    keys = jax.random.split(jax.random.key(0), count)
    x, seen = map(np.array, jax.vmap(lambda key: dx.simulate(model, 4, key=key))(keys))
    _, mean, cov = dense_posterior(problem, y)
    draws = np.c_[x.reshape(count, 8), (seen - x @ arrays["H"].T - arrays["d"]).reshape(count, 8)]
    mean, cov = (
        np.r_[mean.ravel(), np.zeros(8)],
        scipy.linalg.block_diag(cov.reshape(8, 8), *problem["R"]),
    )
    sd = np.sqrt(np.diag(cov))
    assert np.all(abs(draws.mean(0) - mean) < 4.5 * sd / np.sqrt(count))
    assert np.all(abs(np.cov(draws.T) - cov) < 4.5 * np.outer(sd, sd) * np.sqrt(2 / count))


def test_simulation_from_a_diffuse_start_needs_a_first_state():
    model, key = scalar_model(Q=0, R=0, B=1.0, P0=dx.diffuse()), jax.random.key(0)
    with pytest.raises(dx.InputError, match="start="):
        dx.simulate(model, 3, key=key, inputs=[9, 1, 2])
    assert dx.simulate(model, 3, key=key, inputs=[9, 1, 2], start=5)[1].tolist() == [[5], [6], [8]]


class Volatility(dx.StateSpaceModel):
    rho: Array
    sigma: Array

    def initial(self):
        return dx.Normal(0.0, self.sigma / jnp.sqrt(1 - self.rho**2))

    def transition(self, x, u):
        return dx.Normal(self.rho * x, self.sigma)

    def emission(self, x, u):
        return dx.Normal(0.0, jnp.exp(x / 2))


def test_a_users_model_simulates_but_has_no_exact_filter():
    model, steps = Volatility(rho=dx.interval(0.9, -1, 1), sigma=dx.positive(0.3)), 5000
    x, y = dx.simulate(model, steps, key=jax.random.key(0))
    assert x.dtype == y.dtype == np.float64
    for shocks in ((x[1:] - 0.9 * x[:-1]) / 0.3, y / np.exp(x / 2)):
        assert shocks.var() == pytest.approx(1, abs=4 * np.sqrt(2 / steps))
    with pytest.raises(dx.InputError, match="No method is exact for a Volatility"):
        dx.filter(model, y)


def test_densities_match_scipy(x64):
    arrays, _ = random_problem(0, 3, 1, 1)
    mean, cov, value = arrays["m0"], arrays["Q"], arrays["b"]
    want = scipy.stats.multivariate_normal.logpdf(value, mean, cov)
    assert_close(dx.MultivariateNormal(mean, cov).log_prob(value), want)
    assert_close(dx.Normal(mean, 2).log_prob(value), scipy.stats.norm.logpdf(value, mean, 2))
