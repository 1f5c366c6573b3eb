"""The exact step of `dx = (A x + c) dt + dW`, by scaling and doubling.

A Taylor series covers a step short enough for it, and two steps make one twice as long:
`F' = F F`, `Q' = Q + F Q F'`, `b' = b + F b`. Every term of `Q` is a covariance, and
`exp(-A dt)` never appears, so unlike Van Loan's (1978) method nothing cancels or
overflows when the drift is stiff or the step is long.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float, Int

from dynax.numerics.algebra import diagonal, dot, sandwich, total

_REACH = 1 / 8
"""The largest `|A| dt` that is left to the series."""

_DOUBLINGS = 64


class _Step(NamedTuple):
    F: Float[Array, "n n"]
    change: Float[Array, " n"]
    """The diagonal of `F - I`, which keeps the digits of a slow mode that `F` rounds away."""
    Q: Float[Array, "n n"]
    b: Float[Array, " n"]


def _short_step(A: Array, diffusion: Array, offset: Array, dt: Array) -> _Step:
    """The series, from the last term back. Each entry gets 12 terms past its first."""
    identity, scaled = jnp.eye(len(A), dtype=A.dtype), A * dt

    def add_term(sums: tuple[Array, Array], power: Array) -> tuple[tuple[Array, Array], None]:
        flow, spread = (dot(scaled, terms) / power for terms in sums)
        return (identity + flow, diffusion + spread + spread.T), None

    powers = jnp.arange(12 + 2 * len(A), 1, -1, dtype=A.dtype)
    (mean_flow, mean_spread), _ = lax.scan(add_term, (identity, diffusion), powers)
    change = dot(scaled, mean_flow)
    return _Step(identity + change, diagonal(change), mean_spread * dt, dot(mean_flow, offset) * dt)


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
    needed = jnp.ceil(jnp.log2(jnp.maximum(norm * lax.stop_gradient(dt) / _REACH, 1)))
    # A longer step is cut short, which is exact if the start is forgotten by then.
    is_cut = ~(needed <= _DOUBLINGS)
    count = jnp.where(is_cut, _DOUBLINGS, needed).astype(jnp.int32)
    halvings = lax.stop_gradient(jnp.ldexp(jnp.ones_like(dt), -count))
    short = jnp.where(is_cut, _REACH / norm, dt * halvings)
    most = _most(count)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def double(step: _Step, done: Array) -> tuple[_Step, None]:
        def where_needed() -> _Step:
            return jax.tree.map(lambda a, b: jnp.where(done < count, a, b), _doubled(step), step)

        return lax.cond(done < most, where_needed, lambda: step), None

    # Reverse-mode derivatives need a loop of fixed length.
    first = _short_step(A, diffusion, offset, short)
    (F, _, Q, b), _ = lax.scan(double, first, jnp.arange(_DOUBLINGS, dtype=jnp.int32))
    valid = (dt >= 0) & (~is_cut | jnp.all(F == 0))
    return jax.tree.map(lambda x: jnp.where(valid, x, jnp.nan), (F, (Q + Q.T) / 2, b))
