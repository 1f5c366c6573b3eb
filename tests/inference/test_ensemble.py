"""The ensemble Kalman filter, against the Kalman filter and on Lorenz-96."""

import jax
import numpy as np
import pytest

import dynax as dx
from dynax.inference.ensemble.localisation import gaspari_cohn
from tests.inference.nonlinear_problems import KEY, compass, lorenz_96, pendulum, swings
from tests.oracles import as_model, assert_close, random_problem

pytestmark = pytest.mark.slow


def test_it_converges_to_the_kalman_answers():
    arrays, y = random_problem(0, 3, 2, 15, missing=0.3)
    model, count = as_model(arrays), 20_000
    y = dx.simulate(model, 15, key=jax.random.key(1))[1] + 0 * y
    # Errors carry over a few steps, which at most doubles their Monte Carlo deviation.
    bound = 2 * 4.5 / count**0.5
    for verb in (dx.filter, dx.smooth):
        found, exact = verb(model, y, method=dx.EnKF(count), key=KEY), verb(model, y)
        assert np.abs((found.mean - exact.mean) / exact.std).max() < bound
        assert np.abs(found.std / exact.std - 1).max() < bound
        assert abs(found.log_likelihood - exact.log_likelihood) < bound * len(y) ** 0.5


@pytest.mark.parametrize(
    ("count", "localisation"),
    [(4, None), (30, None), (4, dx.Localisation(np.zeros(5), np.zeros(3), radius=1))],
)
def test_an_update_is_the_kalman_update_of_the_samples_own_moments(count, localisation):
    arrays, y = random_problem(0, 5, 3, 1)
    y[0, 1], method = np.nan, dx.EnKF(count, inflation=1.5, localisation=localisation, key=KEY)
    before = method.init(as_model(arrays))
    after, log_density = method.update(as_model(arrays), before, y[0])
    own = arrays | {"m0": before.mean, "P0": 1.5**2 * np.cov(before.members.T)}
    found = after.mean[None], np.cov(after.members.T)[None], log_density
    assert_close(found, dx.filter(as_model(own), y))


def _ring(n):
    start = np.random.default_rng(0).normal(2, 3, n)
    model = dx.NonlinearGaussian(
        f=lorenz_96, Q=1e-3, h=lambda x, u: x[::2], R=1.0, m0=start, P0=1.0
    )
    near = dx.Localisation(np.arange(n), np.arange(0, n, 2), radius=12, period=n)
    return model, dx.EnKF(20, inflation=1.03, localisation=near, key=jax.random.key(1))


def test_twenty_members_track_lorenz_96_from_half_its_states():
    model, method = _ring(40)
    x, y = dx.simulate(model, 400, key=KEY)
    filtered, smoothed = (verb(model, y, method=method) for verb in (dx.filter, dx.smooth))
    errors = [np.sqrt(np.mean((post.mean - x) ** 2)) for post in (filtered, smoothed)]
    assert errors[1] < errors[0] < 0.6
    assert 0.6 < errors[0] / np.sqrt(np.mean(filtered.std**2)) < 1.5
    with pytest.raises(dx.InputError, match="covariances are not kept"):
        np.asarray(filtered.cov)


def test_ten_thousand_states_need_no_square_matrix():
    model, method = _ring(10_000)
    x, y = dx.simulate(model, 8, key=KEY)
    run = jax.jit(lambda y: dx.filter(model, y, method=method)).lower(y).compile()
    assert run.memory_analysis().temp_size_in_bytes < 10_000**2 / 2
    assert np.sqrt(np.mean((run(y).mean[-1] - x[-1]) ** 2)) < 1


def test_members_average_across_the_cut():
    post = dx.filter(compass(), [-3.1], method=dx.EnKF(10_000), key=KEY)
    assert abs(post.mean[0, 0]) == pytest.approx(np.pi, abs=0.004)
    assert post.cov[0, 0, 0] == pytest.approx(0.005, rel=0.04)


def test_each_series_has_draws_of_its_own_and_a_key_is_needed():
    many, method = dx.Sequences(np.stack([swings()] * 2)), dx.EnKF(30)
    first, again = (dx.filter(pendulum(), many, method=method, key=KEY) for _ in range(2))
    assert first.log_likelihoods[0] != first.log_likelihoods[1]
    np.testing.assert_array_equal(first.mean, again.mean)
    with pytest.raises(dx.InputError, match="needs key="):
        dx.filter(pendulum(), many, method=method)


def test_the_gradient_at_a_fixed_key_against_a_difference(x64):
    def log_likelihood(Q):
        return dx.log_likelihood(pendulum(Q=Q), swings(), method=dx.EnKF(30), key=KEY)

    with_slope = jax.jit(jax.value_and_grad(log_likelihood))
    difference = (with_slope(0.01 + 1e-7)[0] - with_slope(0.01 - 1e-7)[0]) / 2e-7
    assert_close(with_slope(0.01)[1], difference, 1e-6)


def test_the_taper_has_its_published_values():
    assert_close(
        gaspari_cohn(np.array([0, 0.5, 0.75, 1, 2])), np.array([1, 5 / 24, 19 / 1152, 0, 0])
    )
