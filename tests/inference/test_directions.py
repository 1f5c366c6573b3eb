"""Von Mises noise under the methods that stand a Gaussian in for it."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as foreign
import pytest
from scipy import special, stats

import dynax as dx
from dynax.models.conditionals import moments


class Compass(dx.StateSpaceModel):
    def initial(self):
        return dx.Normal(3.1, 0.1)

    def transition(self, x, u=None):
        return dx.Normal(x, 0.1)

    def emission(self, x, u=None):
        return dx.VonMises(x, 100.0)


class Declared(Compass):
    observation_angles = (0,)


@pytest.mark.parametrize("method", [dx.EKF(), pytest.param(dx.UKF(), marks=pytest.mark.slow)])
def test_a_narrow_direction_gives_nearly_the_exact_posterior(method):
    x = np.linspace(2, 4, 2001)
    joint = stats.norm.pdf(x, 3.1, 0.1) * stats.vonmises.pdf(-3.05, 100, x)
    mean, post = np.average(x, weights=joint), dx.filter(Declared(), [-3.05], method=method)
    np.testing.assert_allclose(post.mean, mean, atol=1e-3)
    np.testing.assert_allclose(post.cov, np.average((x - mean) ** 2, weights=joint), rtol=0.01)


def test_a_direction_must_be_declared():
    with pytest.raises(dx.InputError, match=r"directions at \[0\].* observation_angles"):
        dx.filter(Compass(), [-3.05], method=dx.EKF())


@pytest.mark.parametrize("family", [dx.VonMises, foreign.VonMises])
def test_the_gaussian_has_the_same_mean_cosine(family):
    both = dx.Independent(dx.Normal(0, 3), family(0.5, np.array([2.0, 1e-30])))
    cov = jax.jit(lambda: moments(both, "emission", jnp.float32)[1])()
    lengths = special.i1(2) / special.i0(2), 0
    np.testing.assert_allclose(np.exp(-np.diag(cov)[1:] / 2), lengths, atol=1e-6)
    np.testing.assert_allclose(cov[0], [9, 0, 0], rtol=1e-6)


@pytest.mark.slow
def test_particles_forecast_a_mean_direction():
    chain = {"initial_probs": [0.5, 0.5], "transition_matrix": np.full((2, 2), 0.5)}
    model, method = dx.HMM(**chain, emissions=dx.VonMises([3, -3], 5)), dx.ParticleFilter(2000)
    ahead = dx.forecast(model, [3.0], 1, method=method, key=jax.random.key(0))
    # The states are 0.14 from pi, so the standard error is 0.003.
    np.testing.assert_allclose(abs(ahead.mean), np.pi, atol=0.015)
