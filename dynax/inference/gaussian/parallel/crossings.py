"""How the carry of each backward pass crosses whole blocks.

Given the filter's plans these passes are affine, with nothing to invert. Some blocks turn
the carry after them into a linear image of that carry, plus their `own` part: what they
make of an empty carry.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from dynax.inference.gaussian.flat import flat_product
from dynax.inference.gaussian.parallel.seams import deviations, is_negligible
from dynax.inference.gaussian.score import Curvature, ScorePass, Slope
from dynax.inference.gaussian.smoothing import SamplePass, SmoothPass
from dynax.inference.gaussian.spread import Spread
from dynax.numerics.algebra import dot, gram, outer
from dynax.numerics.recursion import Carry
from dynax.numerics.roots import merge, rounding


class Maps(NamedTuple):
    """What rows after some steps are multiplied by, to give those before them."""

    sources: Float[Array, "sources sources"] | None
    slopes: Float[Array, "n n"]


def _root_through(after: Array, matrix: Array, own: Array) -> Array:
    return merge(dot(after, matrix), own)[0]


def _flat_through(after: Array | None, own: Array | None) -> Array | None:
    return None if after is None or own is None else flat_product(after, own)


def _smooth_through(after: Carry, maps: Any, own: Carry) -> Carry:
    root = _root_through(after.slow.root, maps.sources, own.slow.root)
    spread = Spread(root, _flat_through(after.slow.flat, own.slow.flat))
    return Carry(spread, dot(after.fast, maps.sources) + own.fast)


def _sample_through(after: Carry, maps: Any, own: Carry) -> Carry:
    return Carry(_flat_through(after.slow, own.slow), dot(after.fast, maps.sources) + own.fast)


def _score_through(after: Carry, maps: Any, own: Carry) -> Carry:
    sensitivity = sources = None
    if maps.sources is not None:
        sensitivity = dot(dot(maps.sources.T, after.slow.sensitivity), maps.slopes)
        sensitivity += own.slow.sensitivity
        sources = dot(after.fast.sources, maps.sources) + own.fast.sources
    return Carry(
        Curvature(_root_through(after.slow.root, maps.slopes, own.slow.root), sensitivity),
        Slope(dot(after.fast.r, maps.slopes) + own.fast.r, sources, own.fast.totals),
    )


def _same_flat(ours: Array | None, theirs: Array | None) -> Bool[Array, ""] | bool:
    """Compare loadings between flat sources, which come from rotations and are at most 1."""
    return ours is None or theirs is None or is_negligible(ours - theirs, 1)


def _same_sources(ours: Array, theirs: Array, n: int) -> Bool[Array, ""]:
    """Compare the proper sources, whose standard deviations are at most 1."""
    return is_negligible((ours - theirs)[..., :n], 1 + lax.abs(ours[..., :n]))


def _smooth_agrees(_: Carry, ours: Carry, theirs: Carry, prediction: Spread) -> Bool[Array, ""]:
    sd = deviations(ours.slow.root)
    if prediction.flat is not None:
        # A flat source that is never seen has a variance of pure rounding, and no scale of
        # its own. It is measured by how far it moves the states instead.
        states, loads = deviations(prediction.root)[None], lax.abs(prediction.flat)
        sizes = jnp.min(jnp.where(loads > 0, states / loads, jnp.inf), axis=1)
        sd += jnp.pad(jnp.where(lax.is_finite(sizes), sizes, 0), (len(prediction.root), 0))
    holds = is_negligible(gram(ours.slow.root) - gram(theirs.slow.root), outer(sd, sd))
    holds &= is_negligible(ours.fast - theirs.fast, sd + lax.abs(ours.fast))
    return holds & _same_flat(ours.slow.flat, theirs.slow.flat)


def _sample_agrees(_: Carry, ours: Carry, theirs: Carry, prediction: Spread) -> Bool[Array, ""]:
    holds = _same_sources(ours.fast, theirs.fast, len(prediction.root))
    return holds & _same_flat(ours.slow, theirs.slow)


def _score_agrees(peak: Carry, ours: Carry, theirs: Carry, prediction: Spread) -> Bool[Array, ""]:
    """Compare the slopes in the sources, and in the states.

    Along a flat direction the latter cancel to nothing, so their scale is their `peak`.
    """
    root, r, error = prediction.root, ours.fast.r, ours.fast.r - theirs.fast.r
    noise = rounding(r) * dot(lax.abs(root), deviations(ours.slow.root) + lax.abs(r))
    bends = [gram(dot(carry.slow.root, root.T)) for carry in (ours, theirs)]
    holds = is_negligible(dot(root, error), 1 + lax.abs(dot(root, r)), noise)
    holds &= is_negligible(bends[0] - bends[1], 1, noise[None] + noise[:, None])

    size = deviations(peak.slow.root)
    holds &= is_negligible(error, size + peak.fast.r)
    holds &= is_negligible(gram(ours.slow.root) - gram(theirs.slow.root), outer(size, size))
    if ours.fast.sources is None:
        return holds
    error = ours.slow.sensitivity - theirs.slow.sensitivity
    holds &= is_negligible(error, peak.slow.sensitivity + size[None])
    return holds & _same_sources(ours.fast.sources, theirs.fast.sources, len(r))


class Crossing(NamedTuple):
    """What the driver needs to know of one pass's carry."""

    empty: Callable[[Carry], Carry]
    """The empty carry, given the pass's first. Flat loadings multiply, so they stay whole."""
    through: Callable[[Carry, Maps, Carry], Carry]
    """The carry before some blocks, from that after them, their maps and their own part."""
    agrees: Callable[[Carry, Carry, Carry, Spread], Bool[Array, ""]]
    """Given the carry's peak magnitudes, whether two agree at a step with this prediction."""


CROSSINGS: dict[type, Crossing] = {
    SmoothPass: Crossing(
        lambda last: Carry(last.slow._replace(root=jnp.zeros_like(last.slow.root)), last.fast),
        _smooth_through,
        _smooth_agrees,
    ),
    SamplePass: Crossing(
        lambda last: last._replace(fast=jnp.zeros_like(last.fast)),
        _sample_through,
        _sample_agrees,
    ),
    ScorePass: Crossing(lambda last: last, _score_through, _score_agrees),
}
