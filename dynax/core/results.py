"""What the verbs return. Arrays are NumPy's if the data were, and JAX's otherwise.

For pandas data `mean`, `std` and `interval` are DataFrames, and `cov` stays an array.
"""

import dataclasses
from collections.abc import Callable
from statistics import NormalDist
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import numpy as np

from dynax.core.angles import Angles
from dynax.core.arrays import AnyArray
from dynax.core.checks import check_level
from dynax.core.errors import InputError
from dynax.core.frames.labels import labelled_like
from dynax.core.modules import with_fields


class Variances(eqx.Module):
    """Stands in for covariances that are too large to hold: only their diagonals are known."""

    values: AnyArray

    def diagonal(self, axis1: int = -2, axis2: int = -1) -> AnyArray:
        """The variances."""
        if {axis1 % (self.values.ndim + 1), axis2 % (self.values.ndim + 1)} != self._matrix_axes:
            raise self._missing()
        return self.values

    @property
    def _matrix_axes(self) -> set[int]:
        return {self.values.ndim - 1, self.values.ndim}

    def __getitem__(self, index: Any) -> Variances:
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) >= self.values.ndim or any(part is ... for part in parts):
            raise self._missing()
        return Variances(self.values[index])

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise self._missing()

    def _missing(self) -> InputError:
        return InputError(
            "With more variables than members, covariances are not kept. Use .std and .interval, "
            "or the members from dx.sample_posterior."
        )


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

    def quantile(self, level: float) -> AnyArray:
        """The value that each entry falls below with probability `level`."""
        mean = self.mean if hasattr(self.mean, "dtype") else np.asarray(self.mean)
        reach = NormalDist().inv_cdf(check_level(level))
        return labelled_like(mean + reach * self._std() if reach else +mean, self.mean)

    def interval(self, level: float = 0.95) -> tuple[AnyArray, AnyArray]:
        """The lower and upper ends of each entry's central interval of probability `level`."""
        tail = (1 - check_level(level)) / 2
        return self.quantile(tail), self.quantile(1 - tail)


class Stepwise(eqx.Module):
    """A result whose arrays lead with time. Any subclass works with pandas and `Sequences`.

    Its properties and methods must allow for a further leading axis, that of the series.
    """

    labelled_fields: ClassVar[tuple[str, ...]] = ("mean",)
    """The fields that take the index of pandas data."""
    timeless_fields: ClassVar[tuple[str, ...]] = ("log_likelihood",)
    """The fields that are for the whole series."""

    def replaced(self, **fields: Any) -> Self:
        """The result with some fields changed."""
        return with_fields(self, **fields)

    def _mapped(self, function: Callable[[Any], Any], names: Any) -> Self:
        arrays = {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if field.name in names and not field.metadata.get("static")
        }
        return self.replaced(**jax.tree.map(function, arrays))

    def cut(self, index: Any) -> Self:
        """The result with `index` applied to each array that has an axis of time."""
        timed = {field.name for field in dataclasses.fields(self)} - set(self.timeless_fields)
        return self._mapped(lambda x: x[index], timed)

    def labelled(self, label: Callable[[AnyArray], Any]) -> Self:
        """The result with `label` applied to each array of its `labelled_fields`."""
        return self._mapped(label, self.labelled_fields)

    def of_series(self, row: int, length: int) -> Self:
        """One series of a result for many, without its padding."""
        return self.cut(np.s_[row, :length])._mapped(lambda x: x[row], self.timeless_fields)


class Moments(Stepwise, Summaries):
    """A `mean` (T, n) and `cov` (T, n, n) for each step.

    A variance is infinite for as long as the data leave a diffuse state undetermined.
    """

    mean: AnyArray
    cov: AnyArray
    angles: Angles = eqx.field(static=True, default=(), kw_only=True)
    """The positions of the entries that the model declares to be angles."""


class Posterior(Moments):
    """The states' moments given the data, and the data's `log_likelihood`."""

    log_likelihood: AnyArray


class Forecast(Moments):
    """The moments of future observations, and of the future `states` behind them."""

    states: Moments
