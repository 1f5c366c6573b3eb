import itertools

import equinox as eqx
import jax
import numpy as np
import pytest

import dynax as dx

KEY = jax.random.key(0)


def sticky_chains(chains, states, sensors, variance):
    matrix = 0.9 * np.eye(states) + 0.1 / states
    return dx.FactorialHMM(
        initial_probs=np.full((chains, states), 1 / states),
        transition_matrix=np.tile(matrix, (chains, 1, 1)),
        means=np.random.default_rng(0).normal(size=(chains, states, sensors)),
        cov=variance,
    )


def misses(true, found):
    """How far each true chain is from the nearest found, however that numbers its states."""
    true, found = (means - means.mean(axis=1, keepdims=True) for means in (true, found))
    orders = np.array(list(itertools.permutations(range(true.shape[1]))))
    return [np.abs(found[:, orders] - chain).max(axis=(2, 3)).min() for chain in true]


@pytest.mark.slow
def test_dwell_times_with_a_mode_are_recovered_from_default_starts():
    rates = np.array([5.0, 11.0, 19.0])
    true = dx.HSMM(
        initial_probs=[0.5, 0.3, 0.2],
        transition_matrix=[[0, 0.7, 0.3], [0.4, 0, 0.6], [0.5, 0.5, 0]],
        emissions=dx.Normal([4.0, 0.0, 2.0], 1.0),
        dwell=dx.Poisson(rates),
    )
    y = dx.simulate(true, 2000, key=KEY)[1]
    fit = dx.fit(dx.hsmm(3, dwell=dx.Poisson), y, method=dx.EM(), restarts=0)
    assert fit.converged and fit.model.max_dwell is None and not fit.model.geometric_tail
    np.testing.assert_allclose(fit.log_likelihood, dx.log_likelihood(fit.model, y))
    # Each regime is visited about 50 times.
    assert np.all(
        np.abs(fit.params["dwell.rate"] - rates[[1, 2, 0]]) < 4 * (rates[[1, 2, 0]] / 50) ** 0.5
    )


@pytest.mark.slow
def test_visits_steadier_than_any_negative_binomial_are_fitted_in_float32():
    y = np.random.default_rng(0).normal(size=(2, 300)) + np.tile(np.repeat([0, 3], [6, 9]), 20)
    fits = dx.fit_each(dx.hsmm(2), np.float32(y) + 1000, method=dx.EM(), restarts=0)
    assert fits.converged.all() and (fits.params["dwell.concentration"] < 1e15).all()


@pytest.mark.slow
def test_exact_em_with_gaps_ends_at_a_maximum():
    true = sticky_chains(2, 2, 2, 0.1)
    y = dx.simulate(true, 300, key=KEY)[1]
    y[np.random.default_rng(1).random(y.shape) < 0.2] = np.nan
    fit = dx.fit(dx.factorial_hmm(2, 2), y, method=dx.EM(), restarts=0)
    # That status is the verdict of probes of the likelihood itself, which know nothing of EM.
    assert fit.converged
    assert max(misses(true.means, fit.params["means"])) < 0.2
    assert (fit.params["means"][1, 0] == 0).all() and (
        np.diff(fit.params["means"][..., 0]) > 0
    ).all()


@pytest.mark.slow
def test_ten_chains_of_three_states_are_fitted_variationally():
    true, method = sticky_chains(10, 3, 16, 0.25), dx.Variational()
    y = dx.simulate(true, 1500, key=KEY)[1]
    fit = dx.fit(dx.factorial_hmm(10, 3), y, method=dx.EM(), inference=method, restarts=0)
    assert fit.converged and fit.is_bound and fit.history[-1] > fit.history[0]
    # With known states, each mean would have a standard error of 0.5 / sqrt(500).
    assert max(misses(true.means, fit.params["means"])) < 5 * 0.5 / 500**0.5
    np.testing.assert_allclose(np.diag(fit.params["cov"]), 0.25, rtol=4 * (2 / 1500) ** 0.5)


def test_starts_scale_with_the_data():
    random, units = np.random.default_rng(0), np.array([1e-5, 1e4])
    y = random.integers(2, size=(40, 2)).repeat(5, axis=0) @ [[3, 1], [1, -2]]
    y = y + random.normal(size=y.shape) / 10
    y[::17, 0] = np.nan
    one, two = (dx.unwrap(dx.factorial_hmm(2, 2).started_from(x)) for x in (y, y * units))
    np.testing.assert_allclose(one.means * units, two.means, rtol=1e-8)
    assert max(misses(np.array([[[0, 0], [3, 1]], [[0, 0], [1, -2]]]), one.means)) < 0.1
    one, two = (dx.unwrap(dx.hsmm(2).started_from(x)) for x in (y, y * units))
    np.testing.assert_allclose(one.dwell.mean, two.dwell.mean)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: dx.hsmm(1), "at least 2"),
        (lambda: dx.hsmm(2, dwell=dx.Poisson(3.0)), "use dx.HSMM"),
        (lambda: dx.hsmm(2, dwell=dx.Categorical), "needs max_dwell"),
        (lambda: dx.hsmm(2, transition_matrix=np.full((2, 2), 0.5)), "zeros on its diagonal"),
        (lambda: dx.factorial_hmm(2, 2, cov="tied"), "diagonal"),
        (lambda: dx.smooth(dx.factorial_hmm(2, 2), np.zeros(5)), "no values"),
        (lambda: dx.simulate(dx.hsmm(2), 5, key=KEY), "no values"),
    ],
)
def test_bad_requests_are_refused(make, words):
    with pytest.raises(dx.InputError, match=words):
        make()


def test_models_survive_saving(tmp_path):
    y = np.random.default_rng(0).normal(size=50)
    for model in (dx.hsmm(2, max_dwell=9), dx.factorial_hmm(2, 2)):
        dx.save(started := model.started_from(y), tmp_path / "model")
        assert eqx.tree_equal(dx.load(tmp_path / "model"), started)
