"""Switching autoregressions and covariates, against sums over every path."""

import jax
import numpy as np
import pytest
from hypothesis import given as for_all
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import poisson

import dynax as dx
from dynax.models.discrete.lagged import Lagged
from dynax.numerics.semirings import LOG_SUM, MAX_SUM, SUM_PRODUCT
from tests import autoregression_oracle as oracle
from tests.enumeration import of_chain

A = np.array([[0.8, 0.2], [0.35, 0.65]])
CYCLE = np.array([[0.7, 0.3, 0.0], [0.0, 0.0, 1.0], [0.2, 0.3, 0.5]])
U = np.random.default_rng(0).normal(size=(7, 2))


def switching_mean(theta):
    """Everything switches, around a regression, under a chain that moves with the inputs."""
    y = np.array([0.3, 1.9, -0.4, 2.2, 1.0, np.nan, 0.5])[:, None]
    slopes = np.array([[[0, 0], [0.5, -1]], [[-0.7, 0.2], [0, 0]]])
    mean, ar = np.array([-0.5, 1.5]), np.array([[0.5, -0.3], [0.9, 0.2]])
    coefficients, variance = np.array([[0.4, 0.1], [-0.6, 0.3]]), np.array([0.5, 1.4])
    numbers = {
        "mean": mean + theta[0] * np.array([1, -2]),
        "ar": ar + theta[1] * ar[::-1],
        "variance": variance * (1 + theta[2]),
        "coefficients": coefficients + theta[3],
    }
    slopes = slopes * (1 + theta[4])

    def model():
        matrix = dx.with_covariates(A, 2, link="softmax", coefficients=slopes)
        names = ["mean", "ar", "variance"]
        return dx.markov_switching(
            2, 2, switching=names, regressors=2, transition_matrix=matrix, **numbers
        )

    def enumerated():
        matrix = softmax(np.log(A) + np.einsum("ijk,tk->tij", slopes, U), axis=-1)
        given = {
            "first": oracle.stationary(matrix[0]),
            "matrix": matrix,
            "mean": (numbers["mean"] + U @ numbers["coefficients"].T)[..., None],
            "intercept": np.zeros((7, 2, 1)),
            "ar": numbers["ar"][..., None, None],
            "variance": numbers["variance"][:, None, None],
        }
        return oracle.enumerated(given, y)

    return model, y, U, enumerated


def vector_intercept(theta):
    """Two series, three regimes with structural zeros, and a row that is partly missing."""
    rng = np.random.default_rng(1)
    y, roots = rng.normal(size=(5, 2)), rng.normal(size=(3, 2, 2))
    y[2, 0] = np.nan
    first, swap = np.array([0.6, 0.4, 0.0]), np.array([[1, -1, 0], [0, 0, 0], [0, 1, -1]])
    matrix = CYCLE + theta[0] * swap
    numbers = {
        "intercept": rng.normal(size=(3, 2)) * (1 + theta[1]) + theta[2],
        "ar": rng.normal(size=(3, 1, 2, 2)) * (0.5 + theta[3]),
        "variance": roots @ roots.mT + (0.5 + theta[4]) * np.eye(2)[None],
    }

    def enumerated():
        given = numbers | {"first": first, "matrix": np.tile(matrix, (5, 1, 1))}
        given |= {"mean": np.zeros((5, 3, 2)), "intercept": np.tile(given["intercept"], (5, 1, 1))}
        return oracle.enumerated(given, y)

    def model():
        return dx.AutoregressiveHMM(initial_probs=first, transition_matrix=matrix, **numbers)

    return model, y, None, enumerated


def covariates(theta):
    """Counts with a log link, and a multinomial logit with structural zeros."""
    rng, first, rates = np.random.default_rng(2), np.full(3, 1 / 3), np.array([1.0, 4.0, 9.0])
    y, u = np.array([2, 6, np.nan, 11, 0.0]), U[:5]
    moves = rng.normal(size=(3, 3, 2)) * (1 + theta[0]) + theta[1] * rng.normal(size=(3, 3, 2))
    effects = rng.normal(size=(3, 2)) * (0.3 + theta[2]) + theta[3:][None]

    def model():
        return dx.HMM(
            initial_probs=first,
            transition_matrix=dx.with_covariates(CYCLE, 2, link="softmax", coefficients=moves),
            emissions=dx.Poisson(dx.with_covariates(rates, 2, link="log", coefficients=effects)),
        )

    def enumerated():
        weights = CYCLE * np.exp(np.einsum("ijk,tk->tij", moves, u))
        logs = np.nan_to_num(poisson.logpmf(y[:, None], rates * np.exp(u @ effects.T)))
        return of_chain(first, weights / weights.sum(-1, keepdims=True), logs)

    return model, y, u, enumerated


