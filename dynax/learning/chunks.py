"""Running a compiled function on any number of rows, with one compilation.

Rows go through in chunks of a fixed width. A search hands over only the rows that
still need work, so one that has finished costs nothing.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Int, PyTree

from dynax.core.precision import call_compiled

Rows = Int[np.ndarray, " k"]

_FEWEST_TO_BATCH = 8
"""Fewer rows than this go one at a time, through the code compiled for a single fit."""


def take(tree: PyTree, rows: Any) -> Any:
    """Some rows of every leaf."""
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def put(tree: PyTree, rows: Any, values: PyTree) -> None:
    """Overwrite some rows of every leaf."""
    for leaf, value in zip(jax.tree.leaves(tree), jax.tree.leaves(values), strict=True):
        leaf[rows] = value


def on_device(tree: PyTree) -> PyTree:
    """`tree` with its arrays as JAX's, which compiles nothing."""
    return jax.tree.map(lambda leaf: jax.device_put(leaf) if eqx.is_array(leaf) else leaf, tree)


def _on_chunk(function: Callable[..., Any], shared: tuple, chunk: tuple) -> Any:
    if len(jax.tree.leaves(chunk)[0]) > 1:
        return jax.vmap(lambda row: function(*shared, *row))(chunk)
    return take(function(*shared, *take(chunk, 0)), None)


class Chunks(NamedTuple):
    """How many rows one call takes."""

    width: int

    @classmethod
    def for_rows(cls, count: int) -> "Chunks":
        """A width that suits `count` rows, from so few choices that most counts share one."""
        if count < _FEWEST_TO_BATCH:
            return cls(1)
        # A CPU wants a chunk that fills its vector registers, and an accelerator all at once.
        widest = 64 if jax.default_backend() == "cpu" else 4096
        return cls(min(widest, max(64, 2 ** math.ceil(math.log2(count)))))

    def map(
        self, function: Callable[..., Any], shared: tuple, count: int, each: Callable[[Rows], tuple]
    ) -> Any:
        """`function(*shared, *row)` for `count` rows, which `each` supplies by their numbers."""
        # The last chunk repeats its last row. All are sent off before any is waited for.
        numbers = np.minimum(np.arange(count + -count % self.width), count - 1)
        outputs = [
            call_compiled(_on_chunk, function, shared, each(chunk))
            for chunk in numbers.reshape(-1, self.width)
        ]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *outputs)
