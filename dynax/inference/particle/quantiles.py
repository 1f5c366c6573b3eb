"""Quantiles of a weighted sample, where possible without a sort, which costs ten filter steps."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from dynax.core.results import Moments
from dynax.numerics.algebra import diagonal
from dynax.numerics.chunking import for_whole_batch
from dynax.numerics.running import running_sum

Sample = Float[Array, " N"]
Levels = Float[Array, " levels"]

_REACH = 6
"""The bins cover this many standard deviations each way, and the two at the ends all the rest."""


def _crossings(weights: Float[Array, " k"], levels: Levels) -> tuple[Array, Levels]:
    """Where the running weight reaches each level, and by how much it passes it there."""
    running = running_sum(weights)
    places = jnp.searchsorted(running, levels * running[-1], method="scan_unrolled")
    return places, running[places] / running[-1] - levels


def _by_sorting(values: Sample, weights: Sample, levels: Levels) -> Levels:
    values, weights = lax.sort((values, weights), num_keys=1, is_stable=False)
    return values[_crossings(weights, levels)[0]]


def _by_binning(
    values: Sample, mean: Array, sd: Array, weights: Sample, levels: Levels
) -> tuple[Levels, Bool[Array, ""]]:
    """The largest value in each level's bin, and whether sampling error hides the difference."""
    count = max(32 * math.isqrt(len(values)), 256)
    places = ((values - mean) / (2 * _REACH * sd) + 0.5) * count
    bins = jnp.where(weights > 0, jnp.clip(places, 0, count - 1).astype(np.int32), count)
    blank = jnp.zeros(count, values.dtype)
    wanted, excess = _crossings(blank.at[bins].add(weights, mode="drop"), levels)
    largest = (blank - np.inf).at[bins].max(values, mode="drop")[wanted]
    least = (blank + np.inf).at[bins].min(values, mode="drop")[wanted]
    # A level is uncertain by its standard error, and by the weight of a typical particle.
    typical = jnp.sum(weights * weights)
    error = jnp.sqrt(levels * (1 - levels) * typical) + jnp.minimum(typical, levels * (1 - levels))
    # The bins at the ends are unbounded, and may hold a far point of next to no weight.
    is_narrow = largest - least < sd / 16
    return largest, jnp.all((largest == least) | (is_narrow & (excess < error)))


def weighted_quantiles(
    points: Float[Array, "N n"], weights: Sample, levels: tuple[float, ...], moments: Moments
) -> Float[Array, "levels n"]:
    """For each entry and level, a point with that share of the weight at or below it."""
    if not levels:
        return points[:0]
    wanted = jnp.asarray(levels, weights.dtype)
    spread = lax.stop_gradient((moments.mean, jnp.sqrt(diagonal(moments.cov))))
    binned, fine = jax.vmap(_by_binning, (1, 0, 0, None, None))(points, *spread, weights, wanted)

    def with_a_sort() -> Array:
        """In a batch, the members that did not need it keep the answers that they have alone."""
        exact = jax.vmap(lambda x: _by_sorting(x, weights, wanted))(points.T)
        return jnp.where(fine.all(), binned, exact)

    found = lax.cond(for_whole_batch(fine.all()), lambda: binned, with_a_sort)
    return jnp.where(jnp.isnan(weights.sum()), jnp.nan, found.T)