CASES = [
    switching_mean,
    *(pytest.param(x, marks=pytest.mark.slow) for x in (vector_intercept, covariates)),
]


@pytest.mark.parametrize("case", CASES)
def test_marginals_and_best_path_are_those_of_all_paths(case):
    model, y, u, enumerated = case(np.zeros(5))
    post, exact = dx.smooth(model(), y, inputs=u), enumerated()
    np.testing.assert_allclose(post.log_likelihood, exact.log_likelihood, rtol=1e-12)
    np.testing.assert_allclose(post.probs, exact.probs, atol=1e-12)
    np.testing.assert_array_equal(dx.viterbi(model(), y, inputs=u), exact.best)


@pytest.mark.parametrize("case", CASES)
def test_gradient_is_that_of_all_paths(case, x64):
    _, y, u, _ = case(np.zeros(5))
    found = jax.jit(jax.grad(lambda x: dx.log_likelihood(case(x)[0](), y, inputs=u)))(np.zeros(5))
    steps = 1e-5 * np.eye(5)
    rises = [case(h)[3]().log_likelihood - case(-h)[3]().log_likelihood for h in steps]
    np.testing.assert_allclose(found, np.array(rises) / 2e-5, rtol=1e-6, atol=1e-8)


@for_all(st.sampled_from([SUM_PRODUCT, LOG_SUM, MAX_SUM]), st.integers(0, 2**16))
def test_lagged_moves_are_their_matrix(ring, seed):
    rng = np.random.default_rng(seed)
    probs, x = rng.dirichlet(np.ones(3), 3) * (CYCLE > 0), rng.uniform(size=27)
    dense = np.einsum("ai,aj,bk,c->abcijk", probs, np.eye(3), np.eye(3), np.ones(3)).reshape(27, 27)
    combine = np.max if ring is MAX_SUM else np.sum
    back = np.asarray if ring is SUM_PRODUCT else np.exp
    moves, lifted = Lagged(ring.lift(probs)), ring.lift(x)
    np.testing.assert_allclose(back(moves.push(ring, lifted)), combine(x * dense.T, 1), rtol=1e-5)
    np.testing.assert_allclose(back(moves.pull(ring, lifted)), combine(x * dense, 1), rtol=1e-5)


def test_simulated_innovations_are_white_noise_of_each_regime():
    mean, ar, variance = np.array([-1.0, 3.0]), np.array([[0.5, 0.3], [-0.4, 0.1]]), [0.5, 2.0]
    model = dx.AutoregressiveHMM(
        initial_probs=[1, 0], transition_matrix=A, ar=ar, variance=variance, mean=mean
    )
    regimes, y = dx.simulate(model, 20_000, key=jax.random.key(0), start=[100, -50])
    x = np.append([101, -49], y[:, 0] - mean[regimes])
    shocks = x[2:] - ar[regimes, 0] * x[1:-1] - ar[regimes, 1] * x[:-2]
    shocks /= np.sqrt(variance)[regimes]
    assert abs(shocks[:2]).max() < 4
    for k in range(2):
        own, stays = shocks[regimes == k], regimes[1:][regimes[:-1] == k] == k
        assert abs(own.mean()) < 4 / len(own) ** 0.5
        assert abs(own.var() - 1) < 4 * (2 / len(own)) ** 0.5
        assert abs(stays.mean() - A[k, k]) < 4 * (0.25 / len(own)) ** 0.5


def test_too_many_expanded_states_are_refused_at_once():
    with pytest.raises(dx.InputError, match=r"1,594,323 expanded states.*intercept"):
        dx.markov_switching(3, 12)
    assert dx.markov_switching(3, 12, switching="intercept").size == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ar": [0.5, 0.2]}, r"ar has shape \(2,\).*\(regimes, lags\)"),
        ({"ar": np.zeros((3, 1))}, r"\(3, 1\), but must have shape \(2, 1\)"),
        ({"intercept": [1, 2, 3]}, r"intercept has shape \(3,\)"),
        ({"variance": [1, -1]}, r"variance \(regime 1\) has a negative variance"),
        ({"variance": 0}, "variance"),
        ({"mean": [0, np.nan]}, "mean has a missing"),
        ({"transition_matrix": [[0.5, 0.4], [0, 1]]}, "must sum to 1"),
    ],
)
def test_bad_parameters_are_named(changes, message):
    good = {"initial_probs": [0.5, 0.5], "transition_matrix": A, "ar": [[0.5]], "variance": 1}
    with pytest.raises(dx.InputError, match=message):
        dx.AutoregressiveHMM(**good | changes)


