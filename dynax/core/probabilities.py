"""Rows of probabilities: their checks, and the stationary distribution of a chain."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from dynax.core.checks import check_finite, refuse
from dynax.core.errors import InputError
from dynax.numerics.derivatives import pin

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
    """The distribution that `matrix` leaves as it is; NaN if there are several."""
    recurrent, identity = _reached_from_all(matrix), jnp.eye(len(matrix), dtype=matrix.dtype)
    # Only moves between states are used: 1 less a probability of staying has few digits.
    flows = matrix * (1 - identity)
    flows = flows - jnp.diag(flows.sum(axis=1))
    scale = lax.stop_gradient(jnp.max(lax.abs(flows)))
    balance = flows.T / jnp.where(scale == 0, 1, scale) + 1
    probs = jnp.linalg.solve(balance, jnp.ones(len(matrix), matrix.dtype))
    exact = jnp.where(recurrent, jnp.maximum(probs, 0), 0)
    return pin(jnp.where(recurrent.any(), exact, jnp.nan), probs)
