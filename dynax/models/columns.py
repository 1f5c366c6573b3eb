"""Reading regressors and time steps from the inputs."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from dynax.core.arrays import AnyArray
from dynax.core.checks import check_count
from dynax.core.errors import InputError


class Columns(eqx.Module):
    """Some numbers of each step's input: all of an array's row, or a dict's entries by name."""

    user: str = eqx.field(static=True)
    """Who needs them, for errors."""
    count: int = eqx.field(static=True)
    names: tuple[str, ...] | None = eqx.field(static=True, default=None)

    def __call__(self, u: PyTree) -> Float[Array, " count"]:
        """The numbers in one step's input."""
        row = jnp.concatenate([entry.ravel() for entry in self._entries(u, 0)])
        return row.astype(jnp.result_type(float, row))

    def table(self, inputs: PyTree) -> Float[np.ndarray, "T count"]:
        """The numbers of all steps, from concrete inputs."""
        return np.hstack(
            [np.reshape(x, (len(x), -1)) for x in self._entries(inputs, 1)], dtype=float
        )

    def _entries(self, u: PyTree, leading: int) -> list[AnyArray]:
        if u is None:
            raise InputError(f"{self.user} is read from the inputs, so inputs are needed.")
        if self.names is not None:
            return [self._sized(self._entry(u, x), leading, f"inputs[{x!r}]") for x in self.names]
        if not hasattr(u, "shape"):
            raise InputError(f"{self.user} needs inputs as one array. Name the entries of a dict.")
        return [self._sized(u, leading, "inputs")]

    def _entry(self, u: PyTree, name: str) -> AnyArray:
        if not isinstance(u, Mapping):
            raise InputError(
                f"{self.user} reads {name!r} by name, so inputs must be a DataFrame or a dict, "
                f"such as {{{name!r}: values}}. If a DataFrame gets this error, pass dict(frame)."
            )
        if name not in u:
            raise InputError(f"{self.user} needs inputs[{name!r}], but there are only {list(u)}.")
        return u[name]

    def _sized(self, entry: AnyArray, leading: int, name: str) -> AnyArray:
        size, count = math.prod(entry.shape[leading:]), 1 if self.names else self.count
        if size != count:
            raise InputError(f"{self.user} needs {count} per step, but {name} has {size}.")
        return entry


def as_columns(regressors: Any, user: str) -> Columns:
    """The input columns that `user` reads: a count of them, or their names."""
    if not isinstance(regressors, Iterable):
        return Columns(user, check_count(regressors, "The number of regressors"))
    names = (regressors,) if isinstance(regressors, str) else tuple(regressors)
    if not all(isinstance(name, str) for name in names) or not 0 < len(set(names)) == len(names):
        raise InputError(
            "regressors must be their number, or a list of different names. Their values go "
            "to each verb, as inputs=."
        )
    return Columns(user, len(names), names)


def columns_in(tree: PyTree) -> list[Columns]:
    """All that the parts of `tree` read."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Columns))
    return [node for node in nodes if isinstance(node, Columns)]


def input_names(tree: PyTree) -> tuple[str, ...]:
    """The inputs that any part of `tree` reads by name."""
    return tuple(name for columns in columns_in(tree) for name in columns.names or ())
