"""The default search: surveys and runs of L-BFGS in turn, until both find nothing to gain."""

import numpy as np
from jaxtyping import Int

from dynax.core.parameters.base import Kind
from dynax.learning.chunks import Rows, take
from dynax.learning.collapse import mark_collapses
from dynax.learning.descent import Descent, Ending
from dynax.learning.line_search import Flags
from dynax.learning.objective import Objective
from dynax.learning.record import Record, Status
from dynax.learning.survey import Survey, take_survey

_FIRST_RUN = 30
"""Steps before the scales are measured again. Later runs are longer, as scales settle."""

_ROUGHLY = 10.0
"""Variances are of the right size once there is less log-likelihood than this left in them."""


def _descend(
    objective: Objective, record: Record, rows: Rows, survey: Survey, go: Flags, tolerance: float
) -> Int[np.ndarray, " k"]:
    """Run L-BFGS from the survey's best points where `go` is true, and return each ending."""
    better = go & (record.points.loss[rows] - survey.best.loss > tolerance)
    record.move(rows[better], take(survey.best, better))
    ending = np.full(len(rows), Ending.INTERRUPTED)
    if len(index := np.flatnonzero(go & record.running[rows])):
        run = Descent(objective, record, rows[index], survey.chart.of(index), survey.scales[index])
        ending[index] = run.finish(tolerance, _FIRST_RUN + record.iterations[rows[index]])
    return ending


def _size_variances(objective: Objective, record: Record) -> None:
    """Bring the variances to the size of the data, holding all else.

    Until then the other parameters would bend to make up for them, and lose their way.
    """
    kinds = np.where(objective.layout.kinds == Kind.LOG, Kind.LOG, Kind.UNUSED)
    if kinds.all() or not kinds.any():
        return
    objective = objective._replace(layout=objective.layout._replace(kinds=kinds))
    rows = np.flatnonzero(record.running)
    while len(rows):
        here = record.at(rows)
        survey = take_survey(objective, rows, here)
        _descend(objective, record, rows, survey, survey.promise > _ROUGHLY, _ROUGHLY / 10)
        rows = rows[record.running[rows] & (here.loss - record.points.loss[rows] > _ROUGHLY)]


def search_by_lbfgs(objective: Objective, record: Record, tolerance: float) -> None:
    """Carry every search in `record` to its end."""
    starts = record.points.x.copy()
    _size_variances(objective, record)
    ending = np.full(len(record.running), Ending.INTERRUPTED)
    last_gain = np.full(len(record.running), np.inf)
    while len(rows := np.flatnonzero(record.running)):
        here = record.at(rows)
        survey = take_survey(objective, rows, here)
        negligible = tolerance + objective.noise(rows, here.loss)
        unbeaten = here.loss - survey.best.loss <= negligible
        stuck = unbeaten & (last_gain[rows] <= negligible)
        record.stop(rows[stuck], Status.DECREASED)
        record.stop(rows[stuck & (ending[rows] == Ending.NO_FINITE_STEP)], Status.NON_FINITE)
        settled = stuck | (unbeaten & (ending[rows] == Ending.SETTLED))
        record.stop(rows[settled & (survey.promise <= negligible)], Status.CONVERGED)
        ending[rows] = _descend(objective, record, rows, survey, record.running[rows], tolerance)
        last_gain[rows] = here.loss - record.points.loss[rows]
        if record.running.any():
            mark_collapses(objective, record, starts, climbs=True)
