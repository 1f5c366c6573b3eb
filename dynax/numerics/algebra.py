"""Products and loops that stay cheap on matrices of a few rows.

XLA's library calls cost a microsecond each and stop a loop from compiling to one
kernel, so small products are written as elementwise code and large ones use BLAS.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree, Shaped

from dynax import _widened
from dynax.numerics.derivatives import pin

SMALL = 12
"""Up to this many rows, elementwise code beats library calls."""

LIBRARY_REDUCTION = 4096
"""XLA hands a reduction of this many elements to a library."""

_LIBRARY_PRODUCT = 2**14
"""From this many multiplications on, a matrix product is worth a BLAS call."""

_LONGEST_SUM = 36
"""Up to this many rows, a BLAS call gains less than it costs to leave the kernel."""


def epsilon(x: Array) -> float:
    """The relative spacing of the floats that `x` is made of, or was widened from."""
    return float(jnp.finfo(np.float32 if _widened.value else x.dtype).eps)


def total(x: Float[Array, "k *rest"]) -> Float[Array, " *rest"]:
    """The sum over the first axis."""
    return lax.reduce_sum(x, (0,))


def outer(a: Float[Array, " n"], b: Float[Array, " m"]) -> Float[Array, "n m"]:
    """The outer product."""
    shape = (len(a), len(b))
    return lax.broadcast_in_dim(a, shape, (0,)) * lax.broadcast_in_dim(b, shape, (1,))


def dot(a: Float[Array, "*n k"], b: Float[Array, "k *m"]) -> Float[Array, "..."]:
    """`a @ b` for vectors and matrices, in full precision on every platform."""
    shape = a.shape + b.shape[1:]
    if max(shape) > SMALL:
        if len(shape) == 3 and math.prod(shape) < _LIBRARY_PRODUCT:
            return sweep(lambda _, row: (None, dot(row, b)), None, a)[1]
        return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)
    inner = a.ndim - 1
    left = lax.broadcast_in_dim(a, shape, tuple(range(a.ndim)))
    right = lax.broadcast_in_dim(b, shape, tuple(range(inner, len(shape))))
    return lax.reduce_sum(left * right, (inner,))


@jax.jit
def product(a: Float[Array, "n k"], b: Float[Array, "k m"]) -> Float[Array, "n m"]:
    """`dot` for a chain of matrices in a CPU kernel. It is slow to differentiate.

    Each row is a sum of the rows of `b`, written out, which XLA vectorises better than its own
    product. Held flat, `b` is really transposed if it needs to be, not read in strides.
    """
    if not SMALL < max(a.shape + b.shape) <= _LONGEST_SUM:
        return dot(a, b)

    def next_row(flat: Array, weights: Array) -> tuple[Array, Array]:
        terms = map(lax.mul, jnp.unstack(weights), jnp.split(flat, len(b)), strict=False)
        return flat, functools.reduce(lax.add, terms)

    return lax.scan(next_row, lax.optimization_barrier(b.ravel()), a)[1]


def gram(rows: Float[Array, "k n"]) -> Float[Array, "n n"]:
    """`rows.T @ rows`: the covariance of which `rows` is a root."""
    return dot(rows.T, rows)


def sandwich(A: Float[Array, "m n"], P: Float[Array, "n n"]) -> Float[Array, "m m"]:
    """`A @ P @ A.T`."""
    return dot(dot(A, P), A.T)


def as_matrix(cov: Float[Array, "n n"] | Float[Array, " n"]) -> Float[Array, "n n"]:
    """A covariance in full, given it or its diagonal."""
    return jnp.diag(cov) if cov.ndim == 1 else cov


def diagonal(matrix: Float[Array, "n n"]) -> Float[Array, " n"]:
    """The diagonal, as a strided slice: `jnp.diagonal` is a gather, which cannot fuse."""
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def take(x: Shaped[Array, "..."], index: Int[Array, ""] | int, axis: int = 0) -> Array:
    """One slice of `x`; an index out of range takes the nearest end."""
    return lax.dynamic_index_in_dim(x, index, axis, keepdims=False, allow_negative_indices=False)


def put(x: Shaped[Array, "k *rest"], index: Int[Array, ""], row: Array) -> Array:
    """`x` with one slice along the first axis replaced."""
    return lax.dynamic_update_index_in_dim(x, row, index, 0, allow_negative_indices=False)


def indices(size: int) -> Int[Array, " size"]:
    """0 to `size - 1`, in a type that does not depend on JAX's x64 flag."""
    return lax.iota(np.int32, size)


def first_largest(x: Float[Array, " k"]) -> Int[Array, ""]:
    """`argmax`, from plain reductions, which fuse and vectorise better."""
    places = jnp.where(x == lax.reduce_max(x, (0,)), indices(len(x)), np.int32(len(x) - 1))
    return lax.reduce_min(places, (0,))


def sweep(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: PyTree,
    rows: PyTree,
    *,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """`lax.scan`, without the cost of compiling a loop where there is one row."""
    if len(jax.tree.leaves(rows)[0]) != 1:
        return lax.scan(step, carry, rows, reverse=reverse)
    carry, out = step(carry, jax.tree.map(lambda x: lax.squeeze(x, (0,)), rows))
    return carry, jax.tree.map(lambda x: lax.expand_dims(x, (0,)), out)


def drop_residue(value: Array, terms: Array, tolerance: float | Array) -> Array:
    """Zero where `value` is only the rounding left by cancelling `terms`."""
    return pin(jnp.where(lax.abs(value) <= tolerance * lax.abs(terms), 0, value), value)


def dot_without_residue(a: Array, b: Array, tolerance: float | Array) -> Array:
    """`a @ b`, with exact zeros where its terms cancel."""
    return drop_residue(dot(a, b), dot(lax.abs(a), lax.abs(b)), tolerance)
