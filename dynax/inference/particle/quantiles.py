"""Quantiles of a weighted sample, where possible without a sort, which costs ten filter steps."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from dynax.numerics.running import running_sum

Sample = Float[Array, " N"]
Levels = Float[Array, " levels"]

_FEWEST_BINS = 256


def _crossings(weights: Float[Array, " k"], levels: Levels) -> Array:
    running = running_sum(weights)
    return jnp.searchsorted(running, levels * running[-1])


def _by_sorting(values: Sample, weights: Sample, levels: Levels) -> Levels:
    values, weights = lax.sort((values, weights), num_keys=1, is_stable=False)
    return values[_crossings(weights, levels)]


def _by_binning(values: Sample, weights: Sample, levels: Levels) -> tuple[Levels, Bool[Array, ""]]:
    """The largest value in each level's bin, and whether sampling error hides the difference."""
    count, alive = max(len(values), _FEWEST_BINS), weights > 0
    low, high = (
        f(values, where=alive, initial=x) for f, x in ((jnp.min, np.inf), (jnp.max, -np.inf))
    )
    bins = jnp.clip(((values - low) * (count / (high - low))).astype(np.int32), 0, count - 1)
    bins, blank = jnp.where(alive, bins, count), jnp.zeros(count, values.dtype)
    masses = blank.at[bins].add(weights, mode="drop")
    wanted = _crossings(masses, levels)
    largest = (blank + low).at[bins].max(values, mode="drop")[wanted]
    least = (blank + high).at[bins].min(values, mode="drop")[wanted]
    sampling_error = jnp.sqrt(levels * (1 - levels) * jnp.sum(weights * weights))
    return largest, jnp.all((largest == least) | (masses[wanted] < sampling_error))


def weighted_quantiles(
    points: Float[Array, "N n"], weights: Sample, levels: tuple[float, ...]
) -> Float[Array, "levels n"]:
    """For each entry and level, a point with that share of the weight at or below it."""
    if not levels:
        return points[:0]
    wanted = jnp.asarray(levels, weights.dtype)
    binned, fine = jax.vmap(lambda x: _by_binning(x, weights, wanted))(points.T)
    sort = jax.vmap(lambda x: _by_sorting(x, weights, wanted))
    found = lax.cond(fine.all(), lambda: binned, lambda: sort(points.T))
    return jnp.where(jnp.isnan(weights.sum()), jnp.nan, found.T)
