"""The `initial_probs` and `transition_matrix` that every model with regimes takes."""

from typing import Any

import jax.numpy as jnp
import paramax
from jaxtyping import Array, Float, PyTree

from dynax.core.arrays import concrete
from dynax.core.errors import InputError
from dynax.core.probabilities import (
    check_one_stationary,
    check_probs,
    nan_unless_probs,
    stationary_probs,
)
from dynax.core.time_variation import is_per_step
from dynax.models.quantities import as_quantity, at_input, evaluate, known_entries, step_shape
from dynax.models.starts import Start


def as_initial_probs(probs: Any) -> Any:
    """What a model stores: probabilities, which may be wrapped, or a stationary `Start`."""
    if isinstance(probs, Start) and (probs.rule, probs.states) == ("stationary", None):
        return probs
    if probs is None or isinstance(probs, Start) or is_per_step(probs) or callable(probs):
        raise InputError("initial_probs must be a vector of probabilities, or dx.stationary().")
    return as_quantity(probs, "initial_probs")


def count_regimes(initial_probs: Any, transition_matrix: Any) -> int | None:
    """The number of regimes, on which the two must agree; None if neither tells it."""
    first, matrix = step_shape(initial_probs), step_shape(transition_matrix)
    if transition_matrix is None:
        raise InputError("transition_matrix is needed, but is None.")
    if first is not None and (len(first) != 1 or not first[0]):
        raise InputError(f"initial_probs has shape {first}, but must be a vector.")
    if matrix is not None and (len(matrix) != 2 or matrix[0] != matrix[1] or not matrix[0]):
        raise InputError(f"transition_matrix has shape {matrix}, but must be square.")
    if first and matrix and first[0] != matrix[0]:
        raise InputError(
            f"initial_probs has shape {first}, for {first[0]} regimes, but transition_matrix "
            f"has shape {matrix}, for {matrix[0]}."
        )
    return (first or matrix or (None,))[0]


def matrix_at(transition_matrix: Any, u: PyTree | None, count: int) -> Float[Array, "K K"]:
    """One step's transition matrix; NaN if it is none."""
    matrix = jnp.asarray(at_input(transition_matrix, "transition_matrix", u))
    if matrix.shape != (count, count):
        raise InputError(
            f"transition_matrix returned shape {matrix.shape}, but there are {count} regimes."
        )
    return nan_unless_probs(matrix)


def first_regime_probs(
    initial_probs: Any, transition_matrix: Any, u: PyTree | None, count: int
) -> Float[Array, " K"]:
    """The first regime's distribution. A stationary one is that of the first step's matrix."""
    if isinstance(initial_probs, Start):
        return stationary_probs(matrix_at(transition_matrix, u, count))
    return nan_unless_probs(jnp.asarray(initial_probs))


def check_chain(
    initial_probs: Any, transition_matrix: Any, inputs: PyTree | None, first_step: int
) -> None:
    """Refuse concrete values that are not probabilities."""
    if (first := concrete(initial_probs)) is not None:
        check_probs(first, "initial_probs")
    given, is_stationary = transition_matrix, isinstance(initial_probs, Start)
    if isinstance(given, paramax.AbstractUnwrappable):
        return
    quantity = given if inputs is None else evaluate(given, "transition_matrix", inputs)
    values = known_entries(quantity)
    if values is None:
        return
    step = (first_step if callable(given) else 0) if is_per_step(quantity) else None
    if step == 0 and not is_stationary:
        values, step = values[1:], 1
    check_probs(values, "transition_matrix", step)
    if is_stationary and not step:
        check_one_stationary(values if step is None else values[0])
