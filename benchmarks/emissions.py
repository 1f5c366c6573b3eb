"""The HMM smoother with each family of emissions, against hmmlearn and dynamax."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from dynamax.hidden_markov_model import hmm_smoother
from hmmlearn import hmm
from jax.scipy import stats
from jax.scipy.linalg import solve_triangular

import dynax as dx
from benchmarks.race import Race, Runner

STATES, STEPS = 4, 20_011
FIRST, MATRIX = np.full(STATES, 1 / STATES), 0.8 * np.eye(STATES) + 0.2 / STATES
SCALES = np.linspace(1, 7, STATES)


def _contenders(
    emissions: Any, their_logs: Any, peer: Any = None, whole: bool = False
) -> dict[str, Runner]:
    """`their_logs(emissions, y)` is (T, K), and `peer` is hmmlearn's model if it has one."""
    model = dx.HMM(initial_probs=FIRST, transition_matrix=MATRIX, emissions=emissions)
    y = dx.simulate(model, STEPS, key=jax.random.key(0))[1]
    theirs = jax.jit(lambda *given: hmm_smoother(FIRST, MATRIX, their_logs(*given)).smoothed_probs)
    given, seen = jax.device_put((emissions, y)), y.astype(int) if whole else y
    runners = {"dynax": lambda: dx.smooth(model, y).probs, "dynamax": lambda: theirs(*given)}
    if peer is not None:
        peer.startprob_, peer.transmat_ = FIRST, MATRIX
        runners["hmmlearn"] = lambda: peer.predict_proba(seen)
    return runners


def poisson() -> dict[str, Runner]:
    """Counts."""
    peer = hmm.PoissonHMM(STATES, implementation="scaling")
    peer.lambdas_ = SCALES[:, None]
    return _contenders(dx.Poisson(SCALES), lambda d, y: stats.poisson.logpmf(y, d.rate), peer, True)


def categorical(outcomes: int) -> dict[str, Runner]:
    """Symbols."""
    peer = hmm.CategoricalHMM(STATES, implementation="scaling")
    peer.emissionprob_ = np.random.default_rng(0).dirichlet(np.ones(outcomes), STATES)

    def logs(emissions: Any, y: Any) -> Any:
        return jnp.log(emissions.probs).T[y[:, 0].astype(int)]

    return _contenders(dx.Categorical(peer.emissionprob_), logs, peer, True)


def gamma() -> dict[str, Runner]:
    """Positive numbers, which hmmlearn lacks."""
    return _contenders(dx.Gamma(SCALES), lambda d, y: stats.gamma.logpdf(y, d.concentration))


def gaussian(sensors: int) -> dict[str, Runner]:
    """Vectors with full covariances."""
    roots = np.random.default_rng(0).normal(size=(STATES, sensors, 4 * sensors))
    peer = hmm.GaussianHMM(STATES, "full", implementation="scaling")
    peer.means_, peer.covars_ = roots[..., 0], roots @ roots.mT / (4 * sensors)

    def of_state(loc: Any, cov: Any, y: Any) -> Any:
        root = jnp.linalg.cholesky(cov)
        white = solve_triangular(root, (y - loc).T, lower=True)
        return -0.5 * jnp.sum(white**2, 0) - jnp.sum(jnp.log(jnp.diag(root)))

    emissions = dx.MultivariateNormal(peer.means_, roots @ roots.mT / (4 * sensors))
    logs = jax.vmap(of_state, (0, 0, None), 1)
    return _contenders(emissions, lambda d, y: logs(d.loc, d.cov, y), peer)


RACES = [
    Race(f"HMM smoother, {name}, K={STATES} T={STEPS:,}", 2, contenders)
    for name, contenders in {
        "emits Poisson": poisson,
        "emits Gamma": gamma,
        "emits 20 symbols": functools.partial(categorical, 20),
        **{f"emits Gaussian m={m}": functools.partial(gaussian, m) for m in (2, 10, 30)},
    }.items()
]
