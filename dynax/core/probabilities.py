"""Rows of probabilities: their checks, and the stationary distribution of a chain."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from dynax.core.checks import check_finite, refuse
from dynax.core.errors import InputError
from dynax.numerics.algebra import indices, outer, sweep, take

SLACK = 1e-5
"""How far from 1 rounding may leave a sum of probabilities."""


def check_probs(probs: np.ndarray, name: str, first_step: int | None = None) -> None:
    """Refuse a vector or rows that are not probabilities. With `first_step`, time leads."""
    check_finite(probs, name, first_step)
    refuse(probs < 0, name, "has a negative probability", first_step)
    sums = probs.sum(-1)
    wrong = np.atleast_1d(np.abs(sums - 1) > SLACK)
    if wrong.any():
        is_matrix = probs.ndim - (first_step is not None) > 1
        whose = f"its row {np.argwhere(wrong)[0, -1]} sums" if is_matrix else "sums"
        found = np.atleast_1d(sums)[wrong][0]
        refuse(wrong, name, f"must sum to 1, but {whose} to {found:.7g}", first_step)


def nan_unless_probs(probs: Float[Array, "*rows k"]) -> Float[Array, "*rows k"]:
    """`probs`, or NaN throughout if any row is not one of probabilities."""
    valid = jnp.all(probs >= 0) & jnp.all(lax.abs(probs.sum(-1) - 1) <= SLACK)
    return jnp.where(valid, probs, jnp.nan)


def _reached_from_all(matrix: Any) -> Bool[Any, " K"]:
    """The chain's one closed class of states, or no state if it has several."""
    xp = matrix.__array_namespace__()
    reaches = (matrix > 0) | xp.eye(len(matrix), dtype=bool)
    for _ in range((len(matrix) - 1).bit_length()):
        reaches = reaches.astype(matrix.dtype) @ reaches.astype(matrix.dtype) > 0
    return reaches.all(axis=0)


def check_one_stationary(matrix: np.ndarray) -> None:
    """Refuse a chain with more than one stationary distribution."""
    if not _reached_from_all(matrix).any():
        raise InputError(
            "initial_probs is stationary, but transition_matrix has groups of states that never "
            "reach each other, and so many stationary distributions. Give the probabilities."
        )


def stationary_probs(matrix: Float[Array, "K K"]) -> Float[Array, " K"]:
    """The distribution that `matrix` leaves as it is; NaN if there are several.

    States are taken out of the chain one by one, and then put back (Grassmann, Taksar and Heyman
    1985). Nothing is subtracted, so rare states and rare moves keep all their digits.
    """
    recurrent, states = _reached_from_all(matrix), indices(len(matrix))

    def take_out(moves: Array, state: Array) -> tuple[Array, tuple[Array, Array]]:
        into, out = (jnp.where(states < state, take(moves, state, axis), 0) for axis in (1, 0))
        leaving = out.sum()
        return moves + outer(into, out / jnp.where(leaving == 0, 1, leaving)), (into, leaving)

    def put_back(probs: Array, row: Any) -> tuple[Array, None]:
        state, (into, leaving) = row
        balanced = jnp.where(states == state, jnp.sum(probs * into), probs * leaving)
        return balanced / balanced.sum(), None

    # Every state must be able to reach the one that is left to the last.
    last = jnp.argmax(recurrent)
    flows = sweep(take_out, jnp.roll(matrix, -last, (0, 1)), states[1:], reverse=True)[1]
    probs = sweep(put_back, (states == 0).astype(matrix.dtype), (states[1:], flows))[0]
    return jnp.where(recurrent.any() & ~jnp.isnan(matrix).any(), jnp.roll(probs, last), jnp.nan)
