import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import dynax as dx
from tests.inference.particle_problems import (
    IN_BED,
    KEY,
    Epidemic,
    Regimes,
    assert_mean_is,
    over_keys,
)

pytestmark = pytest.mark.slow

Y = np.array([0.3, 2.5, np.nan, -0.5, 2.0])
BIAS = 5 * len(Y) / 1000
"""The gradient from N particles has a bias of order T/N."""


def gradients(build, at, y=Y, keys=200, **options):
    method = dx.ParticleFilter(1000, threshold=1, **options)
    slope = jax.grad(lambda p, key: dx.log_likelihood(build(p), y, method=method, key=key))
    return over_keys(lambda key: slope(jnp.asarray(at), key), keys)


def linear(p):
    return dx.LinearGaussian(F=p[0], Q=p[1], H=1.0, R=p[2], m0=p[3], P0=p[4])


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"proposal": "optimal", "auxiliary": True}, marks=pytest.mark.slow),
        pytest.param({"proposal": lambda m, x, y, u: dx.Normal(y, 1.5)}, marks=pytest.mark.slow),
    ],
)
def test_the_mean_gradient_is_the_score(options):
    at = np.array([0.8, 0.5, 1.0, 0.2, 1.5])
    steps = 1e-5 * np.eye(len(at))
    ahead, behind = ([dx.log_likelihood(linear(p), Y) for p in at + s] for s in (steps, -steps))
    assert_mean_is(gradients(linear, at, **options), np.subtract(ahead, behind) / 2e-5, BIAS)


def test_the_gradient_of_a_long_random_walk_is_not_lost_in_noise():
    """Wholly pathwise derivatives grow with time, and miss by more than the score itself."""
    y = np.random.default_rng(0).normal(0.3, 1.0, 100).cumsum()
    at, step = np.array([1.0, 1.0, 1.0, 0.0, 1.0]), 1e-6 * np.eye(5)[0]
    ahead, behind = (dx.log_likelihood(linear(at + s), y) for s in (step, -step))
    exact = (ahead - behind) / 2e-6
    found = gradients(linear, at, y, keys=20)[:, 0]
    assert np.sqrt(np.mean((found - exact) ** 2)) < abs(exact) / 20


def test_the_gradient_where_part_of_the_noise_is_small_or_absent():
    def model(p):
        Q = jnp.array([jax.lax.stop_gradient(p[2]), p[1]])
        given = {"Q": Q, "R": 1.0, "m0": np.zeros(2), "P0": 1.0}
        return dx.NonlinearGaussian(
            f=lambda x, u: jnp.array([p[0] * x[0] + x[1], x[1] / 2]), h=lambda x, u: x[:1], **given
        )

    slope = jax.jit(jax.grad(lambda p: dx.log_likelihood(model(p), Y, method=dx.EKF())))
    for noise in (0.0, 1e-12, 0.3):
        at = np.array([0.8, 0.5, noise])
        with jax.enable_x64(True):
            exact = np.asarray(slope(at))
        found = gradients(model, at, proposal="optimal")
        assert found.std(axis=0).max() < 0.5
        assert_mean_is(found, exact, BIAS)


def test_the_gradient_through_discrete_states():
    y = np.nan_to_num(Y)
    exact = (Regimes(0.80001).exactly(y)[0] - Regimes(0.79999).exactly(y)[0]) / 2e-5
    assert_mean_is(gradients(Regimes, 0.8, y), exact, BIAS)


class Threshold(dx.StateSpaceModel):
    mean: float

    def initial(self):
        return dx.Normal(self.mean, 1.0)

    def transition(self, x, u):
        return self.initial()

    def emission(self, x, u):
        return dx.Poisson(jnp.where(x > 0, 2.0, 0.0))


def test_the_gradient_where_the_emission_jumps_and_rules_particles_out():
    exact = 2 * stats.norm.pdf(0.3) / stats.norm.cdf(0.3)
    assert_mean_is(gradients(Threshold, 0.3, np.array([1.0, np.nan, 3.0])), exact, BIAS)


def test_a_discrete_sampler_without_a_density_refuses_only_its_own_parameters():
    def total(beta, rho):
        model = Epidemic(beta, 0.52, rho)
        return dx.log_likelihood(model, jnp.array(IN_BED, float), method=method, key=KEY)

    method = dx.ParticleFilter(100)
    with pytest.raises(dx.InputError, match="log_prob"):
        jax.eval_shape(jax.grad(lambda beta: total(beta, 1.0)), 1.9)
    assert jax.eval_shape(jax.grad(lambda rho: total(1.9, rho)), 1.0).shape == ()


def test_a_fit_agrees_with_the_exact_one_and_knows_when_it_has_not_finished():
    y = dx.simulate(linear([0.8, 1.0, 1.0, 0.0, 1.0]), 50, key=KEY)[1]
    model = linear([dx.interval(0.0, -1, 1), dx.positive(5.0), 1.0, 0.0, 1.0])
    options = {"inference": dx.ParticleFilter(300), "key": KEY}
    exact, adam = dx.fit(model, y), optax.adam(5e-2)
    fit = dx.fit(model, y, optimizer=adam, max_iterations=300, **options)
    assert fit.converged
    for name, error in exact.stderr.items():
        assert abs(fit.params[name] - exact.params[name]) < error / 2
        np.testing.assert_allclose(fit.stderr[name], error, rtol=0.3)
    early = dx.fit(model, y, optimizer=adam, max_iterations=5, **options)
    assert (early.status, early.caveats["Q"]) == ("limit reached", "not converged")
    with pytest.raises(dx.InputError, match="optax"):
        dx.fit(model, y, **options)


class Counts(dx.StateSpaceModel):
    rate: float

    def initial(self):
        return dx.Poisson(self.rate)

    def transition(self, x, u):
        return dx.Poisson(1 + x / 2)

    def emission(self, x, u):
        return dx.Normal(1.0 * x, 1.0)


def likelihood_of_counts(rate):
    return dx.log_likelihood(Counts(rate), Y, method=dx.ParticleFilter(16), key=KEY)


def forecast_after_resampling(noise):
    model, method = linear([0.8, 1.0, noise, 0.0, 1.0]), dx.ParticleFilter(16, threshold=1)
    return dx.forecast(model, Y, steps=2, method=method, key=KEY).mean.sum()


@pytest.mark.parametrize("function", [likelihood_of_counts, forecast_after_resampling])
def test_the_gradient_of_a_batch_whose_weights_differ_only_in_their_derivatives(function, x64):
    at = jnp.array([1.0, 2.0, 3.0])
    found = jax.jit(jax.grad(lambda at: jax.vmap(function)(at).sum()))(at)
    slope = jax.jit(jax.grad(function))
    np.testing.assert_allclose(found, [slope(each) for each in at], rtol=1e-8)
