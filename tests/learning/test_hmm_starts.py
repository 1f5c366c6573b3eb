"""From data to a fitted HMM: starts, restarts, the order of the states, and moments."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dynax as dx
from dynax.models.discrete.members import Members
from dynax.models.discrete.relabelling import profiles, renumbered
from tests.learning.earthquakes import COUNTS
from tests.learning.hidden import (
    EM,
    density_errors,
    normal,
    path,
    skewed_and_bimodal,
    sticky,
    wrapped,
)

KEY = jax.random.key(0)

PUBLISHED = {
    (2, False): (341.8787, [15.421, 26.018], [[0.928374, 0.071626], [0.11903, 0.88097]]),
    (2, True): (342.31827, [15.472, 26.125], [[0.934039, 0.065961], [0.12851, 0.87149]]),
    (3, False): (
        328.52748,
        [13.134, 19.713, 29.71],
        [[0.9393, 0.0321, 0.0286], [0.0404, 0.9064, 0.0532], [0, 0.1903, 0.8097]],
    ),
    (3, True): (
        329.46028,
        [13.146, 19.721, 29.714],
        [[0.9546, 0.0244, 0.0209], [0.0498, 0.8994, 0.0509], [0, 0.1966, 0.8034]],
    ),
}


@pytest.mark.parametrize("method", [EM, None])
@pytest.mark.parametrize(
    ("states", "stationary"),
    [
        pytest.param(*case, marks=() if case == (3, False) else pytest.mark.slow)
        for case in PUBLISHED
    ],
)
def test_earthquakes_from_default_starts(states, stationary, method):
    model = dx.hmm(states, dx.Poisson, initial_probs=dx.stationary() if stationary else None)
    fit, (loss, rates, matrix) = dx.fit(model, COUNTS, method=method), PUBLISHED[states, stationary]
    assert fit.converged and fit.log_likelihood == pytest.approx(-loss, abs=1e-4)
    assert_allclose(fit.params["emissions.rate"], rates, atol=0.002, rtol=0)
    assert_allclose(fit.params["transition_matrix"], matrix, atol=3e-4, rtol=0)
    assert_array_equal(fit.caveats["transition_matrix"] == "boundary", np.equal(matrix, 0))


def test_errors_are_those_of_the_curvature_whichever_start_wins():
    def log_likelihood(rates_and_moves):
        rates, (a, b, c, d, e) = np.split(rates_and_moves, [3])
        matrix = np.array([[1 - a - b, a, b], [c, 1 - c - d, d], [0, e, 1 - e]])
        odds, total = np.array([1.0, 0, 0]), 0.0
        for count in COUNTS:
            odds = odds * np.exp(count * np.log(rates / 20) - rates + 20)
            total, odds = total + np.log(odds.sum()), odds / odds.sum() @ matrix
        return total

    for method, key in ((EM, jax.random.key(1)), (None, jax.random.key(2))):
        fit = dx.fit(dx.hmm(3, dx.Poisson), COUNTS, method=method, key=key)
        x, errors = (
            np.append(own["emissions.rate"], own["transition_matrix"].flat[[1, 2, 3, 5, 7]])
            for own in (fit.params, fit.stderr)
        )
        signs, steps = [(1, 1), (1, -1), (-1, 1), (-1, -1)], 1e-3 * np.diag(x)
        bend = [
            [sum(s * t * log_likelihood(x + s * i + t * j) for s, t in signs) for j in steps]
            for i in steps
        ]
        variances = np.linalg.inv(-np.array(bend) / np.outer(2e-3 * x, 2e-3 * x)).diagonal()
        assert_allclose(errors, np.sqrt(variances), rtol=2e-3)


def test_starts_follow_the_key():
    def reached(key):
        fit = dx.fit(dx.hmm(3, dx.Poisson), COUNTS, method=EM, max_iterations=1, key=key)
        return fit.maxima

    assert len(reached(None)) == 7
    assert_array_equal(reached(None), reached(None))
    assert_array_equal(reached(KEY), reached(KEY))
    assert (reached(KEY) != reached(jax.random.key(1))).any()


def test_a_users_states_keep_their_roles_through_restarts():
    model = wrapped(dx.Poisson(dx.positive([200.0, 1, 20])), sticky(3))
    fit = dx.fit(model, COUNTS, method=EM, restarts=6, key=KEY)
    assert fit.maxima[0] < fit.log_likelihood == pytest.approx(-328.52748, abs=1e-4)
    assert_allclose(fit.params["emissions.rate"], [29.71, 13.134, 19.713], atol=0.002)


def test_a_given_structure_is_not_sorted():
    y = np.repeat([9, 1, 4], 30) + np.random.default_rng(0).normal(size=90) / 2
    onward = dx.simplex([[0.9, 0.1, 0], [0, 0.9, 0.1], [0, 0, 1]])
    model = dx.hmm(3, shared="scale", initial_probs=[1, 0, 0], transition_matrix=onward)
    fit = dx.fit(model, y, method=EM, max_iterations=8)
    assert_allclose(fit.params["emissions.loc"], [9, 1, 4], atol=0.4)
    assert fit.params["emissions.scale"].shape == ()


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.permutations(range(3)))
def test_renumbering_moves_masks_with_their_values(order):
    matrix, fixed = np.array([[0.7, 0.3, 0], [0.1, 0.5, 0.4], [0.2, 0.2, 0.6]]), np.eye(3) > 0
    model = dx.HMM(
        initial_probs=dx.stationary(),
        transition_matrix=dx.simplex(matrix, fixed=fixed),
        emissions=dx.Normal(dx.free([1.0, 2, 3], fixed=[True, False, False]), dx.positive(1.0)),
    )
    moved, places = renumbered(model, np.array(order)), np.ix_(order, order)
    assert_allclose(moved.transition_matrix.value, matrix[places])
    assert_array_equal(moved.transition_matrix.fixed.array, (fixed | (matrix == 0))[places])
    assert_array_equal(moved.emissions.loc.value, np.add(order, 1))
    assert_array_equal(moved.emissions.loc.fixed.array, np.equal(order, 0))


def test_a_collapse_loses_to_a_sound_restart():
    random = np.random.default_rng(0)
    y = np.repeat([0, 4], 5) + random.normal(size=10) / 2
    model = wrapped(normal([y.min(), 2], [0.01, 2]), sticky(2))
    assert dx.fit(model, y, method=EM).status == "collapsed"
    fit = dx.fit(model, y, method=EM, restarts=3, key=KEY)
    assert fit.converged and fit.maxima[0] == -np.inf
    assert_allclose(fit.params["emissions.loc"], [0, 4], atol=0.7)


@pytest.mark.slow
def test_each_series_is_fitted_as_if_alone_in_its_own_units():
    random = np.random.default_rng(0)
    y = 4 * path(sticky(2, 0.9), 60, random) + random.normal(size=60)
    options = {"method": EM, "restarts": 1, "key": KEY}
    fits = dx.fit_each(dx.hmm(2), [y, 1e9 - 1e6 * y, np.full(40, np.nan)], **options)
    alone = dx.fit(dx.hmm(2), y, **options).params["emissions.loc"]
    assert fits.status.tolist() == ["converged", "converged", "no data"]
    assert_allclose(fits.params["emissions.loc"][0], alone, atol=1e-4)
    assert_allclose((1e9 - fits.params["emissions.loc"][1, ::-1]) / 1e6, alone, atol=1e-4)


def every_family(states, random):
    size = len(states)
    return {
        dx.MultivariateNormal: random.normal(size=(size, 2)) + 4 * states[:, None],
        dx.StudentT: random.standard_t(4, size) + 5 * states,
        dx.Gamma: random.gamma(2 + 10 * states),
        dx.VonMises: random.vonmises(2 * states, 4),
        dx.NegativeBinomial: random.negative_binomial(2 + 20 * states, 0.5),
        dx.Bernoulli: random.random((size, 3)) < 0.1 + 0.8 * states[:, None],
        dx.Categorical: random.integers(3, size=size) + 3 * states,
        dx.SplineDensity: random.gamma(2 + 10 * states),
    }


@pytest.mark.slow
def test_every_family_starts_near_the_truth():
    random = np.random.default_rng(0)
    # The clustered starts of flexible families give a fifth of each state to the other.
    states = np.arange(400) // 20 % 2
    series = every_family(states, random)
    series[dx.Gamma, dx.VonMises] = np.column_stack([series[dx.Gamma], series[dx.VonMises]])
    for family, y in series.items():
        true = np.array([y[states == k].mean(axis=0) for k in (0, 1)]).reshape(2, -1)
        starts = dx.spectral(y, states=2, emissions=family), dx.hmm(2, family).started_from(y)
        for start, share in zip(starts, (0.1, 0.3), strict=True):
            means = profiles(start.emissions, Members((2,)))[:, 0]
            assert (abs(np.sort(means, axis=0) - true) < share * np.ptp(true, axis=0)).all(), family


@pytest.mark.slow
def test_states_that_differ_only_in_spread_are_found():
    random = np.random.default_rng(0)
    y = random.normal(0, 1 + 4 * path(sticky(2, 0.95), 400, random))
    fit = dx.fit(dx.hmm(2, shared="loc"), y, method=EM, max_iterations=15)
    # About 200 values each give a standard error of 5%.
    assert_allclose(fit.params["emissions.scale"], [1, 5], rtol=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [dx.hmm(2, dx.SplineDensity, pieces=25), dx.hmm(2, dx.Normal, components=3)]
)
def test_skewed_and_bimodal_emissions_are_recovered(model):
    random = np.random.default_rng(0)
    y = skewed_and_bimodal(path(sticky(2, 0.9), 3000, random), random)
    fit = dx.fit(model, y, method=EM, tolerance=1e-3)
    # A histogram of 1,500 values in 15 bins is out by about 0.08.
    assert fit.converged and (density_errors(fit.model) < 0.12).all()
    assert_allclose(fit.params["transition_matrix"], sticky(2, 0.9), atol=0.03)


def test_the_spectral_estimate_improves_as_the_data_grow():
    random, errors = np.random.default_rng(0), []
    y = skewed_and_bimodal(path(sticky(2, 0.9), 100_000, random), random)
    for steps in (1000, 10_000, 100_000):
        model = dx.spectral(y[:steps], states=2, pieces=40)
        moves = abs(model.transition_matrix.value - sticky(2, 0.9)).max()
        errors.append([moves, density_errors(model).mean()])
    assert (np.diff(errors, axis=0)[:, 1] < 0).all()
    assert (np.array(errors[-1]) < np.array(errors[0]) / 3).all() and errors[-1][0] < 0.01


def test_the_spectral_estimate_starts_em():
    with pytest.warns(UserWarning, match="more data, or fewer states"):
        model = dx.spectral(COUNTS, states=3, emissions=dx.Poisson)
    fit = dx.fit(model, COUNTS, method=EM)
    assert fit.converged and fit.log_likelihood > max(fit.history[0], -341.8787)


def test_a_users_own_estimator_gives_the_starts():
    def estimator(y, weights):
        return dx.Poisson(dx.positive(y[:, 0] @ weights / weights.sum(axis=0)))

    fit = dx.fit(dx.hmm(3, estimator), COUNTS, method=EM)
    assert_allclose(fit.params["emissions.rate"], PUBLISHED[3, False][1], atol=0.002)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dx.hmm(0), "states"),
        (lambda: dx.hmm(2, dx.Poisson([1.0, 2.0])), "with no values"),
        (lambda: dx.hmm(2, dx.Mixture), "components="),
        (lambda: dx.hmm(2, shared="rate"), "can share only"),
        (lambda: dx.hmm(2, pieces=9), "pieces is for"),
        (lambda: dx.hmm(3, initial_probs=[1, 0], transition_matrix=sticky(2)), "are for 2"),
        (lambda: dx.smooth(dx.hmm(2), COUNTS), "no values until"),
        (lambda: dx.fit(dx.hmm(2, [dx.Normal] * 2), COUNTS), "2 families, but y has 1"),
        (lambda: dx.fit(dx.hmm(2), [np.nan] * 5), "nothing to fit"),
        (lambda: dx.spectral([0, 1] * 9, states=3, emissions=dx.Poisson), "distinct values"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(dx.InputError, match=message):
        call()
