"""The two equations of a linear model, each `matrix x + offset + control u + noise`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from dynax.core.errors import InputError
from dynax.core.system import Affine
from dynax.core.time_variation import PerStep
from dynax.models.quantities import (
    Shape,
    Size,
    covariance_shape,
    evaluate,
    in_shape,
    matrix_shape,
    step_shape,
    vector_shape,
)
from dynax.numerics.algebra import dot


class Equation(NamedTuple):
    """The names of an equation's quantities."""

    matrix: str
    noise: str
    offset: str
    control: str


TRANSITION = Equation("F", "Q", "b", "B")
EMISSION = Equation("H", "R", "d", "D")


def check_shapes(
    equation: Equation, quantities: dict[str, Any], states: Size, inputs: Size | None = None
) -> dict[str, Shape]:
    """The full shape of each quantity whose shape is known, or an error that names it."""
    shapes = {name: step_shape(quantity) for name, quantity in quantities.items()}
    rows, matrix = states, shapes[equation.matrix]
    if equation == EMISSION:
        if matrix is None:
            return {}
        rows = Size(matrix[0] if len(matrix) == 2 else 1, f"H has shape {matrix}")
    control = shapes[equation.control] or (1,)
    if inputs is None:
        is_column = len(control) == 1 and rows.length > 1
        inputs = Size(1 if is_column else control[-1], rows.reason)
    rules = {
        equation.matrix: lambda name, shape: matrix_shape(name, shape, rows, states),
        equation.noise: lambda name, shape: covariance_shape(name, shape, rows),
        equation.offset: lambda name, shape: vector_shape(name, shape, rows),
        equation.control: lambda name, shape: matrix_shape(name, shape, rows, inputs),
    }
    return {name: rules[name](name, shape) for name, shape in shapes.items() if shape is not None}


def _input_rows(inputs: PyTree | None, control: str, dtype: Any) -> Float[Array, "T k"]:
    if inputs is None:
        raise InputError(f"The model has an input matrix {control}, so inputs are needed.")
    if getattr(inputs, "ndim", None) not in (1, 2):
        raise InputError(f"{control} multiplies the inputs, which must be one (T, k) array.")
    return jnp.asarray(inputs, dtype).reshape(len(inputs), -1)


def _values(quantity: Array | PerStep) -> tuple[Array, int | None]:
    return (quantity.values, 0) if isinstance(quantity, PerStep) else (quantity, None)


def terms(
    equation: Equation, quantities: dict[str, Any], states: Size, inputs: PyTree | None, dtype: Any
) -> Affine:
    """An equation's arrays in full shape, with the inputs folded into the offset."""
    given = {name: evaluate(quantity, name, inputs) for name, quantity in quantities.items()}
    rows = width = None
    if given[equation.control] is not None:
        rows = _input_rows(inputs, equation.control, dtype)
        width = Size(rows.shape[1], f"the inputs have shape {rows.shape}")
    shapes = check_shapes(equation, given, states, width)
    matrix, noise, offset, control = (
        None if given[name] is None else in_shape(given[name], shapes[name], dtype)
        for name in equation
    )
    if control is not None and rows is not None:
        control, axis = _values(control)
        pushes = jax.vmap(dot, (axis, 0))(control, rows)
        if offset is not None:
            pushes += offset.values if isinstance(offset, PerStep) else offset[None]
        offset = PerStep(pushes)
    return Affine(matrix, noise, offset)
