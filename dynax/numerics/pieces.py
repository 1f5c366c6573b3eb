"""Running a large batch of NumPy data a piece at a time.

XLA takes fresh pages from the system for each large array, which costs more than a
smoother's arithmetic. Pieces reuse their memory, and all batch sizes share their code.
"""

import math
from collections.abc import Callable
from operator import itemgetter

import jax
import numpy as np
from jaxtyping import Array, PyTree

from dynax.numerics.batches import SHARED_WIDTH

_CPU_STEPS, _ACCELERATOR_STEPS = 2**15, 2**26
"""The least steps in a piece, over all its rows, beside which a call's cost is small."""


def rows_per_piece(length: int) -> int:
    """How many series of this length make a piece."""
    steps = _CPU_STEPS if jax.default_backend() == "cpu" else _ACCELERATOR_STEPS
    return SHARED_WIDTH * math.ceil(steps / (SHARED_WIDTH * length))


def in_pieces(function: Callable[[PyTree], PyTree], rows: PyTree, size: int) -> PyTree:
    """`function(rows)` in NumPy, from calls on `size` rows. The last overlaps the one before.

    An output with a single row holds for all rows, and comes back as a read-only view.
    """
    count = len(jax.tree.leaves(rows)[0])
    origins = [min(origin, count - size) for origin in range(0, count, size)]
    places = [slice(origin, origin + size) for origin in origins]
    pieces = (function(jax.tree.map(itemgetter(place), rows)) for place in places)

    def room_for(values: Array) -> np.ndarray:
        shape = (count, *values.shape[1:])
        return np.broadcast_to(values, shape) if len(values) == 1 else np.empty(shape, values.dtype)

    piece = next(pieces)
    whole = jax.tree.map(room_for, piece)
    for place in places:
        # The next piece runs while this one is copied.
        done, piece = piece, next(pieces, None)
        for target, values in zip(jax.tree.leaves(whole), jax.tree.leaves(done), strict=True):
            if target.flags.writeable:
                target[place] = values
    return whole
