"""Sharing the steps of a series between the square-root passes and those in covariances."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

from dynax.inference.gaussian.filtering import FilterPass
from dynax.inference.gaussian.shortcut.backward import twin
from dynax.inference.gaussian.shortcut.forward import (
    CovarianceFilter,
    Prediction,
    is_well_conditioned,
    most_cancellation,
)
from dynax.inference.gaussian.shortcut.many_sensors import InformationFilter
from dynax.inference.gaussian.spread import Spread
from dynax.numerics.algebra import SMALL, diagonal, dot, epsilon, gram
from dynax.numerics.batches import Members, batchable
from dynax.numerics.cholesky import cholesky
from dynax.numerics.forward import forward_in_full, forward_on_cpu
from dynax.numerics.lanes import is_lanes, member_shapes
from dynax.numerics.recursion import Carry, Recursion, Span, Step, Steps, step_shapes
from dynax.numerics.round_trip import RoundTrip, round_trip_in_full, round_trip_on_cpu
from dynax.numerics.windows import blank_rows, row, row_shapes

Sound = Bool[Array, ""]

_LEAST_WORK = 2**16
"""With T n^3 below this, or very few states, too little is saved to compile a second pass."""


def _gains_in_lanes(root: Any) -> bool:
    """Not if the members share it, nor in float32, where one of so many would fail a check."""
    return is_lanes(root) and epsilon(root.values) < float(jnp.finfo(jnp.float32).eps)


def _quick_filter(forward: Recursion, first: Carry, steps: Steps, both_ways: bool) -> Any:
    """None where the work is small, or much of it is the diffuse start."""
    careful, width = members = Members.of(forward)
    if type(careful) is not FilterPass:
        return None
    if width and (both_ways or not _gains_in_lanes(first.slow.root)):
        return None
    constants, rows = member_shapes((careful.constants, row_shapes(steps.inputs)))
    now, length = constants | rows, len(steps.repeats)
    (m, n), flat = now["H"].shape, first.slow.flat
    work = length * n**2 * max(m, n) * (width or 1)
    if work < _LEAST_WORK or (flat is not None and (work < 16 * _LEAST_WORK or length < 4 * n)):
        return None
    if now["R"].ndim == 1 and m > max(SMALL, 2 * n):
        return None if both_ways or width else InformationFilter.like(careful)
    return None if n < (6 if both_ways else 3) else members.as_one(CovarianceFilter.like)


def _is_ready(quick: CovarianceFilter, spread: Spread, steps: Steps, t: Step) -> Sound:
    """Whether a prediction seems to have forgotten any flat or huge prior."""
    now, cov = quick.constants | row(steps.inputs, t), gram(spread.root)
    variances, most = diagonal(cov), most_cancellation(cov)
    Q, R = (diagonal(x) if x.ndim == 2 else x for x in (now["Q"], now["R"]))
    ready = is_well_conditioned(cov) & jnp.all(dot(now["H"] ** 2, variances) < most * R)
    ready &= (t > 0) | jnp.all(variances < most * Q)
    if "noise_root" in steps.inputs:
        ready &= jnp.all(lax.is_finite(steps.inputs["noise_root"]))
    return ready if spread.flat is None else ready & jnp.all(spread.flat == 0)


class _Search(NamedTuple):
    """The careful filter's `carry` at step `start`, from which it is to run up to `stop`."""

    start: Step
    stop: Step
    carry: Carry

    def onwards(self, carry: Carry, length: int) -> _Search:
        """Twice as far, or to the end once that is more than a small part of the series."""
        n = member_shapes(carry.slow.root).shape[0]
        stop = jnp.maximum(2 * self.stop, min(n, 8))
        far = stop > min(max(2 * n, length // 8), length // 2)
        return _Search(self.stop, jnp.where(far, length, stop), carry)


def _either(condition: Sound, this: PyTree, that: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), this, that)


def _quick_start(members: Members, careful: Carry) -> Carry:
    return Carry(members.each(lambda x: Prediction.of(gram(x)), careful.slow.root), careful.fast)


def _as_careful(members: Members, quick: Carry, like: Carry) -> tuple[Carry, Sound]:
    root = members.each(lambda cov: cholesky(cov)[0], quick.slow.cov)
    sound = members.all(lambda last: last.sound & is_well_conditioned(last.cov), quick.slow)
    return Carry(like.slow._replace(root=root), quick.fast), sound


def _forward(forward: FilterPass, first: Carry, steps: Steps) -> tuple[Carry, PyTree]:
    if (quick := _quick_filter(forward, first, steps, both_ways=False)) is None:
        return forward_on_cpu(forward, first, steps)
    members, length = Members.of(quick), len(steps.repeats)
    end = jnp.int32(length)

    def attempt(state: tuple[_Search, PyTree]) -> tuple[_Search, PyTree]:
        search, outputs = state
        start, stop, carry = search
        carry, outputs = forward_on_cpu(forward, carry, steps, Span(start, stop, outputs))
        ready = (stop < end) & members.all(_is_ready, members.recursion, carry.slow, steps, stop)
        span = Span(jnp.where(ready, stop, end), end, outputs)
        final, outputs = forward_on_cpu(quick, _quick_start(members, carry), steps, span)
        final, sound = _as_careful(members, final, carry)
        after_trying = _either(sound, _Search(end, end, final), _Search(stop, end, carry))
        return _either(ready, after_trying, search.onwards(carry, length)), outputs

    blank = blank_rows(step_shapes(forward, first, steps)[1], length)
    state = _Search(jnp.int32(0), jnp.int32(0), first), blank
    search, outputs = lax.while_loop(lambda state: state[0].start < end, attempt, state)
    return search.carry, outputs


class _Stage(NamedTuple):
    """The careful passes' next trip, the `head`, and what the steps after it have given."""

    head: _Search
    tail: RoundTrip
    is_last: Bool[Array, ""]


def _round_trip(
    forward: FilterPass, first: Carry, backward: Recursion, last: Carry, steps: Steps
) -> RoundTrip:
    """Careful trips search for a step that is ready, and a quick trip takes the tail from there.

    The last careful trip goes from the start to that step, or to the end if the tail was not
    sound. All careful trips are turns of one loop, so that they compile once.
    """
    quick = _quick_filter(forward, first, steps, both_ways=True)
    if quick is None or type(backward) not in twin.registry:
        return round_trip_on_cpu(forward, first, backward, last, steps)
    members, length = Members.of(quick), len(steps.repeats)
    end, zero = jnp.int32(length), jnp.int32(0)
    other = twin(backward, last, forward, first.slow.root)

    def careful_trip(head: _Search, tail: RoundTrip) -> RoundTrip:
        span = Span(head.start, head.stop, tail.outputs)
        return round_trip_on_cpu(forward, head.carry, backward, tail.backward, steps, span)

    def quick_trip(start: Step, before: RoundTrip) -> tuple[RoundTrip, Sound]:
        passes = quick, _quick_start(members, before.forward), other.backward, other.last
        trip = round_trip_on_cpu(*passes, steps, Span(start, end, before.outputs))
        final, sound = _as_careful(members, trip.forward, before.forward)
        later, sound_too = other.hand_back(trip.backward, before.forward.slow.root)
        return RoundTrip(final, later, trip.outputs), sound & sound_too

    def turn(stage: _Stage) -> _Stage:
        head, tail, is_last = stage
        idle = tail._replace(forward=head.carry)
        trip = lax.cond(head.start < head.stop, careful_trip, lambda *_: idle, head, tail)
        ready = ~is_last & _is_ready(quick, trip.forward.slow, steps, head.stop)
        found, sound = lax.cond(ready, quick_trip, lambda *_: (trip, ready), head.stop, trip)

        onwards = head.onwards(trip.forward, length)
        is_decided = ready | (onwards.stop == end)
        from_start = _Search(zero, jnp.where(sound, head.stop, end), first)
        following = _either(is_decided, from_start, onwards)
        following = following._replace(start=jnp.where(is_last, end, following.start))
        final = _either(is_last & (head.stop < end), tail.forward, found.forward)
        later = _either(is_last | sound, found.backward, last)
        return _Stage(following, RoundTrip(final, later, found.outputs), is_decided)

    earlier = step_shapes(forward, first, steps)[:2]
    blank = blank_rows(step_shapes(backward, last, steps, earlier)[1], length)
    stage = _Stage(_Search(zero, zero, first), RoundTrip(first, last, blank), jnp.bool_(False))
    return lax.while_loop(lambda stage: stage.head.start < end, turn, stage).tail


run_forward: Callable[..., Any] = batchable(forward_in_full, _forward)
run_round_trip: Callable[..., Any] = batchable(round_trip_in_full, _round_trip)
