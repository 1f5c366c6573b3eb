"""Running a pass in the fastest layout in which it is sure of its result."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

from dynax.inference.discrete.trellis import Trellis
from dynax.numerics.algebra import SMALL
from dynax.numerics.chunking import for_whole_batch
from dynax.numerics.dispatch import by_platform, one_at_a_time
from dynax.numerics.layouts import Whole
from dynax.numerics.members import over_members
from dynax.numerics.stretches import SHORTEST, WINDOW, Layout, Stretches

_FEW_STATES, _FEW_SERIES = 64, 8

Outcome = tuple[Bool[Array, ""], Any]
"""Whether a pass is sure of its result, and that result."""

Attempt = Callable[[Layout, Trellis], Outcome]


def _step_by_step(attempt: Attempt, in_lanes: bool, trellis: Trellis) -> Outcome:
    """The attempt on the `Whole` series. A batch's tables stay in lanes between the passes."""
    alone = functools.partial(attempt, Whole(trellis.steps))
    windows = math.ceil(trellis.steps / (WINDOW if len(trellis.first) <= SMALL else 1))
    layout = Whole(trellis.steps, math.ceil(trellis.steps / windows))
    abreast = over_members(lambda *parts: attempt(layout, eqx.combine(*parts)))

    def together(_: Any, size: int, batched: PyTree, many: Trellis) -> Outcome:
        return abreast(*reversed(eqx.partition(many, batched[0])))

    def on_cpu(function: Any, size: int, batched: PyTree, many: Trellis) -> Outcome:
        # Only a matrix that the series share makes their steps one matrix product.
        shared = not (trellis.is_dense and any(jax.tree.leaves(batched[0].moves)))
        gains = in_lanes and (shared or len(trellis.first) <= SMALL)
        rule = together if gains and size >= _FEW_SERIES else one_at_a_time
        return rule(function, size, batched, many)

    return by_platform(alone, alone, together, on_cpu)(trellis)


def _unless_sure(
    outcome: Outcome, again: Callable[[Trellis], Outcome], trellis: Trellis
) -> Outcome:
    """A loop of at most one round, as a `cond` would copy the result that it keeps."""

    # Results are flat, or XLA would store them in the order that suits the rare try.
    def once(state: tuple[Array, Outcome]) -> tuple[Array, Outcome]:
        # Work that did not depend on the state could be lifted out of the loop.
        found = again(lax.optimization_barrier((trellis, state[0]))[0])
        return jnp.bool_(False), jax.tree.map(jnp.ravel, found)

    start = ~for_whole_batch(outcome[0]), jax.tree.map(jnp.ravel, outcome)
    flat = lax.while_loop(lambda state: state[0], once, start)[1]
    return jax.tree.map(lambda x, like: x.reshape(jnp.shape(like)), flat, outcome)


def best_try(trellis: Trellis, attempt: Attempt, in_lanes: bool = True) -> Outcome:
    """The outcome in the fastest layout that is sure, or else in the `Whole`. No derivatives."""
    # A large structured step is a vector operation already, and is slow to forget.
    in_lanes &= len(trellis.first) <= _FEW_STATES or trellis.is_dense
    in_turn = functools.partial(_step_by_step, attempt, in_lanes)
    if not in_lanes or trellis.steps < SHORTEST:
        return in_turn(trellis)
    outcome = attempt(Stretches.of(trellis.steps, len(trellis.first)), trellis)
    return _unless_sure(outcome, in_turn, trellis)


def in_layouts(trellis: Trellis, attempt: Attempt, last_resort: Callable[[Trellis], Any]) -> Any:
    """The result of `attempt` if it is sure, or else of `last_resort`. No derivatives.

    One doubtful series sends its whole batch to the last resort, which must be right for any.
    """
    outcome = best_try(trellis, attempt)
    return _unless_sure(outcome, lambda own: (jnp.bool_(True), last_resort(own)), trellis)[1]
