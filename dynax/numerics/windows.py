"""Rows and short windows of pytrees whose leaves lead with time.

Recent XLA refuses to compile a loop as one kernel if independent operations in it
touch 256 kB or more. So kernels see a long series one window at a time.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PyTree

from dynax.numerics.algebra import put, take


def rows_that_fit(shapes: PyTree, fusable: bool, window_bytes: int) -> int:
    """How many rows of these shapes make a window.

    A step that cannot be fused is slow, and wants longer windows to spread it over.
    """
    widest = max(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(shapes))
    return max(window_bytes // widest, 16 if fusable else 256)


def row_shapes(tree: PyTree) -> PyTree:
    """The shape of one row of every leaf."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), tree)


def blank_rows(shapes: PyTree, count: int) -> PyTree:
    """Room for `count` rows shaped like `shapes`."""
    return jax.tree.map(lambda leaf: jnp.zeros((count, *leaf.shape), leaf.dtype), shapes)


def row(tree: PyTree, index: Int[Array, ""]) -> PyTree:
    """One row of every leaf."""
    return jax.tree.map(lambda leaf: take(leaf, index), tree)


def with_row(tree: PyTree, index: Int[Array, ""], new: PyTree) -> PyTree:
    """`tree` with one row of every leaf replaced."""
    return jax.tree.map(lambda leaf, value: put(leaf, index, value), tree, new)


def window(tree: PyTree, origin: Int[Array, ""] | int, size: int) -> PyTree:
    """`size` rows of every leaf, from `origin` on."""
    return jax.tree.map(
        lambda leaf: lax.dynamic_slice_in_dim(leaf, origin, size, allow_negative_indices=False),
        tree,
    )


def with_window(tree: PyTree, origin: Int[Array, ""], new: PyTree, axis: int = 0) -> PyTree:
    """`tree` with the rows from `origin` on replaced."""
    return jax.tree.map(
        lambda leaf, rows: lax.dynamic_update_slice_in_dim(
            leaf, rows, origin, axis, allow_negative_indices=False
        ),
        tree,
        new,
    )
