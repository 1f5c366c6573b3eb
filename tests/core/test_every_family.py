"""One HMM whose sensors have every family, under every verb."""

import jax
import numpy as np
import pytest
from scipy import stats

import dynax as dx
from tests import enumeration
from tests.core.test_emissions import FIRST, HIGH, KEY, LOC, LOW, MATRIX, hmm, mixed

pytestmark = pytest.mark.slow

# With weight on its end pieces alone, a spline density is a mixture of two logistics.
ENDS = np.insert(MATRIX, 1, 0, axis=1)
SENSORS = [
    (dx.Normal(LOW, HIGH), stats.norm(LOW, HIGH).logpdf),
    (dx.Gamma(HIGH, LOW), stats.gamma(HIGH, scale=1 / LOW).logpdf),
    (dx.StudentT(4, LOW, HIGH), stats.t(4, LOW, HIGH).logpdf),
    (dx.VonMises(LOW, HIGH), stats.vonmises(HIGH, LOW).logpdf),
    (dx.Bernoulli(LOW / 3), stats.bernoulli(LOW / 3).logpmf),
    (dx.Categorical(MATRIX), stats.bernoulli(MATRIX[:, 1]).logpmf),
    (dx.Poisson(LOW), stats.poisson(LOW).logpmf),
    (dx.NegativeBinomial(mean=LOW, concentration=2), stats.nbinom(2, 2 / (2 + LOW)).logpmf),
    (dx.Mixture(MATRIX, dx.Normal(LOC, 1)), mixed),
    (
        dx.SplineDensity(ENDS, 0, 2),
        lambda y: np.log(stats.logistic.pdf(y, [0, 2], 1 / np.pi) @ MATRIX.T),
    ),
]
MODEL = hmm(dx.Independent(*(ours for ours, _ in SENSORS)))
Y = np.where(np.eye(5, 10) + np.eye(5, 10, 5), np.nan, np.random.default_rng(0).random((5, 10)))
Y[:, 4:8] = Y[:, 4:8].round()
LOGS = np.nansum([theirs(Y[:, [i]]) for i, (_, theirs) in enumerate(SENSORS)], axis=0)
EXACT = enumeration.of_chain(FIRST, MATRIX, LOGS)


def test_inference_agrees_with_enumeration(tmp_path):
    dx.save(MODEL, tmp_path / "model.npz")
    post = dx.smooth(dx.load(tmp_path / "model.npz"), Y)
    np.testing.assert_allclose(post.log_likelihood, EXACT.log_likelihood)
    np.testing.assert_allclose(post.probs, EXACT.probs)
    np.testing.assert_array_equal(dx.viterbi(MODEL, Y), EXACT.best)


def test_the_gradient_agrees_with_differences(x64):
    slopes = jax.jit(jax.grad(dx.log_likelihood))(MODEL, Y).emissions
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(slopes))
    nudged = [stats.t(4 + step, LOW, HIGH).logpdf(Y[:, [2]]) for step in (1e-5, -1e-5)]
    expected = np.nansum(EXACT.probs * (nudged[0] - nudged[1])) / 2e-5
    np.testing.assert_allclose(slopes.parts[2].df, expected, rtol=1e-6)


def test_draws_have_normal_pseudo_residuals():
    y = dx.simulate(MODEL, 1500, key=KEY)[1]
    y[::7, 3] = np.nan
    report = dx.diagnose(MODEL, y, false_alarm_rate=1e-3)
    assert report.ok, report
    np.testing.assert_array_equal(np.isnan(report.standardised), np.isnan(y))


def test_filters_and_draws_agree_with_enumeration():
    exact = [enumeration.of_chain(FIRST, MATRIX, LOGS[: t + 1]).probs[-1] for t in range(len(Y))]
    np.testing.assert_allclose(dx.filter(MODEL, Y).probs, exact)
    online = dx.Online(MODEL)
    for y, probs in zip(Y, exact, strict=True):
        online.step(y)
        np.testing.assert_allclose(online.probs, probs)
    paths = dx.sample_posterior(MODEL, Y, key=KEY, num_samples=4000)
    assert abs(paths.mean(axis=0) - EXACT.probs[:, 1]).max() < 4.5 * 0.5 / 4000**0.5


@pytest.mark.parametrize("model", [dx.hmm(2), dx.markov_switching(2)])
def test_a_sampler_starts_from_the_data(model):
    y = 1e3 + 8 * (np.arange(40) // 10 % 2) + np.random.default_rng(0).normal(size=40)
    target = dx.log_density(model, y)
    params = target.params(target.position)
    np.testing.assert_allclose(params.get("mean", params.get("emissions.loc")), [1e3, 1008], atol=2)
