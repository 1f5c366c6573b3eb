"""The forms that a model's matrices and vectors may take, and the shapes they must have.

A quantity is an array, a wrapped parameter, `per_step` entries of either, or a
function of the step's input `u`.
"""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import paramax
from jaxtyping import Array, PyTree

from dynax.core.arrays import as_own_array
from dynax.core.errors import InputError
from dynax.core.time_variation import PerStep, is_per_step

Shape = tuple[int, ...]


def as_quantity(value: Any, name: str) -> Any:
    """What a model stores for a user's `value`: a pytree whose leaves are all arrays."""
    if value is None or isinstance(value, PerStep | paramax.AbstractUnwrappable):
        return value
    if callable(value):
        return value if isinstance(value, eqx.Module) else jax.tree_util.Partial(value)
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


def evaluate(quantity: Any, name: str, inputs: PyTree | None) -> Any:
    """The quantity, with a function replaced by its value at each row of `inputs`."""
    if not callable(quantity):
        return quantity
    if inputs is None:
        raise InputError(f"{name} is a function of the input u, so inputs are needed.")
    return PerStep(jax.vmap(lambda u: jnp.asarray(quantity(u)))(inputs))


class Size(NamedTuple):
    """The length of an axis, and the words that tell a user what set it."""

    length: int
    reason: str


def _refusal(name: str, shape: Shape, allowed: list[Shape], *sizes: Size) -> InputError:
    reasons = " and ".join(dict.fromkeys(size.reason for size in sizes))
    options = " or ".join(map(str, dict.fromkeys(allowed)))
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
