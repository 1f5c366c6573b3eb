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
from dynax.numerics.windows import row_shapes, window, with_window

SHORTEST = 32 * WIDTH
"""In a shorter series, warming up costs what the stretches gain."""

_MOST_SWEEPS = 8

_WINDOW = 16
"""The steps that run as one kernel."""

Outcome = tuple[PyTree, Bool[Array, ""]]

Agrees = Callable[[Any, Any], Bool[Array, ""]]
"""`agrees(assumed, arrived)`: whether a stretch's first carry was near enough the true one."""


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
        """The same, from the last row to the first."""
        return scan_values(step, last, rows, reverse=True)[1], jnp.bool_(True)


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
        return _until_agreed(step, first, rows, agrees, reverse=False)

    def scan_back(self, step: Step, last: Any, rows: PyTree, agrees: Agrees) -> Outcome:
        """The same from the last row to the first, with the outputs in order of time."""
        outputs, agreed = _until_agreed(step, last, rows, agrees, reverse=True)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: self.length], outputs), agreed


def _over_window(reverse: bool, step: Program, carry: Any, rows: PyTree) -> tuple[Any, PyTree]:
    carry, outputs = lax.scan(lambda *given: step(*given), carry, rows, reverse=reverse)
    # Outputs that no other pass reads are turned while they are in the cache.
    return carry, jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0) if reverse else x, outputs)


_KERNELS = {reverse: fused(functools.partial(_over_window, reverse)) for reverse in (False, True)}


def _until_agreed(step: Step, first: Any, rows: PyTree, agrees: Agrees, reverse: bool) -> Outcome:
    size, guesses, axis = len(jax.tree.leaves(rows)[0]), for_all(first, WIDTH), int(reverse)
    wide_step = Program.of(functools.partial(each_block, step), guesses, row_shapes(rows))
    kernel, windows = functools.partial(_KERNELS[reverse], wide_step), size // _WINDOW
    warm_up = min(size, max(size // 16, 64), 512) // _WINDOW

    def cross(count: Array, state: tuple[Any, PyTree]) -> tuple[Any, PyTree]:
        origin = _WINDOW * (windows - 1 - count if reverse else count)
        carry, outputs = kernel(state[0], window(rows, origin, _WINDOW))
        return carry, with_window(state[1], origin, outputs, axis)

    def sweep(state: tuple[Any, ...]) -> tuple[Any, ...]:
        sweeps, _, assumed, outputs = state
        skipped = jnp.where(sweeps == 0, jnp.int32(windows - warm_up), 0)
        ends, outputs = lax.fori_loop(skipped, jnp.int32(windows), cross, (assumed, outputs))
        arrived = handed_on(first, ends, reverse=reverse)
        agreed = (sweeps > 0) & for_whole_batch(each_block(agrees, assumed, arrived).all())
        return sweeps + 1, agreed, arrived, outputs

    shapes = jax.eval_shape(functools.partial(_over_window, reverse), wide_step, guesses, rows)[1]
    _, agreed, _, outputs = lax.while_loop(
        lambda state: ~state[1] & (state[0] < _MOST_SWEEPS),
        sweep,
        (jnp.int32(0), jnp.bool_(False), guesses, jax.tree.map(jnp.zeros_like, shapes)),
    )
    return outputs, agreed


Layout = Whole | Stretches
