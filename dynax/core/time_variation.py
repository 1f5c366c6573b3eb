"""Quantities that differ from step to step."""

from typing import Any, TypeVar

import equinox as eqx
import jax
from jaxtyping import Array, Int

from dynax.numerics.algebra import take

Tree = TypeVar("Tree")


class PerStep(eqx.Module):
    """An array whose first axis is time. Make one with `per_step`."""

    values: Any


def is_per_step(node: Any) -> bool:
    """Whether `node` varies with time."""
    return isinstance(node, PerStep)


def at_step(tree: Tree, step: Int[Array, ""]) -> Tree:
    """`tree` with each time-varying quantity replaced by its value at `step`."""
    return jax.tree.map(
        lambda node: take(node.values, step) if is_per_step(node) else node,
        tree,
        is_leaf=is_per_step,
    )
