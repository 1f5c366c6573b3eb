"""Small models whose exact answers are known, for the particle tests."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import dynax as dx

KEY = jax.random.key(0)
SCALAR, SCALAR_Y = dx.LinearGaussian(F=1.0, H=1.0, Q=1.0, R=1.0, m0=0.0, P0=1.0), [1.0, 2.0, 3.0]
SCALAR_LOG_LIKELIHOOD = -5.23159797


def coupled(steps=8):
    """Two states and two correlated sensors, with inputs and an offset that varies."""
    return dx.LinearGaussian(
        F=[[0.9, 0.1], [0.0, 0.7]],
        Q=[[0.5, 0.1], [0.1, 0.3]],
        H=[[1.0, 0.0], [0.5, 1.0]],
        R=[[0.6, 0.2], [0.2, 0.5]],
        B=[[1.0], [-0.5]],
        d=dx.per_step(np.cos(np.arange(2.0 * steps)).reshape(steps, 2)),
        m0=[0.0, 0.0],
        P0=1.0,
    )


INPUTS = np.sin(np.arange(10.0))[:, None]
Y = 0.7 * np.random.default_rng(0).normal(size=(8, 2))
Y[3], Y[5, 0] = np.nan, np.nan


def over_keys(function, count):
    """`function(key)` for many keys, in float64."""
    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, jax.jit(jax.vmap(function))(jax.random.split(KEY, count)))


def assert_mean_is(draws, expected, bias=0.0):
    """Within four standard errors, and any allowance for a bias of order 1/N."""
    error = np.std(draws, axis=0) / np.sqrt(len(draws))
    np.testing.assert_array_less(np.abs(np.mean(draws, axis=0) - expected), 4 * error + bias)


class Flip(NamedTuple):
    """A regime that is on with probability `chance`, and a normal level."""

    chance: float

    def sample(self, key):
        one, other = jax.random.split(key)
        on = jax.random.bernoulli(one, self.chance).astype(jnp.int32)
        return {"level": jax.random.normal(other), "regime": on}

    def log_prob(self, x):
        chance = jnp.where(x["regime"] == 1, self.chance, 1 - self.chance)
        return jnp.log(chance) + jax.scipy.stats.norm.logpdf(x["level"])


class Regimes(dx.StateSpaceModel):
    stay: float

    def initial(self):
        return Flip(0.5)

    def transition(self, x, u):
        return Flip(jnp.where(x["regime"] == 1, self.stay, 1 - self.stay))

    def emission(self, x, u):
        return dx.Normal(2.0 * x["regime"] + x["level"], 1.0)

    def exactly(self, y):
        """The log-likelihood and each step's chance of regime 1, summed over every path."""
        paths = np.array(list(itertools.product([0, 1], repeat=len(y))))
        moves = np.where(np.diff(paths) == 0, self.stay, 1 - self.stay).prod(axis=1)
        joint = 0.5 * moves * stats.norm.pdf(y, 2 * paths, np.sqrt(2)).prod(axis=1)
        return np.log(joint.sum()), joint @ paths / joint.sum()


class Sampler(NamedTuple):
    """A distribution with no density."""

    sample: object


class Epidemic(dx.StateSpaceModel):
    """Susceptible and infected boys among 763, in four binomial steps a day."""

    beta: float
    gamma: float
    rho: float

    def initial(self):
        return self.transition(jnp.array([762.0, 1.0]), None)

    def transition(self, x, u):
        def quarter(x, key):
            rates = jnp.array([self.beta * x[1] / 763, self.gamma])
            infected, recovered = jax.random.binomial(key, x, 1 - jnp.exp(-rates / 4))
            return x + jnp.array([-infected, infected - recovered]), None

        return Sampler(lambda key: jax.lax.scan(quarter, x, jax.random.split(key, 4))[0])

    def emission(self, x, u):
        return dx.Poisson(self.rho * x[1])


IN_BED = [3, 8, 26, 76, 225, 298, 258, 233, 189, 128, 68, 29, 14, 4]
"""Influenza in a boarding school (British Medical Journal 1978, 1:578)."""
