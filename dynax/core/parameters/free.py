"""Parameters without constraints: an array, or every array of a pytree."""

import numbers
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Int, PyTree

from dynax.core.arrays import AnyArray
from dynax.core.errors import InputError
from dynax.core.parameters.base import ArrayParameter, Kind, Parameter, Request, as_prior


class Free(ArrayParameter):
    """An array, stored as it is."""

    def constrained(self) -> AnyArray:
        """The array."""
        return self.raw

    def kinds(self) -> Int[np.ndarray, "..."]:
        """Plain numbers."""
        return self.kinds_where_free(Kind.LINEAR)


class FreeTree(Parameter):
    """A pytree of free arrays. Its other leaves, such as activation functions, are static."""

    arrays: PyTree
    structure: Any = eqx.field(static=True)
    others: tuple[Any, ...] = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, ...]:
        """A pytree has none."""
        raise InputError("free() of a pytree stands where one array is needed. Pass an array.")

    def unwrap(self) -> PyTree:
        """The pytree, given that its arrays have been unwrapped."""
        return eqx.combine(self.arrays, self.structure.unflatten(self.others), is_leaf=_is_wrapped)

    def __repr__(self) -> str:
        return f"free({eqx.tree_pformat(self.unwrap())})"


def _is_wrapped(node: Any) -> bool:
    return isinstance(node, Parameter)


def _is_one_array(node: Any) -> bool:
    if type(node) is list or type(node) is tuple:
        return all(isinstance(x, numbers.Real | list | tuple) and _is_one_array(x) for x in node)
    return node is None or jax.tree_util.all_leaves([node])


def _wrap_leaf(path: tuple, leaf: Any, fixed: Any) -> Any:
    # A whole number in a dict is a starting value. In a module it is a size or an index.
    in_dict = isinstance(path[-1], jax.tree_util.DictKey)
    if eqx.is_inexact_array_like(leaf) or (in_dict and type(leaf) is int):
        return free(leaf, fixed=fixed)
    return leaf


def free(value: PyTree, *, fixed: PyTree = None, prior: Any = None) -> Parameter:
    """Learn an array, or all floating-point leaves of a pytree such as a neural network.

    For a pytree, `fixed` is a pytree of masks that may stop short of the leaves, and the
    prior's `log_prob` is given the whole pytree. See `positive` for the keywords.
    """
    scalars = type(value) is list and all(getattr(x, "shape", None) == () for x in value)
    if scalars or _is_wrapped(value) or _is_one_array(value):
        request = Request.of("free", value, fixed, prior)
        return request.build(Free, request.value)

    def wrap(path: tuple, mask: Any, branch: PyTree) -> PyTree:
        return jax.tree.map_with_path(
            lambda rest, leaf: _wrap_leaf(path + rest, leaf, mask), branch, is_leaf=_is_wrapped
        )

    wrapped = jax.tree.map_with_path(wrap, fixed, value, is_leaf=_is_one_array)
    arrays, rest = eqx.partition(
        wrapped, lambda x: _is_wrapped(x) or eqx.is_array(x), is_leaf=_is_wrapped
    )
    others, structure = jax.tree.flatten(rest)
    return FreeTree(as_prior(prior), arrays, structure, tuple(others))
