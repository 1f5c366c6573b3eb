"""Running a compiled function on any number of rows, with one compilation.

Rows go through in chunks of a fixed width. A search hands over only the rows that
still need work, so one that has finished costs nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PyTree

from dynax.core.precision import call_compiled

Rows = Int[np.ndarray, " k"]


def take(tree: PyTree, rows: Any) -> Any:
    """Some rows of every leaf."""
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def put(tree: PyTree, rows: Any, values: PyTree) -> None:
    """Overwrite some rows of every leaf."""
    for leaf, value in zip(jax.tree.leaves(tree), jax.tree.leaves(values), strict=True):
        leaf[rows] = value


def _on_chunk(function: Callable[..., Any], shared: tuple, chunk: tuple) -> Any:
    if len(jax.tree.leaves(chunk)[0]) > 1:
        return jax.vmap(lambda row: function(*shared, *row))(chunk)
    return take(function(*shared, *take(chunk, 0)), None)


class Lanes(NamedTuple):
    """How many rows one call takes."""

    width: int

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
        return jax.tree.map(lambda *chunks: np.concatenate(chunks)[:count], *outputs)
