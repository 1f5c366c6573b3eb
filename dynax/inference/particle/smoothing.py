"""Smoothing by following particles back through time.

Plain ancestry soon narrows to a single line. Backward sampling widens it again: each path
is offered another parent, and takes it by a Metropolis step that needs two densities
rather than N of them (Bunch and Godsill 2013; Dau and Chopin 2023).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from dynax.core.data import Data
from dynax.inference.looping import over_time, with_next
from dynax.inference.particle.cloud import select
from dynax.inference.particle.drawing import log_density
from dynax.inference.particle.resampling import pick, resample
from dynax.models.base import StateSpaceModel
from dynax.numerics.algebra import indices, take
from dynax.numerics.noise import Noise
from dynax.numerics.scan import fused_scan
from dynax.numerics.windows import row

_ENDING, _POOLING, _OFFERING, _ACCEPTING = range(4, 8)
"""The streams of a step's noise, past those of the filter."""


class History(NamedTuple):
    """The filtered particles of every step."""

    values: PyTree
    log_weights: Float[Array, "T N"]
    ancestors: Int[Array, "T N"]


def _reparented(
    density: Callable[[PyTree, PyTree], Array],
    now: History,
    parents: Int[Array, " M"],
    children: PyTree,
    noise: Noise,
) -> Int[Array, " M"]:
    """The parents after one Metropolis step. Where the transition has no density, they stay."""
    weights = jnp.exp(now.log_weights)
    # A random member of a resampled population is a draw by weight, at constant cost.
    pool = resample("systematic", weights, noise.stream(_POOLING))
    places = noise.stream(_OFFERING).uniform(parents.shape, weights.dtype) * len(pool)
    offers = pool.at[places.astype(parents.dtype)].get(mode="clip")
    new, old = (jax.vmap(density)(select(now.values, x), children) for x in (offers, parents))
    chance = noise.stream(_ACCEPTING).uniform(parents.shape, weights.dtype)
    return jnp.where(chance < jnp.exp(new - old), offers, parents)


def trace_back(
    model: StateSpaceModel,
    data: Data,
    history: History,
    key: PRNGKeyArray,
    count: int | None,
    backward: bool,
) -> Int[Array, "T M"]:
    """Which particle each of `count` equally weighted paths takes at each step.

    With no `count` there are N paths, spread evenly over the last step's weights.
    """
    (setting, varying), steps = over_time(model, data), len(data.y)
    history, ending = lax.stop_gradient(history), Noise.of(key, 0).stream(_ENDING)
    last = jnp.exp(take(history.log_weights, data.end - 1))
    ends = resample("systematic", last, ending) if count is None else pick(last, ending, count)

    def step(later: tuple[Array, PyTree], given: Any) -> tuple[tuple[Array, PyTree], Array]:
        (parents, children), (t, then) = later, given
        now, (model, u) = row(history, t), setting(then)

        def density(x: PyTree, child: PyTree) -> Array:
            return log_density(model.transition(x, u), child)

        if backward:
            parents = _reparented(density, now, parents, children, Noise.of(key, t))
        chosen = jnp.where(t + 1 < data.end, parents, ends)
        return (select(now.ancestors, chosen), select(now.values, chosen)), chosen

    rows = indices(steps), with_next(varying, 0, steps)[1]
    first = ends, select(jax.tree.map(lambda x: x[-1], history.values), ends)
    return fused_scan(step, first, rows, reverse=True)[1]


def distinct_size(chosen: Int[Array, " M"], weights: Float[Array, " M"], count: int) -> Array:
    """The effective sample size, where paths through one of `count` particles are one."""
    shares = jnp.zeros(count, weights.dtype).at[chosen].add(weights)
    return 1 / jnp.sum(shares * shares)


class Trail(NamedTuple):
    """The last steps of each particle's line, oldest first along the second axis."""

    values: PyTree
    places: Int[Array, "N lag+1"]

    @classmethod
    def blank(cls, values: PyTree, lag: int) -> Trail:
        """A trail to be filled."""
        newest = values, indices(len(jax.tree.leaves(values)[0]))
        return cls(*jax.tree.map(lambda x: jnp.repeat(x[:, None], lag + 1, 1), newest))

    def extended(self, values: PyTree, ancestors: Int[Array, " N"]) -> Trail:
        """The lines of particles with these `ancestors`."""
        return jax.tree.map(
            lambda old, new: jnp.concatenate([old[:, 1:], new[:, None]], 1),
            select(self, ancestors),
            Trail(values, indices(len(ancestors))),
        )
