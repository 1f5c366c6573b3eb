"""One function of small matrices, applied to very many members that wait on no other."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from dynax.numerics.algebra import SMALL
from dynax.numerics.batches import WIDTH
from dynax.numerics.chunking import map_chunks
from dynax.numerics.dispatch import by_platform
from dynax.numerics.fusion import call_as_kernel
from dynax.numerics.lanes import Lanes, batch_first, lanewise

_REGISTER = 8
"""Lanes past a multiple of this are not vectorised."""


def over_members(function: Callable[[Any, Any], PyTree]) -> Callable[[Any, Any], Any]:
    """`vmap(function, (None, 0))`. The CPU runs it as one kernel, on blocks of lanes.

    `function(shared, member)` must close over no traced values.
    """

    def in_blocks(shared: PyTree, members: PyTree) -> PyTree:
        def of_block(block: PyTree) -> PyTree:
            width = len(jax.tree.leaves(block)[0])
            lanes = jax.tree.map(lambda x: Lanes(jnp.moveaxis(x, 0, -1)), block)
            return batch_first(lanewise(function, width, shared, lanes), width)

        blocks = max(round(len(jax.tree.leaves(members)[0]) / WIDTH), 1)
        return map_chunks(of_block, members, blocks, _REGISTER if blocks > 1 else 1)

    return by_platform(
        jax.vmap(function, (None, 0)), lambda *given: call_as_kernel(in_blocks, given)
    )


def on_each_row(function: Callable[[Array], Array], rows: Array) -> Array:
    """`vmap(function)(rows)`. The CPU takes small matrices in lanes, and large ones in turn."""
    if rows.shape[-1] <= SMALL:
        return over_members(lambda _, row: function(row))(None, rows)
    return by_platform(jax.vmap(function), functools.partial(lax.map, function))(rows)
