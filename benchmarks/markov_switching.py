"""Races to fit and to smooth Markov-switching models, from each library's default starts."""

import warnings
from functools import partial
from typing import Any

import numpy as np
from statsmodels.tsa.regime_switching.markov_autoregression import MarkovAutoregression
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression
from statsmodels.tsa.regime_switching.tests.test_markov_autoregression import rgnp
from statsmodels.tsa.regime_switching.tests.test_markov_regression import fedfunds

import dynax as dx
from benchmarks.race import Race, Runner


def _fits(ours: Any, y: np.ndarray, peer: Any) -> dict[str, Runner]:
    """Without the standard errors, which dynax too leaves until they are asked for."""

    def theirs() -> float:
        with warnings.catch_warnings(action="ignore"):
            return peer().fit(cov_type="none").llf

    return {
        "dynax": lambda: dx.fit(ours(), y, progress=False).log_likelihood,
        "statsmodels": theirs,
    }


def _hamilton() -> dict[str, Runner]:
    y = np.array(rgnp)
    peer = partial(MarkovAutoregression, y, 2, 4, switching_ar=False)
    return _fits(partial(dx.markov_switching, 2, 4), y, peer)


def _federal_funds() -> dict[str, Runner]:
    y, ours = np.array(fedfunds), partial(dx.markov_switching, 2, 1, switching=["intercept", "ar"])
    return _fits(ours, y, partial(MarkovRegression, y[1:], 2, exog=y[:-1]))


def _smoother(length: int) -> dict[str, Runner]:
    y, mean, ar = np.resize(rgnp, length), [-0.36, 1.16], [0.01, -0.06, -0.25, -0.21]
    matrix = [[0.75, 0.25], [0.1, 0.9]]
    model = dx.markov_switching(2, 4, mean=mean, ar=ar, variance=0.6, transition_matrix=matrix)
    peer: Any = MarkovAutoregression(y, 2, 4, switching_ar=False)
    params = np.array([0.75, 0.1, *mean, 0.6, *ar])
    return {
        "dynax": lambda: dx.smooth(model, y).probs[4:],
        "statsmodels": lambda: peer.smooth(params, cov_type="none").smoothed_marginal_probabilities,
    }


RACES = [
    Race("Markov switching: fit Hamilton's GNP model", 10, _hamilton),
    Race("Markov switching: fit the federal funds rate on its lag", 2, _federal_funds),
    Race("Markov switching: smooth Hamilton's model, T=10,000", 2, partial(_smoother, 10_000)),
]
