"""The smoother, the sampler and the score in blocks.

Given the filter's plans these passes are affine, with nothing to invert. A block turns
the carry after it into a linear image of that carry, plus what the block makes of an
empty carry. A `_Crossing` says what that means for one pass's carry.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from dynax.inference.gaussian.filtering import FilterPass, StepPlan
from dynax.inference.gaussian.parallel.forward import (
    Filtered,
    filter_blocks,
    refused_unless,
    vouched_for,
)
from dynax.inference.gaussian.parallel.seams import deviations, is_negligible
from dynax.inference.gaussian.score import Curvature, ScorePass, Slope
from dynax.inference.gaussian.smoothing import SamplePass, SmoothPass, before_predict
from dynax.inference.gaussian.spread import Spread, flat_product
from dynax.numerics.algebra import dot
from dynax.numerics.blocks import (
    across_blocks,
    block_count,
    each_block,
    for_all,
    from_blocks,
    handed_on,
    of_block,
    within_blocks,
)
from dynax.numerics.recursion import Carry, Recursion, Steps, full_step
from dynax.numerics.roots import merge
from dynax.numerics.round_trip import RoundTrip


class _Maps(NamedTuple):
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


def _means_agree(ours: Array, theirs: Array, sd: Array | float) -> Bool[Array, ""]:
    return is_negligible(ours - theirs, sd + lax.abs(ours))


class _Crossing(NamedTuple):
    """How one pass's carry crosses whole blocks."""

    empty: Callable[[Carry], Carry]
    """The empty carry, given the pass's first. Flat loadings multiply, so they stay whole."""
    through: Callable[[Carry, _Maps, Carry], Carry]
    """The carry before some blocks, from that after them and what they make of an empty one."""
    means_agree: Callable[[Carry, Carry], Bool[Array, ""]]


_CROSSINGS: dict[type, _Crossing] = {
    SmoothPass: _Crossing(
        lambda last: Carry(last.slow._replace(root=jnp.zeros_like(last.slow.root)), last.fast),
        _smooth_through,
        lambda ours, theirs: _means_agree(ours.fast, theirs.fast, deviations(ours.slow.root)),
    ),
    SamplePass: _Crossing(
        lambda last: last._replace(fast=jnp.zeros_like(last.fast)),
        _sample_through,
        lambda ours, theirs: _means_agree(ours.fast, theirs.fast, 1),
    ),
    ScorePass: _Crossing(
        lambda last: last,
        _score_through,
        lambda ours, theirs: _means_agree(ours.fast.r, theirs.fast.r, deviations(ours.slow.root)),
    ),
}


def _block_maps(filtered: Filtered) -> _Maps:
    def step(sources: Array, plan: StepPlan) -> tuple[Array, None]:
        assert plan.update_link and plan.predict_link
        return dot(before_predict(sources, plan.predict_link.kept), plan.update_link.turn), None

    slopes = jnp.swapaxes(filtered.reach, 0, 1)
    if filtered.plans.update_link is None:
        return _Maps(None, slopes)
    eye = jnp.eye(len(filtered.last.slow.rows), dtype=slopes.dtype)
    eyes = for_all(eye, block_count(slopes))
    return _Maps(within_blocks(step, eyes, filtered.plans, reverse=True)[0], slopes)


def _with_totals(carry: Carry, totals: Callable[[Any], Any]) -> Carry:
    """Change the score's sums, which are not affine in the carry and so stay in their blocks."""
    if not isinstance(carry.fast, Slope):
        return carry
    return carry._replace(fast=carry.fast._replace(totals=totals(carry.fast.totals)))


@jax.jit
def run_round_trip(
    forward: FilterPass, first: Carry, backward: Recursion, last: Carry, steps: Steps
) -> RoundTrip:
    """Run `forward` from `first`, then `backward` from `last` over its plans and outputs."""
    filtered, crossing = filter_blocks(forward, first, steps), _CROSSINGS[type(backward)]

    def step(carry: Carry, given: tuple[Any, Any]) -> tuple[Carry, Any]:
        carry, (_, output) = full_step(backward, carry, *given)
        return carry, output

    @jax.jit
    def run(starts: Carry) -> tuple[Carry, Any]:
        given = filtered.rows, (filtered.plans, filtered.outputs)
        return within_blocks(step, starts, given, reverse=True)

    def join(after: tuple[_Maps, Carry], before: tuple[_Maps, Carry]) -> tuple[_Maps, Carry]:
        return jax.tree.map(dot, after[0], before[0]), crossing.through(after[1], *before)

    def agree(ours: Carry, theirs: Carry) -> Bool[Array, ""]:
        (values, scale), (others, _) = backward.gauge(ours.slow), backward.gauge(theirs.slow)
        return is_negligible(values - others, scale) & crossing.means_agree(ours, theirs)

    empty = handed_on(last, for_all(crossing.empty(last), block_count(filtered.rows)), reverse=True)
    own = _with_totals(run(empty)[0], lambda _: empty.fast.totals)
    scanned = across_blocks(join, (_block_maps(filtered), own), reverse=True)[1]
    ends, outputs = run(handed_on(last, scanned, reverse=True))

    spread, progress = filtered.last
    tally = refused_unless(jnp.all(each_block(agree, ends, scanned)[1:]), progress.tally)
    end = _with_totals(
        of_block(ends, 0), lambda _: jax.tree.map(lambda x: x.sum(-1), ends.fast.totals)
    )
    outputs = vouched_for(tally, from_blocks(outputs, len(steps.repeats)))
    return RoundTrip(Carry(spread, progress._replace(tally=tally)), end, outputs)
