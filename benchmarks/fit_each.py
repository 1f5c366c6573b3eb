"""Races to fit a model to each of many series."""

import warnings
from functools import partial
from typing import Any

import numpy as np
from statsmodels.tsa.statespace.structural import UnobservedComponents

import dynax as dx
from benchmarks.race import Race, Runner


def _local_linear_trends(count: int, length: int) -> dict[str, Runner]:
    """Either may stop at a lower local maximum of some series, so the mean is compared."""
    slope, level, noise = np.random.default_rng(0).normal(size=(3, count, length))
    ys = np.cumsum(np.cumsum(0.1 * slope, axis=1) + 0.5 * level, axis=1) + noise
    model = dx.LinearGaussian(
        F=[[1.0, 1.0], [0.0, 1.0]],
        H=[[1.0, 0.0]],
        Q=dx.positive([1.0, 1.0]),
        R=dx.positive(1.0),
        P0=dx.diffuse(),
    )

    trend: dict[str, Any] = {"level": "local linear trend", "use_exact_diffuse": True}

    def theirs() -> float:
        with warnings.catch_warnings(action="ignore"):
            fits: list[Any] = [UnobservedComponents(y, **trend).fit(disp=False) for y in ys]
        return np.mean([fit.llf for fit in fits])

    return {
        "dynax": lambda: dx.fit_each(model, ys, progress=False).log_likelihood.mean(),
        "statsmodels in a loop": theirs,
    }


RACES = [
    Race(
        f"fit_each, {count} local linear trends, T={length}",
        20,
        partial(_local_linear_trends, count, length),
        tolerance=1e-3,
    )
    for count, length in [(64, 200), (61, 199)]
]
