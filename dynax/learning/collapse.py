"""Telling a search that is bound for an infinite likelihood from one that has found a maximum.

A state that holds only equal values gains half a unit of log-likelihood for each of them,
every time its log-variance falls by 1, for ever. Such a search breaks down, or runs out of
steps, on a slope that never eased.
"""

import math

import numpy as np
from jaxtyping import Float, PyTree, Shaped

from dynax.core.parameters.base import Kind
from dynax.core.parameters.bounded import Simplex
from dynax.learning.chart import Vectors
from dynax.learning.layout import named_arrays, outline
from dynax.learning.objective import Objective
from dynax.learning.record import Record, Status

_STEEP = 0.25
"""Half the least slope of a collapse."""

_PATIENCE = 100
"""After this many iterations, a search that is still running has long since found its scales."""


def _has_regimes(built: PyTree) -> bool:
    return hasattr(built, "log_emissions") or hasattr(built, "transition_matrix")


def without_collapses(
    loss: Float[np.ndarray, "series starts"], status: Shaped[np.ndarray, "series starts"]
) -> Float[np.ndarray, "series starts"]:
    """The losses, with inf for the searches that collapsed, where their series has others."""
    collapsed = status == Status.COLLAPSED
    has_others = (~collapsed & np.isfinite(loss)).any(axis=1, keepdims=True)
    return np.where(collapsed & has_others, np.inf, loss)


def mark_collapses(objective: Objective, record: Record, starts: Vectors, climbs: bool) -> None:
    """Give those searches their status. `climbs` says that no step of theirs can overshoot."""
    ended = (Status.NON_FINITE, Status.DECREASED, Status.LIMIT_REACHED)
    slow = record.running & (record.iterations >= _PATIENCE)
    rows = np.flatnonzero((np.isin(record.status, ended) | slow) & np.isfinite(record.points.loss))
    if not len(rows) or not _has_regimes(built := outline(objective.problem.model)):
        return
    # Where visits grow too long to track, a search breaks down on a slope too.
    climbs = climbs and not getattr(built, "is_truncated", False)
    kinds, rounding = objective.layout.kinds, float(np.finfo(objective.dtype).eps)
    moved = record.points.x[rows] - starts[rows]
    # An interval may reach down to 0. A probability that does so has a finite maximum there.
    wrappers = named_arrays(objective.problem.model).values()
    is_share = np.array([isinstance(each, Simplex) for each in wrappers])[objective.layout.owners]
    spreads = (kinds == Kind.LOG) | ((kinds == Kind.LOGIT) & ~is_share)
    far = spreads & (np.abs(moved) > -math.log(rounding) / 2)
    broken = np.isin(record.status[rows, None], ended[:2]) & climbs
    suspects = far | (broken & (spreads | (kinds == Kind.ANGLE)))
    if not (wanted := suspects.any(axis=1)).any():
        return
    rows = rows[wanted]
    here = objective.evaluate(rows, record.points.x[rows])
    # Rounding alone can stop a search on this much of a slope, beside a true maximum.
    noise = 10 * math.sqrt(rounding) * objective.observations[objective.series[rows], None]
    steep = (np.abs(here.gradient) > np.maximum(_STEEP, noise)) & suspects[wanted]
    record.stop(rows[steep.any(axis=1) | np.isinf(here.loss)], Status.COLLAPSED)
