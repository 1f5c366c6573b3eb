"""Forecasts of models with finitely many states, against sums over every path."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.optimize import brentq

import dynax as dx
from tests import autoregression_oracle as oracle
from tests.enumeration import of_chain

A, FIRST = np.array([[0.8, 0.2], [0.35, 0.65]]), np.array([0.3, 0.7])
RATES = np.array([0.4, 9.0])
COUNTS = dx.HMM(initial_probs=FIRST, transition_matrix=A, emissions=dx.Poisson(RATES))


def probs_ahead(log_emissions, steps):
    last = of_chain(FIRST, A, log_emissions).probs[-1]
    return np.array([last @ np.linalg.matrix_power(A, h) for h in range(1, steps + 1)])


def count_quantiles(y, level):
    probs = probs_ahead(stats.poisson.logpmf(np.c_[y], RATES), 3)
    return np.argmax(probs @ stats.poisson.cdf(np.arange(99), RATES[:, None]) >= level, axis=1)


def test_counts_have_whole_intervals_under_their_dates():
    y = pd.Series([7, 0, 1, 0], pd.period_range("2020Q1", periods=4, freq="Q"), name="storms")
    ahead, probs = dx.forecast(COUNTS, y, 3), probs_ahead(stats.poisson.logpmf(np.c_[y], RATES), 3)
    np.testing.assert_allclose(ahead.states.probs, probs, rtol=1e-12)
    np.testing.assert_allclose(ahead.mean["storms"], mean := probs @ RATES, rtol=1e-12)
    np.testing.assert_allclose(ahead.cov[:, 0, 0], probs @ (RATES + RATES**2) - mean**2, rtol=1e-12)
    for end, level in zip(ahead.interval(0.9), (0.05, 0.95), strict=True):
        np.testing.assert_array_equal(end["storms"], count_quantiles(y, level))
        assert end.index.equals(ahead.states.probs.index)
    assert str(ahead.states.probs.index[0]) == "2021Q1"
    with pytest.raises(dx.InputError, match="level must lie between"):
        ahead.quantile(1.0)


@pytest.mark.slow
def test_each_of_many_series_has_its_own_interval():
    ys = [np.array([7.0, 0, 1, 0]), np.array([0.0, 0, 12])]
    upper = dx.forecast(COUNTS, dx.Sequences(ys), 3).interval(0.9)[1]
    np.testing.assert_array_equal(upper[..., 0], [count_quantiles(y, 0.95) for y in ys])


@pytest.mark.slow
def test_mixed_families_in_any_units():
    loc, scale, turn = np.array([-3e-9, 4e-9]), np.array([1e-9, 2e-9]), np.array([3.0, -2.9])
    emissions = dx.Independent(dx.StudentT(1.5, loc, scale), dx.VonMises(turn, [4.0, 2.0]))
    model = dx.HMM(initial_probs=FIRST, transition_matrix=A, emissions=emissions)
    ahead, probs = dx.forecast(model, np.full((1, 2), np.nan), 1), FIRST @ A
    upper = brentq(lambda x: probs @ stats.t.cdf(x * 1e-9, 1.5, loc, scale) - 0.975, -99, 99)
    angles = np.linspace(-np.pi, np.pi, 20_001)
    density = stats.vonmises.pdf(angles[:, None], [4.0, 2.0], turn) @ probs
    resultant = np.trapezoid(density * np.exp(1j * angles), angles)
    found = ahead.interval(0.95)[1][0]
    np.testing.assert_allclose(found[0], upper * 1e-9, rtol=1e-9)
    below = angles <= found[1]
    np.testing.assert_allclose(np.trapezoid(density[below], angles[below]), 0.975, atol=5e-4)
    np.testing.assert_allclose(ahead.mean[0, 1], np.angle(resultant), rtol=1e-9)
    np.testing.assert_allclose(np.diag(ahead.cov[0]), [np.inf, 1 - abs(resultant)], rtol=1e-9)


def autoregression(m, order, length, mean_switches):
    rng = np.random.default_rng(m)
    roots, matrix = rng.normal(size=(2, m, m)), rng.dirichlet([3, 3], (length, 2))
    given = {
        "first": FIRST,
        "matrix": matrix,
        "mean": mean_switches * (rng.normal(size=(length, 2, m)) + np.c_[[0, 3]]),
        "intercept": rng.normal(size=(length, 2, m)),
        "ar": rng.normal(0, 0.5, (2, order, m, m)),
        "variance": roots @ roots.mT + 0.3 * np.eye(m),
    }
    model = dx.AutoregressiveHMM(
        initial_probs=FIRST,
        transition_matrix=dx.per_step(matrix),
        mean=dx.per_step(given["mean"]) if mean_switches else 0.0,
        intercept=dx.per_step(given["intercept"]),
        ar=given["ar"],
        variance=given["variance"],
    )
    return model, given, rng.normal(size=(length, m))


def assert_exact(ahead, expected, exact_quantiles):
    mean, cov, probs, quantiles = expected
    np.testing.assert_allclose(ahead.mean, mean, rtol=1e-10)
    np.testing.assert_allclose(ahead.cov, cov, rtol=1e-10)
    np.testing.assert_allclose(ahead.states.probs, probs, rtol=1e-10)
    found = ahead.quantile(0.9)
    np.testing.assert_allclose(found[:exact_quantiles], quantiles[:exact_quantiles], rtol=1e-9)


def test_moments_are_exact_past_the_histories_that_are_kept_apart():
    model, given, y = autoregression(1, 2, 10, mean_switches=True)
    assert_exact(dx.forecast(model, y[:3], 7), oracle.forecast(given, y[:3], 7, 0.9), 4)


@pytest.mark.slow
def test_hamiltons_later_quantiles_are_close():
    y, matrix = np.c_[[1.9, 0.4, 0.1, -0.8]], np.array([[0.755, 0.245], [0.096, 0.904]])
    mean, ar = np.array([-0.359, 1.164]), np.array([0.013, -0.058, -0.247, -0.213])
    model = dx.markov_switching(2, 4, mean=mean, ar=ar, variance=0.591, transition_matrix=matrix)
    given = {
        "first": oracle.stationary(matrix),
        "matrix": np.tile(matrix, (11, 1, 1)),
        "mean": np.tile(np.c_[mean], (11, 1, 1)),
        "intercept": np.zeros((11, 2, 1)),
        "ar": np.tile(ar[:, None, None], (2, 1, 1, 1)),
        "variance": np.full((2, 1, 1), 0.591),
    }
    ahead, exact = dx.forecast(model, y, 7), oracle.forecast(given, y, 7, 0.05)[3]
    assert (abs(ahead.quantile(0.05) - exact) < 0.01 * ahead.std).all()


@pytest.mark.slow
@pytest.mark.parametrize("gaps", [[], [(3, 0)], [(2, 1), (3, 0), (3, 1)], [(2, 0), (2, 1)]])
def test_values_after_a_late_gap_are_used(gaps):
    model, given, y = autoregression(2, 2, 6, mean_switches=False)
    for place in gaps:
        y[place] = np.nan
    assert_exact(dx.forecast(model, y[:4], 2), oracle.forecast(given, y[:4], 2, 0.9), 2)


@pytest.mark.slow
def test_a_quantile_has_its_gradient(x64):
    def upper(ar):
        model = dx.markov_switching(2, 1, mean=[0.0, 3.0], ar=ar[None], variance=1.0)
        return dx.forecast(model, jax.numpy.array([0.2, 2.5, np.nan]), 2).quantile(0.9)[1, 0]

    both = jax.jit(jax.value_and_grad(upper))
    rise = both(0.5 + 1e-5)[0] - both(0.5 - 1e-5)[0]
    np.testing.assert_allclose(both(0.5)[1], rise / 2e-5, rtol=1e-7)


def test_a_series_without_a_whole_set_of_lags_is_refused():
    model, _, y = autoregression(1, 2, 10, mean_switches=True)
    y[1] = np.nan
    with pytest.raises(dx.InputError, match="needs 2 wholly observed steps in a row"):
        dx.forecast(model, y[:3], 7)


def test_a_part_without_moments_is_named():
    class Bare(dx.Poisson):
        mean = property()

    model = dx.HMM(initial_probs=FIRST, transition_matrix=A, emissions=dx.Independent(Bare(RATES)))
    with pytest.raises(dx.InputError, match="needs a mean, which a Bare lacks"):
        dx.forecast(model, [1, 2], 1)


@pytest.mark.slow
def test_a_regime_that_had_underflowed_wins_after_a_late_gap():
    chain = {"initial_probs": [0.5, 0.5], "transition_matrix": np.eye(2)}
    model = dx.AutoregressiveHMM(**chain, intercept=[0, 50], ar=np.zeros((1, 2)), variance=1)
    ahead = dx.forecast(model, [0, 0, 0, np.nan, 50, np.nan, 50], 1)
    np.testing.assert_allclose(ahead.states.probs, [[0, 1]])
    np.testing.assert_allclose(ahead.mean, 50)
