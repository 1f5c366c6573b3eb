"""Running a compiled function on any number of rows, with one compilation.

Rows go through in chunks of a fixed width. A search hands over only the rows that
still need work, so one that has finished costs nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int, PyTree

from dynax.core.precision import call_compiled, to_host
from dynax.numerics.sharding import map_rows, rows_per_call, rows_worth_singly, shard_rows

Rows = Int[np.ndarray, " k"]


def take(tree: PyTree, rows: Any) -> Any:
    """Some rows of every leaf."""
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def put(tree: PyTree, rows: Any, values: PyTree) -> None:
    """Overwrite some rows of every leaf."""
    for leaf, value in zip(jax.tree.leaves(tree), jax.tree.leaves(values), strict=True):
        leaf[rows] = value


def on_device(tree: PyTree) -> PyTree:
    """`tree` with its arrays as JAX's, which compiles nothing."""
    arrays = np.ndarray | np.generic
    return jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, arrays) else x, tree)


def _on_chunk(function: Callable[..., Any], mesh: Mesh | None, shared: tuple, chunk: tuple) -> Any:
    if mesh is None and len(jax.tree.leaves(chunk)[0]) == 1:
        return take(function(*shared, *take(chunk, 0)), None)
    return map_rows(lambda shared, row: function(*shared, *row), mesh, shared, chunk)


class Chunks(NamedTuple):
    """How many rows one call takes, and the devices that share them."""

    width: int
    mesh: Mesh | None = None

    @classmethod
    def for_rows(cls, count: int, mesh: Mesh | None = None) -> Chunks:
        """Chunks that suit `count` rows."""
        return cls(rows_per_call(count, mesh), mesh)

    def narrowed(self, count: int) -> Chunks:
        """These chunks, or single rows if `count` of those cost less than one wide call."""
        return Chunks(1) if self.mesh is None and count <= rows_worth_singly() else self

    def _send(self, function: Callable[..., Any], shared: tuple, chunk: tuple) -> Any:
        chunk = chunk if self.mesh is None else shard_rows(chunk, self.mesh)
        return call_compiled(_on_chunk, function, self.mesh, shared, chunk)

    def map(
        self, function: Callable[..., Any], shared: tuple, count: int, each: Callable[[Rows], tuple]
    ) -> Any:
        """`function(*shared, *row)` for `count` rows, which `each` supplies by their numbers."""
        # The last chunk repeats its last row. All are sent off before any is waited for.
        numbers = np.minimum(np.arange(count + -count % self.width), count - 1)
        chunks = numbers.reshape(-1, self.width)
        outputs = [self._send(function, shared, each(chunk)) for chunk in chunks]
        return jax.tree.map(lambda *x: np.concatenate([*map(to_host, x)])[:count], *outputs)
