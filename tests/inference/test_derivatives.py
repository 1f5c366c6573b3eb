"""Derivatives and batches of the verbs, against autodiff of naive answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import dynax as dx
from tests.oracles import (
    STEPWISE,
    as_model,
    assert_close,
    dense_smoother,
    naive_filter,
    over_time,
    random_problem,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]


def likelihoods(T, varying=()):
    """dynax's log-likelihood and the naive one, as functions of the arrays and the data."""
    return (
        lambda arrays, y: dx.log_likelihood(as_model(arrays, varying), y),
        lambda arrays, y: naive_filter(over_time(arrays, T, varying, jnp), y)[0],
    )


def direction(tree):
    flat, unflatten = ravel_pytree(tree)
    return unflatten(np.random.default_rng(0).normal(size=flat.shape))


@pytest.mark.parametrize(
    ("n", "m", "T", "options"),
    [
        (3, 2, 12, {"missing": 0.3, "rank_Q": 1}),
        (2, 2, 7, {"missing": 0.3, "varying": STEPWISE}),
        (4, 2, 1499, {"missing": 0.002}),
        (2, 20, 150, {"missing": 0.001, "diagonal_R": True}),
        (15, 3, 300, {}),
    ],
)
def test_gradient_in_every_leaf_and_in_the_data(n, m, T, options):
    given = random_problem(0, n, m, T, **options)
    ours, naive = (jax.jit(jax.grad(f, (0, 1))) for f in likelihoods(T, options.get("varying", ())))
    assert_close(ours(*given), naive(*given), 1e-8)


def test_forward_mode_and_hessian_at_a_singular_covariance():
    given = random_problem(1, 2, 2, 6, missing=0.2, rank_Q=1)

    def derivatives(f):
        slope = jax.jvp(f, given, direction(given))[1]
        return slope, jax.jit(jax.hessian(f, (0, 1)))(*given)

    ours, naive = map(derivatives, likelihoods(6))
    assert_close(ours, naive, 1e-8)


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_vmap_of_the_value_and_gradient(axes):
    problems = [random_problem(seed, 2, 1, 40, missing=0.1) for seed in range(3)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *problems)
    given = [
        one if axis is None else many
        for one, many, axis in zip(problems[0], stacked, axes, strict=True)
    ]
    ours, naive = (jax.jit(jax.vmap(jax.value_and_grad(f), axes)) for f in likelihoods(40))
    assert_close(ours(*given), naive(*given))


def test_gradient_and_hessian_with_a_diffuse_start():
    arrays, y = random_problem(2, 3, 2, 6, missing=0.2)
    y[0, 1] = np.nan

    def derivatives(f):
        return jax.jit(lambda a: jax.jvp(jax.grad(f), (a,), (direction(arrays),)))(arrays)

    ours = derivatives(lambda a: dx.log_likelihood(as_model(a, diffuse=(0, 2)), y))
    dense = derivatives(lambda a: dense_smoother(over_time(a, 6, xp=jnp), y, (0, 2), jnp)[0])
    assert_close(ours, dense, 1e-7)


def test_filter_and_forecast_are_differentiable_at_a_singular_covariance():
    arrays, y = random_problem(3, 3, 2, 8, missing=0.2, rank_Q=1)
    y[6:] = np.nan

    def ours(arrays):
        post, ahead = dx.filter(as_model(arrays), y), dx.forecast(as_model(arrays), y[:6], steps=2)
        return post.log_likelihood, (post.mean, post.cov), ahead.cov

    def naive(arrays):
        problem = over_time(arrays, 8, xp=jnp)
        log_likelihood, filtered, _ = naive_filter(problem, y)
        return (
            log_likelihood,
            filtered,
            (problem["H"] @ filtered[1] @ problem["H"].mT + problem["R"])[6:],
        )

    slopes = [
        jax.jit(lambda a, f=f: jax.jvp(f, (a,), (direction(arrays),)))(arrays)
        for f in (ours, naive)
    ]
    assert_close(*slopes, 1e-8)


@pytest.mark.parametrize(("diffuse", "diagonal_R"), [((), True), ((0, 2), False)])
def test_smoother_is_differentiable_at_a_singular_covariance(diffuse, diagonal_R):
    arrays, y = random_problem(4, 3, 2, 6, missing=0.2, rank_Q=1, diagonal_R=diagonal_R)
    y[0, 1] = np.nan

    def ours(arrays):
        post = dx.smooth(as_model(arrays, diffuse=diffuse), y)
        return post.log_likelihood, post.mean, post.cov

    def dense(arrays):
        return dense_smoother(over_time(arrays, 6, xp=jnp), y, diffuse, jnp)

    weights = direction((0.0, np.zeros((6, 3)), np.zeros((6, 3, 3))))
    slopes = [jax.jit(lambda a, f=f: jax.vjp(f, a)[1](weights))(arrays) for f in (ours, dense)]
    assert_close(*slopes, 1e-7)


def test_draws_are_differentiable_where_an_entry_is_zero():
    def draw(entry):
        model = dx.LinearGaussian(F=0.8 * np.eye(2), H=[1, entry], Q=1.0, R=1.0, P0=1.0)
        return dx.sample_posterior(model, np.arange(4.0), key=jax.random.key(0))

    step, draw = 1e-6, jax.jit(draw)
    assert_close(jax.jacfwd(draw)(0.0), (draw(step) - draw(-step)) / (2 * step), 1e-7)


def test_gradient_through_a_stationary_start():
    y = np.array([0.3, -1.0, 0.4])

    def ours(phi):
        return dx.log_likelihood(
            dx.LinearGaussian(F=phi, b=1.0, Q=2.0, H=1, R=0, P0=dx.stationary()), y
        )

    def by_hand(phi):
        first = jax.scipy.stats.norm.logpdf(y[0], 1 / (1 - phi), jnp.sqrt(2 / (1 - phi**2)))
        return first + jax.scipy.stats.norm.logpdf(y[1:], 1 + phi * y[:-1], np.sqrt(2)).sum()

    assert_close(*(jax.jit(jax.value_and_grad(jax.grad(f)))(0.7) for f in (ours, by_hand)))


@pytest.mark.slow
@pytest.mark.parametrize("method", [dx.Kalman(), dx.EKF()], ids=["Kalman", "EKF"])
def test_a_batch_of_draws_as_long_as_it_is_wide_has_the_right_gradient(method, x64):
    arrays, y = random_problem(0, 3, 2, 6)
    weights = np.random.default_rng(0).normal(size=(6, 6, 3))

    @jax.jit
    def loss(scales):
        def draw(scale):
            model = as_model(arrays | {"R": scale * arrays["R"]})
            return dx.sample_posterior(model, y, key=jax.random.key(0), method=method)

        return jnp.sum(jax.vmap(draw)(scales).reshape(weights.shape) * weights)

    scales = np.arange(1.0, 7)
    differences = [(loss(scales + step) - loss(scales - step)) / 2e-6 for step in 1e-6 * np.eye(6)]
    np.testing.assert_allclose(jax.grad(loss)(scales), differences, atol=1e-6)
