"""The directions of L-BFGS for a batch of rows (Byrd, Nocedal and Schnabel 1994).

With past steps S and their changes of gradient Y, the usual two loops are solves with the
triangle of S Y' in which a step is no later than a change. Its inverse is kept up to date, so a
direction is a few products. `optax.scale_by_lbfgs` gives the same, but takes a quarter of a
second to compile, and then longer to call than a short filter.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from dynax.learning.chart import Vectors


def memory_size(count: int) -> int:
    """How many steps L-BFGS remembers, when it learns `count` numbers."""
    # More steps help on a hard problem, until moving them about costs as much as the filter.
    return max(10, min(3 * count, 100, 30_000 // count))


class Memory(NamedTuple):
    """The last few steps of each row, in a ring. A place that is unused holds zeros."""

    steps: Float[np.ndarray, "k size p"]
    changes: Float[np.ndarray, "k size p"]
    bends: Float[np.ndarray, "k size 1"]
    """Each step times its change."""
    inverse: Float[np.ndarray, "k size size"]

    @classmethod
    def empty(cls, rows: int, count: int) -> Memory:
        """That of searches for `count` numbers which have yet to take a step."""
        size = memory_size(count)
        return cls(*(np.zeros((rows, size, last)) for last in (count, count, 1, size)))

    def direction(
        self, taken: Int[np.ndarray, " k"], step: Vectors, change: Vectors, gradient: Vectors
    ) -> Vectors:
        """Remember the last of the steps `taken`, in place, and say which way is down."""
        S, Y, bends, inverse = self
        bend = np.vecdot(step, change)[:, None]
        # A step along which the loss is not convex would make the direction point uphill.
        convex, newest = bend > 0, (np.arange(len(S)), taken % S.shape[1])
        weight = np.where(convex, 1 / bend, 0)
        S[newest], Y[newest], bends[newest] = convex * step, convex * change, convex * bend
        inverse[newest] = inverse.mT[newest] = 0
        inverse.mT[newest] = -weight * (inverse @ (S @ change[..., None]))[..., 0]
        inverse[*newest, newest[1]] = weight[:, 0]

        scale = np.where(convex, bend / np.vecdot(change, change)[:, None], 1)[..., None]
        shares = inverse @ (S @ gradient[..., None])
        rest = scale * (gradient[..., None] - Y.mT @ shares)
        return -(rest + S.mT @ (inverse.mT @ (bends * shares - Y @ rest)))[..., 0]
