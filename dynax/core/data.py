"""One series as the methods take it."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from dynax.core.arrays import as_array, is_pandas, is_traced
from dynax.core.checks import check_finite
from dynax.core.errors import InputError
from dynax.core.frames.labels import Labels
from dynax.core.frames.spacing import check_spacing


class Data(NamedTuple):
    """Observations, in which NaN is missing, and their inputs; every leaf leads with time."""

    y: Float[Array, "T m"]
    inputs: PyTree | None = None
    length: Int[Array, ""] | None = None
    """If `y` is padded with missing rows, the number of steps before them."""

    @property
    def end(self) -> Int[Array, ""] | int:
        """The number of steps, without padding."""
        return len(self.y) if self.length is None else self.length


def _as_input(value: Any, name: str) -> Any:
    # Whole numbers stay whole, so that a function of `u` can index with them.
    if is_pandas(value):
        dtypes = value.dtypes if value.ndim == 2 else [value.dtype]
        if all(dtype.kind in "iu" for dtype in dtypes) and not value.isna().any(axis=None):
            return value.to_numpy(np.int64)
    whole = isinstance(value, jax.Array) or type(value) is np.ndarray
    return value if whole and value.dtype.kind in "biu" else as_array(value, name)


def as_input_tree(inputs: Any, name: str = "inputs") -> PyTree | None:
    """An array, or a dict or named tuple of arrays. A list is one array."""
    return jax.tree.map(
        lambda leaf: _as_input(leaf, name), inputs, is_leaf=lambda node: type(node) in (list, tuple)
    )


def as_inputs(inputs: Any, length: int, reason: str) -> PyTree | None:
    """Inputs with `length` rows and no gaps; `reason` tells the user why that many."""
    if inputs is None:
        return None
    inputs = as_input_tree(inputs)
    for leaf in jax.tree.leaves(inputs):
        if leaf.shape[:1] != (length,):
            raise InputError(f"inputs has shape {leaf.shape}, but needs {length} rows: {reason}.")
        if not is_traced(leaf):
            check_finite(np.asarray(leaf), "inputs", first_step=0)
    return inputs


def as_rows(y: Any, inputs: Any = None, ahead: int = 0) -> Data:
    """`as_data`, without a look at any pandas index."""
    y = as_array(y, "y")
    if y.ndim not in (1, 2) or y.size == 0:
        raise InputError(
            f"y has shape {y.shape}, but must be (T,) or (T, m) with at least one step. "
            "For many series, use dx.Sequences or jax.vmap."
        )
    reason = "one for each row of y" + (" and each step ahead" if ahead else "")
    return Data(y[:, None] if y.ndim == 1 else y, as_inputs(inputs, len(y) + ahead, reason))


def as_data(y: Any, inputs: Any = None, ahead: int = 0, model: Any = None) -> Data:
    """Check a user's series. The inputs must reach `ahead` steps past its end.

    A pandas index must be evenly spaced, unless the `model` or the inputs keep time.
    """
    data = as_rows(y, inputs, ahead)
    check_spacing(Labels.of(y, inputs), model, data.inputs)
    return data
