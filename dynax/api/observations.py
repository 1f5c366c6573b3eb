"""One step's observation and input, as users hold them. The usual forms cost next to nothing."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, PyTree

from dynax.core.arrays import as_array
from dynax.core.data import Data, as_input_tree
from dynax.core.errors import InputError
from dynax.core.time_variation import at_step
from dynax.inference.method import Method
from dynax.models.base import StateSpaceModel
from dynax.numerics.double import is_tracing


class Window(NamedTuple):
    """The steps that `Online.smoothed` covers, and the filtered `state` before them, if any."""

    state: Any
    y: Float[np.ndarray, "steps m"]
    inputs: PyTree | None


def refuse_tracing() -> None:
    """Refuse to keep traced values in an object that outlives the trace."""
    if is_tracing():
        raise InputError(
            "Online runs from Python, so it cannot be traced. Under jit or scan, use the "
            "method's own predict and update."
        )


def as_observation(y: Any, dtype: np.dtype | None) -> Float[np.ndarray, " m"]:
    """`y` as a vector of `dtype`, or of its own precision if that is None."""
    if type(y) is np.ndarray and y.dtype is dtype and y.ndim == 1:
        return y
    if isinstance(y, float):
        return np.array([y], dtype)
    if type(y) in (list, tuple) and all(isinstance(entry, float) for entry in y):
        return np.array(y, dtype)
    refuse_tracing()
    y = np.asarray(as_array(y, "y"), dtype)
    if y.ndim > 1:
        raise InputError(f"y has shape {y.shape}, but step takes one step's (m,). Use extend.")
    return y.reshape(-1)


def as_step_input(u: Any) -> PyTree:
    """`u` as NumPy arrays. Whole numbers stay whole, so that a function can index with them."""
    if isinstance(u, dict):
        return {name: as_step_input(value) for name, value in u.items()}
    if type(u) in (np.ndarray, float, int) or isinstance(u, np.number):
        array = np.asarray(u)
        if array.dtype.kind in "fiu":
            return array
    refuse_tracing()
    return jax.tree.map(np.asarray, as_input_tree(u, "u"))


def as_one_row(y: np.ndarray, u: PyTree | None) -> Data:
    """One step as a series."""
    return jax.tree.map(lambda leaf: leaf[None], Data(y, u))  # pyright: ignore[reportArgumentType]


def _first_prediction(method: Method, model: StateSpaceModel, u: PyTree | None) -> Any:
    return method.observe(at_step(model, 0), method.init(model), u).mean


def blank_observation(
    method: Method, model: StateSpaceModel, u: PyTree | None
) -> Float[np.ndarray, " m"]:
    """The observation in which every sensor is missing."""
    with jax.enable_x64(True):
        shape = eqx.filter_eval_shape(_first_prediction, method, model, u).shape
    return np.full(shape, np.nan)
