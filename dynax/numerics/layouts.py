"""How a pass over one series is laid out: `Whole`, or as `Stretches` that run side by side.

A pass `split`s its rows into the layout, where past the end masks are false and all else
repeats. A forward pass leaves its tables in the layout, for a backward pass to read.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from dynax.numerics.algebra import sweep
from dynax.numerics.chunking import cut, joined
from dynax.numerics.scan import scan_values
from dynax.numerics.summation import RunningSum
from dynax.numerics.windows import row_shapes

_CHUNK = 2048
"""The most steps whose terms a backward pass sums plainly, or holds at once."""

Step = Callable[[Any, Any], tuple[Any, tuple[PyTree, PyTree]]]
"""`step(carry, row)` gives the next carry, and the step's output and term."""

Agrees = Callable[[Any, Any], Bool[Array, ""]]
"""`agrees(assumed, arrived)`: whether a carry of the last run was near enough this run's."""

Summed = Callable[[PyTree], PyTree]
"""What stands for the sum of many steps' terms, given a row for each, in any order."""


class Swept(NamedTuple):
    """What a pass finds."""

    last: Any
    outputs: PyTree
    total: PyTree
    """The sum of the terms."""
    agreed: Bool[Array, ""]
    """Whether it is the one sequential pass."""


def blank_term(step: Step, carry: Any, rows: PyTree) -> PyTree:
    """Zeros, shaped like a step's term."""
    _, (_, term) = jax.eval_shape(lambda *given: step(*given), carry, row_shapes(rows))
    return jax.tree.map(jnp.zeros_like, term)


def _add(total: PyTree, term: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, total, term)


def summing(step: Step, add: Callable[[Any, PyTree], Any] = _add) -> Callable[[Any, Any], Any]:
    """A plain step that carries the sum of the terms too."""

    def with_total(state: tuple[Any, Any], row: PyTree) -> tuple[Any, PyTree]:
        carry, (output, term) = step(state[0], row)
        return (carry, add(state[1], term)), output

    return with_total


def stacking(step: Step) -> Step:
    """The step with its term among its outputs."""

    def without_term(carry: Any, row: PyTree) -> tuple[Any, tuple[PyTree, None]]:
        carry, both = step(carry, row)
        return carry, (both, None)

    return without_term


class Whole(NamedTuple):
    """A series of `length` steps, taken one by one."""

    length: int
    window: int | None = None
    """Given if the caller runs the pass for many series side by side: the steps in a kernel."""

    def _scan(self, step: Any, carry: Any, rows: PyTree, reverse: bool = False) -> tuple[Any, Any]:
        if self.window is None:
            return scan_values(step, carry, rows, reverse=reverse)
        windows = cut(rows, len(jax.tree.leaves(rows)[0]) // self.window, self.window)
        over_window = functools.partial(sweep, step, reverse=reverse)
        carry, outputs = sweep(over_window, carry, windows, reverse=reverse)
        return carry, joined(outputs)

    def _in_chunks(self, rows: PyTree) -> PyTree:
        count, unit = math.ceil(self.length / _CHUNK), self.window or 1
        return cut(rows, count, unit * math.ceil(self.length / (count * unit)))

    def split(self, rows: PyTree) -> PyTree:
        """The rows in this layout."""
        return joined(self._in_chunks(rows))

    def join(self, rows: PyTree) -> PyTree:
        """The rows in order of time."""
        return jax.tree.map(lambda x: x[: self.length], rows)

    def scan(self, step: Step, first: Any, rows: PyTree, agrees: Agrees) -> Swept:
        """The pass from the first row to the last."""
        start = first, RunningSum.zeros_like(blank_term(step, first, rows))
        (last, total), outputs = self._scan(summing(step, RunningSum.add), start, rows)
        return Swept(last, outputs, total.value, jnp.bool_(True))

    def scan_back(
        self, step: Step, last: Any, rows: PyTree, agrees: Agrees, summed: Summed | None = None
    ) -> Swept:
        """The pass from the last row to the first, whose outputs come in order of time."""
        step = stacking(step) if summed else step
        blank = blank_term(step, last, rows)

        @jax.jit
        def over_chunk(carry: Any, chunk: PyTree) -> tuple[Any, PyTree, PyTree]:
            (carry, total), found = self._scan(summing(step), (carry, blank), chunk, reverse=True)
            return (carry, found[0], summed(found[1])) if summed else (carry, found, total)

        def cross(state: tuple[Any, RunningSum], chunk: PyTree) -> tuple[Any, PyTree]:
            carry, outputs, total = over_chunk(state[0], chunk)
            return (carry, state[1].add(total)), outputs

        chunks = self._in_chunks(rows)
        start = last, RunningSum.zeros_like(over_chunk.eval_shape(last, row_shapes(chunks))[2])
        (last, total), outputs = sweep(cross, start, chunks, reverse=True)
        return Swept(last, joined(outputs, self.length), total.value, jnp.bool_(True))
