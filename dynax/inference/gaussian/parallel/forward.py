"""The filter in blocks: first the spreads, and then the means, which are affine given those."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from dynax.inference.evidence import REFUSED, Tally
from dynax.inference.gaussian.filtering import (
    FilterPass,
    Progress,
    Quantities,
    StepPlan,
    transition,
)
from dynax.inference.gaussian.parallel.seams import (
    deviations,
    means_meet,
    seam_between,
    stitched,
)
from dynax.inference.gaussian.parallel.spans import block_spreads
from dynax.inference.gaussian.spread import Spread, update_mean
from dynax.numerics.algebra import dot, indices
from dynax.numerics.blocks import (
    across_blocks,
    block_count,
    block_length,
    each_block,
    for_all,
    from_blocks,
    handed_on,
    of_block,
    to_blocks,
    within_blocks,
)
from dynax.numerics.recursion import Carry, Steps, apply_step, plan_step
from dynax.numerics.roots import rounding
from dynax.numerics.summation import RunningSum


class Filtered(NamedTuple):
    """The forward pass. All but its `last` carry is in blocks."""

    last: Carry
    rows: Quantities
    plans: StepPlan
    outputs: PyTree
    starts: Spread
    """The spread of the prediction at each block's start."""
    reach: Float[Array, "n n blocks"]
    """A shift in the mean at a block's start moves that at its end by `shift @ reach`."""


def _in_blocks(inputs: Quantities) -> Quantities:
    """The rows in blocks, the last of them filled up with padding."""
    length = len(inputs["y"])
    if inputs["padding"] is None:
        inputs = inputs | {"padding": jnp.zeros(length, bool)}
    fills, size = {"y": 0, "present": False, "padding": True}, block_length(length)
    return {name: to_blocks(x, size, fills.get(name)) for name, x in inputs.items()}


def _plan_blocks(
    forward: FilterPass, starts: Spread, rows: Quantities
) -> tuple[tuple[Spread, Float[Array, "n n blocks"]], StepPlan]:
    """Each block's last spread and its reach, and the plans."""

    def step(carry: tuple[Spread, Array], row: Quantities) -> tuple[tuple, StepPlan]:
        spread, plan = plan_step(forward, carry[0], row, None)
        F, no_data = transition(forward.constants | row).matrix, jnp.zeros_like(row["y"])
        shifts = jax.vmap(lambda shift: update_mean(shift, plan.gain, no_data)[0])(carry[1])
        return (spread, dot(shifts, F.T)), plan

    eye = jnp.eye(len(starts.root), dtype=starts.root.dtype)
    return within_blocks(step, (starts, for_all(eye, block_count(rows))), rows)


def _starting_means(
    forward: FilterPass, first: Progress, rows: Quantities, plans: StepPlan, reach: Array
) -> Float[Array, "n blocks"]:
    """Guess zeros and correct the guess twice.

    The first correction is exact but for its rounding, which is that of the means and
    may be large. The second has only that rounding left to carry.
    """

    def step(mean: Array, given: tuple[StepPlan, Quantities]) -> tuple[Array, None]:
        return apply_step(forward, given[0], first._replace(mean=mean), given[1], None)[
            0
        ].mean, None

    def join(before: tuple[Array, Array], after: tuple[Array, Array]) -> tuple[Array, Array]:
        return dot(before[0], after[0]), dot(before[1], after[0]) + after[1]

    def correct(starts: Array, _: None) -> tuple[Array, None]:
        ends = within_blocks(step, starts, (plans, rows))[0]
        gaps = ends - jnp.roll(starts, -1, axis=-1)
        return starts + handed_on(zeros, across_blocks(join, (reach, gaps))[1]), None

    zeros = jnp.zeros_like(first.mean)
    guess = handed_on(first.mean, for_all(zeros, block_count(rows)))
    return lax.scan(correct, guess, length=2)[0]


