import jax
import numpy as np
import numpyro.distributions as foreign
import pandas as pd
import pytest
from scipy import special, stats

import dynax as dx
from dynax.core.distributions.tails import tails
from tests import enumeration

FIRST, MATRIX = np.array([0.6, 0.4]), np.array([[0.9, 0.1], [0.3, 0.7]])
RATES, KEY = np.array([0.5, 4.0]), jax.random.key(1)
COUNTS = np.array([0, 5, np.nan, 2, 0])


def hmm(emissions, matrix=MATRIX):
    return dx.HMM(initial_probs=FIRST, transition_matrix=matrix, emissions=emissions)


def by_enumeration(y, kind):
    logs, found = np.nan_to_num(stats.poisson.logpmf(y[:, None], RATES)), []
    for t, count in enumerate(y):
        unseen = np.arange(len(y)) >= t if kind == "forecast" else np.arange(len(y)) == t
        weights = enumeration.of_chain(FIRST, MATRIX, logs * ~unseen[:, None]).probs[t]
        ends = stats.poisson.cdf([[count - 1], [count]], RATES) @ weights
        found.append(special.ndtri(ends.mean()))
    return np.array(found)[:, None]


@pytest.mark.parametrize("kind", ["forecast", pytest.param("ordinary", marks=pytest.mark.slow)])
def test_mid_residuals_agree_with_enumeration(kind):
    y = pd.Series(COUNTS, pd.date_range("2024", periods=5), name="calls")
    found = dx.pseudo_residuals(hmm(dx.Poisson(RATES)), y, kind=kind)
    assert found.index.equals(y.index) and list(found) == ["calls"]
    np.testing.assert_allclose(found, by_enumeration(COUNTS, kind), rtol=1e-10)


@pytest.mark.slow
def test_each_series_has_its_own():
    many = [COUNTS, COUNTS[:4]]
    found = dx.pseudo_residuals(hmm(dx.Poisson(RATES)), dx.Sequences(many), kind="ordinary")
    for own, y in zip(found, many, strict=True):
        np.testing.assert_allclose(own, by_enumeration(y, "ordinary"), rtol=1e-10)


def scores(distribution, y):
    return jax.jit(lambda y: tails(distribution, y).normal_scores(0.5))(np.array(y, float))


def test_far_tails_keep_their_digits(x64):
    y, ones = np.array([-1e6, -50, -30, -9, 0.1, 9, 30, 50]), np.ones(8)
    np.testing.assert_allclose(scores(dx.Normal(0, ones), y), y, rtol=1e-9)
    # This one has only a cdf, whose complement is 0 from 8.3 on.
    np.testing.assert_allclose(scores(foreign.Normal(0, ones), y), y, rtol=1e-5)
    y = np.array([1e-120, 1e-9, 50, 5000])
    lower, upper = 3 * np.log(y[:2]) - np.log(6), np.log(1 + y[2:] + y[2:] ** 2 / 2) - y[2:]
    expected = [*special.ndtri_exp(lower), *-special.ndtri_exp(upper)]
    np.testing.assert_allclose(scores(dx.Gamma(3, ones[:4]), y), expected, rtol=1e-8)
    logs, half = stats.poisson.logpmf(np.arange(9000), 2000), np.log(0.5)
    lower, upper = [*logs[:100], logs[100] + half], [logs[5000] + half, *logs[5001:]]
    expected = special.ndtri_exp([special.logsumexp(lower), special.logsumexp(upper)]) * [1, -1]
    np.testing.assert_allclose(scores(dx.Poisson([2000, 2000]), [100, 5000]), expected, rtol=1e-7)


def test_each_sensor_is_given_those_before_it(x64):
    loc, cov = np.array([[0.0, 5, 1], [2, 5, -1]]), np.array([[1, 0, 0.6], [0, 1, 0], [0.6, 0, 1]])
    mixture = dx.Mixture(FIRST, dx.MultivariateNormal(loc, cov[None]))
    found = scores(dx.Independent(dx.Normal(1, 2), mixture), [2, 0.5, np.nan, 0.3])
    weights = FIRST * stats.norm.pdf(0.5, loc[:, 0])
    last = stats.norm.cdf(0.3, loc[:, 2] + 0.6 * (0.5 - loc[:, 0]), 0.8) @ weights / weights.sum()
    places = [stats.norm.cdf(0.5), FIRST @ stats.norm.cdf(0.5, loc[:, 0]), last]
    np.testing.assert_allclose(np.delete(found, 2), special.ndtri(places))


@pytest.mark.slow
def test_diagnose_tells_a_right_model_from_wrong_ones():
    def model(df=1e6, matrix=MATRIX):
        return hmm(dx.Independent(dx.Bernoulli([0.1, 0.5]), dx.StudentT(df, RATES, 1)), matrix)

    y, heavy = (dx.simulate(model(df), 2000, key=KEY)[1] for df in (1e6, 3))
    assert dx.diagnose(model(), y, false_alarm_rate=1e-3).ok
    forgetful = dx.diagnose(model(matrix=[[0.75, 0.25]] * 2), y)
    assert "missing dynamics" in forgetful.problems and "A regime or a lag" in str(forgetful)
    assert {"overconfident", "missing the data's shape"} <= set(
        dx.diagnose(model(), heavy).problems
    )


def test_bad_input_is_named():
    level = dx.LinearGaussian(F=1.0, Q=1.0, H=1.0, R=1.0, P0=1.0)
    with pytest.raises(dx.InputError, match="finitely many states"):
        dx.pseudo_residuals(level, COUNTS)
    with pytest.raises(dx.InputError, match="kind must be"):
        dx.pseudo_residuals(hmm(dx.Poisson(RATES)), COUNTS, kind="mid")
    with pytest.raises(dx.InputError, match="key is for"):
        dx.diagnose(level, COUNTS, key=KEY)
    with pytest.raises(dx.InputError, match="needs a cdf"):
        scores(foreign.VonMises(0.0, np.ones(1)), [1])


@pytest.mark.slow
def test_an_autoregression_is_given_its_past():
    model = dx.AutoregressiveHMM(
        initial_probs=FIRST,
        transition_matrix=MATRIX,
        intercept=1.0,
        ar=[[0.5], [0.5]],
        variance=4.0,
    )
    y = np.array([1.0, 3.0, 2.0, np.nan, 1.0, -2.0])
    expected = np.append(np.nan, (y[1:] - 1 - 0.5 * y[:-1]) / 2)
    np.testing.assert_allclose(dx.pseudo_residuals(model, y)[:, 0], expected)
    with pytest.raises(dx.InputError, match="earlier observations"):
        dx.pseudo_residuals(model, y, kind="ordinary")
