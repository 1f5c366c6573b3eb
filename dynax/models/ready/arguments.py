"""Checking the arguments of the ready-made models."""

import math
import numbers
from typing import Any

import numpy as np
import paramax
from jaxtyping import Bool, Float

from dynax.core.arrays import as_own_array, is_traced
from dynax.core.checks import check_covariance, check_finite
from dynax.core.errors import InputError
from dynax.core.parameters import Parameter, positive
from dynax.core.parameters.base import ArrayParameter
from dynax.models.quantities import Shape


def known_value(parameter: Any) -> np.ndarray | None:
    """The value of a parameter, wrapped or not, unless it is being traced."""
    return None if is_traced(parameter) else np.asarray(parameter)


def as_parameter(value: Any, name: str, shapes: list[Shape] | None) -> Any:
    """A wrapper or a finite array, in one of the `shapes`. None allows any."""
    if not isinstance(value, Parameter):
        if paramax.contains_unwrappables(value):
            raise InputError(f"{name} has wrapped entries. Wrap the whole array, with fixed=.")
        value = as_own_array(value, name)
    if shapes is not None and value.shape not in shapes:
        options = " or ".join(map(str, dict.fromkeys(shapes)))
        raise InputError(f"{name} has shape {value.shape}, but must have shape {options}.")
    if (known := known_value(value)) is not None:
        check_finite(known, name)
    return value


def as_variance(value: Any, name: str, default: Any, size: int | None = None) -> Any:
    """A variance, or with `size` a covariance in any form. None is learned from `default`."""
    shapes = [()] if size is None else [(), (size,), (size, size)]
    value = as_parameter(positive(default) if value is None else value, name, shapes)
    if (known := known_value(value)) is not None:
        check_covariance(known, name)
    return value


def as_damping(value: Any) -> Any:
    """A factor from 0 to 1."""
    value = as_parameter(value, "damping", [()])
    if (known := known_value(value)) is not None and not 0 <= known <= 1:
        raise InputError(f"damping must lie between 0 and 1, not {known}.")
    return value


def learned_entries(parameter: Any) -> Bool[np.ndarray, "..."]:
    """Which entries a fit may change."""
    if isinstance(parameter, ArrayParameter):
        return ~parameter.fixed.array
    return np.zeros(parameter.shape, bool)


def is_held_at(parameter: Any, value: float) -> bool:
    """Whether all entries are known to equal `value`, and will after a fit."""
    return not learned_entries(parameter).any() and bool(np.all(known_value(parameter) == value))


def check_period(period: Any) -> None:
    """Refuse a period that the steps cannot resolve."""
    if not isinstance(period, numbers.Real) or not 2 <= float(period) < math.inf:
        raise InputError(f"period must be a number of steps, at least 2, not {period!r}.")


def check_stable(lags: Float[np.ndarray, "k k*order"], name: str) -> None:
    """Refuse an autoregression, its lags' matrices side by side, that is not stationary."""
    k, size = lags.shape
    radius = np.abs(np.linalg.eigvals(np.vstack([lags, np.eye(size - k, size)]))).max()
    if radius >= 1 - 32 * np.finfo(lags.dtype).eps:
        raise InputError(
            f"{name} is not stationary: it has a root of size {radius:.6g}, not below 1."
        )


def whole_numbers(values: Any, name: str, meaning: str, least: int = 0) -> tuple[int, ...]:
    """A non-empty list of ints from `least` on; `meaning` tells the user what is wanted."""
    array = np.asarray(values, object)
    is_whole = [isinstance(x, int | np.integer) and not isinstance(x, bool) for x in array.flat]
    if array.ndim != 1 or not array.size or not all(is_whole) or array.min() < least:
        raise InputError(f"{name} must be {meaning}, not {values!r}.")
    return tuple(int(x) for x in array)
