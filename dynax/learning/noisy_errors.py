"""Standard errors for a fit to an estimated likelihood."""

import numpy as np

from dynax.learning import entries
from dynax.learning.chunks import Rows
from dynax.learning.objective import Objective
from dynax.learning.record import Status
from dynax.learning.surface import measure_surface
from dynax.learning.uncertainty import Caveat, Maxima, Uncertainty

_STEP = 0.01
"""The share of a standard error over which the wrappers are differentiated."""


class NoisyMaxima(Maxima):
    """`Maxima` whose curvature is that of a fitted surface. Only the converged have errors."""

    def _fill(self, found: Uncertainty, objective: Objective, series: Rows) -> None:
        for row in np.flatnonzero(self.status[series] == Status.CONVERGED):
            number = series[row]
            x = self.x[number]
            if (surface := measure_surface(objective, int(row), x)) is not None:
                ahead, behind = (x + sign * _STEP * surface.root for sign in (1, -1))
                change = entries.values_at(self.model, ahead) - entries.values_at(
                    self.model, behind
                )
                found.loadings[number], found.caveats[number] = change / (2 * _STEP), Caveat.NONE
