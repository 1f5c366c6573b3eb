"""The state of a batch of searches: where each stands, its history, and why it stopped."""

import enum
from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from dynax.learning.chunks import Rows, put, take
from dynax.learning.objective import Objective, Points


class Status(enum.StrEnum):
    """Why a fit stopped."""

    CONVERGED = "converged"
    LIMIT_REACHED = "limit reached"
    DECREASED = "decreased"
    NON_FINITE = "non-finite"
    COLLAPSED = "collapsed"
    NO_DATA = "no data"
    TRUNCATED = "truncated"


class Record:
    """Searches in progress. `points` holds the last good point of each."""

    def __init__(
        self,
        objective: Objective,
        starts: Points,
        max_iterations: int,
        watch: Callable[[Record], None],
    ) -> None:
        rows = np.arange(len(starts.x))
        self.points = starts
        self.iterations = np.zeros(len(rows), int)
        self.status = np.full(len(rows), "", f"U{max(map(len, Status))}")
        self.running = np.ones(len(rows), bool)
        self._max_iterations, self._watch = max_iterations, watch
        self._log = [(rows, self.points.loss.copy())]
        self.stop(rows[np.isinf(self.points.loss)], Status.NON_FINITE)
        self.stop(rows[objective.observations[objective.series] == 0], Status.NO_DATA)

    def at(self, rows: Rows) -> Points:
        """A copy of the points of `rows`."""
        return take(self.points, rows)

    def stop(self, rows: Rows, status: Status) -> None:
        """End the searches of `rows`."""
        self.status[rows], self.running[rows] = status, False

    def count(self, rows: Rows, loss: Float[np.ndarray, " k"]) -> None:
        """Note an iteration for each of `rows`, which may repeat, and stop any at its limit."""
        self._log.append((rows, loss.copy()))
        np.add.at(self.iterations, rows, 1)
        self.stop(rows[self.iterations[rows] >= self._max_iterations], Status.LIMIT_REACHED)
        self._watch(self)

    def move(self, rows: Rows, points: Points) -> None:
        """Note an iteration that took `rows` to better points."""
        put(self.points, rows, points)
        self.count(rows, points.loss)

    def keep_best(self, rows: Rows, points: Points) -> None:
        """Hold on to those of `points` that are as good as any before."""
        best = points.loss <= self.points.loss[rows]
        put(self.points, rows[best], take(points, best))

    def histories(self) -> list[Float[np.ndarray, " iterations+1"]]:
        """For each row, minus the loss at the start and after every iteration."""
        rows, losses = map(np.concatenate, zip(*self._log, strict=True))
        ends = np.cumsum(self.iterations + 1)
        return np.split(-losses[np.argsort(rows, kind="stable")], ends[:-1])
