"""Guessing where slow EM iterations are bound (Anderson 1965).

Near a maximum, a run of iterations is a linear map. The last few runs show that map along
the directions that matter, and the guess is the point that it would not move.
"""

import numpy as np
from jaxtyping import Bool, Int

from dynax.core.parameters.base import Kind
from dynax.learning.chart import Vectors
from dynax.learning.chunks import Rows

_MEMORY = 10

_FIRST_REACH = 4.0
"""How many times the length of the last run a guess may go, until guesses have proved good."""

_LONGEST = 2.0
"""The most that a guess changes a log-variance, or any other number without units."""


def _norms(vectors: np.ndarray) -> np.ndarray:
    return np.linalg.norm(vectors, axis=-1, keepdims=True)


class Extrapolation:
    """The last few runs of each row of a batch."""

    def __init__(self, count: int, kinds: Int[np.ndarray, " p"], dtype: np.dtype) -> None:
        shape = count, 1 + min(_MEMORY, len(kinds)), len(kinds)
        self.ends, self.moves = np.zeros(shape), np.zeros(shape)
        self.empty, self.reach = np.ones(count, bool), np.full(count, _FIRST_REACH)
        self.unitless, self.rounding = kinds != Kind.LINEAR, float(np.finfo(dtype).eps)

    def remember(self, rows: Rows, start: Vectors, end: Vectors) -> None:
        """Note a run of each row. The first fills every place, and so implies no differences."""
        for memory, new in ((self.ends, end[:, None]), (self.moves, (end - start)[:, None])):
            earlier = np.where(self.empty[rows, None, None], new, memory[rows, :-1])
            memory[rows] = np.concatenate([new, earlier], axis=1)
        self.empty[rows] = False

    def forget(self, rows: Rows) -> None:
        """Start again, from somewhere else."""
        self.empty[rows], self.reach[rows] = True, _FIRST_REACH

    def judge(self, rows: Rows, good: Bool[np.ndarray, " k"]) -> None:
        """Reach further after a good guess, and less far after a bad one."""
        self.reach[rows] = np.where(good, 3 * self.reach[rows], np.maximum(self.reach[rows] / 8, 1))

    def guess(self, rows: Rows) -> Vectors:
        """The way on from the end of each row's last run."""
        ends, moves = self.ends[rows], self.moves[rows]
        # Each number is measured against its own moves, unless those are only rounding.
        floor = self.rounding ** (2 / 3) * (np.abs(ends[:, :1]) + self.unitless)
        scales = np.sqrt(np.mean(moves**2, axis=1, keepdims=True)) + floor
        moves = moves / np.where(scales > 0, scales, 1)
        last, changes = moves[:, :1], moves[:, 1:] - moves[:, :1]
        sizes = _norms(changes) + self.rounding
        changes /= sizes
        gram = changes @ changes.mT + 1e-8 * np.eye(changes.shape[1])
        weights = np.linalg.solve(gram, changes @ last.mT) / sizes
        way = weights.mT @ (ends[:, :1] - ends[:, 1:])
        scaled = way / np.where(scales > 0, scales, 1)
        # Where the moves grow, the point that stays put is a saddle or a plateau behind them.
        way *= np.where(scaled @ last.mT < -(_norms(last) ** 2), -1, 1)
        reach = self.reach[rows, None, None] * _norms(last) / _norms(scaled)
        room = _LONGEST / np.abs(way * self.unitless).max(axis=2, keepdims=True)
        return (way * np.fmin(np.fmin(reach, room), 1))[:, 0]
