"""Finding the numbers that a fit has left on a bound, or that the loss does not feel."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from dynax.core.parameters.base import Kind
from dynax.learning.chart import Vectors
from dynax.learning.chunks import Rows
from dynax.learning.objective import Objective
from dynax.learning.survey import LONGEST_PROBES, Survey

Marks = Bool[np.ndarray, "k p"]

_PULL = 1e-5
"""The pull on a number that is 0.006 standard errors from its bound."""

_BY_THE_END = 4.0
"""A logit beyond this is within 2% of an end of its range."""


class Held(NamedTuple):
    """The numbers that can have no standard error, by cause."""

    on_bound: Marks
    unfelt: Marks


def halfway_to_bounds(x: Vectors, kinds: Int[np.ndarray, " p"]) -> Vectors:
    """The change in each raw number that about halves its distance from the nearest bound."""
    # An angle is on a bound, where its covariance is singular, if its cosine is 0.
    angle = (np.pi / 2 - x % np.pi) / 2
    log, logit = -math.log(2), np.copysign(math.log(2), x)
    return angle * (kinds == Kind.ANGLE) + logit * (kinds == Kind.LOGIT) + log * (kinds == Kind.LOG)


def _is_loose(objective: Objective, rows: Rows, x: Vectors, scales: Vectors) -> Marks:
    """Whether each number, once moved towards its bound, is not pulled back."""
    kinds = objective.layout.kinds
    # Many standard errors away, the slope may be that of another maximum.
    reach = np.where(scales > 0, scales, np.inf)
    change, loose = halfway_to_bounds(x, kinds).clip(-reach, reach), np.zeros(x.shape, bool)
    bounded: Marks = np.broadcast_to(kinds != Kind.LINEAR, x.shape)
    row, place = bounded.nonzero()
    if len(row):
        moved, each = x[row], np.arange(len(row))
        moved[each, place] += change[row, place]
        points = objective.evaluate(rows[row], moved)
        pull = points.gradient[each, place] * change[row, place]
        # Within rounding of its bound, a number that goes nearer may leave the model's domain.
        farthest = -math.log(np.finfo(objective.dtype).eps) / 2
        touching = (kinds == Kind.LOGIT) & (abs(x) > farthest)
        loose[row, place] = np.where(np.isinf(points.loss), touching[row, place], pull < _PULL)
    return loose


def raw_scales(x: Vectors, survey: Survey) -> Vectors:
    """About each raw number's standard error, were the others known; 0 if it is not felt."""
    return np.abs(survey.chart.gradient(survey.chart.coordinates(x), survey.scales))


def find_held(objective: Objective, rows: Rows, x: Vectors, survey: Survey) -> Held:
    """The numbers of each row's minimum `x` to hold, given a `survey` around it."""
    kinds, loose = objective.layout.kinds, _is_loose(objective, rows, x, raw_scales(x, survey))
    felt = (survey.scales > 0) & (survey.scales < LONGEST_PROBES[kinds])
    by_the_end = (kinds != Kind.LOGIT) | (abs(x) > _BY_THE_END)
    on_bound = loose & by_the_end & (felt | (kinds != Kind.LOG))
    return Held(on_bound, ~on_bound & (loose | (survey.scales == 0)))
