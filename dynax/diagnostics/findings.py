"""Tests of standardised innovations, which under the model are independent standard normals.

Each gives the p-value of its most surprising case, multiplied by the number of cases
(Bonferroni), and the words for that case.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from dynax.diagnostics.whiteness import Correlogram

STEPS_PER_LAG = 5
"""With fewer, autocorrelations are too far from normal to be tested."""


GAUSSIAN_ADVICE = {
    "too large": "Q or R is too small, or y has outliers.",
    "too small": "Q or R is too large.",
    "bias": "A drift or an offset may be missing.",
    "autocorrelation": "A state may be missing, or F or the balance of Q and R wrong.",
    "correlation": "R or Q may need off-diagonal entries.",
    "cross-correlation": "F may be missing a coupling.",
}
REGIME_ADVICE = {
    "too large": "The emissions are too narrow, a regime is missing, or y has outliers.",
    "too small": "The emissions are too wide, or the regimes too far apart.",
    "bias": "The emissions are off centre, or a regime is visited too often.",
    "autocorrelation": "A regime or a lag may be missing, or the transitions wrong.",
    "correlation": "The emissions may need a full covariance, or a regime may be missing.",
    "cross-correlation": "A regime or a lag may be missing.",
    "shape": "The emissions may be of the wrong family, or a regime may be missing.",
}

_FEWEST_FOR_SHAPE, _MOST_FOR_SHAPIRO = 3, 5000
"""The sample sizes for which the p-value of Shapiro and Wilk's test is known."""


class Finding(NamedTuple):
    """The `problem` that a test would point to, and its `evidence` in words."""

    test: str
    p_value: float
    problem: str
    evidence: str


class Sample(NamedTuple):
    """Standardised innovations, the series that each row is from, and the sensors' names."""

    z: Float[np.ndarray, "T m"]
    series: Int[np.ndarray, " T"] | None
    names: Sequence[Any]
    lags: int

    def errors_of(self, sensor: int) -> str:
        """A subject for a sentence."""
        return "The errors" + (f" of sensor {self.names[sensor]}" if len(self.names) > 1 else "")


def _worst(p_values: Float[np.ndarray, "..."]) -> tuple[Any, float] | None:
    """Where the least p-value is, and its corrected value. NaN marks a case with no test."""
    if not (cases := np.count_nonzero(~np.isnan(p_values))):
        return None
    place = np.unravel_index(np.nanargmin(p_values), p_values.shape)
    return place, min(1.0, float(cases * p_values[place]))


def size(sample: Sample) -> list[Finding]:
    """Chi-squared tests of the sum of squares, each way: of all the sensors, and of each."""
    squares, counts = np.nansum(sample.z**2, axis=0), np.sum(~np.isnan(sample.z), axis=0)
    subjects = [sample.errors_of(sensor) for sensor in range(len(counts))]
    if np.count_nonzero(counts) > 1:
        squares, counts = np.append(squares.sum(), squares), np.append(counts.sum(), counts)
        subjects.insert(0, "The errors")
    counts, findings = np.where(counts > 0, counts, np.nan), []
    for test, problem, tail in (
        ("too large", "overconfident", scipy.special.chdtrc),
        ("too small", "underconfident", scipy.special.chdtr),
    ):
        if worst := _worst(tail(counts, squares)):
            (case,), p_value = worst
            factor = np.sqrt(squares[case] / counts[case])
            evidence = f"{subjects[case]} are {factor:.3g} times their predicted size."
            findings.append(Finding(test, p_value, problem, evidence))
    return findings


def bias(sample: Sample) -> list[Finding]:
    """Student's test of each sensor's mean."""
    p_values, means = np.full((2, len(sample.names)), np.nan)
    for sensor, column in enumerate(sample.z.T):
        own = column[~np.isnan(column)]
        if len(own) > 1 and (spread := own.std(ddof=1)) > 0:
            means[sensor] = own.mean()
            t = abs(means[sensor]) * len(own) ** 0.5 / spread
            p_values[sensor] = 2 * scipy.special.stdtr(len(own) - 1, -t)
    if not (worst := _worst(p_values)):
        return []
    (sensor,), p_value = worst
    evidence = (
        f"{sample.errors_of(sensor)} average {means[sensor]:+.2g} standard deviations, not 0."
    )
    return [Finding("bias", p_value, "missing dynamics", evidence)]


def _portmanteau(found: Correlogram) -> tuple[float, int]:
    """The Ljung-Box p-value of one column, and the row of its strongest lag.

    In a finite sample the statistic varies more than a chi-squared, which would raise false
    alarms. It is compared with a wider one of the same mean, whose upper tail covers its own
    in simulation.
    """
    terms, pairs = (found.values / found.standard_errors).ravel() ** 2, found.pairs.ravel()
    used = ~np.isnan(terms) & (pairs >= STEPS_PER_LAG - 1)
    if not (dof := np.count_nonzero(used)):
        return np.nan, 0
    scale = 1 + (3 * np.mean(1 / pairs[used]) + 4 * (dof - 1) / found.present[0])
    p_value = scipy.special.chdtrc(dof / scale, terms[used].sum() / scale)
    return p_value, int(np.argmax(np.where(used, terms, 0)))


