"""Forward and backward with probabilities that are rescaled at each step (Rabiner 1989).

Underflow takes less than the smallest float from any entry at any step. The forward pass puts
that much into a second vector, `lost`, and moves it as it moves the probabilities. If lost
weight stays below rounding throughout, it cannot have changed an answer.

The forward tables are in the `Layout` that a pass is given.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from dynax.core.moves import Moves
from dynax.inference.discrete.score import Score, as_moves, pulled_back
from dynax.inference.discrete.trellis import Trellis
from dynax.numerics.algebra import SMALL, epsilon, total
from dynax.numerics.elementary import exp_of_negative, log_of_positive
from dynax.numerics.layouts import Whole
from dynax.numerics.semirings import SUM_PRODUCT, SUM_PRODUCT_ALONE, Semiring, largest
from dynax.numerics.stretches import Layout

ROUNDING = 64
"""By how many units of rounding two stretches may differ where they meet."""

_KEPT_GAINS = 2**19
"""Fresh pages for a table with more entries cost more than working its rows out again."""


class Forward(NamedTuple):
    """What a forward pass finds."""

    log_likelihood: Float[Array, ""]
    sure: Bool[Array, ""]
    """Whether the pass is known to be right, to rounding."""
    table: Any
    """What was kept of each step."""


class Step(NamedTuple):
    """One step of the forward pass. The filtered probabilities are `predicted * gains`."""

    predicted: Float[Array, " S"]
    gains: Float[Array, " S"]
    """Each state's emission, over the probability of the observation."""


Keep = Callable[[Trellis, Step], Any]


def for_backward(trellis: Trellis, step: Step) -> Any:
    """What `backward` wants kept."""
    return step.predicted, step.gains if trellis.steps * len(trellis.first) <= _KEPT_GAINS else None


def _ring_for(layout: Layout) -> Semiring:
    return SUM_PRODUCT_ALONE if isinstance(layout, Whole) and not layout.window else SUM_PRODUCT


def _emissions(logs: Float[Array, " S"]) -> tuple[Float[Array, " S"], Float[Array, ""]]:
    """The emissions over the largest, and its logarithm."""
    logs = lax.optimization_barrier(logs)  # Or XLA works them out twice.
    shift = largest(logs)
    # Outside a kernel, XLA would spread the longer formula over threads at every step.
    return (exp_of_negative if len(logs) <= SMALL else lax.exp)(logs - shift), shift


def forward(layout: Layout, trellis: Trellis, keep: Keep) -> Forward:
    """The forward pass."""
    (constant, varying), first = trellis.onward(), trellis.first
    ring = _ring_for(layout)
    size, emit, nothing = len(first), trellis.emitted, jnp.zeros_like(first)
    # `lost` is in multiples of this, the most that one step's sums can lose.
    unit = 4 * size * float(jnp.finfo(first.dtype).tiny)

    def step(carry: tuple[Array, Array], row: Any) -> tuple[Any, tuple[Any, Array]]:
        (predicted, lost), (real, emitting, own) = carry, row
        moves, (emissions, shift) = eqx.combine(constant, own), _emissions(emit(emitting))
        joint = predicted * emissions
        chance = total(joint)
        scale = 1 / chance
        lost = (moves.push(ring, lost * emissions) + 1) * scale
        negligible = total(lost) <= epsilon(first) / unit
        term = jnp.where(real, jnp.where(negligible, log_of_positive(chance) + shift, jnp.nan), 0)
        after = moves.push(ring, joint) * scale
        # A guess may rule the data out, and its stretch must recover from that.
        goes_on = real & negligible
        carry = lax.select(goes_on, after, nothing + 1 / size), lax.select(goes_on, lost, nothing)
        gains = lax.select(real, emissions * scale, nothing + 1)
        return carry, (keep(trellis, Step(predicted, gains)), term)

    def agrees(assumed: tuple[Array, Array], arrived: tuple[Array, Array]) -> Array:
        slack = ROUNDING * epsilon(first)
        unforeseen = unit * lax.max(arrived[1] - (1 + slack) * assumed[1], nothing)
        return jnp.all(lax.abs(arrived[0] - assumed[0]) + unforeseen <= slack * assumed[0])

    rows = layout.split((trellis.real, trellis.rows, varying))
    _, table, value, agreed = layout.scan(step, (first, nothing), rows, agrees)
    return Forward(value, agreed & lax.is_finite(value), table)


def backward(
    layout: Layout, trellis: Trellis, table: Any, *, slopes: bool
) -> tuple[Score, Bool[Array, ""]]:
    """The smoothed probabilities, with the rest of the score if `slopes`; and whether it is sure.

    The data from a step on change its `predicted` probabilities by its `factors`.
    """
    (constant, varying), ones = trellis.onward(), jnp.ones_like(trellis.first)
    ring, emit = _ring_for(layout), trellis.emitted
    # The outer products of a large matrix add up faster many at a time, as a matrix product.
    by_product = slopes and len(ones) > SMALL and trellis.is_dense and not jax.tree.leaves(varying)

    def step(later: Array, row: Any) -> tuple[Array, Any]:
        (real, continued, emitting, own), (predicted, gains) = row
        if gains is None:
            emissions = _emissions(emit(emitting))[0]
            gains = lax.select(real, emissions * (1 / total(predicted * emissions)), ones)
        pulled = eqx.combine(constant, own).pull(ring, later)
        factors = lax.select(continued, gains * pulled, gains)
        scale = 1 / total(predicted * factors)
        factors = factors * scale
        probs = jnp.where(real, predicted * factors, 0)
        if not slopes:
            return factors, ((probs, None), None)
        filtered = jnp.where(continued, predicted * gains * scale, 0)
        if by_product:
            return factors, ((probs, own), (filtered, later))
        in_constant, in_own = pulled_back(SUM_PRODUCT, constant, own, filtered, later)
        return factors, ((probs, in_own), in_constant)

    def agrees(assumed: Array, arrived: Array) -> Array:
        slack = ROUNDING * epsilon(ones) * lax.max(assumed, ones)
        return jnp.all(lax.abs(arrived - assumed) <= slack)

    def product(pairs: tuple[Array, Array]) -> Moves:
        return pulled_back(SUM_PRODUCT, constant, varying, *pairs)[0]

    emitting = trellis.rows if table[1] is None else None
    rows = layout.split((trellis.real, trellis.continued, emitting, varying)), table
    found = layout.scan_back(step, ones, rows, agrees, product if by_product else None)
    probs, each = found.outputs
    return Score(probs, found.last, as_moves(found.total, each) if slopes else None), found.agreed
