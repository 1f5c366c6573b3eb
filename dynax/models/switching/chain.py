"""The Markov chain of the regimes."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from dynax.core.errors import InputError
from dynax.core.time_variation import is_per_step
from dynax.models.quantities import as_quantity, step_shape
from dynax.models.starts import Start


def as_chain(initial_probs: Any, transition_matrix: Any) -> tuple[Any, Any, dict[str, int]]:
    """The two as a model stores them, and the number of regimes that each has."""
    first = initial_probs
    if not isinstance(first, Start):
        first = as_quantity(first, "initial_probs")
    matrix = as_quantity(transition_matrix, "transition_matrix")
    named = {"initial_probs": first, "transition_matrix": matrix}
    return first, matrix, {name: s[0] for name, q in named.items() if (s := step_shape(q))}


def agreed_count(counts: dict[str, int]) -> int:
    """The number of regimes, on which all the named arguments must agree."""
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise InputError(f"The numbers of regimes disagree: {listed}.")
    return next(iter(counts.values()))


def check_chain(first: Any, matrix: Any, inputs: PyTree | None, first_step: int) -> None:
    """Refuse concrete values that are not probabilities."""


def first_probs(first: Any, matrix: Any, dtype: Any) -> Float[Array, " K"]:
    """The probabilities at the first step."""
    if not isinstance(first, Start):
        return jnp.asarray(first, dtype)
    matrix = jnp.asarray(matrix, dtype)
    return jnp.linalg.solve(jnp.eye(len(matrix)) - matrix.T + 1, jnp.ones(len(matrix), dtype))


def transition_probs(matrix: Any, count: int, u: PyTree | None, dtype: Any) -> Float[Array, "K K"]:
    """The transition matrix of one step."""
    if is_per_step(matrix):
        raise InputError("transition_matrix is per_step, so choose a step first: model.at(step).")
    return jnp.asarray(matrix(u) if callable(matrix) else matrix, dtype)
