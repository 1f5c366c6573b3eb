"""Choosing N ancestors so that each particle has N times its weight in offspring, on average.

Every scheme lays N sorted points on the unit interval, which the weights divide among the
particles. It need only say how many points come before each particle's share.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dynax.numerics.algebra import indices
from dynax.numerics.noise import Noise
from dynax.numerics.running import running_max, running_sum

Weights = Float[Array, " N"]
Indices = Int[Array, " N"]


def _shares_before(weights: Weights) -> Weights:
    running = running_sum(weights)
    return jnp.pad(running[:-1], (1, 0)) / running[-1]


def points_before(weights: Weights, offsets: Float[Array, ""] | Weights) -> Indices:
    """The count for points at `(k + offsets[k]) / N`."""
    scaled = len(weights) * _shares_before(weights)
    whole = scaled.astype(np.int32)
    offsets = offsets.at[whole].get(mode="clip") if offsets.ndim else offsets
    return whole + (offsets < scaled - whole.astype(scaled.dtype))


def _systematic(weights: Weights, noise: Noise) -> Indices:
    return points_before(weights, noise.uniform((), weights.dtype))


def _stratified(weights: Weights, noise: Noise) -> Indices:
    return points_before(weights, noise.uniform(weights.shape, weights.dtype))


def _independent_points(weights: Weights, noise: Noise, count: Int[Array, ""] | int) -> Indices:
    """Sorted uniform points are running sums of exponentials, as shares of one sum more."""
    sums = running_sum(-jnp.log(noise.uniform((len(weights) + 1,), weights.dtype)))
    return jnp.minimum(jnp.searchsorted(sums, _shares_before(weights) * sums[count]), count)


def _multinomial(weights: Weights, noise: Noise) -> Indices:
    return _independent_points(weights, noise, len(weights))


def _residual(weights: Weights, noise: Noise) -> Indices:
    expected = len(weights) * weights / weights.sum()
    certain = expected.astype(np.int32)
    running = jnp.cumsum(certain, dtype=np.int32)
    rest = expected - certain.astype(weights.dtype)
    return running - certain + _independent_points(rest, noise, len(weights) - running[-1])


SCHEMES: dict[str, Callable[[Weights, Noise], Indices]] = {
    "systematic": _systematic,
    "stratified": _stratified,
    "multinomial": _multinomial,
    "residual": _residual,
}


def ancestors_from(weights: Weights, before: Indices) -> Indices:
    """Each point's particle. One of no weight claims no point, whatever rounding has done."""
    claims = jnp.where(weights > 0, indices(len(weights)), 0)
    return running_max(jnp.zeros_like(claims).at[before].max(claims, mode="drop"))


def resample(scheme: str, weights: Weights, noise: Noise) -> Indices:
    """The ancestors of N new particles, in increasing order."""
    return ancestors_from(weights, SCHEMES[scheme](weights, noise))


def pick(weights: Weights, noise: Noise, count: int) -> Int[Array, " count"]:
    """Independent draws of a particle, in no order."""
    claims = running_max(jnp.where(weights > 0, indices(len(weights)), 0))
    points = noise.uniform((count,), weights.dtype)
    return claims[jnp.searchsorted(_shares_before(weights), points) - 1]
