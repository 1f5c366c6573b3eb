"""How long regimes last."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from dynax.api.tasks import unwrapped
from dynax.core.arrays import AnyArray, is_pandas, is_traced
from dynax.core.data import as_input_tree, as_inputs
from dynax.core.errors import InputError
from dynax.core.frames.labels import labelled
from dynax.core.per_state import of_state
from dynax.core.precision import Precision, cast
from dynax.core.probabilities import nan_unless_probs
from dynax.core.time_variation import is_per_step
from dynax.inference.failures import check_model, has_nan
from dynax.models.base import StateSpaceModel
from dynax.models.discrete.hsmm import HSMM
from dynax.models.parametric import named_inputs
from dynax.models.quantities import evaluate
from dynax.numerics.algebra import indices


def _of_matrix(matrix: Float[Array, "*chains K K"]) -> Float[Array, "*chains K"]:
    # 1 less a probability of staying has few digits.
    stays = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=bool), matrix.shape)
    return 1 / jnp.sum(nan_unless_probs(matrix) * ~stays, axis=-1)


def _of_dwells(model: HSMM) -> Float[Array, " K"]:
    if model.geometric_tail:
        return jnp.exp(model.hazards().log_occupancy()).sum(axis=1)
    return 1 + jax.vmap(lambda k: of_state(model.dwell, k).mean)(indices(model.regimes))


def _durations(model: StateSpaceModel, inputs: PyTree, like: Array) -> Float[Array, "*T K"]:
    plain, inputs = cast((unwrapped(model, None), inputs), like.dtype)
    if isinstance(plain, HSMM):
        return _of_dwells(plain)
    if not hasattr(plain, "transition_matrix"):
        raise InputError(f"A {type(plain).__name__} has no transition_matrix, and so no regimes.")
    if plain.transition_matrix is None:  # pyright: ignore[reportAttributeAccessIssue]
        raise InputError("This model has no values until it has seen data. Use dx.fit(...).model.")
    matrix = evaluate(plain.transition_matrix, "transition_matrix", inputs)  # pyright: ignore
    return jax.vmap(_of_matrix)(matrix.values) if is_per_step(matrix) else _of_matrix(matrix)


def expected_durations(model: StateSpaceModel, *, inputs: Any = None) -> AnyArray:
    """The mean number of steps that a visit to each regime lasts, (K,); inf if it never ends.

    If the transition matrix varies, each step has a row: the means, were that step's matrix to
    hold for good.
    """
    inputs = named_inputs(model, inputs)
    index = next((leaf.index for leaf in jax.tree.leaves(inputs) if is_pandas(leaf)), None)
    if (inputs := as_input_tree(inputs)) is not None:
        inputs = as_inputs(inputs, len(jax.tree.leaves(inputs)[0]), "one for each step")
    precision = Precision.of(model)
    found = precision.run(_durations, model, inputs, precision.dtype.type(0))
    if not is_traced(found) and has_nan(found):
        check_model(model, precision, inputs, 0)
    is_by_step = index is not None and found.ndim == 2 and len(found) == len(index)
    return labelled(found, index if is_by_step else None)
