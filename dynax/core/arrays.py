"""Turning numbers, as users hold them, into floating-point arrays."""

import datetime
import numbers
import re
from decimal import Decimal
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from dynax.core.errors import InputError

type AnyArray = Any
"""A NumPy or a JAX array: results come in the kind that the data came in."""

_TIMES = " Dates go in the index of y, and dx.time_steps(y.index, unit) gives the gaps as numbers."
_NUMERAL = re.compile(r" *[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)? *")


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf is being traced by `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def concrete(value: Any) -> np.ndarray | None:
    """The numbers of an array that is not being traced, and None for anything else."""
    is_array = isinstance(value, np.ndarray | np.generic | jax.Array)
    return np.asarray(value) if is_array and not is_traced(value) else None


def is_pandas(value: Any) -> bool:
    """Whether `value` is a Series or a DataFrame, found without importing pandas."""
    return hasattr(value, "iloc")


def _as_number(entry: Any, name: str) -> float:
    if isinstance(entry, numbers.Real | Decimal | np.bool_):
        return float(entry)  # pyright: ignore[reportArgumentType]
    # pandas.NA is recognised by name, so that pandas need not be imported.
    if entry is None or entry is np.ma.masked or type(entry).__name__ == "NAType":
        return np.nan
    hint = _TIMES * isinstance(entry, datetime.date | datetime.timedelta)
    raise InputError(f"{name} must hold real numbers, but holds a {type(entry).__name__}.{hint}")


def _from_objects(entries: np.ndarray, name: str) -> np.ndarray:
    flat = entries.ravel().tolist()
    if texts := [entry for entry in flat if isinstance(entry, str)]:
        # One bad cell makes text of a file's whole column, so that is the one to show.
        worst = next((text for text in texts if not _NUMERAL.fullmatch(text)), texts[0])
        raise InputError(
            f"{name} holds text, such as {worst!r}, where numbers are needed. If it was read "
            "from a file, check the separator, the decimal mark and the spelling of missing "
            "values, and keep dates and labels out of the data's columns."
        )
    return np.array([_as_number(entry, name) for entry in flat], np.float64).reshape(entries.shape)


def _float_type(dtype: Any, name: str) -> type:
    if jnp.issubdtype(dtype, jnp.floating):
        return np.float32 if dtype.itemsize <= 4 else np.float64
    if dtype.kind not in "biu":
        hint = _TIMES * (dtype.kind in "mM")
        raise InputError(f"{name} must hold real numbers, but has dtype {dtype}.{hint}")
    return np.float64


def _from_column(column: Any, name: str) -> np.ndarray:
    if column.dtype.kind == "O":
        return _from_objects(column.to_numpy(dtype=object, na_value=None), name)
    dtype = getattr(column.dtype, "numpy_dtype", column.dtype)
    dtype = dtype if isinstance(dtype, np.dtype) else np.dtype(column.dtype.kind + "8")
    return column.to_numpy(dtype=_float_type(dtype, name), na_value=np.nan)


def _from_pandas(table: Any, name: str) -> np.ndarray:
    if table.ndim == 1:
        return _from_column(table, name)
    if not table.shape[1]:
        raise InputError(f"{name} has no columns. If it was read from a file, check the separator.")
    if all(dtype == np.float64 for dtype in table.dtypes):
        return np.ascontiguousarray(table.to_numpy(np.float64))
    columns = [_from_column(c, f"Column {label!r} of {name}") for label, c in table.items()]
    return np.stack(columns, axis=1)


def _from_jax(value: jax.Array, name: str) -> jax.Array:
    dtype = _float_type(value.dtype, name)
    return value if value.dtype == dtype else value.astype(jax.dtypes.canonicalize_dtype(dtype))


def _holds_jax(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(
        isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)
    )


def as_array(value: Any, name: str) -> AnyArray:
    """`value` as float32 or float64, with NaN for masked, `None` and `pandas.NA` entries.

    JAX arrays, and lists that hold any, give a JAX array. All else gives a NumPy array,
    which is float64 unless the numbers came in a narrower floating-point type.
    """
    if type(value) is np.ndarray and value.dtype == np.float64:
        return value
    if isinstance(value, jax.Array):
        return _from_jax(value, name)
    if is_pandas(value):
        return _from_pandas(value, name)
    try:
        array = jnp.asarray(value) if _holds_jax(value) else np.ma.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not a rectangular array of numbers: {error}") from None
    if isinstance(array, jax.Array):
        return _from_jax(array, name)
    if array.dtype.kind in "OUT":
        return _from_objects(array, name)
    return np.asarray(np.ma.filled(array.astype(_float_type(array.dtype, name)), np.nan))


def as_own_array(value: Any, name: str) -> AnyArray:
    """`as_array`, copied so that the caller's later changes to `value` do not reach it."""
    array = as_array(value, name)
    return array.copy() if isinstance(array, np.ndarray) else array


def resized(array: AnyArray, length: int) -> AnyArray:
    """`array` cut to `length` rows, or padded to that many with its last."""
    return array if len(array) == length else array[np.minimum(np.arange(length), len(array) - 1)]
