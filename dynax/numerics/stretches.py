"""A recursion that forgets its start, run on many stretches of one series at once.

Each stretch first runs from a guess. Then each runs again from where the one before it ended,
but only until all have fallen in with their last run: from there on nothing would change, so
together they are the one sequential pass. The gain is that a step's small arrays become
vectors across the stretches.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree

from dynax.numerics.batches import WIDTH
from dynax.numerics.blocks import (
    block_count,
    each_block,
    for_all,
    from_blocks,
    handed_on,
    to_blocks,
)
from dynax.numerics.chunking import for_whole_batch
from dynax.numerics.dispatch import fused
from dynax.numerics.programs import Program
from dynax.numerics.scan import Step, scan_values
from dynax.numerics.summation import RunningSum
from dynax.numerics.windows import blank_rows, row, row_shapes, window, with_row, with_window

SHORTEST = 32 * WIDTH
"""In a shorter series, running again costs what the stretches gain."""

_MOST_SWEEPS = 8

_CHECKPOINTS = 64

_WINDOW = 16
"""The steps that run as one kernel."""

Outcome = tuple[PyTree, Bool[Array, ""]]

Agrees = Callable[[Any, Any], Bool[Array, ""]]
"""`agrees(assumed, arrived)`: whether a carry of the last run was near enough this run's."""


def _add(total: PyTree, term: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, total, term)


def _blank_sum(step: Step, carry: Any, rows: PyTree) -> PyTree:
    return jax.tree.map(
        jnp.zeros_like, jax.eval_shape(lambda *given: step(*given), carry, row_shapes(rows))[1][1]
    )


def _summing(step: Step, add: Callable[[Any, PyTree], Any]) -> Step:
    def with_total(state: tuple[Any, Any], row: PyTree) -> tuple[Any, PyTree]:
        carry, (output, term) = step(state[0], row)
        return (carry, add(state[1], term)), output

    return with_total


class Whole:
    """The series as one stretch."""

    def split(self, rows: PyTree) -> PyTree:
        """The rows as they are."""
        return rows

    join = split

    def scan(self, step: Step, first: Any, rows: PyTree, _: Agrees) -> Outcome:
        """The outputs of `lax.scan`, and true."""
        return scan_values(step, first, rows)[1], jnp.bool_(True)

    def scan_back(self, step: Step, last: Any, rows: PyTree, _: Agrees) -> Outcome:
        """The same from the last row to the first, where a step gives an output and a term.

        The terms come back summed.
        """
        blank = _blank_sum(step, last, rows)
        if len(jax.tree.leaves(rows)[0]) < SHORTEST:
            (_, total), outputs = scan_values(
                _summing(step, _add), (last, blank), rows, reverse=True
            )
            return (outputs, total), jnp.bool_(True)
        start = last, RunningSum.zeros_like(blank)
        (_, total), outputs = scan_values(_summing(step, RunningSum.add), start, rows, reverse=True)
        return (outputs, total.value), jnp.bool_(True)


class Stretches(NamedTuple):
    """A series of `length` steps, laid out with its `width` stretches on the last axis."""

    length: int
    width: int

    @classmethod
    def of(cls, length: int, size: int) -> "Stretches":
        """The layout for steps on vectors of `size`. The shortest of these want more stretches."""
        return cls(length, 2 * WIDTH if size <= 4 and length >= 8 * SHORTEST else WIDTH)

    def split(self, rows: PyTree) -> PyTree:
        """The rows in this layout. Past the end, masks are false and all else repeats."""
        size = _WINDOW * math.ceil(self.length / (self.width * _WINDOW))

        def laid_out(x: Array) -> Array:
            last = jnp.zeros_like(x[-1]) if x.dtype == bool else x[-1]
            filler = lax.broadcast(last, (size * self.width - self.length,))
            return to_blocks(jnp.concatenate([x, filler]), size)

        return jax.tree.map(laid_out, rows)

    def join(self, rows: PyTree) -> PyTree:
        """The rows in order of time."""
        return from_blocks(rows, self.length)

    def scan(self, step: Step, first: Any, rows: PyTree, agrees: Agrees) -> Outcome:
        """The outputs of `lax.scan`, in this layout, and whether the stretches came to agree."""

        def without_terms(carry: Any, row: PyTree) -> tuple[Any, PyTree]:
            carry, output = step(carry, row)
            return carry, (output, None)

        (outputs, _), agreed = _until_agreed(without_terms, first, rows, agrees, reverse=False)
        return outputs, agreed

    def scan_back(self, step: Step, last: Any, rows: PyTree, agrees: Agrees) -> Outcome:
        """As `Whole.scan_back`. The outputs are in order of time."""
        (outputs, total), agreed = _until_agreed(step, last, rows, agrees, reverse=True)
        outputs = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: self.length], outputs)
        return (outputs, total), agreed


