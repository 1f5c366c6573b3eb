"""Checking what the plots are given."""

from typing import Any

import numpy as np
from jaxtyping import Float

from dynax.core.arrays import as_array, is_pandas, is_traced
from dynax.core.errors import InputError


def check_moments(result: Any, name: str) -> Any:
    """`result`, which must hold a concrete mean for each step of one series."""
    mean = getattr(result, "mean", None)
    if not hasattr(result, "interval") or len(getattr(mean, "shape", ())) != 2 or is_traced(mean):
        raise InputError(
            f"{name} must be what filter, smooth or forecast returns for one series, outside "
            "jax.jit. Of the results for dx.Sequences, pick one, as in posts[0]. For the "
            "probabilities of regimes, use dx.plot.regimes."
        )
    return result


def as_columns(values: Any, name: str) -> Float[np.ndarray, "T m"]:
    """Data with a column for each sensor."""
    array = np.asarray(as_array(values, name))
    if array.ndim not in (1, 2) or not array.size:
        raise InputError(f"{name} has shape {array.shape}, but must be (T,) or (T, m).")
    return array.reshape(len(array), -1)


def column_names(values: Any) -> list[Any] | None:
    """The names that a user gave to the columns, if any."""
    if not is_pandas(values):
        return None
    names = list(values.columns) if values.ndim == 2 else [values.name]
    return None if names in ([None], list(range(len(names)))) else names


def sensor_names(count: int, *sources: Any) -> list[Any]:
    """The column names of the first of `sources` that has any, or else numbered ones."""
    numbered = [f"y[{i}]" for i in range(count)] if count > 1 else ["y"]
    return next(filter(None, map(column_names, sources)), numbered)


def as_selection(chosen: Any, count: int, name: str) -> list[int]:
    """The places of the chosen columns: by default, all."""
    places = list(range(count)) if chosen is None else np.ravel(chosen).tolist()
    if not places or not all(type(place) is int and -count <= place < count for place in places):
        raise InputError(f"{name} must be indices below {count}, not {chosen!r}.")
    return [place % count for place in places]


def as_names(names: Any, default: list[Any]) -> list[Any]:
    """A name for each panel."""
    names = default if names is None else [names] if isinstance(names, str) else list(names)
    if len(names) != len(default):
        raise InputError(f"names has {len(names)} entries, but the plot shows {len(default)}.")
    return names


def times_of(values: Any, times: Any = None, first: int = 0) -> Any:
    """The time of each row: those given, else the index, else the steps from `first`."""
    if times is None:
        return values.index if is_pandas(values) else first + np.arange(len(values))
    if np.shape(times) != (len(values),):
        raise InputError(f"times has shape {np.shape(times)}, but needs {len(values)} entries.")
    return times if hasattr(times, "inferred_type") else np.asarray(times)


def check_same_rows(observed: Any, mean: Any) -> None:
    """Refuse observations that are not of the result's steps."""
    both_stamped = is_pandas(observed) and is_pandas(mean)
    if len(observed) != len(mean) or (both_stamped and not observed.index.equals(mean.index)):
        raise InputError(
            f"observed must have the result's {len(mean)} steps, and its index if both have one."
        )
