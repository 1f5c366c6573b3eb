"""Running one `Recursion` forwards and a second back over what it left.

On the CPU the forward pass writes to a short tape. It keeps a checkpoint wherever the
tape fills, and each stretch is recorded again just before the backward pass needs it.
The tape stays in cache, and memory is little more than the inputs and outputs.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree

from dynax.numerics.batches import batchable
from dynax.numerics.forward import advance, shifted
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
    blank_rows,
    row,
    row_shapes,
    rows_that_fit,
    window,
    with_row,
    with_window,
)


class RoundTrip(NamedTuple):
    """The last carry of each pass, and the backward pass's output at every step."""

    forward: Carry
    backward: Carry
    outputs: PyTree


class _Entry(NamedTuple):
    """A forward plan, the first step it served, and whether it equals the plan before."""

    plan: Any
    first_step: Int[Array, "*entries"]
    settled: Bool[Array, "*entries"]


class _Tape(NamedTuple):
    entries: _Entry
    outputs: PyTree


class _Return(NamedTuple):
    """The backward pass so far, and whether its next forward plan equals its last."""

    position: Position
    same_plan: Bool[Array, ""]
    outputs: PyTree


def _record(
    forward: Recursion, steps: Steps, stop: Step, start: Position, tape: _Tape
) -> tuple[Position, Step, _Tape]:
    """Fill the tape from `start`: the position reached, the number of entries, the tape."""

    def has_room(state: tuple[Position, Step, _Tape]) -> Array:
        return (state[0].t < stop) & (state[1] < len(tape.entries.settled))

    def step(state: tuple[Position, Step, _Tape]) -> tuple[Position, Step, _Tape]:
        before, count, tape = state
        after, outputs, plan, settled = advance(forward, steps, before, tape.outputs)
        entries = with_row(tape.entries, count, _Entry(plan, before.t, settled))
        return after, count + 1, _Tape(entries, outputs)

    return lax.while_loop(has_room, step, (start, jnp.int32(0), tape))


def _apply_down_to(backward: Recursion, plan: Any, given: PyTree, last: Step, *state: Any) -> Any:
    def apply(state: Any) -> Any:
        t, fast, outputs = state
        fast, output = apply_step(backward, plan, fast, *row(given, t))
        return t - 1, fast, with_row(outputs, t, output)

    return lax.while_loop(lambda state: state[0] >= last, apply, state)


def _replay(backward: Recursion, steps: Steps, tape: _Tape, count: Step, back: _Return) -> _Return:
    """Take the backward pass over the first `count` entries of the tape."""

    def step(state: tuple[Step, _Return]) -> tuple[Step, _Return]:
        index, ((t, carry, watch), same_plan, outputs) = state
        entry = row(tape.entries, index)
        planning = backward, carry.slow, row(steps.inputs, t), entry.plan
        slow, plan = plan_step(*planning)
        watch, settled = watch.after(backward, slow, same_plan)
        last = lax.select(settled, entry.first_step, t)
        fixed, moving = (
            (backward, plan, (steps.inputs, tape.outputs), last),
            (t, carry.fast, outputs),
        )
        if is_fusable(plan_step, *planning):
            t, fast, outputs = _apply_down_to(*fixed, *moving)
        else:
            t, fast, outputs = call_as_kernel(_apply_down_to, fixed, *moving)
        within = t >= entry.first_step
        back = _Return(Position(t, Carry(slow, fast), watch), within | entry.settled, outputs)
        return lax.select(within, index, index - 1), back

    return lax.while_loop(lambda state: state[0] >= 0, step, (count - 1, back))[1]


def _cross_stretch(
    forward: Recursion,
    backward: Recursion,
    steps: Steps,
    stop: Step,
    start: Position,
    tape: _Tape,
    back: _Return,
) -> tuple[Position, _Tape, _Return]:
    """Record a stretch, and replay it if the backward pass has come to its end."""
    end, count, tape = _record(forward, steps, stop, start, tape)
    count = jnp.where(end.t == back.position.t + 1, count, 0)
    return end, tape, _replay(backward, steps, tape, count, back)


