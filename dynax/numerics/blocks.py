"""Time cut into short blocks that run side by side, and a prefix scan across them.

Every array here has the blocks on its last axis, as `Lanes` do, and a row for each step
of a block on its first. With blocks of log T steps, a scan across them can afford to
double its reach in a loop (Hillis and Steele 1986): the work is O(T) and the depth
O(log T), as in `lax.associative_scan`, but the operator is compiled only once.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from dynax.numerics.algebra import indices
from dynax.numerics.chunking import cut, joined
from dynax.numerics.lanes import Lanes, is_lanes, lanewise, widened


def block_length(length: int) -> int:
    """The number of steps in each block of a series this long."""
    return length.bit_length()


def block_count(blocks: PyTree) -> int:
    """The number of blocks."""
    return jax.tree.leaves(blocks)[0].shape[-1]


def to_blocks(rows: Array, size: int, fill: Any = None) -> Array:
    """Rows in blocks of `size`, the last completed as by `cut`."""
    return jnp.moveaxis(cut(rows, math.ceil(len(rows) / size), size, fill), 0, -1)


def from_blocks(blocks: PyTree, length: int) -> PyTree:
    """The first `length` rows, in order of time."""
    return joined(jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), blocks), length)


def of_block(blocks: PyTree, index: Any) -> PyTree:
    """One block's own values."""
    return jax.tree.map(lambda x: x[..., index], blocks)


def for_all(values: PyTree, count: int) -> PyTree:
    """The same values for each of `count` blocks."""
    return jax.tree.map(lambda x: widened(x, count), values)


def handed_on(first: PyTree, blocks: PyTree, *, reverse: bool = False) -> PyTree:
    """For each block the values of the one before it, and `first` for the first."""

    def shift(new: Array, x: Array) -> Array:
        parts = [x[..., 1:], new[..., None]] if reverse else [new[..., None], x[..., :-1]]
        return jnp.concatenate(parts, -1)

    return jax.tree.map(shift, first, blocks)


def each_block(function: Callable[..., PyTree], *blocks: PyTree) -> PyTree:
    """`function` of each block's own values. Its custom derivative rules are lost."""
    count = block_count(blocks)
    outputs = lanewise(function, count, *jax.tree.map(Lanes, blocks))
    return jax.tree.map(lambda x: widened(x, count), outputs, is_leaf=is_lanes)


def within_blocks(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: PyTree,
    rows: PyTree,
    *,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """`lax.scan` over the steps of every block at once."""
    return lax.scan(lambda carry, row: each_block(step, carry, row), carry, rows, reverse=reverse)


def across_blocks(join: Callable[[Any, Any], Any], blocks: PyTree, *, reverse: bool = False) -> Any:
    """Each block joined to all before it, by an associative `join(first, second)`."""
    count = block_count(blocks)
    place = indices(count)[::-1] if reverse else indices(count)

    def double(so_far: PyTree, reach: Array) -> tuple[PyTree, None]:
        behind = jax.tree.map(lambda x: jnp.roll(x, -reach if reverse else reach, -1), so_far)
        return jax.tree.map(
            lambda new, old: lax.select(jnp.broadcast_to(place >= reach, old.shape), new, old),
            each_block(join, behind, so_far),
            so_far,
        ), None

    if count == 1:
        return blocks
    return lax.scan(double, blocks, 1 << indices((count - 1).bit_length()))[0]
