"""The index and column names of a user's series, and putting them on results."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np

from dynax.core.arrays import AnyArray, is_pandas, is_traced
from dynax.core.errors import InputError


def labelled(values: AnyArray, index: Any, columns: Any = None) -> Any:
    """A (T,) array as a Series, or a (T, k) one as a DataFrame. Any other stays as it is.

    So does every array if `index` is None, or under a trace.
    """
    if index is None or is_traced(values) or np.ndim(values) not in (1, 2):
        return values
    import pandas as pd

    if np.ndim(values) == 1:
        return pd.Series(np.asarray(values), index, copy=False)
    return pd.DataFrame(np.asarray(values), index, columns, copy=False)


def labelled_like(values: Any, source: Any) -> Any:
    """`values` with the labels of `source`, if it has any. A list has some for each series."""
    if type(source) is list:
        return [labelled_like(*pair) for pair in zip(values, source, strict=True)]
    if not is_pandas(source):
        return values
    return labelled(values, source.index, getattr(source, "columns", None))


def _shared_index(named: list[tuple[str, Any]]) -> None:
    """Refuse pandas objects whose stamps differ in any row that they all have."""
    from dynax.core.frames.stamps import shown

    for name, index in named[1:]:
        # Only the inputs have stamps for the steps ahead, so they also answer to each other.
        for other, wanted in named[:2]:
            own, wanted = index[: len(wanted)], wanted[: len(index)]
            if not own.equals(wanted) and (differ := own.astype(object) != wanted).any():
                row = int(np.argmax(differ))
                raise InputError(
                    f"The index of {name} has {shown(own[row])} at step {row}, where that of "
                    f"{other} has {shown(wanted[row])}. Align them, as inputs.reindex(y.index) "
                    "does, or pair rows by position with inputs.to_numpy()."
                )


@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """The `index` and `columns` of `y`, and the index of its inputs if they have one."""

    index: Any
    columns: Any
    input_index: Any = None

    @classmethod
    def of(cls, y: Any, inputs: Any = None) -> Labels | None:
        """None unless `y` is from pandas. Inputs whose stamps disagree are refused."""
        indexes = [("y", y.index)] if is_pandas(y) else []
        if inputs is not None and type(inputs) is not np.ndarray:
            leaves = jax.tree.leaves_with_path(inputs, lambda node: type(node) in (list, tuple))
            for path, leaf in leaves:
                if is_pandas(leaf):
                    indexes.append((f"inputs{jax.tree_util.keystr(path)}", leaf.index))
        if len(indexes) > 1:
            _shared_index(indexes)
        if not is_pandas(y):
            return None
        columns = y.columns if y.ndim == 2 else None if y.name is None else [y.name]
        return cls(y.index, columns, indexes[1][1] if len(indexes) > 1 else None)

    def _indexes(self) -> list[Any]:
        import pandas as pd

        return [pd.Index([] if x is None else x) for x in vars(self).values()]

    # Labels are static in `Sequences`, where JAX compares them by value.
    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Labels):
            return False
        return all(a.identical(b) for a, b in zip(self._indexes(), other._indexes(), strict=True))

    def __hash__(self) -> int:
        return hash(len(self.index))


def on_states(values: AnyArray, labels: Labels | None) -> Any:
    """An array with a row for each step, under the index."""
    return values if labels is None else labelled(values, labels.index)


def on_sensors(values: AnyArray, labels: Labels | None) -> Any:
    """An array shaped like `y`, under its index and column names."""
    return values if labels is None else labelled(values, labels.index, labels.columns)


def with_mean(moments: Any, mean: Any) -> Any:
    """A result with its `mean` labelled, from which `std` and `interval` take their labels."""
    return moments if mean is moments.mean else eqx.tree_at(lambda m: m.mean, moments, mean)
