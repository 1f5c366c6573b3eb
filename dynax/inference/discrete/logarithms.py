"""Forward and backward in logarithms, where nothing underflows and all can be differentiated.

Each pass runs step by step, or in `parallel`: as a prefix product of the steps' matrices
(Hassan, Särkkä and García-Fernández 2021), which takes S times the work in log T rounds.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dynax.core.errors import InputError
from dynax.core.moves import Moves
from dynax.inference.discrete.trellis import Trellis
from dynax.inference.evidence import Evidence
from dynax.numerics.algebra import SMALL, indices
from dynax.numerics.chunking import where_rows
from dynax.numerics.scan import plain_scan
from dynax.numerics.semirings import LOG_SUM, Semiring, finite_max, log_sum

MOST_IN_PARALLEL = 256
"""The most states for which a matrix is formed at every step."""


class Forward(NamedTuple):
    """What a forward pass finds, as logarithms. The filtered ones are `predicted + gains`."""

    evidence: Evidence
    predicted: Float[Array, "T S"]
    gains: Float[Array, "T S"]


def matrices(ring: Semiring, trellis: Trellis) -> Float[Array, "T S S"]:
    """The moves out of each step, in full."""
    (constant, varying), size = trellis.onward(ring), len(trellis.first)
    if size > MOST_IN_PARALLEL:
        raise InputError(
            f"parallel=True forms a {size:,} by {size:,} matrix at every step, but takes at most "
            f"{MOST_IN_PARALLEL} states. Use dx.ForwardBackward()."
        )

    def matrix(own: Any) -> Array:
        moves = eqx.combine(constant, own)
        return jax.vmap(lambda state: moves.out_of(ring, state, trellis.first))(indices(size))

    return jax.vmap(matrix, axis_size=trellis.steps)(varying)


def _product(ring: Semiring, left: Float[Array, "S S"], right: Float[Array, "S S"]) -> Array:
    """`left @ right`. XLA would hold all S cubed terms, so large ones go a row at a time."""
    if len(left) <= SMALL:
        return ring.dot(left, right, 1)
    return lax.map(jax.checkpoint(lambda row: ring.dot(row, right)), left)  # pyright: ignore


def _running_products(ring: Semiring, factors: Array, *, reverse: bool = False) -> Array:
    """The product of the matrices up to each, or from each on, but for a constant factor."""

    def product(left: Array, right: Array) -> Array:
        joined = _product(ring, right, left) if reverse else _product(ring, left, right)
        return joined - finite_max(joined.ravel(), 0)[0]

    return lax.associative_scan(jax.vmap(product), factors, reverse=reverse)


def _predict_in_parallel(ring: Semiring, trellis: Trellis, emissions: Array) -> Array:
    first, moves = ring.lift(trellis.first), matrices(ring, trellis)[:-1]
    opening = jnp.broadcast_to((first + emissions[0])[None], (1, len(first), len(first)))
    factors = jnp.concatenate([opening, moves + emissions[1:, None, :]])
    joint = _running_products(ring, factors)[:-1, 0]
    filtered = joint - ring.sum(joint, 1)[:, None]
    return jnp.concatenate([first[None], jax.vmap(ring.dot)(filtered, moves)])


def _advance(ring: Semiring, moves: Moves, joint: Float[Array, " S"]) -> tuple[Array, Array]:
    """The next prediction, and the total weight of `joint`."""
    chance = ring.sum(joint, 0)
    return moves.push(ring, joint) - chance, chance


def _predict_in_turn(ring: Semiring, trellis: Trellis, emissions: Array, scan: Callable) -> Array:
    constant, varying = trellis.onward(ring)

    def step(predicted: Array, row: Any) -> tuple[Array, Array]:
        return _advance(ring, eqx.combine(constant, row[1]), predicted + row[0])[0], predicted

    return scan(step, ring.lift(trellis.first), (emissions, varying))[1]


def forward(
    trellis: Trellis, parallel: bool, ring: Semiring = LOG_SUM, scan: Callable = plain_scan
) -> Forward:
    """The forward pass. In `MAX_SUM`, its evidence is the weight of the best path."""
    emissions = where_rows(trellis.real, trellis.log_emissions(), 0)
    shift = finite_max(emissions, 1)
    emissions = emissions - shift
    if parallel:
        predicted = _predict_in_parallel(ring, trellis, emissions)
    else:
        predicted = _predict_in_turn(ring, trellis, emissions, scan)
    chances = ring.sum(predicted + emissions, 1)[:, None]
    terms = jnp.where(trellis.real, (chances + shift)[:, 0], 0)
    return Forward(Evidence.of_terms(terms, trellis.end), predicted, emissions - chances)


def backward(trellis: Trellis, found: Forward, parallel: bool) -> Float[Array, "T S"]:
    """The logarithms of the factors of `scaled.backward`."""
    gains, continued = where_rows(trellis.real, found.gains, 0), trellis.continued
    constant, varying = trellis.onward(LOG_SUM)

    def step(later: Array, row: Any) -> tuple[Array, Array]:
        continued, gains, own = row
        factors = gains + jnp.where(continued, eqx.combine(constant, own).pull(LOG_SUM, later), 0)
        return factors, factors

    if parallel:
        moves = where_rows(continued, matrices(LOG_SUM, trellis), 0)
        factors = _running_products(LOG_SUM, gains[:, :, None] + moves, reverse=True)[:, :, 0]
    else:
        factors = lax.scan(step, gains[-1], (continued, gains, varying), reverse=True)[1]
    return factors - log_sum(found.predicted + factors)[:, None]
