"""The filter, smoother, sampler and forecast against naive answers."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynax as dx
from tests.oracles import (
    STEPWISE,
    as_model,
    assert_close,
    dense_posterior,
    dense_smoother,
    naive_filter,
    naive_smoother,
    over_time,
    random_problem,
)


def moments(posterior):
    return posterior.log_likelihood, posterior.mean, posterior.cov


@pytest.mark.parametrize(
    ("varying", "diffuse"), [((), ()), (STEPWISE, ()), ((), (0, 1, 2)), (("F", "R"), (0, 2))]
)
@given(seed=st.integers(0, 2**31), rank_Q=st.integers(0, 3))
def test_smoother_equals_dense_conditioning(varying, diffuse, seed, rank_Q):
    arrays, y = random_problem(seed, 3, 2, 9, varying=varying, missing=0.25, rank_Q=rank_Q)
    want = dense_smoother(over_time(arrays, len(y), varying), y, diffuse)
    assert_close(moments(dx.smooth(as_model(arrays, varying, diffuse), y)), want, 1e-8)


@pytest.mark.parametrize(
    ("n", "m", "T", "diagonal_R"),
    [
        (1, 1, 1, False),
        (2, 1, 7001, False),
        (4, 2, 1499, False),
        (3, 40, 401, True),
        (17, 14, 601, False),
    ],
)
@pytest.mark.slow
def test_long_series_with_gaps_between_steady_stretches(n, m, T, diagonal_R, x64):
    arrays, y = random_problem(T, n, m, T, diagonal_R=diagonal_R)
    y[T // 3 : T // 2][np.random.default_rng(0).random((T // 2 - T // 3, m)) < 0.2] = np.nan
    y[3 * T // 4 : T - 1, 0] = np.nan
    problem, model = over_time(arrays, T), as_model(arrays)
    log_likelihood, filtered, _ = naive_filter(problem, y)
    assert_close(dx.log_likelihood(model, y), log_likelihood)
    assert_close(moments(dx.filter(model, y)), (log_likelihood, filtered))
    assert_close(moments(dx.smooth(model, y)), naive_smoother(problem, y))


def test_steady_state_ends_where_a_matrix_changes(x64):
    arrays, y = random_problem(0, 2, 1, 900)
    arrays["Q"] = np.where(np.arange(900)[:, None, None] < 500, arrays["Q"], 9 * arrays["Q"])
    want = naive_smoother(over_time(arrays, 900, ("Q",)), y)
    assert_close(moments(dx.smooth(as_model(arrays, ("Q",)), y)), want)


def test_a_full_but_diagonal_noise_matrix_equals_its_diagonal():
    arrays, y = random_problem(0, 2, 10, 8, missing=0.2, diagonal_R=True)
    got = dx.log_likelihood(as_model(arrays | {"R": np.diag(arrays["R"])}), y)
    assert_close(got, dense_smoother(over_time(arrays, 8), y)[0])


@given(unit=st.integers(-40, 40), seed=st.integers(0, 2**31))
def test_units_change_only_the_units(unit, seed):
    arrays, y = random_problem(seed, 3, 2, 200)
    scale = 10.0**unit
    powers = {"Q": 2, "R": 2, "P0": 2, "b": 1, "d": 1, "m0": 1}
    scaled = {name: value * scale ** powers.get(name, 0) for name, value in arrays.items()}
    got, want = dx.smooth(as_model(scaled), y * scale), dx.smooth(as_model(arrays), y)
    got = got.log_likelihood + y.size * np.log(scale), got.mean / scale, got.cov / scale**2
    assert_close(got, moments(want))


@pytest.mark.slow
def test_float32_log_likelihood_of_a_million_steps():
    arrays, _ = random_problem(0, 4, 2, 1)
    model = as_model(arrays)
    y = dx.simulate(model, 10**6, key=jax.random.key(0))[1].astype(np.float32)
    single = dx.log_likelihood(model, y)
    assert single.dtype == np.float32
    assert single == pytest.approx(dx.log_likelihood(model, y.astype(float)), rel=1e-6)


@pytest.mark.parametrize("diffuse", [(), (0,)])
def test_posterior_draws_have_the_joint_moments_of_the_path(diffuse):
    arrays, y = random_problem(1, 2, 2, 6, missing=0.3, rank_Q=1)
    _, mean, cov = dense_posterior(over_time(arrays, 6), y, diffuse)
    count, cov = 40_000, cov.reshape(12, 12)
    model = as_model(arrays, diffuse=diffuse)
    paths = dx.sample_posterior(model, y, key=jax.random.key(0), num_samples=count)
    assert paths.shape == (count, 6, 2)
    sd, draws = np.sqrt(np.diag(cov)), paths.reshape(count, 12)
    assert np.all(abs(draws.mean(0) - mean.ravel()) < 4.5 * sd / np.sqrt(count))
    assert np.all(abs(np.cov(draws.T) - cov) < 4.5 * np.outer(sd, sd) * np.sqrt(2 / count))


@pytest.mark.parametrize(("varying", "diffuse"), [((), ()), (STEPWISE, (1,))])
def test_forecast_equals_conditioning_on_the_past(varying, diffuse):
    arrays, y = random_problem(2, 3, 2, 10, varying=varying)
    y[7:] = np.nan
    problem = over_time(arrays, 10, varying)
    _, mean, cov = dense_smoother(problem, y, diffuse)
    H, R, d = (problem[name][7:] for name in ("H", "R", "d"))
    ahead = dx.forecast(as_model(arrays, varying, diffuse), y[:7], steps=3)
    assert_close((ahead.states.mean, ahead.states.cov), (mean[7:], cov[7:]))
    seen = np.einsum("tmn,tn->tm", H, mean[7:]) + d, H @ cov[7:] @ H.mT + R
    assert_close((ahead.mean, ahead.cov), seen)
    lower, upper = ahead.interval(0.95)
    assert_close((upper + lower, upper - lower), (2 * ahead.mean, 2 * 1.959963985 * ahead.std))


@pytest.mark.slow
def test_a_state_that_the_data_never_determine_has_infinite_variance():
    model = dx.LinearGaussian(F=np.eye(2), H=[1, 0], Q=1.0, R=1.0, P0=dx.diffuse())
    y = np.array([np.nan, 2.0, 3.0])
    filtered, smoothed = dx.filter(model, y), dx.smooth(model, y)
    assert_close(filtered.std**2, np.array([[np.inf, np.inf], [1, np.inf], [2 / 3, np.inf]]))
    assert_close(smoothed.std**2, np.array([[5 / 3, np.inf], [2 / 3, np.inf], [2 / 3, np.inf]]))
    assert_close(dx.forecast(model, y, steps=1).cov, np.array([[[8 / 3]]]))
    paths = dx.sample_posterior(model, y, key=jax.random.key(0))
    assert np.isfinite(paths[..., 0]).all() and np.isnan(paths[..., 1]).all()


def test_noiseless_integrated_model_has_the_likelihood_of_its_differences():
    y = np.cumsum(np.random.default_rng(0).normal(size=30))
    start = dx.diffuse([0], rest=dx.stationary())
    integrated = dx.LinearGaussian(F=[[1, 1], [0, 0.6]], H=[1, 0], Q=[0, 2], R=0, P0=start)
    steps = np.diff(y)
    errors = np.r_[steps[0] * np.sqrt(1 - 0.36), steps[1:] - 0.6 * steps[:-1]]
    want = -0.5 * (errors @ errors / 2 + 29 * np.log(2) - np.log(1 - 0.36) + 30 * np.log(2 * np.pi))
    assert_close(dx.log_likelihood(integrated, y), want)
