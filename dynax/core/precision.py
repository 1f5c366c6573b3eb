"""Precision follows the data, and calling twice compiles once.

NumPy data are computed on in float64 whether or not JAX's x64 flag is on: the flag is
set for the length of the call, and NumPy arrays come back.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from dynax.core.arrays import AnyArray
from dynax.numerics.double import in_float64, is_tracing
from dynax.numerics.inline import as_short_call

_NUMERIC = (np.ndarray, jax.Array, float, np.generic)
_DOUBLE = np.dtype(np.float64)


@functools.cache
def _is_floating(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, _NUMERIC) and _is_floating(getattr(leaf, "dtype", float))


def cast[Tree](tree: Tree, dtype: Any) -> Tree:
    """`tree` with every floating-point leaf as a JAX array of `dtype`."""
    return jax.tree.map(lambda x: jnp.asarray(x, dtype) if _is_float(x) else x, tree)


def _call(function: Callable[..., Any], structure: Any, fixed: tuple, numbers: list) -> Any:
    leaves = [a if b is None else b for a, b in zip(fixed, numbers, strict=True)]
    return function(*structure.unflatten(leaves))


_call_nested = jax.jit(_call, static_argnums=(0, 1, 2))


# XLA leaves half of an AVX-512 register idle unless asked, which only the outermost jit may do.
@functools.partial(
    jax.jit, static_argnums=(0, 1, 2), compiler_options={"xla_cpu_prefer_vector_width": 512}
)
def _call_outermost(
    function: Callable[..., Any], structure: Any, fixed: tuple, numbers: list
) -> Any:
    return as_short_call(functools.partial(_call, function, structure, fixed), numbers)


def call_compiled[Output](function: Callable[..., Output], *args: PyTree) -> Output:
    """`function(*args)` under `jit`, in which leaves other than arrays and floats are static.

    `equinox.filter_jit` does the same, but takes as long as a short filter to dispatch.
    """
    leaves, structure = jax.tree.flatten(args)
    fixed = tuple([None if isinstance(leaf, _NUMERIC) else leaf for leaf in leaves])
    numbers = [leaf if held is None else None for leaf, held in zip(leaves, fixed, strict=True)]
    return (_call_nested if is_tracing() else _call_outermost)(function, structure, fixed, numbers)


def to_host(leaf: jax.Array) -> AnyArray:
    """A writable NumPy copy, gathered from all hosts; a traced array or a key stays as it is."""
    if isinstance(leaf, jax.core.Tracer) or not isinstance(
        getattr(leaf, "dtype", _DOUBLE), np.dtype
    ):
        return leaf
    if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        leaf = multihost_utils.process_allgather(leaf, tiled=True)
    return np.array(leaf)[()]


def on_host(tree: PyTree) -> PyTree:
    """`tree` with its concrete arrays as NumPy's, from whichever devices and hosts."""
    return jax.tree.map(lambda x: to_host(x) if isinstance(x, jax.Array) else x, tree)


class Precision(NamedTuple):
    """The floating-point type of a computation, and whether NumPy arrays come out."""

    dtype: np.dtype
    on_host: bool

    @classmethod
    def of(cls, tree: PyTree) -> Precision:
        """That of the JAX leaves if there are any, else of the rest; the coarsest counts."""
        if type(tree) is np.ndarray and tree.dtype is _DOUBLE:
            return cls(tree.dtype, True)
        leaves = [leaf for leaf in jax.tree.leaves(tree) if _is_float(leaf)]
        on_device = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
        single = any(getattr(leaf, "itemsize", 8) < 8 for leaf in on_device or leaves)
        return cls(np.dtype(np.float32 if single else np.float64), not on_device)

    def scope(self) -> contextlib.AbstractContextManager:
        """A context in which JAX can compute in this type."""
        return jax.enable_x64(True) if self.dtype == _DOUBLE else contextlib.nullcontext()

    def export[Tree](self, tree: Tree) -> Tree:
        """Results as the user gets them. Call this outside `scope`."""
        return jax.tree.map(to_host, tree) if self.on_host else tree

    def run[Output](self, function: Callable[..., Output], *args: PyTree) -> Output:
        """`function(*args)`, compiled, in this precision."""
        if is_tracing() and self.dtype != jax.dtypes.canonicalize_dtype(self.dtype):
            return in_float64(lambda: call_compiled(function, *args))
        with self.scope():
            output = call_compiled(function, *args)
        return self.export(output)
