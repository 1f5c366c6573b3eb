"""Races between parallel-in-time methods, on one long series."""

from functools import partial
from typing import Any

import jax
from dynamax.linear_gaussian_ssm import parallel_lgssm_filter, parallel_lgssm_smoother
from jaxtyping import Array

import dynax as dx
from benchmarks.problems import Arrays, for_dynamax, random_problem
from benchmarks.race import Race, Runner

PARALLEL = dx.Kalman(parallel=True)


def _moments(kind: str, *sizes: int) -> dict[str, Runner]:
    def ours(arrays: Arrays, y: Array) -> Any:
        post = getattr(dx, kind)(dx.LinearGaussian(**arrays), y, method=PARALLEL)
        return post.mean, post.cov, post.log_likelihood

    def theirs(arrays: Arrays, y: Array) -> Any:
        verb = parallel_lgssm_filter if kind == "filter" else parallel_lgssm_smoother
        post = verb(for_dynamax(arrays), y)._asdict()
        return post[f"{kind}ed_means"], post[f"{kind}ed_covariances"], post["marginal_loglik"]

    given = jax.device_put(random_problem(*sizes))
    return {"dynax": partial(jax.jit(ours), *given), "dynamax": partial(jax.jit(theirs), *given)}


RACES = [
    Race("parallel filter, n=4 m=2 T=10,000", 2, partial(_moments, "filter", 4, 2, 10_000)),
    Race("parallel smoother, n=4 m=2 T=10,000", 2, partial(_moments, "smooth", 4, 2, 10_000)),
    Race("parallel filter, n=2 m=1 T=100,003", 2, partial(_moments, "filter", 2, 1, 100_003)),
    Race("parallel filter, n=8 m=4 T=9,973", 2, partial(_moments, "filter", 8, 4, 9973)),
]