def round_trip_on_cpu(
    forward: Recursion,
    first: Carry,
    backward: Recursion,
    last: Carry,
    steps: Steps,
    span: Span | None = None,
) -> RoundTrip:
    """`run_round_trip` as the CPU takes it, over all the steps or a `span` that is not empty."""
    length = len(steps.repeats)
    plan, recorded, fusable = step_shapes(forward, first, steps)
    _, output, fusable_back = step_shapes(backward, last, steps, (plan, recorded))
    fusable &= fusable_back
    size = min(
        length, rows_that_fit((row_shapes(steps), recorded, output), fusable, forward.window_bytes)
    )
    capacity = min(size, rows_that_fit(plan, fusable, forward.window_bytes))
    (begin, stop, outputs), steps = Span.or_whole(span, output, steps)

    def cross(start: Position, tape: _Tape, back: _Return) -> tuple[Position, _Tape, _Return]:
        origin = jnp.minimum(start.t, length - size)
        fixed = forward, backward, window(steps, origin, size), jnp.minimum(stop - origin, size)
        local = _Return(
            shifted(back.position, -origin), back.same_plan, window(back.outputs, origin, size)
        )
        end, tape, local = call_as_kernel(
            _cross_stretch, fixed, shifted(start, -origin), tape, local
        )
        outputs = with_window(back.outputs, origin, local.outputs)
        return (
            shifted(end, origin),
            tape,
            _Return(shifted(local.position, origin), local.same_plan, outputs),
        )

    start = Position.start(forward, first, begin)
    entries = blank_rows(_Entry(plan, start.t, jnp.bool_(False)), capacity)
    tape = _Tape(entries, blank_rows(recorded, size))
    back = _Return(Position.start(backward, last, stop - 1), jnp.bool_(False), outputs)
    if capacity == length:
        end, _, back = cross(start, tape, back)
        return RoundTrip(end.carry, back.position.carry, back.outputs)

    # One loop serves the way out and the way back, so the passes compile only once.
    def visit(state: Any) -> Any:
        stretch, checkpoints, final, tape, back = state
        end, tape, back = cross(row(checkpoints, stretch), tape, back)
        final = jax.tree.map(lambda a, b: jnp.where(end.t == stop, a, b), end.carry, final)
        following = jnp.where(back.position.t < end.t - 1, stretch - 1, stretch + 1)
        return following, with_row(checkpoints, stretch + 1, end), final, tape, back

    checkpoints = blank_rows(start, math.ceil(length / capacity) + 1)
    state = jnp.int32(0), with_row(checkpoints, jnp.int32(0), start), first, tape, back
    _, _, final, _, back = lax.while_loop(lambda state: state[0] >= 0, visit, state)
    return RoundTrip(final, back.position.carry, back.outputs)


def round_trip_in_full(
    forward: Recursion, first: Carry, backward: Recursion, last: Carry, steps: Steps
) -> RoundTrip:
    """`run_round_trip` as accelerators and autodiff take it."""
    final, earlier = lax.scan(lambda carry, x: full_step(forward, carry, x), first, steps.inputs)

    def step(carry: Carry, given: tuple[Any, Any]) -> tuple[Carry, Any]:
        carry, (_, output) = full_step(backward, carry, *given)
        return carry, output

    return RoundTrip(final, *lax.scan(step, last, (steps.inputs, earlier), reverse=True))


_run = batchable(round_trip_in_full, round_trip_on_cpu)


def run_round_trip(
    forward: Recursion, first: Carry, backward: Recursion, last: Carry, steps: Steps
) -> RoundTrip:
    """Run `forward` from `first`, then `backward` from `last` over its plans and outputs."""
    return _run(forward, first, backward, last, steps)
