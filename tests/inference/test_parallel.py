"""`Kalman(parallel=True)` gives the true answer or none."""

import re

import jax
import numpy as np
import pytest
import scipy.linalg

import dynax as dx
from dynax.inference.gaussian.parallel import forward
from dynax.numerics.programs import operations
from tests.inference.test_hard_models import CASES, moment_errors
from tests.oracles import (
    as_model,
    assert_close,
    dense_posterior,
    dense_smoother,
    naive_filter,
    over_time,
    random_problem,
    scalar_model,
)

pytestmark = pytest.mark.slow

PARALLEL = dx.Kalman(parallel=True)
VARYING = ("F", "Q", "b", "H", "R", "d")
KEY = jax.random.key(0)


def moments(post):
    return post.log_likelihood, post.mean, post.cov


def awkward_problem():
    """Noise of rank 1, and a diffuse start that outlasts the first blocks."""
    arrays, y = random_problem(0, 3, 2, 23, missing=0.2, rank_Q=1, varying=VARYING)
    y[:11] = np.nan
    return arrays | {"P0": np.zeros((3, 3))}, y, (0,)


def test_smoother_against_the_dense_posterior():
    arrays, y, diffuse = awkward_problem()
    post = dx.smooth(as_model(arrays, VARYING, diffuse), y, method=PARALLEL)
    assert_close(moments(post), dense_smoother(over_time(arrays, len(y), VARYING), y, diffuse))


def test_gradient_in_every_array_against_the_dense_likelihood(x64):
    arrays, y, diffuse = awkward_problem()

    def ours(arrays):
        return dx.log_likelihood(as_model(arrays, VARYING, diffuse), y, method=PARALLEL)

    def dense(name, change):
        problem = over_time(arrays | {name: arrays[name] + change}, len(y), VARYING)
        return dense_posterior(problem, y, diffuse)[0]

    rng = np.random.default_rng(0)
    for name, gradient in jax.jit(jax.grad(ours))(arrays).items():
        change = 1e-6 * rng.normal(size=gradient.shape)
        difference = (dense(name, change) - dense(name, -change)) / 2
        assert_close(1e6 * np.sum(gradient * change), 1e6 * difference, 1e-6)


def test_draws_have_the_joint_moments_of_the_path_where_predictions_are_singular():
    arrays, y = random_problem(1, 2, 1, 11)
    line = np.outer([1.0, 2.0], [1.0, 2.0])
    arrays |= {"F": 0.9 * np.eye(2), "Q": line, "P0": line}
    count = 20_000
    paths = dx.sample_posterior(as_model(arrays), y, key=KEY, num_samples=count, method=PARALLEL)
    _, mean, cov = dense_posterior(over_time(arrays, len(y)), y)
    found = paths.mean(0), np.cov(paths.reshape(count, -1).T).reshape(cov.shape)
    assert_close(found, (mean, cov), 0.04)


def test_the_derivative_of_a_draw_against_a_difference(x64):
    arrays, y = random_problem(0, 2, 1, 9)
    y[:5] = np.nan

    def draw(shift):
        model = as_model(arrays | {"F": arrays["F"] + shift * np.eye(2)}, diffuse=(0,))
        return dx.sample_posterior(model, y, key=KEY, method=PARALLEL)

    with_slope = jax.jit(lambda shift: jax.jvp(draw, (shift,), (1.0,)))
    assert_close(with_slope(0.0)[1], (with_slope(1e-6)[0] - with_slope(-1e-6)[0]) / 2e-6, 1e-6)


@pytest.mark.parametrize("offset", [0, 1e9])
def test_a_long_series_far_from_zero(offset, x64):
    arrays, y = random_problem(2, 2, 1, 1009, missing=0.1)
    arrays |= {"F": np.array([[1, 1], [0, 0.9]]), "H": np.eye(1, 2)}
    log_likelihood, (means, covs), _ = naive_filter(over_time(arrays, len(y)), y)
    shift = np.array([offset, 0])
    post = dx.filter(as_model(arrays | {"m0": arrays["m0"] + shift}), y + offset, method=PARALLEL)
    found = post.log_likelihood, post.mean - shift, post.cov
    assert_close(found, (log_likelihood, means, covs), 1e-12 + 1e-15 * offset)


