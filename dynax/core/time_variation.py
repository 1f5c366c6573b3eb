"""Quantities that differ from step to step."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import paramax
from jaxtyping import Array, Int, PyTree

from dynax.core.arrays import as_own_array, resized
from dynax.core.errors import InputError
from dynax.numerics.algebra import take


class PerStep(eqx.Module):
    """An array whose first axis is time. Make one with `per_step`."""

    values: Any


def per_step(values: Any) -> PerStep:
    """Mark a quantity as time-varying: `values[t]` is its value at step `t`.

    It needs one entry for each step of the data, and of the forecast if there is one.
    Entry 0 of `F`, `Q`, `b` and `B` is unused, as no transition leads into step 0.
    """
    if not isinstance(values, paramax.AbstractUnwrappable):
        values = as_own_array(values, "The argument of per_step")
    if not getattr(values, "shape", ()):
        raise InputError("per_step needs an array whose first axis is time, not a scalar.")
    return PerStep(values)


def is_per_step(node: Any) -> bool:
    """Whether `node` varies with time."""
    return isinstance(node, PerStep)


def at_step[Tree](tree: Tree, step: Int[Array, ""] | int) -> Tree:
    """`tree` with each time-varying quantity replaced by its value at `step`."""
    return jax.tree.map(
        lambda node: take(node.values, step) if is_per_step(node) else node,
        tree,
        is_leaf=is_per_step,
    )


def per_step_shapes(tree: PyTree) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The name and shape of each time-varying quantity."""
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_per_step):
        if is_per_step(node):
            yield jax.tree_util.keystr(path).lstrip("."), node.values.shape


def check_length(tree: PyTree, length: int) -> None:
    """Refuse a time-varying quantity that has not `length` entries."""
    for name, shape in per_step_shapes(tree):
        if shape[0] != length:
            raise InputError(
                f"{name} is per_step with shape {shape}, but needs {length} entries: one for "
                "each step of the data, and of the forecast if there is one."
            )


def with_length[Tree](tree: Tree, length: int) -> Tree:
    """`tree` with each time-varying quantity cut short, or padded with its last entry."""
    return jax.tree.map(
        lambda node: PerStep(resized(node.values, length)) if is_per_step(node) else node,
        tree,
        is_leaf=is_per_step,
    )
