"""Estimating a hidden Markov model without a search."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from dynax.api.batching import as_series
from dynax.api.starting import each_series
from dynax.core.arrays import is_traced
from dynax.core.checks import check_observations
from dynax.core.distributions import SplineDensity
from dynax.core.errors import InputError
from dynax.core.precision import Precision
from dynax.models.discrete.hmm import HMM
from dynax.models.ready.hmm import hmm


def spectral(
    y: Any,
    *,
    states: int,
    emissions: Any = SplineDensity,
    components: int | None = None,
    pieces: int | None = None,
    shared: str | Sequence[str] = (),
) -> HMM:
    """A wrapped `HMM` by the method of moments, with its states sorted by mean.

    It needs no start and has no local optima, but more data than a fit, which it can start.
    `y` is one series or `Sequences`, of a stationary chain. The options are those of `hmm`.
    """
    model = hmm(states, emissions, components=components, pieces=pieces, shared=shared)
    if is_traced(data := as_series(y, None, None)):
        raise InputError("spectral is NumPy's work, so y cannot be traced.")
    series = each_series(data)
    for one in series:
        check_observations(np.asarray(one.y), 0)
    recipe = model.sized(series)
    with np.errstate(all="ignore"), Precision(np.dtype(float), True).scope():
        found, clarity = recipe.by_moments(series)
        found = recipe.in_order(found, series)
    if clarity < 1:
        warnings.warn(
            f"Steps two apart in y show {states} states no more clearly than chance would, so "
            "this estimate is only a start. It needs more data, or fewer states.",
            stacklevel=2,
        )
    return found
