"""A recursion that forgets its start, run on many stretches of one series at once.

Each stretch first runs from a guess. Then each runs again from where the one before it ended,
but only until all have fallen in with their last run: from there on nothing would change, so
together they are the one sequential pass. The gain is that a step's small arrays become
vectors across the stretches.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree

from dynax.numerics.algebra import indices, sweep
from dynax.numerics.batches import WIDTH
from dynax.numerics.blocks import each_block, for_all, from_blocks, handed_on, of_block
from dynax.numerics.chunking import cut, for_whole_batch, joined
from dynax.numerics.dispatch import fused
from dynax.numerics.fusion import qualifies
from dynax.numerics.layouts import Agrees, Step, Summed, Swept, Whole, blank_term, stacking, summing
from dynax.numerics.programs import Program
from dynax.numerics.windows import blank_rows, row, row_shapes, window, with_row, with_window

SHORTEST = 32 * WIDTH
"""In a shorter series, running again costs what the stretches gain."""

_MOST_SWEEPS, _MOST_LEGS = 8, 64

WINDOW = 16
"""The steps that run as one kernel, if a step can."""


class Stretches(NamedTuple):
    """A series of `length` steps, laid out with its `width` stretches on the last axis.

    A stretch is so many `legs` of so many `steps`. Runs are compared at the end of each leg.
    """

    length: int
    width: int
    legs: int
    steps: int

    @classmethod
    def of(cls, length: int, size: int) -> Stretches:
        """The layout for steps on vectors of `size`. The shortest of these want more stretches."""
        width = 2 * WIDTH if size <= 4 and length >= 8 * SHORTEST else WIDTH
        steps = WINDOW * math.ceil(length / (width * WINDOW * _MOST_LEGS))
        return cls(length, width, math.ceil(length / (width * steps)), steps)

    def split(self, rows: PyTree) -> PyTree:
        """The rows in this layout."""
        stretches = cut(rows, self.width, self.legs * self.steps)
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), stretches)

    def join(self, rows: PyTree) -> PyTree:
        """The rows in order of time."""
        return from_blocks(rows, self.length)

    def scan(self, step: Step, first: Any, rows: PyTree, agrees: Agrees) -> Swept:
        """As `Whole.scan`."""
        return _until_agreed(self, step, first, rows, agrees, None, reverse=False)

    def scan_back(
        self, step: Step, last: Any, rows: PyTree, agrees: Agrees, summed: Summed | None = None
    ) -> Swept:
        """As `Whole.scan_back`."""
        found = _until_agreed(self, step, last, rows, agrees, summed, reverse=True)
        return found._replace(outputs=joined(found.outputs, self.length))


def _over_window(reverse: bool, step: Program, carry: Any, rows: PyTree) -> tuple[Any, PyTree]:
    start = carry, blank_term(step, carry, rows)
    end, outputs = sweep(summing(step), start, rows, reverse=reverse)
    # Outputs that no other pass reads are turned while they are in the cache.
    return end, jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0) if reverse else x, outputs)


_KERNELS = {reverse: fused(functools.partial(_over_window, reverse)) for reverse in (False, True)}


class _Run(NamedTuple):
    crossed: Int[Array, ""]
    """How many legs have been run, in all sweeps."""
    agreed: Bool[Array, ""]
    carry: Any
    table: PyTree
    totals: PyTree
    """The sum of each leg's terms."""
    ends: Any
    """The carry after each leg."""
    assumed: Any
    """That of the next leg. XLA would copy all the `ends` to read one before it is replaced."""


def _until_agreed(
    layout: Stretches,
    step: Step,
    first: Any,
    rows: PyTree,
    agrees: Agrees,
    summed: Summed | None,
    reverse: bool,
) -> Swept:
    _, width, legs, steps = layout
    guesses = for_all(first, width)
    lanes = functools.partial(each_block, stacking(step) if summed else step)
    wide_step = Program.of(lanes, guesses, row_shapes(rows))
    size = WINDOW if qualifies(wide_step.jaxpr) else 1
    windows = steps // size

    @jax.jit
    def over_window(carry: Any, part: PyTree) -> tuple[Any, PyTree, PyTree]:
        (carry, totals), outputs = _KERNELS[reverse](wide_step, carry, part)
        if summed:
            return carry, outputs[0], summed(joined(outputs[1]))
        return carry, outputs, jax.tree.map(lambda x: x.sum(-1), totals)

    _, outputs, total = over_window.eval_shape(guesses, window(rows, 0, size))

    def cross_window(state: tuple[Any, PyTree], count: Array) -> tuple[Any, PyTree]:
        origin = size * (legs * windows - 1 - count if reverse else count)
        carry, outputs, total = over_window(state[0], window(rows, origin, size))
        return (carry, with_window(state[1], origin, outputs, int(reverse))), (None, total)

    def cross_leg(run: _Run) -> _Run:
        leg, following = (lax.rem(run.crossed + ahead, jnp.int32(legs)) for ahead in (0, 1))
        counts = leg * windows + indices(windows)
        start = (run.carry, run.table), jax.tree.map(jnp.zeros_like, total)
        (carry, table), of_leg = sweep(summing(cross_window), start, counts)[0]
        agreed = for_whole_batch(each_block(agrees, run.assumed, carry).all())
        ends, anew = with_row(run.ends, leg, carry), handed_on(first, carry, reverse=reverse)
        return _Run(
            run.crossed + 1,
            (run.crossed >= legs) & agreed,
            jax.tree.map(functools.partial(lax.select, following == 0), anew, carry),
            table,
            with_row(run.totals, leg, of_leg),
            ends,
            row(ends, following),
        )

    def room(x: Any) -> Array:
        shape = list(x.shape)
        shape[int(reverse)] *= legs * windows
        return jnp.zeros(shape, x.dtype)

    blanks = jax.tree.map(room, outputs), blank_rows(total, legs), blank_rows(guesses, legs)
    run = lax.while_loop(
        lambda run: ~run.agreed & (run.crossed < _MOST_SWEEPS * legs),
        cross_leg,
        _Run(jnp.int32(0), jnp.bool_(False), guesses, *blanks, guesses),
    )
    last = of_block(row(run.ends, jnp.int32(legs - 1)), 0 if reverse else -1)
    return Swept(last, run.table, jax.tree.map(lambda x: x.sum(0), run.totals), run.agreed)


Layout = Whole | Stretches
