"""Sharing the steps of a series between the square-root passes and those in covariances."""

import functools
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
from dynax.numerics.algebra import SMALL, diagonal, dot, gram
from dynax.numerics.batches import batchable
from dynax.numerics.cholesky import cholesky
from dynax.numerics.forward import forward_in_full, forward_on_cpu
from dynax.numerics.recursion import Carry, Recursion, Span, Step, Steps, step_shapes
from dynax.numerics.round_trip import RoundTrip, round_trip_in_full, round_trip_on_cpu
from dynax.numerics.windows import blank_rows, row

Sound = Bool[Array, ""]

_LEAST_WORK = 2**16
"""With T n^3 below this, or very few states, too little is saved to compile a second pass."""


def _quick_filter(
    forward: Recursion, first: Carry, steps: Steps, both_ways: bool
) -> CovarianceFilter | None:
    """None in lanes, or where the work is small or much of it is the diffuse start."""
    if type(forward) is not FilterPass:
        return None
    now, length = forward.constants | jax.eval_shape(row, steps.inputs, 0), len(steps.repeats)
    (m, n), flat = now["H"].shape, first.slow.flat
    work = length * n**2 * max(m, n)
    if work < _LEAST_WORK or (flat is not None and (work < 16 * _LEAST_WORK or length < 4 * n)):
        return None
    if now["R"].ndim == 1 and m > max(SMALL, 2 * n):
        return None if both_ways else InformationFilter.like(forward)
    return None if n < (6 if both_ways else 3) else CovarianceFilter.like(forward)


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
    rest: Any

    def onwards(self, carry: Carry, rest: Any, length: int) -> "_Search":
        """Twice as far, or to the end once that is more than a small part of the series."""
        n = len(carry.slow.root)
        stop = jnp.maximum(2 * self.stop, min(n, 8))
        far = stop > min(max(2 * n, length // 8), length // 2)
        return _Search(self.stop, jnp.where(far, length, stop), carry, rest)


def _either(condition: Sound, this: PyTree, that: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), this, that)


def _quick_start(careful: Carry) -> Carry:
    return Carry(Prediction.of(gram(careful.slow.root)), careful.fast)


def _as_careful(quick: Carry, like: Carry) -> tuple[Carry, Sound]:
    root = cholesky(quick.slow.cov)[0]
    sound = quick.slow.sound & is_well_conditioned(quick.slow.cov)
    return Carry(like.slow._replace(root=root), quick.fast), sound


def _forward(forward: FilterPass, first: Carry, steps: Steps) -> tuple[Carry, PyTree]:
    if (quick := _quick_filter(forward, first, steps, both_ways=False)) is None:
        return forward_on_cpu(forward, first, steps)
    length = len(steps.repeats)
    end = jnp.int32(length)

    def attempt(search: _Search) -> _Search:
        start, stop, carry, outputs = search
        carry, outputs = forward_on_cpu(forward, carry, steps, Span(start, stop, outputs))
        ready = (stop < end) & _is_ready(quick, carry.slow, steps, stop)
        span = Span(jnp.where(ready, stop, end), end, outputs)
        final, outputs = forward_on_cpu(quick, _quick_start(carry), steps, span)
        final, sound = _as_careful(final, carry)
        onwards = search.onwards(carry, None, length)
        onwards = onwards._replace(stop=jnp.where(ready, end, onwards.stop))
        done = _Search(end, end, final, None)
        return _either(ready & sound, done, onwards)._replace(rest=outputs)

    blank = blank_rows(step_shapes(forward, first, steps)[1], length)
    search = _Search(jnp.int32(0), jnp.int32(0), first, blank)
    search = lax.while_loop(lambda search: search.start < end, attempt, search)
    return search.carry, search.rest


def _round_trip(
    forward: FilterPass, first: Carry, backward: Recursion, last: Carry, steps: Steps
) -> RoundTrip:
    quick = _quick_filter(forward, first, steps, both_ways=True)
    if quick is None or type(backward) not in twin.registry:
        return round_trip_on_cpu(forward, first, backward, last, steps)
    length = len(steps.repeats)
    end, zero = jnp.int32(length), jnp.int32(0)
    other = twin(backward, last, forward, first.slow.root)

    # The search, and the last trip over the start of the series, share one compiled loop.
    def attempt(state: tuple[_Search, Sound]) -> tuple[_Search, Sound]:
        search, is_last = state
        start, stop, carry, (final, later, outputs) = search
        head_trip = functools.partial(round_trip_on_cpu, forward, carry, backward, later, steps)
        idle = RoundTrip(carry, later, outputs)
        span = Span(start, stop, outputs)
        carry, earliest, outputs = lax.cond(start < stop, head_trip, lambda _: idle, span)

        def tail() -> tuple[RoundTrip, Sound]:
            passes = quick, _quick_start(carry), other.backward, other.last
            trip = round_trip_on_cpu(*passes, steps, Span(stop, end, outputs))
            final, sound = _as_careful(trip.forward, carry)
            later, sound_too = other.hand_back(trip.backward, carry.slow.root)
            return RoundTrip(final, later, trip.outputs), sound & sound_too

        ready = ~is_last & _is_ready(quick, carry.slow, steps, stop)
        found, sound = lax.cond(ready, tail, lambda: (RoundTrip(carry, last, outputs), ready))
        onwards = search.onwards(carry, (carry, last), length)
        whole = _Search(zero, end, first, (carry, last))
        head = _Search(zero, stop, first, (found.forward, found.backward))
        done = _Search(end, end, first, (_either(stop == end, carry, final), earliest))
        found_all = ready | (onwards.stop == end)
        after = _either(is_last, done, _either(found_all, _either(sound, head, whole), onwards))
        return after._replace(rest=(*after.rest, found.outputs)), found_all

    earlier = step_shapes(forward, first, steps)[:2]
    blank = blank_rows(step_shapes(backward, last, steps, earlier)[1], length)
    state = _Search(zero, zero, first, (first, last, blank)), jnp.bool_(False)
    return RoundTrip(*lax.while_loop(lambda state: state[0].start < end, attempt, state)[0].rest)


run_forward: Callable[..., Any] = batchable(forward_in_full, _forward)
run_round_trip: Callable[..., Any] = batchable(round_trip_in_full, _round_trip)
