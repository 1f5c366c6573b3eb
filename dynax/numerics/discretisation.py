"""The exact step of `dx = (A x + c) dt + dW`, by scaling and doubling.

A Taylor series covers a step short enough for it, and two steps make one twice as long:
`F' = F F`, `Q' = Q + F Q F'`, `b' = b + F b`. Every term of `Q` is a covariance, and
`exp(-A dt)` never appears, so unlike Van Loan's (1978) method nothing cancels or
overflows when the drift is stiff or the step is long.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float, Int

from dynax.numerics.algebra import diagonal, dot, indices, sandwich, total
from dynax.numerics.dispatch import in_lanes_if_batched

_REACH = 1 / 2
"""The largest `|A| dt` that is left to the series."""

_TERMS = 16

_ROUND = 8
_DOUBLINGS = _ROUND**2


class _Step(NamedTuple):
    F: Float[Array, "n n"]
    change: Float[Array, " n"]
    """The diagonal of `F - I`, which keeps the digits of a slow mode that `F` rounds away."""
    Q: Float[Array, "n n"]
    b: Float[Array, " n"]


def _short_step(A: Array, norm: Array, diffusion: Array, offset: Array, dt: Array) -> _Step:
    """The series in `norm dt`. Its matrices do not depend on `dt`, so a `vmap` shares them."""
    identity, unit = jnp.eye(len(A), dtype=A.dtype), A / norm

    def next_terms(terms: tuple[Array, Array], power: Array) -> tuple[Any, tuple[Array, Array]]:
        flow, spread = (dot(unit, term) / power for term in terms)
        return (flow, spread + spread.T), terms

    # An entry's first term may come as late as the (2n - 1)th.
    powers = jnp.arange(2, 2 + _TERMS + 2 * len(A), dtype=A.dtype)
    flows, spreads = lax.scan(next_terms, (identity, diffusion), powers)[1]
    weights = jnp.stack(list(accumulate([dt] + [norm * dt] * (len(powers) - 1), jnp.multiply)))
    changes, pushes = (jax.vmap(dot, (0, None))(flows, x) for x in (A, offset))
    change, Q, b = (
        jnp.tensordot(weights, terms, 1, precision=lax.Precision.HIGHEST)
        for terms in (changes, spreads, pushes)
    )
    return _Step(identity + change, diagonal(change), Q, b)


@in_lanes_if_batched
def _doubled(step: _Step) -> _Step:
    F, change, Q, b = step
    on_diagonal = jnp.eye(len(F), dtype=bool)
    change = change * (2 + change) + total(jnp.where(on_diagonal, 0, F * F.T))
    is_near_one = on_diagonal & (lax.abs(change) < 0.5)[None]
    twice = jnp.where(is_near_one, 1 + change[None], dot(F, F))
    return _Step(twice, change, Q + sandwich(F, Q), b + dot(F, b))


@custom_vmap
def _most(count: Int[Array, ""]) -> Int[Array, ""]:
    """The largest over all batches, so that a branch on it stays a branch under `vmap`."""
    return count


@_most.def_vmap
def _most_of_batch(_: int, __: Any, counts: Int[Array, " batch"]) -> tuple[Array, bool]:
    return _most(counts.max()), False


def exact_step(
    A: Float[Array, "n n"],
    diffusion: Float[Array, "n n"],
    offset: Float[Array, " n"],
    dt: Float[Array, ""],
) -> tuple[Float[Array, "n n"], Float[Array, "n n"], Float[Array, " n"]]:
    """`F`, `Q` and `b`. If `A` is stable, `dt` may be inf. NaN if `dt` is negative."""
    norm = lax.stop_gradient(jnp.sum(lax.abs(A)))
    norm = jnp.where(norm == 0, 1, norm)
    needed = jnp.ceil(jnp.log2(jnp.maximum(norm * lax.stop_gradient(dt) / _REACH, 1)))
    # A longer step is cut short, which is exact if the start is forgotten by then.
    is_cut = ~(needed <= _DOUBLINGS)
    count = jnp.where(is_cut, _DOUBLINGS, needed).astype(jnp.int32)
    halvings = lax.stop_gradient(jnp.ldexp(jnp.ones_like(dt), -count))
    short = jnp.where(is_cut, _REACH / norm, dt * halvings)
    most = _most(count)

    def double(step: _Step, done: Array) -> _Step:
        return jax.tree.map(lambda a, b: jnp.where(done < count, a, b), _doubled(step), step)

    def repeat(advance: Callable[[_Step, Array], _Step], step: _Step, dones: Array) -> _Step:
        @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
        def if_needed(step: _Step, done: Array) -> tuple[_Step, None]:
            return lax.cond(done.min() < most, advance, lambda same, _: same, step, done), None

        return lax.scan(if_needed, step, dones)[0]

    # Reverse mode needs loops of fixed length. In rounds, few idle turns are taken or stored.
    first = _short_step(A, norm, diffusion, offset, short)
    rounds = indices(_DOUBLINGS).reshape(-1, _ROUND)
    F, _, Q, b = repeat(partial(repeat, double), first, rounds)
    valid = (dt >= 0) & (~is_cut | jnp.all(F == 0))
    return jax.tree.map(lambda x: jnp.where(valid, x, jnp.nan), (F, (Q + Q.T) / 2, b))
