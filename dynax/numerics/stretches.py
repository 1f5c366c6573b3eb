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
from dynax.numerics.scan import Step, scan_values
from dynax.numerics.windows import blank_rows, row, row_shapes, with_row

SHORTEST = 32 * WIDTH
"""In a shorter series, warming up costs what the stretches gain."""

_MOST_SWEEPS = 8

Agrees = Callable[[Any, Any], Bool[Array, ""]]
"""`agrees(assumed, arrived)`: whether a stretch's first carry was near enough the true one."""


class Whole:
    """The series as one stretch."""

    def split(self, rows: PyTree) -> PyTree:
        """The rows as they are."""
        return rows

    join = split

    def scan(
        self, step: Step, first: Any, rows: PyTree, _: Agrees, *, reverse: bool = False
    ) -> tuple[PyTree, Bool[Array, ""]]:
        """The outputs of `lax.scan`, and true."""
        return scan_values(step, first, rows, reverse=reverse)[1], jnp.bool_(True)


class Stretches(NamedTuple):
    """A series of `length` steps, laid out with its stretches on the last axis."""

    length: int

    def split(self, rows: PyTree) -> PyTree:
        """The rows in this layout. Past the end, masks are false and all else repeats."""
        size = math.ceil(self.length / WIDTH)

        def laid_out(x: Array) -> Array:
            filler = lax.broadcast(
                x[-1] & False if x.dtype == bool else x[-1], (size * WIDTH - self.length,)
            )
            return to_blocks(jnp.concatenate([x, filler]), size)

        return jax.tree.map(laid_out, rows)

    def join(self, rows: PyTree) -> PyTree:
        """The rows in order of time."""
        return from_blocks(rows, self.length)

    def scan(
        self, step: Step, first: Any, rows: PyTree, agrees: Agrees, *, reverse: bool = False
    ) -> tuple[PyTree, Bool[Array, ""]]:
        """The outputs of `lax.scan`, in this layout, and whether the stretches came to agree."""
        size = len(jax.tree.leaves(rows)[0])
        wide_step = jax.jit(functools.partial(each_block, step))

        def take_step(count: Array, state: tuple[Any, PyTree]) -> tuple[Any, PyTree]:
            place = size - 1 - count if reverse else count
            carry, output = wide_step(state[0], row(rows, place))
            return carry, with_row(state[1], place, output)

        def sweep(state: tuple[Any, ...]) -> tuple[Any, ...]:
            sweeps, _, assumed, outputs = state
            skipped = jnp.where(sweeps == 0, jnp.int32(size - _warm_up(size)), 0)
            ends, outputs = lax.fori_loop(skipped, jnp.int32(size), take_step, (assumed, outputs))
            arrived = handed_on(first, ends, reverse=reverse)
            agreed = (sweeps > 0) & for_whole_batch(each_block(agrees, assumed, arrived).all())
            return sweeps + 1, agreed, arrived, outputs

        guesses = for_all(first, WIDTH)
        blank = blank_rows(wide_step.eval_shape(guesses, row_shapes(rows))[1], size)
        _, agreed, _, outputs = lax.while_loop(
            lambda state: ~state[1] & (state[0] < _MOST_SWEEPS),
            sweep,
            (jnp.int32(0), jnp.bool_(False), guesses, blank),
        )
        return outputs, agreed


def _warm_up(size: int) -> int:
    return min(size, max(size // 8, 64), 512)


Layout = Whole | Stretches
