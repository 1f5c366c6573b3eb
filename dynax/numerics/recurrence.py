"""The diagonal linear recurrence `state_t = (1 + change_t) * state_{t-1} + drive_t`.

The factor is given by its distance from 1, because float32 rounds a slow decay such as
1 - 1e-8 to none at all. Two steps in a row are again a step of this form, so an
accelerator finds all states by an associative scan, in time logarithmic in the length.
The CPU has no cores to spare for that, and is fastest going step by step.
"""

from collections.abc import Callable

import jax
from jax import lax
from jaxtyping import Array, Inexact, PyTree

State = Inexact[Array, "*state"]
Terms = Callable[[PyTree], tuple[State, State]]
Read = Callable[[PyTree, State], Array]


def advance(state: State, change: State, drive: State) -> State:
    """One step. The small terms meet first, so that neither is lost beside the state."""
    return state + (change * state + drive)


def _length(rows: PyTree) -> int:
    return len(jax.tree.leaves(rows)[0])


def _all_at_once(terms: Terms, read: Read, start: State, rows: PyTree) -> tuple[State, Array]:
    def join(first: tuple[State, State], then: tuple[State, State]) -> tuple[State, State]:
        return advance(first[0], then[0], then[0]), advance(first[1], *then)

    states = advance(start[None], *lax.associative_scan(join, jax.vmap(terms)(rows)))
    return states[-1], jax.vmap(read)(rows, states)


def _step_by_step(terms: Terms, read: Read, start: State, rows: PyTree) -> tuple[State, Array]:
    def step(state: State, row: PyTree) -> tuple[State, Array]:
        state = advance(state, *terms(row))
        return state, read(row, state)

    return lax.scan(jax.checkpoint(step, prevent_cse=False), start, rows)


def linear_recurrence(terms: Terms, read: Read, start: State, rows: PyTree) -> tuple[State, Array]:
    """The last state, and `read(row, state)` after each step; `terms(row)` is change and drive.

    The leaves of `rows` lead with time, and have at least one row.
    """
    return lax.platform_dependent(
        start,
        rows,
        cpu=lambda *given: _step_by_step(terms, read, *given),
        default=jax.checkpoint(lambda *given: _all_at_once(terms, read, *given)),
    )
