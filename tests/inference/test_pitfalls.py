"""Small inputs of the kinds that have broken other Kalman filters, and the Nile."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dynax as dx
from tests.oracles import scalar_model

Y, NAN = [1, 2, 3], np.nan
SMOOTHED, LOG_LIKELIHOOD = np.array([0.923077, 1.769231, 2.384615]), -5.23159797
CASES = {
    "plain": ({}, Y, LOG_LIKELIHOOD, SMOOTHED),
    "tiny units": (
        dict.fromkeys(("Q", "R", "P0"), 1e-12),
        1e-6 * np.array(Y),
        36.2149337,
        1e-6 * SMOOTHED,
    ),
    "no state noise": ({"Q": 0}, Y, -5.94996278, [1.5] * 3),
    "no sensor noise": ({"R": 0}, Y, -4.2568156, Y),
    "singular prediction": (
        {"F": [[0.5, 0.3], [1, 0]], "H": [1, 0], "Q": np.diag([1, 0]), "R": 0},
        Y,
        -5.77701454,
        [[1, 0.412844], [2, 1], [3, 2]],
    ),
    "time variation": (
        {"Q": dx.per_step([NAN, 1, 100]), "R": dx.per_step([1, 0.01, 4])},
        Y,
        -6.63162355,
        [0.996721, 1.990163, 2.961160],
    ),
    "drift": ({"b": 10}, [1, 12, 23], LOG_LIKELIHOOD, SMOOTHED + np.array([0, 10, 20])),
    "partly missing rows": (
        {"H": [[1], [1]], "R": [[1, 0.5], [0.5, 2]]},
        [[1, NAN], [NAN, NAN], [3, 2]],
        -5.30816044,
        [0.833333, 1.5, 2.166667],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_known_answers(name):
    changes, y, log_likelihood, smoothed = CASES[name]
    post = dx.smooth(scalar_model(**changes), y)
    assert post.log_likelihood == pytest.approx(log_likelihood, abs=1e-7)
    assert_allclose(post.mean.squeeze(), smoothed, rtol=2e-6)


def test_as_many_steps_as_sensors():
    model = scalar_model(H=[[1], [1]], R=[[2, 1], [1, 2]])
    assert dx.log_likelihood(model, [[1, 2], [3, 4]]) == pytest.approx(-7.69919935, abs=1e-8)


def test_float32_covariances_of_an_explosive_model_stay_valid():
    model = dx.LinearGaussian(F=[[1.2, 1], [0, 1.1]], H=[1, 0], Q=0.01, R=0.01, P0=1)
    cov = dx.filter(model, np.zeros(200, np.float32)).cov
    assert np.array_equal(cov, cov.mT) and np.linalg.eigvalsh(cov).min() > 0
    assert_allclose(cov[-1], [[0.008494, 0.004721], [0.004721, 0.022824]], atol=1e-6)


def test_float32_with_a_large_prior_variance():
    model, y = scalar_model(P0=1e8), np.array(Y, np.float32)
    assert dx.filter(model, y).cov[0, 0, 0] == pytest.approx(1, rel=1e-6)
    assert_allclose(dx.smooth(model, y).mean[:, 0], [1.5, 2, 2.5], rtol=1e-6)


def test_draws_from_a_singular_covariance():
    count = 10_000
    paths = dx.sample_posterior(scalar_model(Q=0), Y, key=jax.random.key(0), num_samples=count)
    assert np.ptp(paths, axis=1).max() < 1e-14
    assert paths.mean() == pytest.approx(1.5, abs=4 * 0.5 / np.sqrt(count))
    assert paths.var() == pytest.approx(0.25, abs=4 * 0.25 * np.sqrt(2 / count))


@pytest.mark.parametrize(
    ("changes", "y", "want"),
    [
        (
            {"F": np.eye(2), "H": [1, 1], "Q": np.diag([1, 0]), "P0": np.diag([1, 0])},
            Y,
            (LOG_LIKELIHOOD, -0.5503),
        ),
        ({}, [1, NAN, 3], (-3.95368928, -0.16327)),
    ],
)
def test_gradient_at_rank_deficiency_and_at_gaps(changes, y, want):
    got = jax.value_and_grad(lambda R: dx.log_likelihood(scalar_model(**changes, R=R), y))(1.0)
    assert_allclose(got, want, atol=1e-5)


def test_a_singular_innovation_names_its_step():
    with pytest.raises(dx.InferenceError, match=r"step 0.*singular"):
        dx.filter(scalar_model(P0=0, Q=0, R=0), Y)
    with pytest.raises(dx.InferenceError, match=r"step 1.*singular"):
        dx.filter(scalar_model(Q=0, R=0), Y)
    assert jax.jit(dx.log_likelihood)(scalar_model(Q=0, R=0), np.array(Y)) == -np.inf


def test_nile_matches_statsmodels_exact_diffuse_filter():
    model, y = scalar_model(Q=1469.1, R=15099, P0=dx.diffuse()), dx.datasets.nile()
    post = dx.smooth(model, y)
    assert post.log_likelihood == pytest.approx(-633.464563649, abs=1e-8)
    assert_allclose(post.mean[[0, 27, 99], 0], [1111.66831913, 999.585218705, 798.370292608])
    assert_allclose(post.cov[[0, 27, 99], 0, 0], [4032.15794181, 2326.7569581, 4032.15794181])
    y[20:40] = y[60:80] = NAN
    post = dx.filter(model, y)
    assert post.log_likelihood == pytest.approx(-381.506001309, abs=1e-8)
    assert_allclose(post.cov[[0, 27, 99], 0, 0], [15099.0, 15784.9961601, 4032.18679745])
