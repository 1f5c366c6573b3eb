"""The extended and unscented filters, against the Kalman filter, filterpy and closed forms."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from filterpy import kalman as filterpy
from hypothesis import given
from hypothesis import strategies as st
from numpyro.distributions import MultivariateStudentT
from scipy.optimize import minimize_scalar

import dynax as dx
from dynax.models.conditionals import moments
from tests.inference.nonlinear_problems import KEY, compass, pendulum, same, swing, swings
from tests.oracles import as_model, assert_close, random_problem

BOTH = pytest.mark.parametrize("method", [dx.EKF(), dx.UKF()], ids=["EKF", "UKF"])


@BOTH
@given(seed=st.integers(0, 1000), rank=st.integers(0, 3), known_start=st.booleans())
def test_a_linear_model_gives_the_kalman_answers(method, seed, rank, known_start):
    arrays, y = random_problem(seed, 3, 2, 12, varying=("F", "R"), missing=0.3, rank_Q=rank)
    model = as_model(arrays | {"P0": arrays["P0"] * (not known_start)}, varying=("F", "R"))
    for verb in (dx.filter, dx.smooth):
        assert_close(verb(model, y, method=method), verb(model, y), 1e-8)


@BOTH
@pytest.mark.slow
def test_derivatives_on_a_linear_model_are_the_kalman_filters(method, x64):
    arrays, y = random_problem(1, 2, 2, 9, varying=("Q",), missing=0.2)
    model, y = as_model(arrays, varying=("Q",)), jnp.asarray(y)
    found, exact = (
        jax.grad(functools.partial(dx.log_likelihood, method=each), (0, 1))(model, y)
        for each in (method, None)
    )
    assert_close(found, exact, 1e-8)


@pytest.mark.parametrize(("seed", "zero"), [(2, "P0"), (1, "R")])
@pytest.mark.slow
def test_unscented_derivatives_where_the_state_is_known_in_some_direction(seed, zero, x64):
    arrays, _ = random_problem(seed, 3, 1, 30, rank_Q=1)
    model = as_model(arrays | {zero: 0 * arrays[zero]})
    y = dx.simulate(model, 30, key=KEY)[1]
    found, exact = (jax.grad(dx.log_likelihood)(model, y, method=each) for each in (dx.UKF(), None))
    assert_close((found.F, found.H, found.P0), (exact.F, exact.H, exact.P0), 1e-5)


@pytest.mark.parametrize(
    "method",
    [dx.UKF(iterations=2), pytest.param(dx.IteratedSmoother(dx.UKF()), marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_a_line_redrawn_after_an_exact_observation_keeps_its_slope(method):
    arrays, y = random_problem(0, 3, 1, 30)
    model = as_model(arrays | {"R": 0 * arrays["R"]})
    assert_close(dx.smooth(model, y, method=method), dx.smooth(model, y), 1e-8)


def test_the_unscented_filter_and_smoother_against_filterpy():
    y, points = swings(), filterpy.MerweScaledSigmaPoints(2, alpha=0.5, beta=2, kappa=1)

    def move(x, dt):
        with jax.enable_x64(True):
            return np.asarray(swing(x, None))

    peer = filterpy.UnscentedKalmanFilter(2, 1, 1, lambda x: np.sin(x[:1]), move, points)
    peer.x, peer.P, peer.Q, peer.R = (
        np.array([1.0, 0]),
        0.1 * np.eye(2),
        np.diag([1e-3, 2e-2]),
        0.05,
    )
    means, covs = [], []
    for observation in y:
        peer.sigmas_f = points.sigma_points(peer.x, peer.P)
        peer.update(None if np.isnan(observation[0]) else observation)
        means.append(peer.x.copy())
        covs.append(peer.P.copy())
        peer.predict()
    method = dx.UKF(alpha=0.5, kappa=1.0)
    filtered, smoothed = (verb(pendulum(), y, method=method) for verb in (dx.filter, dx.smooth))
    assert_close((filtered.mean, filtered.cov), (np.array(means), np.array(covs)))
    assert_close(
        (smoothed.mean, smoothed.cov), peer.rts_smoother(np.array(means), np.array(covs))[:2]
    )


def test_the_extended_filter_and_its_forecast_against_the_textbook_recursion():
    y, mean, cov, total = swings(), np.array([1.0, 0]), 0.1 * np.eye(2), 0
    for value in [*y[:, 0], np.nan]:
        H = np.array([np.cos(mean[0]), 0])
        expected, variance = np.sin(mean[0]), H @ cov @ H + 0.05
        if not np.isnan(value):
            total -= (np.log(2 * np.pi * variance) + (value - expected) ** 2 / variance) / 2
            gain = cov @ H / variance
            mean, cov = mean + gain * (value - expected), cov - np.outer(gain, gain) * variance
        pull, speed = -0.49 * np.cos(mean[0]), mean[1] - 0.49 * np.sin(mean[0])
        F = np.array([[1 + 0.05 * pull, 0.05], [pull, 1]])
        mean, cov = np.array([mean[0] + 0.05 * speed, speed]), F @ cov @ F.T + np.diag([1e-3, 2e-2])
    ahead = dx.forecast(pendulum(), y, 1, method=dx.EKF())
    assert_close((ahead.mean[0, 0], ahead.cov[0, 0, 0]), (expected, variance))
    assert_close(dx.log_likelihood(pendulum(), y, method=dx.EKF()), total)


@BOTH
def test_the_gradient_in_a_value_that_f_closes_over(method, x64):
    def log_likelihood(gravity):
        model = pendulum(f=lambda x, u: swing(x, u, gravity))
        return dx.log_likelihood(model, swings(), method=method)

    with_slope = jax.jit(jax.value_and_grad(log_likelihood))
    difference = (with_slope(9 + 1e-5)[0] - with_slope(9 - 1e-5)[0]) / 2e-5
    assert_close(with_slope(9.0)[1], difference, 1e-7)


@pytest.mark.slow
def test_second_derivatives_and_those_of_smoothed_moments(x64):
    def outputs(R):
        given = pendulum(R=R), swings()
        slope = jax.grad(dx.log_likelihood)(*given, method=dx.UKF()).R
        return slope, dx.smooth(*given, method=dx.UKF())

    moved = jax.jit(lambda R: jax.jvp(outputs, (R,), (1.0,)))
    ends = moved(0.05 + 1e-7)[0], moved(0.05 - 1e-7)[0]
    assert_close(moved(0.05)[1], jax.tree.map(lambda a, b: (a - b) / 2e-7, *ends), 1e-6)


def test_steps_by_hand_equal_the_filter():
    model, y, method = pendulum(), swings(), dx.UKF()
    state = method.init(model)
    for t, observation in enumerate(y):
        state, _ = method.update(model, method.predict(model, state) if t else state, observation)
    post = dx.filter(model, y, method=method)
    assert_close((state.mean, state.cov), (post.mean[-1], post.cov[-1]))


@pytest.mark.slow
def test_many_series_of_unequal_length_equal_each_alone():
    y = swings()
    series = [y + 0.01 * shift for shift in range(39)] + [y[:11]]
    posts = dx.smooth(pendulum(), dx.Sequences(series), method=dx.EKF())
    for number in (3, 39):
        padded = np.concatenate([series[number], np.full((40 - len(series[number]), 1), np.nan)])
        alone, length = dx.smooth(pendulum(), padded, method=dx.EKF()), len(series[number])
        assert_close(posts[number], (alone.mean[:length], alone.cov[:length], alone.log_likelihood))


def test_draws_have_the_smoothers_moments():
    count, post = 4000, dx.smooth(pendulum(), swings(), method=dx.EKF())
    paths = dx.sample_posterior(pendulum(), swings(), key=KEY, num_samples=count, method=dx.EKF())
    assert np.abs((paths.mean(axis=0) - post.mean) / post.std).max() < 4.5 / count**0.5
    assert np.abs(paths.std(axis=0) / post.std - 1).max() < 4.5 / (2 * count) ** 0.5


def _passed_through(function, method, m0=0.0, dtype="f8"):
    model = dx.NonlinearGaussian(f=function, Q=0.0, h=same, R=1.0, m0=m0, P0=1.0)
    post = dx.filter(model, np.full(2, np.nan, dtype), method=method)
    return post.mean[1, 0], post.cov[1, 0, 0]


@pytest.mark.parametrize("mean", [1e3, 1e8])
def test_sigma_points_neither_cancel_nor_merge_in_float32(mean):
    assert _passed_through(same, dx.UKF(), mean, "f4") == pytest.approx((mean, 1), rel=1e-6)


def test_sigma_points_go_through_a_function_that_has_no_derivative():
    def square(x, u):
        return jax.pure_callback(np.square, x, x, vmap_method="expand_dims")

    assert _passed_through(square, dx.UKF(), dtype="f4") == pytest.approx((1, 2), rel=1e-6)


@pytest.mark.parametrize(
    ("method", "power", "expected"),
    [
        (dx.UKF(), 2, (1, 2)),
        (dx.UKF(alpha=1e-3), 2, (1, 2)),
        (dx.UKF.cubature(), 2, (1, 0)),
        (dx.UKF.gauss_hermite(5), 4, (3, 96)),
        (dx.UKF.gauss_hermite(4), 3, (0, 15)),
    ],
)
def test_powers_of_a_standard_normal(method, power, expected):
    assert_close(_passed_through(lambda x, u: x**power, method), expected)


def test_the_iterated_update_finds_the_mode():
    model = dx.NonlinearGaussian(f=same, Q=1.0, h=lambda x, u: x**3, R=0.1, m0=1.0, P0=0.5)
    mode = minimize_scalar(lambda x: (x - 1) ** 2 / 0.5 + (8 - x**3) ** 2 / 0.1, (1, 3)).x
    assert_close(dx.filter(model, [8.0], method=dx.EKF(iterations=20)).mean[0, 0], mode, 1e-7)


@BOTH
def test_an_update_across_the_cut(method):
    post = dx.filter(compass(), [-3.1], method=method)
    assert_close((np.abs(post.mean[0, 0]), post.cov[0, 0, 0]), (np.pi, 0.005))


@pytest.mark.parametrize("method", [dx.EKF(), dx.UKF(), dx.IteratedSmoother(dx.UKF())])
def test_smoothing_round_the_circle_equals_smoothing_along_a_line(method):
    line = dx.LinearGaussian(F=1.0, b=0.7, Q=0.01, H=1.0, R=0.01, m0=3.1, P0=0.01)
    y = dx.simulate(line, 30, key=KEY)[1]
    model = compass(f=lambda x, u: (x + 0.7) % (2 * np.pi))
    found, exact = dx.smooth(model, np.angle(np.exp(1j * y)), method=method), dx.smooth(line, y)
    assert_close(found, (np.angle(np.exp(1j * exact.mean)), exact.cov, exact.log_likelihood))


def test_an_unknown_heading_stays_unknown():
    post = dx.filter(compass(P0=40.0), [np.nan, np.nan], method=dx.UKF())
    assert_close(post.cov[:, 0, 0], np.array([40, 40.01]))


class Counts(dx.StateSpaceModel):
    def initial(self):
        return dx.Normal(3.0, 0.3)

    def transition(self, x, u):
        return dx.Normal(x, 0.1 * x)

    def emission(self, x, u):
        return dx.Poisson(jnp.exp(x))


def test_counts_and_noise_that_depends_on_the_state():
    rate = np.exp(3 + 0.09 / 2)
    variance, cross = rate + rate**2 * np.expm1(0.09), 0.09 * rate
    mean, cov = 3 + cross / variance * (25 - rate), 0.09 - cross**2 / variance
    post = dx.filter(Counts(), [25, None], method=dx.UKF.gauss_hermite(12))
    assert_close(post.mean[:, 0], np.array([mean, mean]))
    assert_close(post.cov[:, 0, 0], np.array([cov, cov + 0.01 * (cov + mean**2)]))


def test_a_multivariate_student_t_is_wider_than_its_scale_matrix():
    root = np.array([[1, 0], [0.5, 2]])
    student = MultivariateStudentT(4.0, np.zeros(2), root)
    assert_close(moments(student, "emission", jnp.float32)[1], 2 * root @ root.T, 1e-6)


@BOTH
def test_it_lowers_for_cuda_with_nothing_of_the_cpus(method):
    def results(model, y):
        slopes = jax.grad(dx.log_likelihood)(model, y, method=method)
        return slopes, dx.filter(model, y, method=method)

    program = jax.jit(results).trace(pendulum(), swings()).lower(lowering_platforms=("cuda",))
    assert not re.search("callback|xla_cpu|lapack", program.as_text())
