"""The memory of L-BFGS and its directions, for a batch of rows.

This is the algorithm of `optax.scale_by_lbfgs`, in NumPy: importing and compiling that would
delay every first fit. Each of its two loops solves a system in the triangular
matrix `R[i, j] = steps[i] @ changes[j]`, for i no newer than j. With the inverse of R kept
up to date, a direction is a few products, however long the memory.
"""

import numpy as np
from jaxtyping import Float, Int

from dynax.learning.chart import Vectors
from dynax.learning.chunks import Rows


def _times(matrices: Float[np.ndarray, "k a b"], vectors: Vectors) -> Vectors:
    return (matrices @ vectors[..., None])[..., 0]


class Secants:
    """Each row's latest `size` steps in `count` numbers, and the changes in its gradient."""

    def __init__(self, rows: int, size: int, count: int) -> None:
        self.steps, self.changes = np.zeros((2, rows, size, count))
        self.bends, self.inverse = np.zeros((rows, size)), np.zeros((rows, size, size))
        self.scale = np.ones(rows)
        """The inverse curvature that is assumed in directions not yet tried."""

    def remember(
        self, rows: Rows, number: Int[np.ndarray, " k"], step: Vectors, change: Vectors
    ) -> None:
        """Put each row's step `number` in place of its oldest."""
        slot, bend = number % self.bends.shape[1], np.sum(step * change, axis=1)
        # A step along which the loss is not convex would make the next direction point uphill.
        convex = bend > 0
        weight = np.where(convex, 1 / bend, 0)
        self.inverse[rows, slot] = self.inverse[rows, :, slot] = 0
        column = _times(self.inverse[rows], _times(self.steps[rows], change))
        self.inverse[rows, :, slot] = -weight[:, None] * column
        self.inverse[rows, slot, slot], self.bends[rows, slot] = weight, bend
        self.steps[rows, slot], self.changes[rows, slot] = step, change
        self.scale[rows] = np.where(convex, bend / np.sum(change**2, axis=1), 1)

    def direction(self, rows: Rows, gradient: Vectors) -> Vectors:
        """Minus the gradient, times the estimate of the inverse Hessian."""
        steps, changes, inverse = self.steps[rows], self.changes[rows], self.inverse[rows]
        shares = _times(inverse, _times(steps, gradient))
        rest = self.scale[rows, None] * (gradient - _times(changes.mT, shares))
        corrections = _times(inverse.mT, self.bends[rows] * shares - _times(changes, rest))
        return -(rest + _times(steps.mT, corrections))
