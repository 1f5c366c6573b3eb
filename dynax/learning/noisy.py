"""Searching with an optax optimizer on a likelihood that is only estimated, as by particles.

Every step has fresh draws. No one loss says which point is best, as the lowest is mostly
luck, so the answer is the mean of the last steps' points (Polyak and Juditsky 1992). It has
converged if a surface fitted around it, from no more gradients than the search took, says so.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dynax.learning.chunks import put, take
from dynax.learning.minibatches import Sample
from dynax.learning.objective import Objective
from dynax.learning.optimizers import Stepper
from dynax.learning.record import Record, Status
from dynax.learning.surface import measure_surface

_AVERAGED = 0.25
"""The share of the steps whose points are averaged."""

_MOST_FAILURES = 10
"""A step whose estimate is not finite is tried again, with new draws, this many times."""

_REPEATS = 8
"""How many estimates compare the end of a search with its start."""


def _has_fallen(objective: Objective, rows: Any, start: Any, end: Any, first: int) -> np.ndarray:
    """Whether the likelihood at `end` is lower than at `start`, by more than noise."""
    draws = [objective.redrawn(first + number) for number in range(_REPEATS)]
    rises = np.array([o.evaluate(rows, end).loss - o.evaluate(rows, start).loss for o in draws])
    return rises.mean(axis=0) > 3 * rises.std(axis=0, ddof=1) / np.sqrt(_REPEATS)


def search_with_noise(
    objective: Objective,
    record: Record,
    limit: int,
    optimizer: Any,
    samples: Iterator[Sample] | None,
    trains_network: bool,
) -> None:
    """Take `limit` steps from every start in `record`, and leave each one's mean point there."""
    start, first_loss = record.points.x.copy(), record.points.loss.copy()
    x, stepper = start.copy(), Stepper(optimizer, objective, start)
    sums, counts, failures = np.zeros_like(x), np.zeros(len(x)), np.zeros(len(x), int)
    draws = 0
    while len(rows := np.flatnonzero(record.running)):
        draws += 1
        estimate = (objective if samples is None else objective.on(next(samples))).redrawn(draws)
        here = estimate.evaluate(rows, x[rows])
        finite = np.isfinite(here.loss)
        failures[rows] = (failures[rows] + 1) * ~finite
        record.stop(rows[failures[rows] > _MOST_FAILURES], Status.NON_FINITE)
        if finite.any():
            rows, here = rows[finite], take(here, finite)
            put(record.points, rows, here)
            x[rows] = stepper.step(estimate, rows, here)
            late = rows[record.iterations[rows] + 1 >= (1 - _AVERAGED) * limit]
            sums[late], counts[late] = sums[late] + x[late], counts[late] + 1
            record.count(rows, here.loss)
    if len(rows := np.flatnonzero(record.status == Status.LIMIT_REACHED)):
        end = objective.evaluate(rows, sums[rows] / counts[rows, None])
        put(record.points, rows, end)
        # The check costs 16 epochs, and a network that has learned anything is far past its start.
        if not trains_network or (end.loss > first_loss[rows]).any():
            fallen = _has_fallen(objective, rows, start[rows], end.x, draws + 1)
            record.stop(rows[fallen], Status.DECREASED)
        record.stop(rows[np.isinf(end.loss)], Status.NON_FINITE)
    if trains_network:  # Its weights have no one best value.
        return
    for row in np.flatnonzero(record.status == Status.LIMIT_REACHED):
        surface = measure_surface(objective, int(row), record.points.x[row], budget=limit)
        if surface is not None and surface.is_near_minimum:
            record.stop(np.array([row]), Status.CONVERGED)
