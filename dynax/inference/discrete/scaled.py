"""Forward and backward with probabilities that are rescaled at each step (Rabiner 1989).

Underflow takes less than the smallest float from any entry at any step. The forward pass puts
that much into a second vector, `lost`, and moves it as it moves the probabilities. If lost
weight stays below rounding throughout, it cannot have changed an answer.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from dynax.inference.discrete.trellis import Trellis
from dynax.numerics.algebra import total
from dynax.numerics.chunking import in_chunks, where_rows
from dynax.numerics.scan import scan_values
from dynax.numerics.semirings import SUM_PRODUCT
from dynax.numerics.summation import RunningSum


class Forward(NamedTuple):
    """What a forward pass finds. The filtered probabilities are `predicted * gains`."""

    log_likelihood: Float[Array, ""]
    sure: Bool[Array, ""]
    """Whether underflow is known not to matter."""
    predicted: Float[Array, "T S"] | None
    gains: Float[Array, "T S"] | None
    """Each state's emission, over the probability of the observation."""


def forward(trellis: Trellis, *, keep: bool) -> Forward:
    """The forward pass, with its tables if it is to `keep` them."""
    (constant, varying), first = trellis.onward(), trellis.first

    def step(carry: tuple[Array, Array, Array], row: Any) -> tuple[Any, tuple[Array, Array]]:
        (predicted, lost, most_lost), (live, emissions, own) = carry, row
        moves, joint = eqx.combine(constant, own), predicted * emissions
        chance = total(joint)
        scale = 1 / chance
        lost = (moves.push(SUM_PRODUCT, lost * emissions) + 1) * scale
        after = moves.push(SUM_PRODUCT, joint) * scale, lost, lax.max(most_lost, lost)
        held = tuple(lax.select(live, new, old) for new, old in zip(after, carry, strict=True))
        return held, (predicted if keep else None, chance)

    def visit(carry: Any, fresh: Array, rows: PyTree, _: PyTree) -> tuple[Any, PyTree]:
        (state, so_far), (real, emitting, own) = carry, rows
        live, logs = fresh & real, trellis.log_emissions(emitting)
        shift = jnp.max(logs, axis=1)
        emissions = jnp.exp(logs - shift[:, None])
        state, (predicted, chance) = scan_values(step, state, (live, emissions, own))
        so_far = so_far.add(jnp.sum(jnp.where(live, jnp.log(chance) + shift, 0)))
        gains = where_rows(live, emissions / chance[:, None], 1)
        return (state, so_far), (predicted, gains) if keep else (None, None)

    nothing, size = jnp.zeros_like(first), len(first)
    blank = jnp.zeros((trellis.steps, size), first.dtype) if keep else None
    start = (first, nothing, nothing), RunningSum.zeros_like(nothing[0])
    rows = trellis.real, trellis.rows, varying
    ((_, _, most_lost), so_far), tables = in_chunks(visit, start, rows, (blank, blank), size)
    kind = jnp.finfo(first.dtype)
    sure = jnp.max(most_lost) <= float(kind.eps) / float(kind.tiny) / (4 * size * size)
    return Forward(so_far.value, sure & lax.is_finite(so_far.value), *tables)


def backward(trellis: Trellis, predicted: Array, gains: Array) -> Float[Array, "T S"]:
    """The factor by which the data from each step on change its `predicted` probabilities."""
    constant, varying = trellis.onward()

    def step(later: Array, row: Any) -> tuple[Array, Array]:
        fresh, continued, gains, own = row
        pulled = eqx.combine(constant, own).pull(SUM_PRODUCT, later)
        factors = lax.select(continued, gains * pulled, gains)
        return lax.select(fresh, factors, later), factors

    def visit(later: Array, fresh: Array, rows: PyTree, gains: Array) -> tuple[Array, Array]:
        continued, predicted, own = rows
        later, factors = scan_values(step, later, (fresh, continued, gains, own), reverse=True)
        # Rounding drifts over a long series, and probabilities must still sum to 1.
        return later, factors / jnp.sum(predicted * factors, axis=1, keepdims=True)

    rows, last = (trellis.continued, predicted, varying), jnp.ones_like(trellis.first)
    return in_chunks(visit, last, rows, gains, len(last), reverse=True)[1]
