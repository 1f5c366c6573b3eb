"""Races of particle MCMC on stochastic volatility: one chain, the same number of iterations.

Our time includes the extra runs that size the first jumps and measure the likelihood's noise.
"""

import warnings
from functools import partial
from typing import Any

import jax
import numpy as np
from particles import distributions, mcmc, state_space_models

import dynax as dx
from benchmarks.race import Race, Runner

MU, RHO, SIGMA = -1.0, 0.9, 0.3
MODEL = dx.stochastic_volatility(
    dx.free(MU, prior=dx.Normal(0.0, 2.0)), dx.interval(RHO, 0, 1), dx.interval(SIGMA, 0, 1)
)


def _returns(length: int) -> np.ndarray:
    return dx.simulate(MODEL, length, key=jax.random.key(1))[1]


def _by_dynax(y: np.ndarray, iterations: int, **options: Any) -> dx.Chains:
    counts = {"chains": 1, "warmup": iterations // 2, "num_samples": iterations // 2}
    with warnings.catch_warnings(action="ignore", category=dx.MixingWarning):
        return dx.mcmc(MODEL, y, key=jax.random.key(0), progress=False, **counts, **options)


def _peer_options(y: np.ndarray, count: int, iterations: int) -> dict[str, Any]:
    class Prior(distributions.StructDist):
        """The peer stores a one-entry array as a number, which a current NumPy refuses."""

        def logpdf(self, theta: np.ndarray) -> float:
            return super().logpdf(theta).item()

    unit = distributions.Uniform(0.0, 1.0)
    prior = Prior({"mu": distributions.Normal(0.0, 2.0), "rho": unit, "sigma": unit})
    start = np.array([(MU, RHO, SIGMA)], prior.dtype)
    model = state_space_models.StochVol
    return dict(ssm_cls=model, prior=prior, data=y, theta0=start, Nx=count, niter=iterations)


def _marginal(count: int, length: int, iterations: int) -> dict[str, Runner]:
    y, method = _returns(length), dx.ParticleFilter(count)

    def by_particles() -> float:
        # Jumps this short are seldom refused by the prior alone, so the filter runs for them.
        run = mcmc.PMMH(**_peer_options(y, count, iterations), rw_cov=1e-3 * np.eye(3))
        run.run()
        return run.chain.lpost[iterations // 2 :].mean()

    return {
        "dynax": lambda: _by_dynax(y, iterations, inference=method).log_likelihood.mean(),
        "particles": by_particles,
    }


def _gibbs(count: int, length: int, iterations: int) -> dict[str, Runner]:
    y, method = _returns(length), dx.ParticleGibbs(count)

    class SweepsOnly(mcmc.ParticleGibbs):
        """The peer leaves the parameters' move to its user, and here is spared it."""

        def update_theta(self, theta: Any, x: Any) -> Any:
            return theta

    def by_particles() -> float:
        run = SweepsOnly(**_peer_options(y, count, iterations), backward_step=True, store_x=True)
        run.run()
        return run.chain.x.mean()

    return {
        "dynax": lambda: _by_dynax(y, iterations, method=method, paths=True).paths.mean(),
        "particles": by_particles,
    }


RACES = [
    Race("PMMH, N=100 T=100, 400 iterations", 10, partial(_marginal, 100, 100, 400), 0.06),
    Race("particle Gibbs, N=30 T=50, 200 iterations", 2, partial(_gibbs, 30, 50, 200), 0.4),
]
