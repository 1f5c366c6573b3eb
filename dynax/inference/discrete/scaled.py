"""Forward and backward with probabilities that are rescaled at each step (Rabiner 1989).

Underflow takes less than the smallest float from any entry at any step. The forward pass puts
that much into a second vector, `lost`, and moves it as it moves the probabilities. If lost
weight stays below rounding throughout, it cannot have changed an answer.

The forward tables are in the `Layout` that a pass is given.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from dynax.inference.discrete.score import Score, as_moves, over_series, pulled_back
from dynax.inference.discrete.trellis import Trellis
from dynax.numerics.algebra import SMALL, epsilon, indices, total
from dynax.numerics.semirings import SUM_PRODUCT, SUM_PRODUCT_ALONE, Semiring
from dynax.numerics.stretches import Layout, Whole

ROUNDING = 64
"""By how many units of rounding two stretches may differ where they meet."""


class Forward(NamedTuple):
    """What a forward pass finds. The filtered probabilities are `predicted * gains`."""

    log_likelihood: Float[Array, ""]
    sure: Bool[Array, ""]
    """Whether the pass is known to be right, to rounding."""
    predicted: Any
    gains: Any
    """Each state's emission, over the probability of the observation."""


def _ring_for(layout: Layout) -> Semiring:
    return SUM_PRODUCT_ALONE if isinstance(layout, Whole) else SUM_PRODUCT


def forward(layout: Layout, trellis: Trellis, *, keep: bool) -> Forward:
    """The forward pass, with its tables if it is to `keep` them."""
    (constant, varying), first = trellis.onward(), trellis.first
    ring = _ring_for(layout)
    size, emit, nothing = len(first), trellis.emitter(), jnp.zeros_like(first)
    # `lost` is in multiples of this, the most that one step's sums can lose.
    unit = 4 * size * float(jnp.finfo(first.dtype).tiny)

    def step(carry: tuple[Array, Array], row: Any) -> tuple[Any, tuple[Any, ...]]:
        (predicted, lost), (real, emitting, own) = carry, row
        logs = emit(emitting)
        shift = lax.reduce_max(logs, (0,))
        moves, emissions = eqx.combine(constant, own), jnp.exp(logs - shift)
        joint = predicted * emissions
        chance = total(joint)
        scale = 1 / chance
        lost = (moves.push(ring, lost * emissions) + 1) * scale
        negligible = total(lost) <= epsilon(first) / unit
        term = jnp.where(real, jnp.where(negligible, jnp.log(chance) + shift, jnp.nan), 0)
        after = moves.push(ring, joint) * scale
        # A guess may rule the data out, and its stretch must recover from that.
        goes_on = real & negligible
        carry = lax.select(goes_on, after, nothing + 1 / size), lax.select(goes_on, lost, nothing)
        gains = lax.select(real, emissions * scale, nothing + 1)
        return carry, (term, *((predicted, gains) if keep else (None, None)))

    def agrees(assumed: tuple[Array, Array], arrived: tuple[Array, Array]) -> Array:
        slack = ROUNDING * epsilon(first)
        unforeseen = unit * lax.max(arrived[1] - (1 + slack) * assumed[1], nothing)
        return jnp.all(lax.abs(arrived[0] - assumed[0]) + unforeseen <= slack * assumed[0])

    rows = layout.split((trellis.real, trellis.rows, varying))
    (terms, *tables), agreed = layout.scan(step, (first, nothing), rows, agrees)
    value = jnp.sum(terms)
    return Forward(value, agreed & lax.is_finite(value), *tables)


def backward(
    layout: Layout, trellis: Trellis, found: Forward, *, slopes: bool
) -> tuple[Score, Bool[Array, ""]]:
    """The smoothed probabilities, with the rest of the score if `slopes`; and whether it is sure.

    The data from a step on change its `predicted` probabilities by its `factors`.
    """
    (constant, varying), ones = trellis.onward(), jnp.ones_like(trellis.first)
    ring = _ring_for(layout)
    # The outer products of a large matrix add up faster afterwards, as one matrix product.
    by_product = len(ones) > SMALL and trellis.is_dense

    def step(later: Array, row: Any) -> tuple[Array, Any]:
        (is_first, real, continued, own), predicted, gains = row
        pulled = eqx.combine(constant, own).pull(ring, later)
        factors = lax.select(continued, gains * pulled, gains)
        scale = 1 / total(predicted * factors)
        factors = factors * scale
        probs = jnp.where(real, predicted * factors, 0)
        if not slopes:
            return factors, ((probs, None), (None, None))
        in_first, filtered = jnp.where(is_first, factors, 0), predicted * gains * scale
        if by_product:
            return factors, ((probs, (filtered, factors)), (in_first, None))
        filtered = jnp.where(continued, filtered, 0)
        in_constant, in_own = pulled_back(SUM_PRODUCT, constant, own, filtered, later)
        return factors, ((probs, in_own), (in_first, in_constant))

    def agrees(assumed: Array, arrived: Array) -> Array:
        slack = ROUNDING * epsilon(ones) * lax.max(assumed, ones)
        return jnp.all(lax.abs(arrived - assumed) <= slack)

    masks = indices(trellis.steps) == 0, trellis.real, trellis.continued
    rows = layout.split((*masks, varying)), found.predicted, found.gains
    ((probs, each), (in_first, in_constant)), agreed = layout.scan_back(step, ones, rows, agrees)
    if not slopes:
        return Score(probs, None, None), agreed
    in_moves = (
        over_series(trellis, SUM_PRODUCT, *each) if by_product else as_moves(in_constant, each)
    )
    return Score(probs, in_first, in_moves), agreed
