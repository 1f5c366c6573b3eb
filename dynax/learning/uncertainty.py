"""The covariance of a fit's estimates: the inverse of the loss's Hessian, on the natural scale.

Numbers on a bound are held there, and flat directions are left out. The entries that
depend on either get NaN, with the reason, and all others keep their errors.
"""

import enum
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, PyTree, Shaped

from dynax.core.errors import InputError
from dynax.core.precision import Precision
from dynax.learning import entries
from dynax.learning.boundaries import find_held, raw_scales
from dynax.learning.chart import Vectors
from dynax.learning.chunks import Rows, put, take
from dynax.learning.curvature import measure_curvature
from dynax.learning.objective import Objective, Points
from dynax.learning.record import Status
from dynax.learning.surface import measure_surface
from dynax.learning.survey import take_survey

_MOST_NUMBERS = 2000
"""The Hessian of more numbers than this takes gigabytes."""

_GROUP_NUMBERS = 2**18
"""About how many entries the Jacobians of one group of series have, which bounds memory."""

_NEAR_ENOUGH = 0.005
"""The log-likelihood left to gain at a tenth of a standard error from a maximum."""

_STEP = 0.01
"""The share of a standard error over which the wrappers are differentiated along a surface."""


class Caveat(enum.StrEnum):
    """Why an entry has no standard error."""

    NONE = ""
    BOUNDARY = "boundary"
    NOT_IDENTIFIED = "not identified"
    NOT_CONVERGED = "not converged"


class Uncertainty(NamedTuple):
    """What is known of the errors in all entries of the wrapped arrays."""

    loadings: Float[np.ndarray, "k p entries"]
    """A root of the covariance. The column of an entry with a caveat is NaN."""
    caveats: Shaped[np.ndarray, "k entries"]

    @property
    def stderr(self) -> Float[np.ndarray, "k entries"]:
        """The standard errors."""
        return np.hypot.reduce(self.loadings, axis=-2, initial=0)


class _Interior(NamedTuple):
    """What the curvature in the numbers that are not held says of the entries."""

    loadings: Float[np.ndarray, "k p entries"]
    flat: Bool[np.ndarray, "k entries"]
    gain: Float[np.ndarray, " k"]
    """What the log-likelihood would gain at the maximum."""


def _interior(
    objective: Objective, model: PyTree, rows: Rows, here: Points, moving: Rows, scales: Vectors
) -> _Interior:
    curvature = measure_curvature(objective, rows, here.x, moving, scales[:, moving])
    jacobian = entries.jacobian(model, objective.layout.kinds, curvature.x, scales)[:, moving]
    along = curvature.directions @ jacobian
    loadings = along * np.where(curvature.certain, curvature.bend**-0.5, 0)[..., None]
    # The cosine between a direction and an entry's gradient, with the scales as units.
    lengths = np.linalg.norm(curvature.directions / scales[:, None, moving], axis=2)[..., None]
    slopes = np.linalg.norm(jacobian * scales[:, moving, None], axis=1)[:, None]
    involved = np.abs(along) > np.finfo(objective.dtype).eps ** 0.4 * lengths * slopes
    gain = np.sum(curvature.slope * curvature.newton_step, axis=1) / -2
    gain += np.sum((here.x - curvature.x) * here.gradient, axis=1) / 2
    return _Interior(
        np.pad(loadings, [(0, 0), (0, here.x.shape[1] - len(moving)), (0, 0)]),
        (involved & ~curvature.certain[..., None]).any(axis=1),
        gain,
    )


