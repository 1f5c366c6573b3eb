"""R-hat and effective sample sizes, against NumPyro, ArviZ's figures and closed forms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro import diagnostics
from scipy import signal, stats

from dynax.learning.mcmc.convergence import Convergence


def autoregression(rho, shape, seed=0):
    shocks = np.random.default_rng(seed).normal(size=shape)
    shocks[:, 0] /= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], shocks)


def scores(draws):
    ranks = stats.rankdata(draws).reshape(draws.shape)
    return stats.norm.ppf((ranks - 3 / 8) / (draws.size + 1 / 4))


@pytest.mark.parametrize("shift", [0, 0.5, 3])
def test_r_hat_is_numpyros_of_the_normal_scores(shift):
    draws = np.round(np.exp(autoregression(0.8, (4, 500))), 1)
    draws[0] += shift
    both = scores(draws), scores(np.abs(draws - np.median(draws)))
    expected = max(map(diagnostics.split_gelman_rubin, both))
    assert Convergence.of(draws).r_hat == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("rho", "shape", "expected"),
    [
        (0.9, (4, 1000), [1.0266274, 184.9552, 330.05317]),
        (-0.6, (2, 301), [0.9990604, 1666.8908, 566.8663]),
        (0.995, (4, 100), [2.3008744, 5.3962652, 18.956154]),
    ],
)
def test_figures_are_those_that_arviz_computed(rho, shape, expected):
    draws = np.round(autoregression(rho, shape), 2)
    np.testing.assert_allclose(Convergence.of(draws), expected, rtol=1e-6)


def test_effective_size_of_an_autoregression():
    found = Convergence.of(autoregression(0.5, (4, 20_000)))
    assert found.ess == pytest.approx(80_000 / 3, rel=0.08)


def test_chains_that_differ_only_in_spread_or_that_drift_together_disagree():
    draws = autoregression(0, (4, 1000))
    assert Convergence.of(draws).r_hat < 1.01
    assert Convergence.of(draws * np.array([[1], [1], [1], [4]])).r_hat > 1.1
    assert Convergence.of(draws + np.linspace(0, 3, 1000)).r_hat > 1.1


@pytest.mark.parametrize("draws", [np.ones((4, 50)), np.arange(12.0).reshape(4, 3)])
def test_draws_that_say_nothing_give_nan(draws):
    assert np.isnan(Convergence.of(draws)).all()


@given(st.integers(0, 1000), st.floats(-0.9, 0.95))
def test_effective_sizes_depend_on_ranks_alone(seed, rho):
    draws = autoregression(rho, (2, 100), seed)
    np.testing.assert_allclose(Convergence.of(draws)[1:], Convergence.of(1e9 * np.exp(draws))[1:])
