"""Searching with an optax optimizer on a likelihood that is only estimated, as by particles.

Every step has fresh draws. No one loss says which point is best, as the lowest is mostly
luck, so the answer is the mean of the last steps' points (Polyak and Juditsky 1992). It has
converged if a surface fitted around it, from no more gradients than the search took, says so.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from dynax.learning.chunks import put, take
from dynax.learning.minibatches import Sample
from dynax.learning.objective import Objective
from dynax.learning.optimizers import Stepper
from dynax.learning.record import Record, Status
from dynax.learning.surface import measure_surface, redrawn

_AVERAGED = 0.25
"""The share of the steps whose points are averaged."""

_MOST_FAILURES = 10
"""A step whose estimate is not finite is tried again, with new draws, this many times."""

_REPEATS = 8
"""How many estimates compare the end of a search with its start."""

_MOST_MEASURED = 200
"""A surface in more numbers than this, as in a network's weights, is too costly to fit."""


def _has_fallen(estimates: Iterator[Objective], rows: Any, start: Any, end: Any) -> np.ndarray:
    """Whether the likelihood at `end` is lower than at `start`, by more than noise."""
    draws = itertools.islice(estimates, _REPEATS)
    rises = np.array([o.evaluate(rows, end).loss - o.evaluate(rows, start).loss for o in draws])
    return rises.mean(axis=0) > 3 * rises.std(axis=0, ddof=1) / np.sqrt(_REPEATS)


def search_with_noise(
    objective: Objective,
    record: Record,
    limit: int,
    optimizer: Any,
    samples: Iterator[Sample] | None,
) -> None:
    """Take `limit` steps from every start in `record`, and leave each one's mean point there."""
    start = record.points.x.copy()
    x, stepper = start.copy(), Stepper(optimizer, objective, start)
    sums, counts, failures = np.zeros_like(x), np.zeros(len(x)), np.zeros(len(x), int)
    sources = itertools.repeat(objective) if samples is None else map(objective.on, samples)
    estimates = map(redrawn, sources, itertools.count(1))
    while len(rows := np.flatnonzero(record.running)):
        estimate = next(estimates)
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
        end = redrawn(objective, 0).evaluate(rows, sums[rows] / counts[rows, None])
        put(record.points, rows, end)
        fallen = _has_fallen(estimates, rows, start[rows], end.x)
        record.stop(rows[fallen], Status.DECREASED)
        record.stop(rows[np.isinf(end.loss)], Status.NON_FINITE)
    if x.shape[1] > _MOST_MEASURED:
        return
    for row in np.flatnonzero(record.status == Status.LIMIT_REACHED):
        surface = measure_surface(objective, int(row), record.points.x[row], budget=limit)
        if surface is not None and surface.is_near_minimum:
            record.stop(np.array([row]), Status.CONVERGED)
