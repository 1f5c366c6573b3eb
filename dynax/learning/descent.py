"""One run of L-BFGS, in the coordinates and scales that a survey found.

optax's line search is not used, because it compiles the filter several times over and holds
every row of a batch until the slowest is done.
"""

import enum

import numpy as np
from jaxtyping import Float, Int

from dynax.core.parameters.base import Kind
from dynax.learning.chart import Chart, Vectors
from dynax.learning.chunks import Rows, put, take
from dynax.learning.line_search import LineSearch
from dynax.learning.memory import Memory
from dynax.learning.objective import Objective
from dynax.learning.record import Record

_PATIENCE = 10
"""A run ends after this many steps in a row that gain no more than rounding."""

_FAR = 4.0
"""Scales are out of date once a variance that matters has changed by this on the log scale."""


class Ending(enum.IntEnum):
    """Why a run ended."""

    INTERRUPTED = 0
    SETTLED = 1
    """The gain still to be expected is below the tolerance."""
    NO_GAIN = 2
    NO_FINITE_STEP = 3


def _longest_steps(kinds: Int[np.ndarray, " p"]) -> Float[np.ndarray, " p"]:
    """How far each coordinate can go before what is known of the loss says nothing."""
    return np.select([kinds == Kind.LINEAR, kinds == Kind.LOG], [np.inf, 2.0], 0.5)


class Descent:
    """Runs of L-BFGS for some rows of a record. `index` counts within those rows."""

    def __init__(
        self, objective: Objective, record: Record, rows: Rows, chart: Chart, scales: Vectors
    ) -> None:
        self.objective, self.record, self.rows = objective, record, rows
        self.chart, self.scales = chart, scales
        count, size = scales.shape
        self.best = record.at(rows)
        self.origin = self.best.x.copy()
        self.z = chart.coordinates(self.best.x)
        self.gradient = chart.gradient(self.z, self.best.gradient)
        self.direction = np.zeros((count, size))
        self.search = LineSearch.start(np.full(count, -np.inf), np.zeros(count))
        self.memory = Memory.empty(count, size)
        self.steps, self.idle_steps = np.zeros(count, int), np.zeros(count, int)
        self.ending = np.full(count, Ending.INTERRUPTED)
        self.longest = _longest_steps(objective.layout.kinds)

    def _aim(self, index: Rows, step: Vectors, change: Vectors) -> None:
        """Start new line searches, after a `step` that changed the gradient by `change`."""
        scales, gradient = self.scales[index], self.gradient[index]
        step, memory = np.where(scales > 0, step / scales, 0), take(self.memory, index)
        direction = memory.direction(self.steps[index], step, change * scales, gradient * scales)
        put(self.memory, index, memory)
        self.direction[index] = direction = direction * scales
        reach = np.min(self.longest / np.abs(direction), axis=1)
        put(self.search, index, LineSearch.start(np.sum(gradient * direction, axis=1), reach))

    def _try_steps(self, index: Rows) -> np.ndarray:
        """Make one trial for each row, and say which line searches are over."""
        rows, search, chart = self.rows[index], take(self.search, index), self.chart.of(index)
        direction, loss = self.direction[index], self.record.points.loss[rows]
        z = self.z[index] + search.step[:, None] * direction
        trial = self.objective.evaluate(rows, chart.raw(z))
        end_slope = np.sum(chart.gradient(z, trial.gradient) * direction, axis=1)
        noise = self.objective.noise(rows, loss)
        search, (improves, over) = search.after(loss - trial.loss, end_slope, noise)
        put(self.search, index, search)
        put(self.best, index[improves], take(trial, improves))
        failed = over & (search.best_step == 0)
        self.ending[index[failed]] = Ending.NO_GAIN
        self.ending[index[failed & np.isinf(trial.loss)]] = Ending.NO_FINITE_STEP
        return over

    def _advance(self, index: Rows, tolerance: float, most_steps: Int[np.ndarray, " k"]) -> Rows:
        """Take the steps that the line searches chose, and return the rows that go on."""
        rows, best, search = self.rows[index], take(self.best, index), take(self.search, index)
        self.record.move(rows, best)
        step, before = search.best_step[:, None] * self.direction[index], self.gradient[index]
        self.z[index] += step
        self.gradient[index] = self.chart.of(index).gradient(self.z[index], best.gradient)
        self.steps[index] += 1
        self._aim(index, step, self.gradient[index] - before)

        noise, slope = self.objective.noise(rows, best.loss), self.search.slope[index]
        idle = self.idle_steps[index] = (self.idle_steps[index] + 1) * (search.best_gain <= noise)
        self.ending[index[~(slope < 0) | (idle >= _PATIENCE)]] = Ending.NO_GAIN
        # A quadratic gains half of what its slope promises. One small promise may be chance.
        promise = np.maximum(np.abs(slope), np.abs(search.slope)) / 2
        self.ending[index[promise <= tolerance]] = Ending.SETTLED
        far = (np.abs(best.x - self.origin[index]) > _FAR) & (np.abs(best.gradient) > _FAR)
        fresh = ~(far & self.chart.is_log).any(axis=1) & (self.steps[index] < most_steps[index])
        return index[fresh & self.record.running[rows] & (self.ending[index] == Ending.INTERRUPTED)]

    def finish(self, tolerance: float, most_steps: Int[np.ndarray, " k"]) -> Int[np.ndarray, " k"]:
        """Take up to `most_steps` steps, and return the `Ending` of each row."""
        index = np.arange(len(self.rows))
        self._aim(index, 0 * self.z, 0 * self.z)
        self.ending[self.search.slope == 0] = Ending.SETTLED
        index = index[self.search.slope != 0]
        while len(index):
            over = self._try_steps(index)
            found, index = index[over & (self.search.best_step[index] > 0)], index[~over]
            if len(found):
                index = np.concatenate([index, self._advance(found, tolerance, most_steps)])
        return self.ending