def memory(sample: Sample) -> list[Finding]:
    """Ljung-Box tests of each sensor."""
    p_values, peaks = [], []
    for column in sample.z.T:
        series, seen, unit = sample.series, ~np.isnan(column), "steps"
        if seen.mean() < 0.5:
            # A sparse sensor has few pairs at any lag in time, but its readings follow each other.
            column, series, unit = (
                column[seen],
                None if series is None else series[seen],
                "readings",
            )
        lags = max(1, min(sample.lags, int(seen.sum()) // STEPS_PER_LAG))
        found = Correlogram.of(column[:, None], lags, series)
        p_value, row = _portmanteau(found)
        p_values.append(p_value)
        peaks.append(f"{found.values[row, 0]:+.2f} at lag {row + 1}, counted in {unit}")
    if not (worst := _worst(np.array(p_values))):
        return []
    (sensor,), p_value = worst
    evidence = (
        f"{sample.errors_of(sensor)} can be predicted from their own past: the autocorrelation "
        f"is {peaks[sensor]}."
    )
    return [Finding("autocorrelation", p_value, "missing dynamics", evidence)]


def _cross_correlations(sample: Sample, lag: int) -> Float[np.ndarray, "2 m m"]:
    """Pearson's correlation of each sensor with each other `lag` steps later, and its p-value."""
    end = len(sample.z) - lag
    early, late = sample.z[:end], sample.z[lag:]
    if sample.series is not None:
        early = np.where((sample.series[:end] == sample.series[lag:])[:, None], early, np.nan)
    (a, has_a), (b, has_b) = ((np.where(x == x, x, 0), 1.0 * (x == x)) for x in (early, late))
    count, sum_a, sum_b = has_a.T @ has_b, a.T @ has_b, has_a.T @ b
    spreads = (count * ((a * a).T @ has_b) - sum_a**2) * (count * (has_a.T @ (b * b)) - sum_b**2)
    distinct = ~np.eye(len(count), dtype=bool) if lag else ~np.tri(len(count), dtype=bool)
    tested = distinct & (count > 2) & (spreads > 0)
    r = (count * (a.T @ b) - sum_a * sum_b) / np.sqrt(np.where(tested, spreads, np.nan))
    return np.stack([r, scipy.special.betainc(count / 2 - 1, 0.5, np.maximum(1 - r**2, 0))])


def dependence(sample: Sample) -> list[Finding]:
    """Tests of the correlation between sensors, at one step and across steps."""
    if len(sample.names) == 1:
        return []
    r, p_values = np.stack([_cross_correlations(sample, k) for k in range(sample.lags + 1)], 1)
    findings = []
    if worst := _worst(p_values[0]):
        (i, j), p_value = worst
        evidence = (
            f"{sample.errors_of(i)} and of sensor {sample.names[j]} have a correlation of "
            f"{r[0, i, j]:+.2f} beyond that predicted."
        )
        findings.append(Finding("correlation", p_value, "missing a correlation", evidence))
    if worst := _worst(p_values[1:]):
        (row, i, j), p_value = worst
        evidence = (
            f"{sample.errors_of(i)} predict those of sensor {sample.names[j]}, with a correlation "
            f"of {r[row + 1, i, j]:+.2f} at lag {row + 1}."
        )
        findings.append(Finding("cross-correlation", p_value, "missing dynamics", evidence))
    return findings


def shape(sample: Sample) -> list[Finding]:
    """Tests of each sensor's normality."""
    columns = [column[np.isfinite(column)] for column in sample.z.T]
    p_values = np.full(len(columns), np.nan)
    for sensor, own in enumerate(columns):
        if len(own) >= _FEWEST_FOR_SHAPE and np.ptp(own):
            test = scipy.stats.shapiro if len(own) <= _MOST_FOR_SHAPIRO else scipy.stats.normaltest
            p_values[sensor] = test(own).pvalue
    if not (worst := _worst(p_values)):
        return []
    (sensor,), p_value = worst
    evidence = (
        f"{sample.errors_of(sensor)} are not normal, with a skewness of "
        f"{scipy.stats.skew(columns[sensor]):+.2g} and an excess kurtosis of "
        f"{scipy.stats.kurtosis(columns[sensor]):+.2g}."
    )
    return [Finding("shape", p_value, "missing the data's shape", evidence)]


def examine(sample: Sample, advice: dict[str, str]) -> list[Finding]:
    """The tests that there is `advice` for, with p-values corrected for how many there are."""
    tests = [size, memory, bias, dependence, *[shape] * ("shape" in advice)]
    findings = [found for test in tests for found in test(sample)]
    return [
        Finding(test, min(1.0, p_value * len(findings)), problem, f"{evidence} {advice[test]}")
        for test, p_value, problem, evidence in findings
    ]
