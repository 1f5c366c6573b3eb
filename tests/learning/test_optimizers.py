import jax
import numpy as np
import optax
import pytest

import dynax as dx
from tests.learning.problems import NILE, NILE_VARIANCES, level

ADAM = optax.adam(0.1)
LBFGS = optax.lbfgs()


@pytest.mark.parametrize("optimizer", [ADAM, LBFGS], ids=["adam", "lbfgs"])
def test_an_optax_optimizer_reaches_the_maximum(optimizer):
    fit = dx.fit(level(), NILE, optimizer=optimizer)
    assert fit.converged
    assert fit.params == pytest.approx(NILE_VARIANCES, rel=1e-3)


def test_an_optimizer_is_not_left_on_a_plateau():
    fit = dx.fit(level(1e-9, 1e4), NILE, optimizer=LBFGS)
    assert fit.converged
    assert fit.params == pytest.approx(NILE_VARIANCES, rel=1e-3)


def test_a_variance_that_is_driven_down_stays_valid():
    fit = dx.fit(level(0.01, 1.0), np.zeros(100), optimizer=ADAM, max_iterations=200)
    assert fit.status == "limit reached"
    assert np.isfinite(fit.history).all()
    assert 0 < fit.params["Q"] < 0.01


@pytest.mark.parametrize(
    ("rate", "status"), [(1e-14, "limit reached"), (-1e-3, "decreased"), (1e6, "non-finite")]
)
def test_failures_are_told_apart_and_leave_the_best_parameters(rate, status):
    fit = dx.fit(level(), NILE, optimizer=optax.sgd(rate), max_iterations=20)
    assert fit.status == status
    assert fit.log_likelihood == fit.history.max()
    assert fit.params == pytest.approx({"Q": 1e3, "R": 1e4})


def test_optimizers_may_hold_keys_read_the_loss_and_pick_parameters_by_name():
    optimizer = optax.chain(
        optax.add_noise(1e-6, 1.0, jax.random.key(0)),
        optax.multi_transform({"Q": optax.set_to_zero(), "R": ADAM}, {"Q": "Q", "R": "R"}),
        optax.contrib.reduce_on_plateau(),
    )
    fit = dx.fit(level(), NILE, optimizer=optimizer, max_iterations=20)
    assert fit.params["Q"] == pytest.approx(1e3)
    assert fit.params["R"] > 1.4e4


@pytest.mark.slow
def test_a_noisy_search_by_minibatches_is_judged_on_all_the_data():
    """A wider R suits nearly every minibatch, but costs the one long series twice as much."""
    model = dx.LinearGaussian(F=0.0, H=1.0, Q=1e-4, R=dx.positive(1.0), P0=1e-4)
    series = dx.Sequences([np.resize([1.0, -1.0], 200), *[np.array([2.0, -2.0])] * 12])
    widen = optax.stateless(lambda gradient, _: jax.tree.map(lambda g: 0 * g + 0.1, gradient))
    options = {"inference": dx.ParticleFilter(8), "key": jax.random.key(0), "batch_size": 1}
    assert (
        dx.fit(model, series, optimizer=widen, max_iterations=12, **options).status == "decreased"
    )
