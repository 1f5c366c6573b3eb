"""The values that a parameter may take: one rule for the traced guard and the concrete check."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import paramax

from dynax.core.arrays import AnyArray, is_traced
from dynax.core.errors import InputError
from dynax.core.probabilities import SLACK
from dynax.core.time_variation import is_per_step

Axes = tuple[str, ...]
"""What the leading axes of a distribution's parameters count, such as `("state",)`."""


class Domain(NamedTuple):
    """A test of NumPy or JAX arrays, and its `words` for an error."""

    contains: Callable[[AnyArray], AnyArray]
    words: str


def _is_simplex(rows: AnyArray) -> AnyArray:
    return (rows >= 0).all(-1) & (abs(rows.sum(-1) - 1) <= SLACK)


REAL = Domain(lambda x: abs(x) < math.inf, "finite")
POSITIVE = Domain(lambda x: (x > 0) & (x < math.inf), "finite and above 0")
NOT_NEGATIVE = Domain(lambda x: (x >= 0) & (x < math.inf), "finite and at least 0")
PROBABILITY = Domain(lambda x: (x >= 0) & (x <= 1), "between 0 and 1")
SIMPLEX = Domain(_is_simplex, "probabilities that sum to 1")


def concrete(parameter: Any, axes: Axes) -> Iterator[tuple[np.ndarray, Axes]]:
    """The parameter's values and what their leading axes count, unless traced or a function."""
    if callable(parameter):
        return
    parameter = paramax.unwrap(parameter)
    if is_per_step(parameter):
        parameter, axes = parameter.values, ("step", *axes)
    if not is_traced(parameter):
        yield np.asarray(parameter), axes


def place(axes: Axes, index: tuple[int, ...]) -> str:
    """Words such as " (state 1, component 0)"."""
    words = ", ".join(f"{axis} {i}" for axis, i in zip(axes, index, strict=False))
    return f" ({words})" if words else ""


def check_within(domain: Domain, parameter: Any, name: str, axes: Axes) -> None:
    """Refuse concrete values outside the `domain`, and say where the first is."""
    for values, counted in concrete(parameter, axes):
        if domain is SIMPLEX and values.ndim <= len(counted):
            axes_needed = ", ".join([*(f"{axis}s" for axis in counted), "probabilities"])
            raise InputError(f"{name} has shape {values.shape}, but must be ({axes_needed}).")
        if (bad := ~np.asarray(domain.contains(values))).any():
            index = tuple(np.argwhere(bad)[0].tolist())
            raise InputError(
                f"{name}{place(counted, index)} must be {domain.words}, but is {values[index]}."
            )
