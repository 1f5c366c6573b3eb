"""Races on one series of a linear-Gaussian model."""

from functools import partial
from typing import Any

import jax
import numpy as np
from dynamax.linear_gaussian_ssm import lgssm_filter
from statsmodels.tsa.statespace.kalman_smoother import SMOOTHER_STATE, SMOOTHER_STATE_COV

import dynax as dx
from benchmarks.problems import Arrays, for_dynamax, for_statsmodels, random_problem
from benchmarks.race import Race, Runner


def log_likelihoods(*sizes: int, **options: Any) -> dict[str, Runner]:
    """Against each of statsmodels' filters that applies."""
    arrays, y = random_problem(*sizes, **options)
    runners = {
        "dynax": partial(dx.log_likelihood, dx.LinearGaussian(**arrays), y),
        "statsmodels": for_statsmodels(arrays, y).loglike,
        "statsmodels, univariate": for_statsmodels(arrays, y, filter_univariate=True).loglike,
    }
    if y.shape[1] > len(arrays["F"]):
        runners["statsmodels, collapsed"] = for_statsmodels(
            arrays, y, filter_collapsed=True
        ).loglike
    return runners


def moments(kind: str, *sizes: int, **options: Any) -> dict[str, Runner]:
    """`kind` is "filter" or "smooth"."""
    arrays, y = random_problem(*sizes, **options)
    model = dx.LinearGaussian(**arrays)
    peer = for_statsmodels(arrays, y, smoother_output=SMOOTHER_STATE | SMOOTHER_STATE_COV)

    def ours() -> Any:
        post = getattr(dx, kind)(model, y)
        return post.mean, post.cov

    def theirs() -> Any:
        found = getattr(peer, kind)()
        return getattr(found, f"{kind}ed_state").T, getattr(found, f"{kind}ed_state_cov").T

    return {"dynax": ours, "statsmodels": theirs}


def gradients(*sizes: int) -> dict[str, Runner]:
    """In all the matrices, under `jit`."""

    def runner(log_likelihood: Any) -> Runner:
        @jax.jit
        def gradient(arrays: Arrays, y: np.ndarray) -> Arrays:
            found = jax.grad(log_likelihood)(arrays, y)
            return found | {name: found[name] + found[name].T for name in ("Q", "R", "P0")}

        return partial(gradient, *jax.device_put(random_problem(*sizes)))

    return {
        "dynax": runner(lambda arrays, y: dx.log_likelihood(dx.LinearGaussian(**arrays), y)),
        "dynamax": runner(lambda arrays, y: lgssm_filter(for_dynamax(arrays), y).marginal_loglik),
    }


def _draws(posterior: bool, *sizes: int) -> dict[str, Runner]:
    """The two draw different numbers, so only the variance of the states is compared."""
    arrays, y = random_problem(*sizes)
    model, peer, key = dx.LinearGaussian(**arrays), for_statsmodels(arrays, y), jax.random.key(0)
    if not posterior:
        return {
            "dynax": lambda: dx.simulate(model, len(y), key=key)[0].var(),
            "statsmodels": lambda: peer.simulate(len(y))[1].var(),
        }
    sampler = peer.simulation_smoother(simulate_state=True)
    return {
        "dynax": lambda: dx.sample_posterior(model, y, key=key).var(),
        "statsmodels": lambda: sampler.simulate() or sampler.simulated_state.var(),
    }


RACES = [
    Race("log-likelihood, n=2 m=1 T=10,000", 10, partial(log_likelihoods, 2, 1, 10_000)),
    Race("log-likelihood, n=4 m=2 T=10,000", 8, partial(log_likelihoods, 4, 2, 10_000)),
    Race("log-likelihood, n=8 m=4 T=10,000", 5, partial(log_likelihoods, 8, 4, 10_000)),
    Race("log-likelihood, n=32 m=8 T=2,000", 2, partial(log_likelihoods, 32, 8, 2000)),
    Race(
        "log-likelihood, n=4 m=2 T=10,000, 10% missing",
        3,
        partial(log_likelihoods, 4, 2, 10_000, missing=0.1),
    ),
    Race(
        "log-likelihood, n=4 m=100 T=2,000, diagonal R",
        2,
        partial(log_likelihoods, 4, 100, 2000, diagonal_R=True),
    ),
    Race("smoother, n=4 m=2 T=10,000", 3, partial(moments, "smooth", 4, 2, 10_000)),
    Race("gradient, n=4 m=2 T=10,000", 30, partial(gradients, 4, 2, 10_000)),
    Race("gradient, n=32 m=8 T=2,000", 3, partial(gradients, 32, 8, 2000)),
    Race("log-likelihood, n=3 m=2 T=9,973", 8, partial(log_likelihoods, 3, 2, 9973)),
    Race(
        "log-likelihood, n=5 m=3 T=9,973, 10% missing",
        3,
        partial(log_likelihoods, 5, 3, 9973, missing=0.1),
    ),
    Race(
        "log-likelihood, n=8 m=4 T=2,003, 10% missing",
        2,
        partial(log_likelihoods, 8, 4, 2003, missing=0.1),
    ),
    Race(
        "log-likelihood, n=32 m=8 T=499, 10% missing",
        2,
        partial(log_likelihoods, 32, 8, 499, missing=0.1),
    ),
    Race("log-likelihood, n=2 m=1 T=101", 2, partial(log_likelihoods, 2, 1, 101)),
    Race("filter, n=4 m=2 T=10,000", 2, partial(moments, "filter", 4, 2, 10_000)),
    Race(
        "smoother, n=4 m=2 T=10,000, 10% missing",
        2,
        partial(moments, "smooth", 4, 2, 10_000, missing=0.1),
    ),
    Race("simulation, n=4 m=2 T=10,000", 2, partial(_draws, False, 4, 2, 10_000), tolerance=0.2),
    Race(
        "posterior draw, n=4 m=2 T=10,000", 2, partial(_draws, True, 4, 2, 10_000), tolerance=0.05
    ),
]
