"""Autocorrelation, and the test of Ljung and Box (1978), for series with gaps.

A lag counts the pairs of steps that are both present. With no gaps these are the usual formulas.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from dynax.core.arrays import as_array, is_pandas, is_traced
from dynax.core.checks import check_count
from dynax.core.errors import InputError
from dynax.core.frames.labels import labelled


class LjungBox(NamedTuple):
    """Row `k` tests lags 1 to `k + 1` together; there is a column for each sensor."""

    statistic: Any
    p_value: Any


class Correlogram(NamedTuple):
    """The autocorrelations of each column at lags 1, 2, ..., and the counts behind them."""

    values: Float[np.ndarray, "lags m"]
    """NaN at a lag with no pairs, and for a column that is constant."""
    pairs: Int[np.ndarray, "lags m"]
    present: Int[np.ndarray, " m"]

    @classmethod
    def of(
        cls, z: Float[np.ndarray, "T m"], lags: int, series: Int[np.ndarray, " T"] | None = None
    ) -> Correlogram:
        """Rows pair up only within one of the `series`, if these are numbered."""
        columns = np.ascontiguousarray(z.T, np.float64)
        seen = ~np.isnan(columns)
        present, columns = seen.sum(axis=1), np.where(seen, columns, 0)
        columns -= seen * (columns.sum(axis=1) / np.maximum(present, 1))[:, None]
        products, pairs = np.zeros((lags, len(columns))), np.zeros((lags, len(columns)), int)
        for k in range(1, lags + 1):
            later, both = columns[:, k:], seen[:, k:] & seen[:, :-k]
            if series is not None:
                both &= series[k:] == series[:-k]
                later = later * both
            products[k - 1] = np.vecdot(later, columns[:, :-k])
            pairs[k - 1] = [np.count_nonzero(own) for own in both]
        squares = np.vecdot(columns, columns)
        return cls(
            products / np.where((pairs > 0) & (squares > 0), squares, np.nan), pairs, present
        )

    @property
    def standard_errors(self) -> Float[np.ndarray, "lags m"]:
        """Of the values, if the columns are white noise."""
        return np.sqrt(self.pairs / np.maximum(self.present * (self.present + 2.0), 1))

    @property
    def ljung_box(self) -> LjungBox:
        """The tests. A lag with no pairs adds no degree of freedom."""
        terms = (self.values / self.standard_errors) ** 2
        dof = np.cumsum(~np.isnan(terms), axis=0)
        statistic = np.where(dof > 0, np.nancumsum(terms, axis=0), np.nan)
        return LjungBox(statistic, scipy.special.chdtrc(dof, statistic))


def check_lags(lags: Any, steps: int) -> int:
    """`lags` as an int, which must be less than the length of the series."""
    if (lags := check_count(lags, "lags")) >= steps:
        raise InputError(f"lags is {lags}, but must be less than the {steps} steps of the series.")
    return lags


def by_lag(values: Float[np.ndarray, "lags m"], source: Any) -> Any:
    """`values` with the sensors of `source`; if that is from pandas, under an index of lags."""
    values = values[:, 0] if np.ndim(source) == 1 else values
    if not is_pandas(source):
        return values
    table = labelled(values, range(1, len(values) + 1), getattr(source, "columns", None))
    return table.rename_axis("lag")


def _correlogram(values: Any, lags: int) -> Correlogram:
    z = as_array(values, "values")
    if is_traced(z):
        raise InputError("Autocorrelations are computed from Python, so they cannot be traced.")
    if z.ndim not in (1, 2) or np.isinf(z).any():
        raise InputError(f"values must be (T,) or (T, m) with no inf; it has shape {z.shape}.")
    lags = check_lags(lags, len(z))
    return Correlogram.of(np.asarray(z).reshape(len(z), -1), lags)


def autocorrelation(values: Any, lags: int) -> Any:
    """That of each column of `values` at lags 1 to `lags`. NaN is missing."""
    return by_lag(_correlogram(values, lags).values, values)


def ljung_box(values: Any, lags: int) -> LjungBox:
    """Tests of whether each column of `values` is white noise, up to each of the `lags`."""
    return LjungBox(*(by_lag(x, values) for x in _correlogram(values, lags).ljung_box))
