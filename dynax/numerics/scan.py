"""`lax.scan` for any step, at the speed of the tuned drivers where the step allows it."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree

from dynax.numerics.derivatives import with_derivatives_of
from dynax.numerics.forward import run_forward
from dynax.numerics.fusion import qualifies
from dynax.numerics.programs import Program, streamlined
from dynax.numerics.recursion import Carry, Steps
from dynax.numerics.round_trip import run_round_trip
from dynax.numerics.summation import RunningSum
from dynax.numerics.unplanned import Unplanned
from dynax.numerics.windows import row_shapes

Step = Callable[[Any, Any], tuple[Any, Any]]


def _steps(rows: PyTree) -> Steps:
    return Steps(rows, jnp.ones(len(jax.tree.leaves(rows)[0]), bool))


def _flipped(rows: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[::-1], rows)


def scan_values(
    step: Step, carry: PyTree, rows: PyTree, *, reverse: bool = False
) -> tuple[Any, Any]:
    """`lax.scan`, for use where no derivative will be taken."""
    if reverse:
        last, outputs = scan_values(step, carry, _flipped(rows))
        return last, _flipped(outputs)
    lean = streamlined(lambda carry, row, _: step(carry, row), carry, row_shapes(rows), None)
    if not qualifies(lean.jaxpr):
        return plain_scan(lean, carry, rows)
    last, outputs = run_forward(Unplanned(lean), Carry(None, carry), _steps(rows))
    return last.fast, outputs


def plain_scan(step: Step, carry: PyTree, rows: PyTree) -> tuple[Any, Any]:
    """`lax.scan`, of a step that need not be hashable."""
    return lax.scan(lambda carry, row: step(carry, row), carry, rows)


_scan = with_derivatives_of(plain_scan, scan_values)


def fused_scan(
    step: Step, carry: PyTree, rows: PyTree, *, reverse: bool = False
) -> tuple[Any, Any]:
    """`lax.scan`. Its derivatives are those of the plain loop."""
    if reverse:
        last, outputs = fused_scan(step, carry, _flipped(rows))
        return last, _flipped(outputs)
    return _scan(Program.of(step, carry, row_shapes(rows)), carry, rows)


def scan_gradient(
    step: Program, carry: PyTree, rows: PyTree, wanted: PyTree
) -> tuple[PyTree, PyTree]:
    """The last carry, and the gradient of the sum of the steps' scalar outputs.

    `wanted` marks the leaves of `(step, carry, rows)` to differentiate in. Only the carries
    are kept, and each step is run again as the gradient passes back through it.
    """
    step_mask, _, row_mask = wanted
    moving, held = eqx.partition(step, step_mask)

    def forward(carry: PyTree, row: PyTree, _: None) -> tuple[PyTree, PyTree]:
        return step(carry, row)[0], carry

    def backward(later: tuple[PyTree, RunningSum], row: PyTree, before: PyTree) -> Any:
        def smooth_part(moving: PyTree, floats: PyTree, moving_row: PyTree) -> Any:
            given = eqx.combine(floats, before), eqx.combine(moving_row, row)
            after, term = eqx.combine(moving, held)(*given)
            return eqx.filter(after, eqx.is_inexact_array), term

        given = moving, eqx.filter(before, eqx.is_inexact_array), eqx.filter(row, row_mask)
        (_, term), pull = jax.vjp(smooth_part, *given)
        in_step, in_carry, in_row = pull((later[0], jnp.ones_like(term)))
        return (in_carry, later[1].add(in_step)), in_row

    zeros = jax.tree.map(jnp.zeros_like, eqx.filter(carry, eqx.is_inexact_array))
    end, row = (zeros, RunningSum.zeros_like(moving)), row_shapes(rows)
    out, back = streamlined(forward, carry, row, None), streamlined(backward, end, row, carry)
    if qualifies((out.jaxpr, back.jaxpr)):
        passes = Unplanned(out), Carry(None, carry), Unplanned(back), Carry(None, end)
        trip = run_round_trip(*passes, _steps(rows))
        last, (in_carry, in_step), in_rows = trip.forward.fast, trip.backward.fast, trip.outputs
    else:
        last, carries = plain_scan(out, carry, rows)
        (in_carry, in_step), in_rows = lax.scan(
            lambda later, given: back(later, *given), end, (rows, carries), reverse=True
        )
    return last, (in_step.value, eqx.filter(in_carry, wanted[1]), in_rows)
