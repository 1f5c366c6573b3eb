"""A recursion that forgets its start, run on many stretches of one series at once.

Each stretch begins from a guess, warmed up on the end of the stretch before it. If every
stretch then ends where the next began, together they are the one sequential pass. If not, the
ends are better guesses, and the stretches run again. The gain is that a step's small arrays
become vectors across the stretches.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

from dynax.numerics.batches import WIDTH
from dynax.numerics.blocks import each_block, for_all, from_blocks, handed_on, to_blocks
from dynax.numerics.chunking import for_whole_batch
from dynax.numerics.dispatch import fused
from dynax.numerics.programs import Program
from dynax.numerics.scan import Step, scan_values
from dynax.numerics.summation import RunningSum
from dynax.numerics.windows import row_shapes, window, with_window

SHORTEST = 32 * WIDTH
"""In a shorter series, warming up costs what the stretches gain."""

_MOST_SWEEPS = 8

_WINDOW = 16
"""The steps that run as one kernel."""

Outcome = tuple[PyTree, Bool[Array, ""]]

Agrees = Callable[[Any, Any], Bool[Array, ""]]
"""`agrees(assumed, arrived)`: whether a stretch's first carry was near enough the true one."""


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
    """A series of `length` steps, laid out with its stretches on the last axis."""

    length: int

    def split(self, rows: PyTree) -> PyTree:
        """The rows in this layout. Past the end, masks are false and all else repeats."""
        size = _WINDOW * math.ceil(self.length / (WIDTH * _WINDOW))

        def laid_out(x: Array) -> Array:
            last = jnp.zeros_like(x[-1]) if x.dtype == bool else x[-1]
            filler = lax.broadcast(last, (size * WIDTH - self.length,))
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


def _until_agreed(step: Step, first: Any, rows: PyTree, agrees: Agrees, reverse: bool) -> Outcome:
    size, guesses, axis = len(jax.tree.leaves(rows)[0]), for_all(first, WIDTH), int(reverse)
    wide_step = Program.of(functools.partial(each_block, step), guesses, row_shapes(rows))
    kernel, windows = functools.partial(_KERNELS[reverse], wide_step), size // _WINDOW
    warm_up = min(size, max(size // 16, 64), 512) // _WINDOW

    _, table, total = jax.tree.map(
        jnp.zeros_like,
        jax.eval_shape(functools.partial(_over_window, reverse), wide_step, guesses, rows),
    )
    nothing = RunningSum.zeros_like(total)

    def cross(count: Array, state: tuple[Any, PyTree, RunningSum]) -> tuple[Any, ...]:
        origin = _WINDOW * (windows - 1 - count if reverse else count)
        carry, outputs, total = kernel(state[0], window(rows, origin, _WINDOW))
        return carry, with_window(state[1], origin, outputs, axis), state[2].add(total)

    def sweep(state: tuple[Any, ...]) -> tuple[Any, ...]:
        sweeps, _, assumed, table, _ = state
        skipped = jnp.where(sweeps == 0, jnp.int32(windows - warm_up), 0)
        ends, *found = lax.fori_loop(skipped, jnp.int32(windows), cross, (assumed, table, nothing))
        arrived = handed_on(first, ends, reverse=reverse)
        agreed = (sweeps > 0) & for_whole_batch(each_block(agrees, assumed, arrived).all())
        return sweeps + 1, agreed, arrived, *found

    _, agreed, _, table, total = lax.while_loop(
        lambda state: ~state[1] & (state[0] < _MOST_SWEEPS),
        sweep,
        (jnp.int32(0), jnp.bool_(False), guesses, table, nothing),
    )
    return (table, total.value), agreed


Layout = Whole | Stretches