def _apply_blocks(
    forward: FilterPass, first: Progress, starts: Array, rows: Quantities, plans: StepPlan
) -> tuple[tuple[Progress, Float[Array, "n blocks"]], PyTree]:
    """Each block's last progress and the rounding error in its mean, and the outputs."""

    def step(carry: tuple[Progress, Array], given: tuple[StepPlan, Quantities]) -> tuple[Any, Any]:
        (progress, error), (plan, row) = carry, given
        F, _, offset = transition(forward.constants | row)
        size = lax.abs(progress.mean)
        size += dot(dot(lax.abs(plan.gain.sensors), size), lax.abs(plan.gain.gains))
        size = dot(lax.abs(F), size) + (0 if offset is None else lax.abs(offset))
        progress, output = apply_step(forward, plan, progress, row, None)
        return (progress, error + rounding(size) * size), output

    progress = Progress(starts, for_all(first.tally, block_count(rows)))
    return within_blocks(step, (progress, jnp.zeros_like(starts)), (plans, rows))


def _whole_tally(tallies: Tally, holds: Bool[Array, " blocks"], length: int) -> Tally:
    """The blocks' tallies as one. The first failure, of a step or of a seam, decides it."""
    failed = ~lax.is_finite(tallies.failure)
    first = jnp.argmax(failed | ~holds)
    sound_steps = jnp.sum(jnp.where(indices(len(holds)) <= first, tallies.sound_steps, 0))
    whole = Tally(
        RunningSum(*map(jnp.sum, tallies.running)),
        tallies.failure[first],
        jnp.where(failed[first], sound_steps, length).astype(jnp.int32),
    )
    return refused_unless(holds[first], whole)


def refused_unless(holds: Bool[Array, ""], tally: Tally) -> Tally:
    """The tally, marked as refused if nothing else is wrong with it but `holds` is false."""
    stands = holds | ~lax.is_finite(tally.failure)
    return tally._replace(
        failure=jnp.where(stands, tally.failure, jnp.nan),
        sound_steps=jnp.where(stands, tally.sound_steps, REFUSED),
    )


def vouched_for(tally: Tally, results: PyTree) -> PyTree:
    """`results`, or NaN in their place if the pass has failed."""
    return jax.tree.map(lambda x: jnp.where(lax.is_finite(tally.failure), x, jnp.nan), results)


def filter_blocks(forward: FilterPass, first: Carry, steps: Steps) -> Filtered:
    """Run the filter, and check every seam."""
    rows = _in_blocks(steps.inputs)
    scanned, sensors = block_spreads(forward, first.slow, rows)
    (spreads, reach), plans = _plan_blocks(forward, scanned, rows)
    starts = _starting_means(forward, first.fast, rows, plans, reach)
    ((means, tallies), errors), outputs = _apply_blocks(forward, first.fast, starts, rows, plans)

    beyond = *of_block((spreads, means), -1), jnp.zeros_like(first.slow.root)
    next_spreads, next_means, sensors = handed_on(beyond, (scanned, starts, sensors), reverse=True)
    least = lax.cummin(jnp.nan_to_num(deviations(spreads.root), nan=jnp.inf), axis=1, reverse=True)
    seams = each_block(seam_between, spreads, next_spreads, least, sensors)
    means_fit = each_block(means_meet, means - next_means, errors, spreads.root, sensors)
    # The last block has no seam, and its last prediction may be idle.
    holds = (seams.holds & means_fit).at[-1].set(True)
    tally = _whole_tally(tallies, holds, len(steps.repeats))
    spread, mean = vouched_for(tally, beyond[:2])
    plans = stitched(plans, seams) if forward.keep == "links" else plans
    return Filtered(Carry(spread, Progress(mean, tally)), rows, plans, outputs, scanned, reach)


@jax.jit
def run_forward(forward: FilterPass, first: Carry, steps: Steps) -> tuple[Carry, PyTree]:
    """The carry after the last step, and every step's output."""
    found = filter_blocks(forward, first, steps)
    outputs = from_blocks(found.outputs, len(steps.repeats))
    return found.last, vouched_for(found.last.fast.tally, outputs)
