"""The forms that a model's matrices and vectors may take, and the shapes they must have.

A quantity is an array, a wrapped parameter, `per_step` entries of either, or a
function of the step's input `u`.
"""

import functools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, PyTree

from dynax.core.arrays import as_own_array, concrete
from dynax.core.checks import check_covariance, check_finite
from dynax.core.errors import InputError
from dynax.core.time_variation import PerStep, is_per_step
from dynax.models.columns import columns_in

Shape = tuple[int, ...]


def as_quantity(value: Any, name: str) -> Any:
    """What a model stores for a user's `value`: a pytree whose leaves are all arrays."""
    if value is None or isinstance(value, PerStep | paramax.AbstractUnwrappable):
        return value
    if callable(value) and isinstance(value, eqx.Module | jax.tree_util.Partial):
        return value
    if isinstance(value, functools.partial):
        bound = jax.tree_util.Partial(value.func, *value.args, **value.keywords)
        return bound if paramax.contains_unwrappables(bound) else jax.tree_util.Partial(value)
    if callable(value):
        return jax.tree_util.Partial(value)
    if isinstance(value, list | tuple) and paramax.contains_unwrappables(value):
        raise InputError(
            f"{name} is a list with wrapped parameters in it. Wrap the whole array, with "
            "fixed= for the entries to hold, or build it with dx.parametric."
        )
    return as_own_array(value, name)


def step_shape(quantity: Any) -> Shape | None:
    """The shape at one step, or None where it is known only once there are inputs."""
    if is_per_step(quantity):
        return quantity.values.shape[1:]
    return getattr(quantity, "shape", None)


def _check_has_inputs(function: Any, name: str, inputs: PyTree | None) -> None:
    if inputs is None:
        subject = next((columns.user for columns in columns_in(function)), name)
        raise InputError(f"{subject} is a function of the input u, so inputs are needed.")


def at_input(quantity: Any, name: str, u: PyTree | None) -> Any:
    """One step's value of a quantity, which may be a function of the input."""
    if is_per_step(quantity):
        raise InputError(f"{name} is per_step, so choose a step first: model.at(step).")
    if not callable(quantity):
        return quantity
    _check_has_inputs(quantity, name, u)
    return quantity(u)


def evaluate(quantity: Any, name: str, inputs: PyTree | None) -> Any:
    """The quantity, with a function replaced by its value at each row of `inputs`."""
    if not callable(quantity):
        return quantity
    _check_has_inputs(quantity, name, inputs)
    return PerStep(jax.vmap(lambda u: jnp.asarray(quantity(u)))(inputs))


def known_entries(quantity: Any) -> np.ndarray | None:
    """All the numbers of a quantity, unless it is traced, wrapped or a function."""
    return concrete(quantity.values if is_per_step(quantity) else quantity)


def check_quantities(named: dict[str, Any], inputs: PyTree | None, first_step: int) -> None:
    """Refuse concrete values that are not finite, or not covariances where they must be."""
    for name, given in named.items():
        quantity = given if inputs is None else evaluate(given, name, inputs)
        values, step = known_entries(quantity), None
        if values is None:
            continue
        if is_per_step(quantity):
            step = first_step if callable(given) else 0
            if step == 0 and name in ("F", "Q", "b", "B"):
                values, step = values[1:], 1
        if name == "P0" and np.isposinf(values).any():
            raise InputError("P0 has an infinite entry. For a flat prior, use dx.diffuse().")
        (check_covariance if name in ("Q", "R", "P0") else check_finite)(values, name, step)


class Size(NamedTuple):
    """The length of an axis, and the words that tell a user what set it."""

    length: int
    reason: str


def _refusal(name: str, shape: Shape, allowed: list[Shape], *sizes: Size) -> InputError:
    reasons = " and ".join(dict.fromkeys(size.reason for size in sizes))
    options = " or ".join(map(str, dict.fromkeys(allowed)))
    if len(shape) > 2:
        return InputError(
            f"{name} has shape {shape}, which is too many axes. For an entry at each step, pass "
            f"dx.per_step({name}), with time first."
        )
    return InputError(f"{name} has shape {shape}, but must have shape {options}, as {reasons}.")


def vector_shape(name: str, shape: Shape, size: Size) -> Shape:
    """The full shape of a vector; a scalar is repeated."""
    if shape not in (allowed := [(size.length,), ()]):
        raise _refusal(name, shape, allowed, size)
    return allowed[0]


def covariance_shape(name: str, shape: Shape, size: Size) -> Shape:
    """The full shape of a covariance, or of its diagonal if that is all there is."""
    if shape not in (allowed := [(size.length, size.length), (size.length,), ()]):
        raise _refusal(name, shape, allowed, size)
    return shape or allowed[1]


def matrix_shape(name: str, shape: Shape, rows: Size, columns: Size) -> Shape:
    """The full shape of a matrix, from which axes of length 1 may be left out."""
    full = (rows.length, columns.length)
    allowed = [full] + [(math.prod(full),)] * (1 in full) + [()] * (full == (1, 1))
    if shape not in allowed:
        raise _refusal(name, shape, allowed[:1], rows, columns)
    return full


def in_shape(quantity: Any, shape: Shape, dtype: Any) -> Array | PerStep:
    """The quantity as a JAX array of its full `shape`, at each step if it has steps."""
    if is_per_step(quantity):
        return PerStep(jax.vmap(lambda entry: in_shape(entry, shape, dtype))(quantity.values))
    array = jnp.asarray(quantity, dtype)
    return array.reshape(shape) if array.ndim else jnp.broadcast_to(array, shape)
