"""The diagonal linear recurrence `state_t = (1 + change_t) * state_{t-1} + drive_t`.

The factor is given by its distance from 1, because float32 rounds a slow decay such as
1 - 1e-8 to none at all. Two steps in a row are again a step of this form, so an
accelerator finds all states by an associative scan, in time logarithmic in the length.
The CPU has no cores to spare for that, and is fastest going step by step.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact, PyTree

from dynax.numerics.derivatives import differentiated_as, with_derivatives_of
from dynax.numerics.programs import Program, streamlined
from dynax.numerics.windows import row_shapes

State = Inexact[Array, "*state"]
States = Inexact[Array, "T *state"]
Terms = Callable[[PyTree], tuple[State, State]]
Read = Callable[[PyTree, State], Array]

SERIES_RADIUS = 0.25

_BLOCK = 8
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


def _associative(start: State, changes: States, drives: States) -> States:
    def join(first: tuple[States, States], then: tuple[States, States]) -> tuple[States, States]:
        return advance(first[0], then[0], then[0]), advance(first[1], *then)

    return advance(start[None], *lax.associative_scan(join, (changes, drives)))


def _loop(start: State, changes: States, drives: States) -> States:
    def step(state: State, terms: tuple[State, State]) -> tuple[State, State]:
        state = advance(state, *terms)
        return state, state

    return lax.scan(step, start, (changes, drives))[1]


_sequential = jax.custom_jvp(_loop)


@_sequential.defjvp
def _sequential_jvp(primals: tuple, tangents: tuple) -> tuple[States, States]:
    # The tangents obey the same recurrence, so the loop that runs backwards is as bare as this.
    (start, changes, _), (start_dot, changes_dot, drives_dot) = primals, tangents
    states = _sequential(*primals)
    before = jnp.concatenate([start[None], states[:-1]])
    return states, _loop(start_dot, changes, drives_dot + changes_dot * before)


def _in_stages(
    solve: Callable[..., States], terms: Terms, read: Read, start: State, rows: PyTree
) -> tuple[State, Array]:
    """All the terms, then all the states, then all the outputs."""
    states = solve(start, *jax.vmap(terms)(rows))
    return states[-1], jax.vmap(read)(rows, states)


def _in_one_loop(terms: Terms, read: Read, start: State, rows: PyTree) -> tuple[State, Array]:
    def step(state: State, row: PyTree) -> tuple[State, Array]:
        state = advance(state, *terms(row))
        return state, read(row, state)

    lean = streamlined(step, start, row_shapes(rows))
    return lax.scan(lambda state, row: lean(state, row), start, rows)


# One loop is fastest for values, but its derivative is twenty small operations a step.
_block = with_derivatives_of(partial(_in_stages, _sequential), _in_one_loop)


def _in_blocks(terms: Terms, read: Read, start: State, rows: PyTree) -> tuple[State, Array]:
    block = jax.checkpoint(partial(_block, terms, read), prevent_cse=False)
    count, left_over = divmod(len(jax.tree.leaves(rows)[0]), _BLOCK)
    if count < 2:
        return _block(terms, read, start, rows)
    whole = count * _BLOCK
    blocks = jax.tree.map(lambda x: x[:whole].reshape(count, _BLOCK, *x.shape[1:]), rows)
    state, outputs = lax.scan(block, start, blocks)
    outputs = outputs.reshape(whole, *outputs.shape[2:])
    if not left_over:
        return state, outputs
    state, rest = _block(terms, read, state, jax.tree.map(lambda x: x[whole:], rows))
    return state, jnp.concatenate([outputs, rest])


# Only derivatives need the blocks.
_on_cpu = differentiated_as(_in_blocks, _in_one_loop)


def linear_recurrence(terms: Terms, read: Read, start: State, rows: PyTree) -> tuple[State, Array]:
    """The last state, and `read(row, state)` after each step; `terms(row)` is change and drive.

    The leaves of `rows` lead with time, and have at least one row.
    """
    row = row_shapes(rows)
    given = Program.of(terms, row), Program.of(read, row, start), start, rows
    at_once = jax.checkpoint(partial(_in_stages, _associative))
    return lax.platform_dependent(*given, cpu=_on_cpu, default=at_once)
