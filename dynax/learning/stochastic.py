"""Searching with an optax optimizer that sees one minibatch at each step.

Estimates from minibatches are too noisy to say which point is best, or whether it is a
maximum. Reviews on all the data decide both. Each costs an epoch, so they come after
epochs 1, 2, 4, 8 and so on, and after the last step.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from dynax.learning.chunks import Rows, put, take
from dynax.learning.line_search import Flags, Numbers
from dynax.learning.minibatches import Sample
from dynax.learning.objective import Objective, Points
from dynax.learning.optimizers import Stepper, judge, note_decreases
from dynax.learning.record import Record, Status


def _may_be_best(before: Points, here: Points, negligible: Numbers) -> Flags:
    """Whether a parabola through two points has only a negligible gain left at the second.

    It costs nothing, and spares most reviews a survey, which takes many epochs.
    """
    step = here.x - before.x
    slope = np.sum(step * here.gradient, axis=1)
    bend = np.sum(step * (here.gradient - before.gradient), axis=1)
    return slope**2 <= 2 * bend * negligible


def search_by_minibatches(
    objective: Objective,
    record: Record,
    tolerance: float,
    optimizer: Any,
    samples: Iterator[Sample],
    per_epoch: int,
) -> None:
    """Carry every search in `record` to its end. The record keeps the best point reviewed."""
    reviewed = record.at(np.arange(len(record.running)))
    x, first_loss = reviewed.x.copy(), reviewed.loss.copy()
    stepper = Stepper(optimizer, objective, x)

    def advance(estimate: Objective, rows: Rows) -> None:
        here = estimate.evaluate(rows, x[rows])
        finite = np.isfinite(here.loss)
        x[rows] = stepper.step(estimate, rows, here)
        record.stop(rows[~finite], Status.NON_FINITE)
        record.count(rows[finite], here.loss[finite])

    def review(rows: Rows) -> None:
        here = objective.evaluate(rows, x[rows])
        finite = np.isfinite(here.loss)
        record.stop(rows[~finite], Status.NON_FINITE)
        record.keep_best(rows, here)
        negligible = tolerance + objective.noise(rows, here.loss)
        if (hopeful := finite & _may_be_best(take(reviewed, rows), here, negligible)).any():
            judge(objective, record, rows[hopeful], take(here, hopeful), tolerance)
        put(reviewed, rows, here)

    due = per_epoch
    for step in itertools.count(1):
        if not len(rows := np.flatnonzero(record.running)):
            break
        advance(objective.on(next(samples)), rows)
        if step == due or not record.running.any():
            review(rows)
            due *= 2
    note_decreases(objective, record, first_loss, reviewed.loss)
