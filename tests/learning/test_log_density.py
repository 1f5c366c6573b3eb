import blackjax
import jax
import numpy as np
import pytest
from scipy import stats

import dynax as dx
from dynax.learning.positions import position_of, with_log_prior
from tests.learning.problems import NILE, level


def with_priors():
    Q = dx.positive(1e3, prior=dx.Normal(0.0, 3e3))
    return dx.LinearGaussian(F=1.0, H=1.0, Q=Q, R=dx.positive(1e4), P0=dx.diffuse())


def grid_posterior(q, r):
    """From the density of the series' differences, which needs no filter."""
    second = 2 * np.eye(99) - np.eye(99, k=1) - np.eye(99, k=-1)
    values, vectors = np.linalg.eigh(second)
    sd = np.sqrt(q[:, None, None] + r[:, None] * values)
    log_density = stats.norm.logpdf(np.diff(NILE) @ vectors, scale=sd).sum(axis=2)
    weights = np.exp(log_density - log_density.max()) * stats.norm.pdf(q, scale=3e3)[:, None]
    return weights / weights.sum()


def test_the_density_is_likelihood_prior_and_jacobian():
    target = dx.log_density(with_priors(), NILE)
    expected = dx.log_likelihood(level(), NILE) + stats.norm.logpdf(1e3, 0, 3e3) + np.log(1e7)
    assert target(target.position) == pytest.approx(expected, rel=1e-13)
    assert target.params(target.position) == pytest.approx({"Q": 1e3, "R": 1e4})
    draws = np.broadcast_to(target.position, (4, 3, 2))
    assert target.params(draws)["Q"].shape == target.model(draws).F.shape == (4, 3)
    twice = dx.log_density(with_priors(), dx.Sequences([NILE, NILE]))
    assert twice(twice.position) - expected == pytest.approx(dx.log_likelihood(level(), NILE))


@pytest.mark.slow
def test_nuts_draws_the_grid_posterior():
    target, count = dx.log_density(with_priors(), NILE), 8000
    nuts = blackjax.nuts(target, step_size=0.4, inverse_mass_matrix=np.array([0.5, 0.04]))

    def step(state, key):
        state = nuts.step(key, state)[0]
        return state, state.position

    keys = jax.random.split(jax.random.key(0), count)
    positions = jax.jit(lambda x: jax.lax.scan(step, nuts.init(x), keys)[1])(target.position)
    q, r = np.linspace(25, 15e3, 300), np.linspace(2e3, 4e4, 100)
    weights, draws = grid_posterior(q, r), target.params(positions)
    for name, grid, marginal in (("Q", q, weights.sum(1)), ("R", r, weights.sum(0))):
        for power in (1, 2):
            batches = np.mean(np.asarray(draws[name]).reshape(40, -1) ** power, axis=1)
            assert abs(batches.mean() - marginal @ grid**power) < 4 * stats.sem(batches)


CORRELATED = np.array([[2.0, 0.5, 0.0], [0.5, 1.0, -0.3], [0.0, -0.3, 3.0]])


@pytest.mark.parametrize(
    ("parameter", "free"),
    [
        (dx.positive([2.0, 0.0, 3.0], fixed=[False, True, False]), [0, 2]),
        (dx.interval([2.0, 4.0], 1, 9), [0, 1]),
        (dx.simplex([0.2, 0.0, 0.3, 0.5]), [2, 3]),
        (dx.covariance(CORRELATED, fixed=CORRELATED == 0), [0, 1, 4, 5, 8]),
        (dx.stable([0.5, -0.3]), [0, 1]),
        (dx.stable([[0.5, -0.3], [0.1, 0.2]]), [0, 1, 2, 3]),
    ],
)
def test_the_jacobian_is_the_volume_that_a_small_box_takes(parameter, free, x64):
    model = {"p": parameter}
    position = position_of(model)
    box = position + 1e-6 * np.concatenate([np.eye(len(free)), -np.eye(len(free))])

    def value_and_volume(position):
        moved, volume = with_log_prior(jax.device_put(model), position)
        return moved["p"].value.ravel(), volume

    values, volumes = map(np.asarray, jax.jit(jax.vmap(value_and_volume))(box))
    np.testing.assert_allclose(values.mean(0), parameter.value.ravel(), atol=1e-9)
    sides = np.subtract(*np.split(values[:, free], 2)) / 2e-6
    assert volumes.mean() == pytest.approx(np.linalg.slogdet(sides)[1], abs=1e-7)


def test_an_angle_that_a_fit_has_turned_gives_the_same_covariance():
    turned = jax.tree.map(lambda raw: raw + np.tri(3, k=-1) * 2, dx.covariance(CORRELATED))
    np.testing.assert_allclose(position_of([turned]), position_of([dx.covariance(turned.value)]))


def test_bad_calls_are_refused():
    target = dx.log_density(with_priors(), NILE)
    for position in (np.zeros(3), np.zeros((4, 2))):
        with pytest.raises(dx.InputError, match=r"\(2,\)"):
            target(position)
    with pytest.raises(dx.InputError, match=r"dx\.positive"):
        dx.log_density(dx.unwrap(level()), NILE)
    with pytest.raises(dx.InputError, match="y at step 1"):
        dx.log_density(with_priors(), np.where(np.arange(100) == 1, np.inf, NILE))


def test_a_ready_made_model_starts_where_its_fit_would():
    model = dx.level() + dx.noise()
    one, other = (dx.log_density(model, units * NILE) for units in (1, 1e-3))
    np.testing.assert_allclose(one.position - other.position, np.log(1e6))
