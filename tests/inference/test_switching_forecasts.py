"""Forecasts of regimes that lie far apart, where a Gaussian's interval would mislead."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import dynax as dx

MOVES, Y = np.array([[0.99, 0.01], [0.5, 0.5]]), np.array([0.3, -0.2, 0.1])
SECOND = np.array([np.linalg.matrix_power(MOVES, steps)[0, 1] for steps in (1, 2)])


def levels(R=1.0):
    """The state is unseen, so the forecast is exactly a mixture of N(0, R) and N(100, R)."""
    chain = {"initial_probs": [1, 0], "transition_matrix": MOVES}
    return dx.SwitchingLinearGaussian(**chain, F=0.5, Q=1, P0=1, H=0, d=[0, 100], R=R)


def assert_exact(lower, upper):
    assert_allclose(np.ravel(lower), norm.ppf(0.025 / (1 - SECOND)), 1e-9)
    assert_allclose(np.ravel(upper), norm.ppf(0.975 / (1 - SECOND)), 1e-9)


def test_intervals_are_the_mixtures_own():
    ahead = dx.forecast(levels(), pd.Series(Y), 2, method=dx.IMM())
    assert_exact(*ahead.interval())
    assert list(ahead.interval()[0].index) == [3, 4]


def test_a_forecast_without_noise_has_an_interval():
    ahead = dx.forecast(levels(R=0.0), np.nan * Y, 2, method=dx.IMM())
    assert_allclose(ahead.quantile(0.995), 100)
    assert_allclose(ahead.interval(0.9), 0, atol=1e-100)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", [dx.RBPF(200, key=jax.random.key(0)), dx.Variational(annealing=0)]
)
def test_the_other_methods_give_the_same_intervals(method):
    assert_exact(*dx.forecast(levels(), Y, 2, method=method).interval())


@pytest.mark.slow
def test_forecasts_of_many_series_keep_their_intervals_when_saved(tmp_path):
    ahead = dx.forecast(levels(), dx.Sequences([Y, Y[:2]]), 2, method=dx.GPB(2))
    dx.save(ahead, tmp_path / "ahead")
    for ends in zip(*dx.load(tmp_path / "ahead").interval(), strict=True):
        assert_exact(*ends)
