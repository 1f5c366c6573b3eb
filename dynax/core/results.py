"""What the verbs return. Arrays are NumPy's if the data were, and JAX's otherwise.

For pandas data `mean`, `std` and `interval` are DataFrames, and `cov` stays an array.
"""

from statistics import NormalDist

import equinox as eqx
import numpy as np

from dynax.core.arrays import AnyArray
from dynax.core.checks import check_level
from dynax.core.frames.labels import labelled_like


class Summaries:
    """What follows from a Gaussian's `mean` (..., n) and `cov` (..., n, n)."""

    mean: AnyArray
    cov: AnyArray

    @property
    def std(self) -> AnyArray:
        """The standard deviations, shaped like `mean`."""
        return labelled_like(self._std(), self.mean)

    def _std(self) -> AnyArray:
        return self.cov.diagonal(axis1=-2, axis2=-1) ** 0.5

    def interval(self, level: float = 0.95) -> tuple[AnyArray, AnyArray]:
        """The lower and upper ends of each entry's central interval of probability `level`."""
        half_width = NormalDist().inv_cdf(0.5 + check_level(level) / 2) * self._std()
        mean = self.mean if hasattr(self.mean, "dtype") else np.asarray(self.mean)
        lower, upper = mean - half_width, mean + half_width
        return labelled_like(lower, self.mean), labelled_like(upper, self.mean)


class Moments(eqx.Module, Summaries):
    """A `mean` (T, n) and `cov` (T, n, n) for each step.

    A variance is infinite for as long as the data leave a diffuse state undetermined.
    """

    mean: AnyArray
    cov: AnyArray


class Posterior(Moments):
    """The states' moments given the data, and the data's `log_likelihood`."""

    log_likelihood: AnyArray


class Forecast(Moments):
    """The moments of future observations, and of the future `states` behind them."""

    states: Moments