def test_the_wrong_number_of_series_is_named():
    with pytest.raises(dx.InputError, match="y has 2 entries per step, but the model has 1"):
        dx.log_likelihood(dx.markov_switching(2, 1), np.zeros((5, 2)))


@pytest.mark.parametrize(
    ("value", "link"),
    [
        (dx.free([-1.0, 2.0]), "identity"),
        (dx.positive([0.5, 2.0]), "log"),
        (dx.interval([0.1, 0.7], 0, 1), "logit"),
        (dx.simplex(CYCLE), "softmax"),
    ],
)
def test_covariates_take_the_wrappers_link_and_start_at_its_value(value, link, x64):
    moving = dx.with_covariates(value, 2)
    assert moving.link == link
    np.testing.assert_allclose(dx.unwrap(moving)(U[0]), value.value, rtol=1e-13)


def test_each_row_of_a_logit_learns_one_entry_fewer_than_it_allows():
    moving = dx.with_covariates(dx.simplex(CYCLE), 2)
    learned = [[0, 1, 0], [0, 0, 0], [1, 1, 0]]
    np.testing.assert_array_equal(~moving.intercept.fixed.array, learned)
    np.testing.assert_array_equal(~moving.coefficients.fixed.array[..., 1], learned)


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        ([1.0, 2.0], {}, "link must be one of"),
        ([0.0, 2.0], {"link": "log"}, "above 0"),
        ([0.5, 0.6], {"link": "softmax"}, "rows of probabilities"),
        (dx.free([0.0, 1.0]), {"coefficients": [1.0, 2.0]}, r"must have shape \(2, 1\)"),
        (dx.simplex([0.2, 0.3, 0.5], fixed=[True, False, False]), {}, "only 0 can be fixed"),
    ],
)
def test_bad_covariates_are_named(value, options, message):
    with pytest.raises(dx.InputError, match=message):
        dx.with_covariates(value, 1, **options)


def test_expected_durations():
    chain = {"initial_probs": [1, 0], "emissions": dx.Normal([0.0, 1.0], 1.0)}
    for matrix, means in [(A, [5, 1 / 0.35]), ([[1 - 1e-20, 1e-20], [0, 1]], [1e20, np.inf])]:
        found = dx.expected_durations(dx.HMM(transition_matrix=matrix, **chain))
        np.testing.assert_allclose(found, means, rtol=1e-13)
    moving = dx.with_covariates(A, 1, link="softmax", coefficients=[[[0], [1]], [[0], [0]]])
    model = dx.HMM(transition_matrix=moving, **chain)
    found = dx.expected_durations(model, inputs=U[:, 0])
    np.testing.assert_allclose(found[:, 0], 1 + 4 * np.exp(-U[:, 0]), rtol=1e-13)
    with pytest.raises(dx.InputError, match="inputs are needed"):
        dx.expected_durations(model)
    visits = dx.HSMM(transition_matrix=1 - np.eye(2), dwell=dx.Poisson([3.0, 7.0]), **chain)
    np.testing.assert_allclose(dx.expected_durations(visits), [4, 8])


@pytest.mark.slow
def test_covariates_are_recovered_by_em_and_saved(tmp_path):
    u, slopes = np.random.default_rng(0).normal(size=1500), np.array([[0, 1.0], [-0.8, 0]])

    def model(matrix, rates, moves=None, effects=None):
        return dx.HMM(
            initial_probs=[0.5, 0.5],
            transition_matrix=dx.with_covariates(matrix, 1, link="softmax", coefficients=moves),
            emissions=dx.Poisson(dx.with_covariates(rates, 1, link="log", coefficients=effects)),
        )

    truth = model(A, [2.0, 12.0], slopes[..., None], [[0.4], [-0.2]])
    y = dx.simulate(truth, 1500, inputs=u, key=jax.random.key(0))[1]
    start = model(dx.simplex(np.full((2, 2), 0.5)), dx.positive([3.0, 9.0]))
    fit = dx.fit(start, y, inputs=u, method=dx.EM())
    assert fit.converged
    for name, true in [("transition_matrix", slopes), ("emissions.rate", [0.4, -0.2])]:
        found, error = (x[f"{name}.coefficients"][..., 0] for x in (fit.params, fit.stderr))
        assert (abs(found - true) <= 4 * error).all()
    dx.save(fit.model, tmp_path / "model.dynax")
    loaded = dx.log_likelihood(dx.load(tmp_path / "model.dynax"), y, inputs=u)
    np.testing.assert_allclose(loaded, fit.log_likelihood, rtol=1e-12)
