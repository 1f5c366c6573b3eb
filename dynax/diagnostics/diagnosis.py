"""One call that says in words whether a filter is consistent with its data."""

import dataclasses
import sys
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from dynax.core.arrays import is_pandas, is_traced
from dynax.core.checks import check_level
from dynax.core.errors import InputError
from dynax.core.parameters import unwrap
from dynax.core.sequences import Sequences
from dynax.diagnostics.chi_squared import ChiSquared, sum_of_squares
from dynax.diagnostics.findings import (
    GAUSSIAN_ADVICE,
    REGIME_ADVICE,
    STEPS_PER_LAG,
    Finding,
    Sample,
    examine,
)
from dynax.diagnostics.innovations import each_series
from dynax.diagnostics.pseudo import pseudo_residuals
from dynax.diagnostics.whiteness import Correlogram, LjungBox, by_lag, check_lags
from dynax.inference.discrete.method import ForwardBackward
from dynax.inference.method import Method
from dynax.inference.randomised import with_key
from dynax.models.base import StateSpaceModel
from dynax.models.discrete.base import DiscreteModel

_MOST_LAGS = 24
"""Enough to see a day in hourly data, or a year in monthly."""


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Diagnosis:
    """What `diagnose` found. Print it to read it."""

    findings: tuple[Finding, ...]
    """Every test, failed or not."""
    false_alarm_rate: float
    standardised: Any
    """The standardised innovations or pseudo-residuals (T, m); many series lie end to end."""
    correlogram: Correlogram

    @property
    def _failed(self) -> list[Finding]:
        return [found for found in self.findings if found.p_value < self.false_alarm_rate]

    @property
    def problems(self) -> tuple[str, ...]:
        """Such as "overconfident", "underconfident" and "missing dynamics"."""
        return tuple(dict.fromkeys(found.problem for found in self._failed))

    @property
    def ok(self) -> bool:
        """Whether no test failed."""
        return not self.problems

    @property
    def verdict(self) -> str:
        """The problems, or "consistent"."""
        return " and ".join(self.problems) or "consistent"

    @property
    def p_values(self) -> dict[str, float]:
        """Each test's, corrected for the number of tests."""
        return {found.test: found.p_value for found in self.findings}

    @property
    def nis(self) -> ChiSquared:
        """The normalised innovation squared."""
        return sum_of_squares(self.standardised)

    @property
    def autocorrelation(self) -> Any:
        """That of the standardised innovations (lags, m), from lag 1."""
        return by_lag(self.correlogram.values, self.standardised)

    @property
    def autocorrelation_stderr(self) -> Any:
        """The standard error of each autocorrelation, if the filter is consistent."""
        return by_lag(self.correlogram.standard_errors, self.standardised)

    @property
    def ljung_box(self) -> LjungBox:
        """The usual statistics and p-values (lags, m), with no correction."""
        return LjungBox(*(by_lag(x, self.standardised) for x in self.correlogram.ljung_box))

    def __repr__(self) -> str:
        lines = [f"The filter is {self.verdict}" + (" with the data." if self.ok else ".")]
        lines += [f"- {found.evidence} (p = {found.p_value:.2g})" for found in self._failed]
        lines.append(
            f"Tested {self.correlogram.present.sum()} innovations, with a mean square of "
            f"{self.nis.ratio:.3g}, at a false-alarm rate of {100 * self.false_alarm_rate:g}%."
        )
        return "\n".join(lines)


def _end_to_end(parts: list[Any]) -> Any:
    if len(parts) > 1 and all(map(is_pandas, parts)):
        return sys.modules["pandas"].concat(parts, keys=range(len(parts)))
    return parts[0] if is_pandas(parts[0]) and len(parts) == 1 else np.concatenate(parts)


def _normal_errors(
    model: StateSpaceModel, y: Any, inputs: Any, method: Method | None, key: PRNGKeyArray | None
) -> tuple[list[Any], dict[str, str]]:
    """What should be independent standard normals in each series, and what to say if not."""
    if isinstance(method, ForwardBackward | None) and isinstance(unwrap(model), DiscreteModel):
        key = jax.random.key(0) if key is None else key
        found = pseudo_residuals(model, y, inputs=inputs, key=key)
        return found if isinstance(y, Sequences) else [found], REGIME_ADVICE
    if key is not None and method is None:
        raise InputError("key is for a method that draws, or a model with finitely many states.")
    found = each_series(model, y, inputs, with_key(method, key), covariances=False)
    return [own.standardised for own in found], GAUSSIAN_ADVICE


def diagnose(
    model: StateSpaceModel,
    y: Any,
    *,
    inputs: Any = None,
    method: Method | None = None,
    lags: int | None = None,
    false_alarm_rate: float = 0.05,
    key: PRNGKeyArray | None = None,
) -> Diagnosis:
    """Test whether the filter is overconfident, underconfident or missing dynamics.

    Args:
        model: The model, such as `fit.model`.
        y: One series, or `Sequences`, which are tested together.
        inputs: As in `filter`.
        method: Any method that has `observe`.
        lags: How many steps back to look for correlation: by default 24, or fewer if the data
            are short.
        false_alarm_rate: How often at most a right model is to be reported as wrong.
        key: For a method that draws. A model with finitely many states is tested through its
            forecast pseudo-residuals, and this, or else a fixed key, randomises those of counts.
    """
    check_level(false_alarm_rate, "false_alarm_rate", 0.05)
    parts, advice = _normal_errors(model, y, inputs, method, key)
    if is_traced(parts):
        raise InputError("diagnose answers in words, so it cannot be traced. Use dx.innovations.")
    standardised, lengths = _end_to_end(parts), [len(part) for part in parts]
    z = np.asarray(standardised, np.float64)
    if np.isnan(z).all():
        raise InputError("There is nothing to test: all of y is missing or fixes a diffuse state.")
    if lags is None:
        lags = max(1, min(_MOST_LAGS, len(z) // STEPS_PER_LAG, max(lengths) - 1))
    else:
        lags = check_lags(lags, max(lengths))
    series = np.repeat(np.arange(len(parts)), lengths) if len(parts) > 1 else None
    names = list(getattr(standardised, "columns", range(z.shape[1])))
    findings = tuple(examine(Sample(z, series, names, lags), advice))
    return Diagnosis(findings, false_alarm_rate, standardised, Correlogram.of(z, lags, series))
