"""Running a `Recursion` forwards in time."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

from dynax.numerics.algebra import take
from dynax.numerics.batches import batchable
from dynax.numerics.fusion import call_as_kernel, is_fusable
from dynax.numerics.recursion import (
    Carry,
    Position,
    Recursion,
    Span,
    Step,
    Steps,
    apply_step,
    full_step,
    plan_step,
    step_shapes,
)
from dynax.numerics.windows import (
    row,
    row_shapes,
    rows_that_fit,
    window,
    with_row,
    with_window,
)


def _apply_while_repeating(
    recursion: Recursion, plan: Any, steps: Steps, settled: Bool[Array, ""], *state: Any
) -> Any:
    def apply(state: Any) -> Any:
        _, t, fast, outputs = state
        fast, output = apply_step(recursion, plan, fast, row(steps.inputs, t), None)
        more = settled & (t + 1 < len(steps.repeats)) & take(steps.repeats, t + 1)
        return more, t + 1, fast, with_row(outputs, t, output)

    return lax.while_loop(lambda state: state[0], apply, (jnp.bool_(True), *state))[1:]


def advance(
    recursion: Recursion, steps: Steps, position: Position, outputs: PyTree
) -> tuple[Position, PyTree, Any, Bool[Array, ""]]:
    """Make one plan and apply it for as long as it holds.

    Returns the new position and outputs, the plan, and whether it had settled.
    """
    t, carry, watch = position
    inputs, repeats = row(steps, t)
    slow, plan = plan_step(recursion, carry.slow, inputs, None)
    watch, settled = watch.after(recursion, slow, repeats)
    fixed, state = (recursion, plan, steps, settled), (t, carry.fast, outputs)
    if is_fusable(plan_step, recursion, carry.slow, inputs, None):
        t, fast, outputs = _apply_while_repeating(*fixed, *state)
    else:
        t, fast, outputs = call_as_kernel(_apply_while_repeating, fixed, *state)
    return Position(t, Carry(slow, fast), watch), outputs, plan, settled


def shifted(position: Position, by: Step) -> Position:
    """The same position, with steps counted from elsewhere."""
    return position._replace(t=position.t + by)


def _cross_window(recursion: Recursion, steps: Steps, stop: Step, *state: Any) -> Any:
    return lax.while_loop(
        lambda state: state[0].t < stop, lambda state: advance(recursion, steps, *state)[:2], state
    )


def forward_on_cpu(
    recursion: Recursion, carry: Carry, steps: Steps, span: Span | None = None
) -> tuple[Carry, PyTree]:
    """`run_forward` as the CPU takes it, over all the steps or a `span` of them."""
    length = len(steps.repeats)
    _, output, fusable = step_shapes(recursion, carry, steps)
    size = min(length, rows_that_fit((row_shapes(steps), output), fusable, recursion.window_bytes))
    (start, stop, outputs), steps = Span.or_whole(span, output, steps)

    def cross(state: tuple[Position, PyTree]) -> tuple[Position, PyTree]:
        position, outputs = state
        origin = jnp.minimum(position.t, length - size)
        fixed = recursion, window(steps, origin, size), jnp.minimum(stop - origin, size)
        position, written = call_as_kernel(
            _cross_window, fixed, shifted(position, -origin), window(outputs, origin, size)
        )
        return shifted(position, origin), with_window(outputs, origin, written)

    state = Position.start(recursion, carry, start), outputs
    if size == length:
        position, outputs = cross(state)
    else:
        position, outputs = lax.while_loop(lambda state: state[0].t < stop, cross, state)
    return position.carry, outputs


def forward_in_full(recursion: Recursion, carry: Carry, steps: Steps) -> tuple[Carry, PyTree]:
    """`run_forward` as accelerators and autodiff take it."""

    def step(carry: Carry, inputs: Any) -> tuple[Carry, Any]:
        carry, (_, output) = full_step(recursion, carry, inputs)
        return carry, output

    return lax.scan(step, carry, steps.inputs)


_run = batchable(forward_in_full, forward_on_cpu)


def run_forward(recursion: Recursion, carry: Carry, steps: Steps) -> tuple[Carry, PyTree]:
    """The carry after the last step, and every step's output."""
    return _run(recursion, carry, steps)
