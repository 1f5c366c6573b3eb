"""Coordinates in which a maximum on a boundary is an ordinary maximum.

On the log scale a variance whose best value is 0 is approached forever, and one that is
far too small sits on a plateau. A search therefore moves `z`, with variance
`unit * sinh(z)**2`: like a log-variance where the variance matters, and like a standard
deviation below the `unit` at which it stops mattering. A logit's position between its
bounds is `sin(z)**2` for the same reason. Other numbers are their own coordinates.

Where the standard deviation passes through 0, the variable's correlations change sign,
which carries its covariances smoothly on to the other side.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from dynax.core.parameters.base import Kind
from dynax.learning.chunks import Rows
from dynax.learning.layout import Layout
from dynax.learning.objective import Points

Vectors = Float[np.ndarray, "k p"]

_TINY = 1e-30
"""A gradient below this is taken to have underflowed; coordinates keep this far from 0."""


def _off_zero(x: Vectors) -> Vectors:
    return np.where(x == 0, _TINY, x)


class Chart(NamedTuple):
    """Coordinates for each of a batch of rows."""

    is_log: Bool[np.ndarray, " p"]
    is_logit: Bool[np.ndarray, " p"]
    signed_by: Int[np.ndarray, "2 p"]
    log_unit: Vectors

    @classmethod
    def around(cls, points: Points, layout: Layout) -> Chart:
        """The chart whose units are the variances that would change the loss by about 1."""
        log_unit = points.x - np.log(np.maximum(np.abs(points.gradient), _TINY))
        return cls(layout.kinds == Kind.LOG, layout.kinds == Kind.LOGIT, layout.signed_by, log_unit)

    def of(self, rows: Rows) -> Chart:
        """The chart of some of the rows."""
        return self._replace(log_unit=self.log_unit[rows])

    def _by_kind(self, log: Vectors, logit: Vectors, other: Vectors | float) -> Vectors:
        return np.where(self.is_log, log, np.where(self.is_logit, logit, other))

    def _signs(self, z: Vectors) -> Vectors | float:
        if self.signed_by.max() < 0:
            return 1.0
        return np.where((z[:, self.signed_by] < 0) & (self.signed_by >= 0), -1, 1).prod(axis=1)

    def coordinates(self, x: Vectors) -> Vectors:
        """The coordinates of raw vectors."""
        log, logit = np.arcsinh(np.exp((x - self.log_unit) / 2)), np.arctan(np.exp(x / 2))
        return self._by_kind(log, logit, x)

    def raw(self, z: Vectors) -> Vectors:
        """The raw vectors at coordinates `z`."""
        log = 2 * np.log(np.abs(_off_zero(self._by_kind(np.sinh(z), np.tan(z), 1.0))))
        return self._by_kind(self.log_unit + log, log, z * self._signs(z))

    def gradient(self, z: Vectors, raw_gradient: Vectors) -> Vectors:
        """The gradient in the coordinates."""
        stretch = self._by_kind(np.tanh(z) / 2, np.sin(2 * z) / 4, self._signs(z))
        return raw_gradient / _off_zero(stretch)
