"""The iterated smoother, against a direct search for the most probable path."""

import jax
import numpy as np
import pytest
from scipy.optimize import least_squares

import dynax as dx
from tests.inference.nonlinear_problems import pendulum, swings
from tests.oracles import assert_close

pytestmark = pytest.mark.slow


def _most_probable_path(y):
    def residuals(flat):
        x = flat.reshape(-1, 2)
        speed = x[:-1, 1] - 0.49 * np.sin(x[:-1, 0])
        pushes = (x[1:] - np.stack([x[:-1, 0] + 0.05 * speed, speed], 1)) / np.sqrt([1e-3, 2e-2])
        errors = np.nan_to_num(y[:, 0] - np.sin(x[:, 0])) / 0.05**0.5
        return np.concatenate([(x[0] - [1, 0]) / 0.1**0.5, pushes.ravel(), errors])

    found = least_squares(residuals, np.zeros(2 * len(y)), "3-point", xtol=1e-14, ftol=1e-14)
    variances = np.diag(np.linalg.inv(found.jac.T @ found.jac))
    return found.x.reshape(-1, 2), variances.reshape(-1, 2) ** 0.5


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"parallel": True, "start": [0.0, 0.0]}, marks=pytest.mark.slow)]
)
def test_with_tangents_it_finds_the_most_probable_path(options):
    post = dx.smooth(pendulum(), swings(), method=dx.IteratedSmoother(dx.EKF(), **options))
    assert_close((post.mean, post.std), _most_probable_path(swings()), 1e-5)


def test_it_raises_where_it_has_not_settled():
    with pytest.raises(dx.InferenceError, match="not settled"):
        dx.smooth(pendulum(), swings(), method=dx.IteratedSmoother(dx.EKF(), max_iterations=1))


def test_it_says_what_to_filter_with():
    with pytest.raises(dx.InputError, match=r"use dx\.UKF\(\)"):
        dx.filter(pendulum(), swings(), method=dx.IteratedSmoother(dx.UKF()))


def test_the_gradient_follows_the_settled_path(x64):
    method = dx.IteratedSmoother(dx.UKF())
    with_slope = jax.jit(
        jax.value_and_grad(lambda R: dx.log_likelihood(pendulum(R=R), swings(), method=method))
    )
    difference = (with_slope(0.0501)[0] - with_slope(0.0499)[0]) / 2e-4
    assert_close(with_slope(0.05)[1], difference, 1e-4)