def test_forecasts_of_ragged_series_with_inputs():
    arrays, y = random_problem(3, 2, 1, 16, missing=0.2)
    model, lengths = as_model(arrays | {"B": np.ones((2, 1))}), [13, 14]
    us = [np.cos(np.arange(T + 2)) for T in lengths]
    ahead = dx.forecast(model, dx.Sequences([y[:T] for T in lengths], us), 2, method=PARALLEL)
    for i, (T, u) in enumerate(zip(lengths, us, strict=True)):
        problem = over_time(arrays | {"b": arrays["b"] + u[:, None]}, T + 2, ("b",))
        _, means, covs = dense_smoother(problem, np.vstack([y[:T], np.full((2, 1), np.nan)]))
        assert_close((ahead.states.mean[i], ahead.states.cov[i]), (means[T:], covs[T:]))


def test_a_diffuse_direction_that_is_never_observed():
    y = np.random.default_rng(4).normal(size=40)
    F = scipy.linalg.block_diag(1.0, 1.0, -1.0)
    model = dx.LinearGaussian(F=F, Q=0.5, H=np.array([[0.3, 0.7, 1.1]]), R=1.0, P0=dx.diffuse())
    post = dx.smooth(model, y, method=PARALLEL)
    assert np.isinf(post.cov[:, :2, :2]).all()
    assert_close(moments(post), moments(dx.smooth(model, y)))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("arma_r0", "float64"), ("collinear_f64", "float64"), ("huge_prior", "float32")],
)
def test_hard_models(name, dtype):
    case = CASES[name]
    arrays = {k: np.array(case[k], float).astype(dtype) for k in ("F", "Q", "H", "R", "m0", "P0")}
    y = np.array(case["y"], float).astype(dtype)
    post = dx.smooth(dx.LinearGaussian(**arrays), y, method=PARALLEL)
    for measure, error in moment_errors(case, "smoothed", post).items():
        assert error <= case["tolerance"][dtype][measure], measure


def test_a_sensor_with_no_noise_given_the_state_before_is_refused():
    F, H = np.array([[1.0, 1.0], [0.0, 1.0]]), np.eye(1, 2)
    model = dx.LinearGaussian(F=F, Q=np.array([0.0, 1.0]), H=H, R=0.0, P0=1.0)
    y = np.cos(np.arange(20.0))
    with pytest.raises(dx.InferenceError, match=r"Use Kalman\(\)"):
        dx.filter(model, y, method=PARALLEL)
    post = jax.jit(lambda y: dx.filter(model, y, method=PARALLEL))(y)
    assert all(np.isnan(x).all() for x in moments(post))


def test_a_scan_that_is_slightly_wrong_is_refused(monkeypatch):
    exact = forward.block_spreads

    def inexact(*given):
        spreads, sensors = exact(*given)
        return spreads._replace(root=spreads.root.at[..., 2].mul(1 + 1e-6)), sensors

    monkeypatch.setattr(forward, "block_spreads", inexact)
    with pytest.raises(dx.InferenceError, match=r"Use Kalman\(\)"):
        dx.log_likelihood(scalar_model(), np.zeros(37), method=PARALLEL)


def test_other_failures_keep_their_own_explanations():
    y = np.zeros(20)
    with pytest.raises(dx.InputError, match="Q"):
        dx.log_likelihood(jax.tree.map(lambda x: -x, scalar_model()), y, method=PARALLEL)
    with pytest.raises(dx.InferenceError, match="step 1"):
        dx.log_likelihood(scalar_model(Q=0.0, R=0.0), y + np.arange(20), method=PARALLEL)
    with pytest.raises(dx.InputError, match="parallel must be"):
        dx.Kalman(parallel="yes")


def test_no_loop_on_a_gpu_is_longer_than_the_logarithm_of_the_length():
    model = as_model(random_problem(0, 2, 1, 1)[0])

    def both(model, y):
        gradient = jax.grad(dx.log_likelihood)(model, y, method=PARALLEL)
        return gradient, dx.smooth(model, y, method=PARALLEL)

    traced = jax.jit(both).trace(model, jax.ShapeDtypeStruct((10**6, 1), np.float32))
    program = str(traced.jaxpr)
    assert "while[" not in program
    assert max(map(int, re.findall(r"length=(\d+)", program))) == 20
    # A choice of platform is the only branch.
    branches = [each for each in operations(traced.jaxpr) if each.primitive.name == "cond"]
    assert all("branches_platforms" in each.params for each in branches)
    lowered = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert not re.search("callback|xla_cpu|lapack|cusolver", lowered)
