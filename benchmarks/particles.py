"""Races of particle filters and smoothers, on stochastic volatility.

The answers are random, so they agree only to within their Monte Carlo error.
"""

from functools import partial
from typing import Any

import cuthbert
import jax
import jax.numpy as jnp
import numpy as np
import particles
from cuthbert.smc import backward_sampler, particle_filter
from cuthbertlib.resampling import adaptive, systematic
from cuthbertlib.smc.smoothing import mcmc
from jax.scipy.stats import norm
from jaxtyping import Array, PRNGKeyArray
from particles import state_space_models

import dynax as dx
from benchmarks.race import Race, Runner

MU, RHO, SIGMA = -1.02, 0.9702, 0.178
MODEL = dx.stochastic_volatility(MU, RHO, SIGMA)


def _returns(length: int) -> Array:
    return jnp.asarray(dx.simulate(MODEL, length, key=jax.random.key(1))[1])


def _log_emission(_: Array, x: Array, y: Array) -> Array:
    return norm.logpdf(y, 0, jnp.exp(x / 2))


def _by_cuthbert(count: int, y: Array, key: PRNGKeyArray) -> Any:
    method = particle_filter.build_filter(
        lambda key: MU + SIGMA / np.sqrt(1 - RHO**2) * jax.random.normal(key),
        lambda key, x, _: MU + RHO * (x - MU) + SIGMA * jax.random.normal(key),
        _log_emission,
        count,
        adaptive.ess_decorator(systematic.resampling, 0.5),
    )
    first, rest = jax.random.split(key)
    return cuthbert.filter(method, y, method.init_prepare(key=first), key=rest)


def _by_particles(count: int, y: Array, **options: Any) -> particles.SMC:
    model = state_space_models.StochVol(mu=MU, rho=RHO, sigma=SIGMA)
    task = state_space_models.Bootstrap(ssm=model, data=np.asarray(y))
    run = particles.SMC(fk=task, N=count, collect="off", **options)
    run.run()
    return run


def _likelihood(count: int, length: int) -> dict[str, Runner]:
    y, key, method = _returns(length), jax.random.key(0), dx.ParticleFilter(count)
    peer = jax.jit(lambda y, key: _by_cuthbert(count, y, key).log_normalizing_constant[-1])
    return {
        "dynax": lambda: dx.log_likelihood(MODEL, y, method=method, key=key),
        "cuthbert": lambda: peer(y, key),
        "particles": lambda: _by_particles(count, y).logLt,
    }


def _filtered(count: int, length: int) -> dict[str, Runner]:
    """The peer finds means alone, and ours covariances and quantiles too."""
    y, key, method = _returns(length), jax.random.key(0), dx.ParticleFilter(count)

    @jax.jit
    def by_cuthbert(y: Array, key: PRNGKeyArray) -> Array:
        found = _by_cuthbert(count, y, key)
        return jnp.sum(jax.nn.softmax(found.log_weights) * found.particles, axis=1)[1:]

    return {
        "dynax": lambda: dx.filter(MODEL, y, method=method, key=key).mean,
        "cuthbert": lambda: by_cuthbert(y, key),
    }


def _smoothed(count: int, length: int) -> dict[str, Runner]:
    """A filter, then as many backward paths as particles, with one Metropolis move a step."""
    y, key, method = _returns(length), jax.random.key(0), dx.ParticleFilter(count)

    def joint(before: Array, x: Array, y: Array) -> Array:
        return norm.logpdf(x, MU + RHO * (before - MU), SIGMA) + _log_emission(before, x, y)

    @jax.jit
    def by_cuthbert(y: Array, key: PRNGKeyArray) -> Array:
        back, (one, other) = partial(mcmc.simulate, n_steps=1), jax.random.split(key)
        smoother = backward_sampler.build_smoother(joint, back, systematic.resampling, count)
        return cuthbert.smoother(smoother, _by_cuthbert(count, y, one), key=other).particles[1:]

    def by_particles() -> np.ndarray:
        history: Any = _by_particles(count, y, store_history=True).hist
        return np.mean(history.backward_sampling_mcmc(count, nsteps=1), axis=1)

    def by_dynax() -> np.ndarray:
        paths = dx.sample_posterior(MODEL, y, method=method, key=key, num_samples=count)
        return np.asarray(paths).mean(axis=0)

    return {
        "dynax": by_dynax,
        "cuthbert": lambda: np.asarray(by_cuthbert(y, key)).mean(axis=1),
        "particles": by_particles,
    }


RACES = [
    Race("particle log-likelihood, N=200 T=1,000", 4, partial(_likelihood, 200, 1000), 0.01),
    Race("particle log-likelihood, N=50,000 T=100", 2, partial(_likelihood, 50_000, 100), 0.01),
    Race("particle filter's means, N=1,000 T=500", 2, partial(_filtered, 1000, 500), 0.2),
    Race("particle backward sampling, N=1,000 T=500", 2, partial(_smoothed, 1000, 500), 0.2),
]
