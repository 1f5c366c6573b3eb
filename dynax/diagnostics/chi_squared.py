"""Squared errors in standard deviations, which are chi-squared if a filter is consistent."""

import equinox as eqx
import numpy as np
import scipy

from dynax.core.arrays import AnyArray
from dynax.core.checks import check_level
from dynax.core.frames.labels import labelled_like


class ChiSquared(eqx.Module):
    """For each step, `values` and their degrees of freedom `dof`. With none, the value is NaN."""

    values: AnyArray
    dof: AnyArray

    @property
    def ratio(self) -> float:
        """The sum of the values over its expectation: above 1 if the filter is overconfident."""
        values, dof = np.asarray(self.values), np.asarray(self.dof)
        return float(np.nansum(values, dtype=np.float64) / dof.sum()) if dof.any() else np.nan

    def band(self, level: float = 0.95) -> tuple[AnyArray, AnyArray]:
        """The lower and upper ends of each step's central interval of probability `level`."""
        level, dof = check_level(level), np.asarray(self.dof)
        counts = np.append(np.nan, np.arange(1, dof.max() + 1))
        lower, upper = (
            scipy.special.chdtri(counts, 0.5 + side * level / 2)[dof] for side in (1, -1)
        )
        return labelled_like(lower, self.values), labelled_like(upper, self.values)

    def outside(self, level: float = 0.95) -> float:
        """The share of steps outside the `band`, of those that have one."""
        values, (lower, upper) = np.asarray(self.values), map(np.asarray, self.band(level))
        counted = np.count_nonzero(self.dof)
        return float(np.sum((values < lower) | (values > upper)) / counted) if counted else np.nan


def sum_of_squares(standardised: AnyArray) -> ChiSquared:
    """Of the entries along the last axis that are not NaN."""
    z = standardised if hasattr(standardised, "dtype") else np.asarray(standardised)
    xp, counted = z.__array_namespace__(), z == z
    dof = counted.sum(axis=-1)
    values = xp.where(dof > 0, (xp.where(counted, z, 0) ** 2).sum(axis=-1), np.nan)
    return ChiSquared(labelled_like(values, standardised), labelled_like(dof, standardised))
