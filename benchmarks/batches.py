"""Races on many short series. They run on JAX's default device, so on a GPU if there is one."""

from functools import partial
from typing import Any

import jax
import numpy as np
import simdkalman
from dynamax.linear_gaussian_ssm import lgssm_filter, lgssm_smoother

import dynax as dx
from benchmarks.problems import Arrays, for_dynamax, random_problem
from benchmarks.race import Race, Runner


def different_models(count: int, *sizes: int, gradient: bool = False) -> dict[str, Runner]:
    """The log-likelihood, or its gradient, of `count` models under `vmap`."""
    problems = [random_problem(*sizes, seed=seed) for seed in range(min(count, 1024))]
    rows = np.arange(count) % len(problems)
    given = jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves)[rows], *problems))

    def runner(log_likelihood: Any) -> Runner:
        def slope(arrays: Arrays, y: jax.Array) -> jax.Array:
            return jax.grad(lambda Q: log_likelihood(arrays | {"Q": Q + Q.T}, y))(arrays["Q"] / 2)

        return partial(jax.jit(jax.vmap(slope if gradient else log_likelihood)), *given)

    return {
        "dynax": runner(lambda arrays, y: dx.log_likelihood(dx.LinearGaussian(**arrays), y)),
        "dynamax": runner(lambda arrays, y: lgssm_filter(for_dynamax(arrays), y).marginal_loglik),
    }


def one_model(count: int, n: int, m: int, T: int, by_vmap: bool) -> dict[str, Runner]:
    """The smoother on `count` series."""
    arrays, y = random_problem(n, m, count * T)
    ys = y.reshape(count, T, m)
    model, params = dx.LinearGaussian(**arrays), for_dynamax(arrays)
    peer = simdkalman.KalmanFilter(*(arrays[name] for name in ("F", "Q", "H", "R")))

    def ours(y: Any) -> Any:
        post = dx.smooth(model, y)
        return post.mean, post.cov

    def by_dynamax(y: jax.Array) -> Any:
        post = lgssm_smoother(params, y)
        return post.smoothed_means, post.smoothed_covariances

    def by_simdkalman() -> Any:
        start = {"initial_value": arrays["m0"], "initial_covariance": arrays["P0"]}
        states = peer.smooth(ys, **start, observations=False).states
        return states.mean, states.cov

    on_device = jax.device_put(ys)
    vmapped = partial(jax.jit(jax.vmap(ours)), on_device)
    return {
        "dynax": vmapped if by_vmap else lambda: ours(dx.Sequences(ys)),
        "dynamax": partial(jax.jit(jax.vmap(by_dynamax)), on_device),
        "simdkalman": by_simdkalman,
    }


RACES = [
    Race(
        "batch: log-likelihood of 1,024 models, n=4 m=2 T=200",
        5,
        partial(different_models, 1024, 4, 2, 200),
    ),
    Race(
        "batch: log-likelihood of 1,009 models, n=3 m=2 T=211",
        5,
        partial(different_models, 1009, 3, 2, 211),
    ),
    Race(
        "batch: gradient in Q of 1,024 models, n=4 m=2 T=200",
        2,
        partial(different_models, 1024, 4, 2, 200, gradient=True),
    ),
    Race(
        "batch: smoother, 10,000 series of one model, n=2 m=1 T=200",
        2,
        partial(one_model, 10_000, 2, 1, 200, by_vmap=False),
    ),
    Race(
        "batch: smoother, 10,000 series of one model, n=4 m=2 T=200",
        2,
        partial(one_model, 10_000, 4, 2, 200, by_vmap=False),
    ),
    Race(
        "batch: smoother by vmap, 10,000 series of one model, n=4 m=2 T=200",
        2,
        partial(one_model, 10_000, 4, 2, 200, by_vmap=True),
    ),
]
