"""The smoother, the sampler and the score in blocks."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from dynax.inference.gaussian.filtering import FilterPass, StepPlan
from dynax.inference.gaussian.parallel.crossings import CROSSINGS, Maps
from dynax.inference.gaussian.parallel.forward import (
    Filtered,
    filter_blocks,
    refused_unless,
    vouched_for,
)
from dynax.inference.gaussian.score import Slope
from dynax.inference.gaussian.smoothing import before_predict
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
from dynax.numerics.round_trip import RoundTrip


def _block_maps(filtered: Filtered) -> Maps:
    def step(sources: Array, plan: StepPlan) -> tuple[Array, None]:
        assert plan.update_link and plan.predict_link
        return dot(before_predict(sources, plan.predict_link.kept), plan.update_link.turn), None

    slopes = jnp.swapaxes(filtered.reach, 0, 1)
    if filtered.plans.update_link is None:
        return Maps(None, slopes)
    eye = jnp.eye(len(filtered.last.slow.rows), dtype=slopes.dtype)
    eyes = for_all(eye, block_count(slopes))
    return Maps(within_blocks(step, eyes, filtered.plans, reverse=True)[0], slopes)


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
    filtered, crossing = filter_blocks(forward, first, steps), CROSSINGS[type(backward)]

    def step(carry: Carry, given: tuple[Any, Any]) -> tuple[Carry, Any]:
        carry, (_, output) = full_step(backward, carry, *given)
        return carry, output

    @jax.jit
    def run(starts: Carry) -> tuple[Carry, Any]:
        given = filtered.rows, (filtered.plans, filtered.outputs)
        return within_blocks(step, starts, given, reverse=True)

    def join(after: tuple[Maps, Carry], before: tuple[Maps, Carry]) -> tuple[Maps, Carry]:
        return jax.tree.map(dot, after[0], before[0]), crossing.through(after[1], *before)

    empty = handed_on(last, for_all(crossing.empty(last), block_count(filtered.rows)), reverse=True)
    own = _with_totals(run(empty)[0], lambda _: empty.fast.totals)
    scanned = across_blocks(join, (_block_maps(filtered), own), reverse=True)[1]
    ends, outputs = run(handed_on(last, scanned, reverse=True))

    peak = jax.tree.map(lambda x: jnp.abs(x).max(-1), ends)
    agree = each_block(functools.partial(crossing.agrees, peak), ends, scanned, filtered.starts)
    spread, progress = filtered.last
    # Nothing comes before the first block, so it has no seam.
    tally = refused_unless(jnp.all(agree[1:]), progress.tally)
    end = _with_totals(
        of_block(ends, 0), lambda _: jax.tree.map(lambda x: x.sum(-1), ends.fast.totals)
    )
    outputs = vouched_for(tally, from_blocks(outputs, len(steps.repeats)))
    return RoundTrip(Carry(spread, progress._replace(tally=tally)), end, outputs)
