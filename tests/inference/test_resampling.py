import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.extend.random import threefry_2x32
from scipy import stats

from dynax.inference.particle import resampling, steps
from dynax.inference.particle.cloud import Particles
from dynax.inference.particle.results import SampleMoments
from dynax.numerics.jumps import may_jump
from dynax.numerics.noise import Noise, threefry
from tests.inference.particle_problems import KEY, assert_mean_is, over_keys


@pytest.mark.parametrize("scheme", [*resampling.SCHEMES, "pick"])
def test_mean_offspring_is_n_times_the_weight(scheme):
    def offspring(key):
        weights, noise = jnp.array([0.4, 0.3, 0.2, 0.1]), Noise.of(key, 0)
        if scheme == "pick":
            return jnp.bincount(resampling.pick(weights, noise, 4), length=4)
        return jnp.bincount(resampling.resample(scheme, weights, noise), length=4)

    assert_mean_is(over_keys(offspring, 20_000), [1.6, 1.2, 0.8, 0.4])


@jax.jit
def systematic(weights, offset):
    return resampling.ancestors_from(weights, resampling.points_before(weights, offset))


def test_resampling_does_not_run_off_the_end():
    weights = np.repeat(np.float32([1 / 500, 0]), 500)
    assert systematic(weights, np.float32(0.99999994)).max() == 499


@given(st.integers(0, 1000), st.floats(2**-24, 1 - 2**-24, width=32))
def test_systematic_offspring_are_within_one_of_their_mean(seed, offset):
    random = np.random.default_rng(seed)
    weights = np.float32(random.exponential(size=1000) ** 4 * (random.random(1000) < 0.3))
    counts = np.bincount(systematic(weights, np.float32(offset)), minlength=1000)
    assert not counts[weights == 0].any()
    assert np.abs(counts - 1000 * weights / weights.sum()).max() < 1.001


def test_degenerate_weights():
    @jax.jit
    def log_density(terms):
        return steps.reweighted(Particles.even(jnp.zeros(3), 0, jnp.float32, ()), terms)[1]

    assert np.isnan(log_density(np.float32([0, np.nan, 0])))
    assert log_density(np.full(3, -np.inf, np.float32)) == -np.inf
    np.testing.assert_allclose(log_density(np.float32([-1e4, -np.inf, -1e4])), -1e4 + np.log(2 / 3))


def test_the_cipher_is_jax_s():
    seed, counters = np.uint32([7, 2**31 + 1]), np.arange(8, dtype=np.uint32)
    ours = np.concatenate(threefry(seed, counters[:4], counters[4:]))
    np.testing.assert_array_equal(ours, threefry_2x32(seed, counters))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_normals_are_normal_and_independent(dtype, x64):
    draw = jax.jit(lambda noise: noise.normal((200_000,), dtype))
    draws = np.array([draw(Noise.of(KEY, t).stream(k)) for t, k in [(0, 0), (0, 1), (1, 0)]])
    assert stats.kstest(draws.ravel(), "norm").pvalue > 0.001
    assert np.abs(np.corrcoef(draws) - np.eye(3)).max() < 4 / np.sqrt(200_000)


def test_jumps_are_told_from_kinks_and_guards():
    continuous = jnp.abs, jax.nn.relu, jax.nn.softplus, lambda x: jnp.where(x < 0, jnp.nan, x)
    jumping = jnp.floor, jnp.sign, lambda x: jnp.where(x < 0, 1.0, x), lambda x: x.astype(int)
    assert not any(may_jump(function, jnp.ones(2)) for function in continuous)
    assert all(may_jump(function, jnp.ones(2)) for function in jumping)
    assert may_jump(lambda x: jnp.digitize(x, jnp.arange(3.0)), jnp.ones(2))


@pytest.mark.parametrize("outlier", [0.0, 1e12])
def test_quantiles_of_counts_and_beside_an_outlier(outlier):
    random, levels = np.random.default_rng(0), (0.025, 0.5, 0.9)
    points = np.float32([random.normal(size=5000), random.poisson(3, 5000)]).T
    points[0, 0], weights = outlier, np.float32(random.dirichlet(np.ones(5000)))
    found = jax.jit(SampleMoments.of, static_argnums=2)(points, weights, levels).quantiles
    exact = np.quantile(points, levels, axis=0, weights=weights, method="inverted_cdf")
    np.testing.assert_allclose(found, exact, atol=0.01)


def test_quantiles_ignore_far_points_of_no_account_and_other_members_of_a_batch():
    points, collapsed = np.linspace(-50, 50, 5001, dtype=np.float32), np.full(5001, 1e-30)
    collapsed[2500:2502] = 0.99, 0.01
    weights = np.float32([collapsed, np.full(5001, 1 / 5001)])
    of = jax.jit(lambda w: SampleMoments.of(points[:, None], w, (0.5, 0.995)).quantiles[:, 0])
    found = jax.vmap(of)(weights)
    np.testing.assert_array_equal(found, [points[2500:2502], of(weights[1])])
