"""The diagonal linear recurrence `state_t = (1 + change_t) * state_{t-1} + drive_t`.

The factor is given by its distance from 1, because float32 rounds a slow decay such as
1 - 1e-8 to none at all. Two steps in a row are again a step of this form, so an
accelerator finds all states by an associative scan, in time logarithmic in the length.
The CPU has no cores to spare for that, and is fastest going step by step.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact, PyTree

State = Inexact[Array, "*state"]
Terms = Callable[[PyTree], tuple[State, State]]
Read = Callable[[PyTree, State], Array]

SERIES_RADIUS = 0.25

_BLOCK = 32
"""The CPU keeps one state in this many for the gradient, and finds the rest again in cache."""


def advance(state: State, change: State, drive: State) -> State:
    """One step. The small terms meet first, so that neither is lost beside the state."""
    return state + (change * state + drive)


def exprel(z: Inexact[Array, "..."]) -> Inexact[Array, "..."]:
    """`(exp(z) - 1) / z` by its series, which is exact to rounding up to `SERIES_RADIUS`."""
    series = jnp.ones_like(z)
    for order in range(12 if jnp.finfo(z.dtype).bits == 64 else 7, 1, -1):
        series = 1 + z * (1 / order) * series
    return series


@jax.custom_jvp
def decay_change(log_decay: Float[Array, "..."]) -> Float[Array, "..."]:
    """`expm1` of a number that is not positive. XLA's own costs the CPU two exponentials."""
    small = jnp.maximum(log_decay, -SERIES_RADIUS)
    return jnp.where(log_decay > -SERIES_RADIUS, small * exprel(small), jnp.exp(log_decay) - 1)


decay_change.defjvps(lambda tangent, change, _: (1 + change) * tangent)


def _all_at_once(terms: Terms, read: Read, start: State, rows: PyTree) -> tuple[State, Array]:
    def join(first: tuple[State, State], then: tuple[State, State]) -> tuple[State, State]:
        return advance(first[0], then[0], then[0]), advance(first[1], *then)

    states = advance(start[None], *lax.associative_scan(join, jax.vmap(terms)(rows)))
    return states[-1], jax.vmap(read)(rows, states)


def _step_by_step(terms: Terms, read: Read, start: State, rows: PyTree) -> tuple[State, Array]:
    def step(state: State, row: PyTree) -> tuple[State, Array]:
        state = advance(state, *terms(row))
        return state, read(row, state)

    def block(state: State, rows: PyTree) -> tuple[State, Array]:
        return lax.scan(step, state, rows)

    count = len(jax.tree.leaves(rows)[0]) // _BLOCK
    if count < 2:
        return block(start, rows)
    whole = count * _BLOCK
    blocks = jax.tree.map(lambda x: x[:whole].reshape(count, _BLOCK, *x.shape[1:]), rows)
    state, outputs = lax.scan(jax.checkpoint(block, prevent_cse=False), start, blocks)
    state, rest = block(state, jax.tree.map(lambda x: x[whole:], rows))
    return state, jnp.concatenate([outputs.reshape(whole, *outputs.shape[2:]), rest])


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
