"""The default search: surveys and runs of L-BFGS in turn, until both find nothing to gain."""

import numpy as np

from dynax.learning.descent import Descent, Ending
from dynax.learning.lanes import take
from dynax.learning.objective import Objective
from dynax.learning.record import Record, Status
from dynax.learning.survey import take_survey

_FIRST_RUN = 30
"""Steps before the scales are measured again. Later runs are longer, as scales settle."""


def search_by_lbfgs(objective: Objective, record: Record, tolerance: float) -> None:
    """Carry every search in `record` to its end."""
    ending = np.full(len(record.running), Ending.INTERRUPTED)
    last_gain = np.full(len(record.running), np.inf)
    while len(rows := np.flatnonzero(record.running)):
        here = record.at(rows)
        survey = take_survey(objective, rows, here)
        negligible = tolerance + objective.noise(rows, here.loss)
        better = here.loss - survey.best.loss > negligible
        stuck = ~better & (last_gain[rows] <= negligible)
        record.stop(rows[stuck], Status.DECREASED)
        record.stop(rows[stuck & (ending[rows] == Ending.NO_FINITE_STEP)], Status.NON_FINITE)
        settled = stuck | (~better & (ending[rows] == Ending.SETTLED))
        record.stop(rows[settled & (survey.promise <= negligible)], Status.CONVERGED)
        record.move(rows[better], take(survey.best, better))

        if len(index := np.flatnonzero(record.running[rows])):
            rows, chart, scales = rows[index], survey.chart.of(index), survey.scales[index]
            most_steps = _FIRST_RUN + record.iterations[rows]
            ending[rows] = Descent(objective, record, rows, chart, scales).run(
                tolerance, most_steps
            )
            last_gain[rows] = here.loss[index] - record.points.loss[rows]