def _over_window(
    reverse: bool, step: Program, carry: Any, rows: PyTree
) -> tuple[Any, PyTree, PyTree]:
    start = carry, _blank_sum(step, carry, rows)
    (carry, totals), outputs = lax.scan(_summing(step, _add), start, rows, reverse=reverse)
    # Outputs that no other pass reads are turned while they are in the cache.
    outputs = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0) if reverse else x, outputs)
    return carry, outputs, jax.tree.map(lambda x: x.sum(-1), totals)


_KERNELS = {reverse: fused(functools.partial(_over_window, reverse)) for reverse in (False, True)}


class _Sweep(NamedTuple):
    crossed: Int[Array, ""]
    """How many windows have been run, in all sweeps."""
    agreed: Bool[Array, ""]
    carry: Any
    table: PyTree
    totals: PyTree
    """The sum of each window's terms."""
    checkpoints: Any
    """The carry after each of a few evenly spaced windows, and after the last."""


def _chosen(condition: Bool[Array, ""], this: PyTree, that: PyTree) -> PyTree:
    return jax.tree.map(functools.partial(lax.select, condition), this, that)


def _until_agreed(step: Step, first: Any, rows: PyTree, agrees: Agrees, reverse: bool) -> Outcome:
    windows, guesses = len(jax.tree.leaves(rows)[0]) // _WINDOW, for_all(first, block_count(rows))
    wide_step = Program.of(functools.partial(each_block, step), guesses, row_shapes(rows))

    stride = math.ceil(windows / _CHECKPOINTS)

    def cross(sweep: _Sweep) -> _Sweep:
        count = lax.rem(sweep.crossed, jnp.int32(windows))
        place = windows - 1 - count if reverse else count
        part = window(rows, _WINDOW * place, _WINDOW)
        carry, outputs, total = _KERNELS[reverse](wide_step, sweep.carry, part)
        is_last, slot = count == windows - 1, lax.div(count, jnp.int32(stride))
        is_checked = is_last | (count + 1 == (slot + 1) * stride)
        # Read once, before the write, or XLA copies all the checkpoints.
        before, checkpoints = lax.optimization_barrier(
            (row(sweep.checkpoints, slot), sweep.checkpoints)
        )
        agreed = for_whole_batch(each_block(agrees, before, carry).all())
        return _Sweep(
            sweep.crossed + 1,
            (sweep.crossed >= windows) & is_checked & agreed,
            _chosen(is_last, handed_on(first, carry, reverse=reverse), carry),
            with_window(sweep.table, _WINDOW * place, outputs, int(reverse)),
            with_row(sweep.totals, place, total),
            with_row(checkpoints, slot, _chosen(is_checked, carry, before)),
        )

    whole = functools.partial(_over_window, reverse)
    carry, table, total = jax.eval_shape(whole, wide_step, guesses, rows)
    table = jax.tree.map(jnp.zeros_like, table)
    blanks = table, blank_rows(total, windows), blank_rows(carry, math.ceil(windows / stride))
    last = lax.while_loop(
        lambda sweep: ~sweep.agreed & (sweep.crossed < _MOST_SWEEPS * windows),
        cross,
        _Sweep(jnp.int32(0), jnp.bool_(False), guesses, *blanks),
    )
    return (last.table, jax.tree.map(lambda x: x.sum(0), last.totals)), last.agreed


Layout = Whole | Stretches
