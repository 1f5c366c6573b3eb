"""What the verbs make of a model's own hooks: its ages, and data that it rules out."""

import numpy as np
import pytest
from scipy.stats import norm, poisson

import dynax as dx


def alternating(**options):
    return dx.HSMM(
        initial_probs=[1.0, 0.0],
        transition_matrix=[[0, 1], [1, 0]],
        emissions=dx.Normal([0.0, 40.0], 1.0),
        dwell=dx.Poisson(dx.positive([5.0, 2.0], fixed=[False, True])),
        **options,
    )


SERIES = [40.0 * np.repeat([0, 1], [length, 1]) for length in (300, 4)]
"""Each holds one whole visit, so the best rate is its length less 1."""


@pytest.mark.slow
def test_each_fit_gets_the_ages_that_it_needs():
    fits = dx.fit_each(alternating(), [*SERIES, [np.inf, 0.0], [np.nan] * 70])
    assert fits.status.tolist() == ["converged", "converged", "non-finite", "no data"]
    assert fits.model.max_dwell is None and not fits.model.geometric_tail
    rates = np.array([299, 3])
    np.testing.assert_allclose(fits.params["dwell.rate"][:2, 0], rates, rtol=1e-3)
    expected = poisson.logpmf(rates, rates) + (rates + 2) * norm.logpdf(0)
    np.testing.assert_allclose(fits.log_likelihood[:2], expected, rtol=0, atol=1e-6)


@pytest.mark.slow
def test_a_series_that_outlasts_max_dwell_says_so():
    fits = dx.fit_each(alternating(max_dwell=64), SERIES)
    assert fits.status.tolist() == ["truncated", "converged"]
    for values in (fits.log_likelihood, fits.stderr["dwell.rate"][:, 0]):
        assert np.isnan(values).tolist() == [True, False]


def test_impossible_data_give_minus_infinity_when_resumed_too():
    model = dx.HMM(
        initial_probs=[1.0, 0.0], transition_matrix=np.eye(2), emissions=dx.Categorical(np.eye(2))
    )
    method = dx.resume(dx.ForwardBackward().init(model))
    assert dx.log_likelihood(model, [0, 1], method=method) == -np.inf