def _of_rows(
    objective: Objective, model: PyTree, rows: Rows, x: Vectors, converged: Bool[np.ndarray, " k"]
) -> Uncertainty:
    kinds, fixed = objective.layout.kinds, entries.is_fixed(model)
    here = objective.evaluate(rows, x)
    survey = take_survey(objective, rows, here)
    scales, held = raw_scales(x, survey), find_held(objective, rows, x, survey)
    gain = np.maximum(survey.promise, here.loss - survey.best.loss)
    moving = ~held.on_bound & ~held.unfelt & (converged | (gain < _NEAR_ENOUGH))[:, None]

    shape = (len(x), len(fixed))
    found = _Interior(np.zeros((*x.shape, len(fixed))), np.zeros(shape, bool), np.zeros(len(x)))
    patterns, members = np.unique(moving, axis=0, return_inverse=True)
    for number in np.flatnonzero(patterns.any(axis=1)):
        i, places = np.flatnonzero(members == number), np.flatnonzero(patterns[number])
        put(found, i, _interior(objective, model, rows[i], take(here, i), places, scales[i]))

    away = ~converged & ~(np.maximum(gain, found.gain) < _NEAR_ENOUGH)
    reasons = {
        Caveat.NONE: fixed,
        Caveat.NOT_CONVERGED: away[:, None],
        Caveat.BOUNDARY: entries.moved_by(model, kinds, x, held.on_bound),
        Caveat.NOT_IDENTIFIED: found.flat | entries.moved_by(model, kinds, x, held.unfelt),
    }
    caveats = np.select(list(reasons.values()), list(map(str, reasons)), "")
    return Uncertainty(np.where(caveats[:, None] == "", found.loadings, np.nan), caveats)


class Maxima(NamedTuple):
    """The ends of a fit's searches, with all that it takes to look around them later."""

    objectives: tuple[Objective, ...]
    precision: Precision
    x: Vectors
    status: Shaped[np.ndarray, " k"]
    order: Rows
    """Each series' row, with those of the objectives end to end."""

    @property
    def model(self) -> PyTree:
        """The model from which the searches started."""
        return self.objectives[0].problem.model

    def uncertainty(self) -> Uncertainty:
        """The uncertainty of each series' estimates."""
        (count, size), fixed = self.x.shape, entries.is_fixed(self.model)
        if size > _MOST_NUMBERS:
            raise InputError(
                f"Standard errors take the Hessian of all {size} learned numbers, and are "
                f"offered for up to {_MOST_NUMBERS}. Hold some with fixed= or dx.unwrap."
            )
        caveats = np.where(fixed, "", str(Caveat.NOT_CONVERGED))
        found = Uncertainty(
            np.tile(np.where(fixed, 0, np.nan), (count, size, 1)),
            np.tile(caveats.astype(f"U{max(map(len, Caveat))}"), (count, 1)),
        )
        ends = np.cumsum([len(objective.series) for objective in self.objectives])
        members = np.split(np.argsort(self.order), ends[:-1])
        fill = self._fill if self.objectives[0].problem.draw is None else self._fill_noisy
        # Probes and differences try points at which the loss overflows, and read what they get.
        with self.precision.scope(), np.errstate(all="ignore"):
            for objective, series in zip(self.objectives, members, strict=True):
                fill(found, objective._replace(problem=objective.problem.on_device()), series)
        return found

    def _fill(self, found: Uncertainty, objective: Objective, series: Rows) -> None:
        usable = ~np.isin(self.status[series], (Status.NON_FINITE, Status.NO_DATA))
        group = max(_GROUP_NUMBERS // found.loadings[0].size, 1)
        for start in range(0, usable.sum(), group):
            rows = np.flatnonzero(usable)[start : start + group]
            x, converged = self.x[series[rows]], self.status[series[rows]] == Status.CONVERGED
            put(found, series[rows], _of_rows(objective, self.model, rows, x, converged))

    def _fill_noisy(self, found: Uncertainty, objective: Objective, series: Rows) -> None:
        """`_fill` for an estimated likelihood, whose curvature is that of a fitted surface."""
        for row in np.flatnonzero(self.status[series] == Status.CONVERGED):
            x = self.x[series[row]]
            if (surface := measure_surface(objective, int(row), x)) is not None:
                step = _STEP * surface.root
                ahead, behind = entries.values_at(self.model, np.stack([x + step, x - step]))
                put(found, series[row], ((ahead - behind) / (2 * _STEP), Caveat.NONE))
