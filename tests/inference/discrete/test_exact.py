"""The forward-backward against sums over every path, and on the inputs that break others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

import dynax as dx
from dynax.core.probabilities import stationary_probs
from tests.enumeration import of_chain

METHODS = [dx.ForwardBackward(), pytest.param(dx.ForwardBackward(parallel=True), id="parallel")]
LEFT_TO_RIGHT = np.array([[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]])


def normal(first, matrix, means):
    return dx.HMM(initial_probs=first, transition_matrix=matrix, emissions=dx.Normal(means, 1.0))


def stay(p):
    return [[p, 1 - p], [1 - p, p]]


def hostile(seed, spread):
    """Three states with forbidden moves, and five steps with a gap, `spread` from any mean."""
    random = np.random.default_rng(seed)
    rows = random.uniform(size=(4, 3)) * (random.uniform(size=(4, 3)) < 0.6)
    rows[np.arange(4), random.integers(3, size=4)] += 0.1
    rows /= rows.sum(1, keepdims=True)
    means, y = spread * random.normal(size=3), spread * random.normal(size=5)
    y[random.integers(5)] = np.nan
    return rows[0], rows[1:], means, y


def log_emissions(means, y):
    return np.nan_to_num(norm.logpdf(np.asarray(y)[:, None], np.asarray(means)[None]))


@pytest.mark.parametrize("method", METHODS)
@given(seed=st.integers(0, 10**6), spread=st.sampled_from([1, 10, 100]))
def test_every_verb_agrees_with_enumeration(method, seed, spread):
    first, matrix, means, y = hostile(seed, spread)
    model, logs = normal(first, matrix, means), log_emissions(means, y)
    truth = of_chain(first, matrix, logs)
    filtered = [of_chain(first, matrix, logs[: t + 1]).probs[-1] for t in range(len(y))]
    assert dx.log_likelihood(model, y, method=method) == pytest.approx(truth.log_likelihood, 1e-12)
    np.testing.assert_allclose(dx.filter(model, y, method=method).probs, filtered, atol=1e-9)
    np.testing.assert_allclose(dx.smooth(model, y, method=method).probs, truth.probs, atol=1e-9)
    np.testing.assert_allclose(dx.pair_posteriors(model, y, method=method), truth.pairs, atol=1e-9)
    chosen = (truth.paths == dx.viterbi(model, y, method=method)[None]).all(1)
    assert truth.weights[chosen] == pytest.approx(truth.weights.max(), 1e-9)


def summed_over_paths(model, y):
    """The log-likelihood as a polynomial in the probabilities, for autodiff."""
    paths = np.indices((3,) * len(y)).reshape(len(y), -1).T
    seen = jax.scipy.stats.norm.pdf(y[None], model.emissions.loc[paths], model.emissions.scale)
    moves = model.transition_matrix[paths[:, :-1], paths[:, 1:]]
    return jnp.log(jnp.sum(model.initial_probs[paths[:, 0]] * moves.prod(1) * seen.prod(1)))


@pytest.mark.parametrize("method", METHODS)
def test_gradient_agrees_with_enumeration_also_at_zeros(x64, method):
    model = jax.device_put(normal([0.6, 0.4, 0], LEFT_TO_RIGHT, [0.0, 1, 2]))
    y = jnp.array([0.3, 2.0, 0.5, 1.7])
    ours = jax.grad(dx.log_likelihood)(model, y, method=method)
    truth = jax.jit(jax.grad(summed_over_paths))(model, y)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(truth), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-10, atol=1e-12)


@pytest.mark.slow
def test_second_derivatives_agree_with_enumeration(x64):
    y = jnp.array([0.3, 2.0, 0.5, 1.7])

    def of(likelihood):
        def at(theta):
            matrix = jax.nn.softmax(theta[0] * jnp.eye(3))
            return likelihood(normal(jnp.ones(3) / 3, matrix, theta[1] * jnp.arange(3.0)), y)

        return jax.jit(jax.hessian(at))

    ours, truth = of(dx.log_likelihood), of(summed_over_paths)
    usual, stuck = jnp.array([0.7, 1.2]), jnp.array([400.0, 1.2])
    np.testing.assert_allclose(ours(usual), truth(usual), rtol=1e-9)
    np.testing.assert_allclose(ours(stuck), truth(stuck), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    "method", [METHODS[0], pytest.param(*METHODS[1].values, marks=pytest.mark.slow)]
)
def test_drawn_paths_follow_the_posterior(method):
    first, matrix, means, y = hostile(3, 1)
    truth, count = of_chain(first, matrix, log_emissions(means, y)), 20_000
    drawn = dx.sample_posterior(
        normal(first, matrix, means), y, key=jax.random.key(0), num_samples=count, method=method
    )
    seen = np.bincount(drawn @ 3 ** np.arange(5)[::-1], minlength=3**5) / count
    assert np.all(np.abs(seen - truth.weights) <= 4.5 * np.sqrt(truth.weights / count))


@pytest.mark.parametrize(
    ("model", "y", "expected"),
    [
        (normal([1, 0, 0], LEFT_TO_RIGHT, [0, 5, 10]), [0, 5, 10], -4.143106),
        (normal([1, 0, 0], LEFT_TO_RIGHT, [0, 5, 10]), [0, 10, 10], -16.643106),
        (normal([0.5, 0.5], stay(0.9), [0, 1]), [0, 100, 0], -4904.824253),
        (normal([1, 0], np.eye(2), [0, 50]), [50, 50], -2501.837877),
    ],
)
def test_zeros_and_outliers(model, y, expected):
    assert dx.log_likelihood(model, y) == pytest.approx(expected, abs=1e-6)


def test_unreachable_states_have_exactly_no_probability_and_the_gradient_is_finite(x64):
    model = normal([1, 0, 0], LEFT_TO_RIGHT, [0, 5, 10])
    probs = dx.smooth(model, [0, 10, 10]).probs
    assert probs[0, 1] == probs[0, 2] == probs[1, 2] == 0
    for y in ([0.0, 10, 10, 10], [500.0, 500, -500, 500]):
        gradient = jax.grad(dx.log_likelihood)(
            jax.device_put(model), jnp.array(y), method=METHODS[0]
        )
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_state_that_had_vanished_wins_later(dtype):
    y = np.array([0] * 10 + [20] * 11, dtype)
    post = dx.smooth(normal([0.5, 0.5], np.eye(2), [0, 20]), y)
    assert post.log_likelihood == pytest.approx(np.log(0.5) + norm.logpdf(y, 20).sum(), rel=1e-6)
    np.testing.assert_allclose(post.probs[:, 1], 1, atol=1e-6)


def test_pairs_line_up_with_per_step_transitions():
    matrices = dx.per_step([np.full((2, 2), np.nan), [[0, 1], [1, 0]], np.eye(2)])
    pairs = dx.pair_posteriors(normal([1, 0], matrices, [0, 1]), [0, 1, 1])
    np.testing.assert_allclose(pairs, [[[0, 1], [0, 0]], [[0, 0], [0, 1]]], atol=1e-15)


def test_the_filter_does_not_see_the_future():
    model, y = normal([0.5, 0.5], stay(0.9), [0, 2]), [1, 2, 2]
    assert dx.filter(model, y).probs[0, 1] == pytest.approx(0.5)
    assert dx.smooth(model, y).probs[0, 1] == pytest.approx(0.874549, abs=1e-6)


def test_impossible_data_have_no_likelihood_and_no_posterior():
    emissions = dx.Categorical([[1, 0], [0, 1]])
    model = dx.HMM(initial_probs=[1, 0], transition_matrix=np.eye(2), emissions=emissions)
    assert dx.log_likelihood(model, [0, 0, 1, 0]) == -np.inf
    for verb in (dx.smooth, dx.viterbi):
        with pytest.raises(dx.InferenceError, match="impossible at step 2"):
            verb(model, [0, 0, 1, 0])


@pytest.mark.slow
def test_an_impossible_series_leaves_the_best_paths_of_its_batch_alone():
    emissions = dx.Categorical([[1, 0], [0, 1]])
    model = dx.HMM(
        initial_probs=[1, 0], transition_matrix=[[0.5, 0.5], [0, 1]], emissions=emissions
    )
    ys = np.array([[0, 0, 1, 1], [0, 1, 0, 0]], np.float32)
    paths = jax.jit(jax.vmap(lambda y: dx.viterbi(model, y)))(ys)
    np.testing.assert_array_equal(paths, [[0, 0, 1, 1], [-1, -1, -1, -1]])
    with pytest.raises(dx.InferenceError, match="Series 1: y is impossible at step 2"):
        dx.viterbi(model, dx.Sequences(list(ys)))


def test_bad_values_are_named_or_give_nan():
    with pytest.raises(dx.InputError, match=r"transition_matrix must sum to 1.*row 1 sums to 0\.9"):
        normal([0.5, 0.5], [[0.5, 0.5], [0.4, 0.5]], [0, 1])
    with pytest.raises(dx.InputError, match=r"\(3,\).*\(2, 2\)"):
        normal([0.5, 0.5, 0], stay(0.9), [0, 1])
    with pytest.raises(dx.InputError, match="y at step 1 is infinite"):
        dx.log_likelihood(normal([0.5, 0.5], stay(0.9), [0, 1]), [0, np.inf, 0])

    @jax.jit
    def traced(matrix):
        model, y = normal([0.5, 0.5], matrix, [0, 1]), jnp.zeros(3)
        drawn = dx.sample_posterior(model, y, key=jax.random.key(0))
        return (
            dx.log_likelihood(model, y),
            jnp.vstack([dx.viterbi(model, y), drawn]),
            dx.pair_posteriors(model, y),
        )

    value, path, pairs = traced(jnp.array([[0.5, 0.5], [0.4, 0.5]]))
    assert np.isnan(value)
    assert np.all(path == -1)
    assert np.isnan(pairs).all()


@pytest.mark.parametrize(
    ("matrix", "expected"),
    [
        ([[1 - 1e-13, 1e-13], [3e-13, 1 - 3e-13]], [0.75, 0.25]),
        ([[1, 1e-20], [0.5, 0.5]], [1, 2e-20]),
        ([[0, 1], [1, 0]], [0.5, 0.5]),
        ([[0.5, 0.5], [0, 1]], [0, 1]),
    ],
)
def test_stationary_start(matrix, expected):
    probs = dx.filter(normal(dx.stationary(), matrix, [0, 1]), [np.nan] * 3).probs
    np.testing.assert_allclose(probs, [expected] * 3, rtol=1e-12)


def test_stationary_probabilities_and_their_slopes_where_groups_hardly_meet(x64):
    def of(rare):
        rows = [[0, 1, 0, 0, 0], [0, 0.5, 0.5, 0, 0], [0, 0.5, 0.5, rare, 0]]
        return stationary_probs(jnp.array([*rows, [0, 0, 3e-20, 0.5, 0.5], [0, 0, 0, 0.5, 0.5]]))

    probs, slopes = jax.jit(lambda rare: jax.jvp(of, (rare,), (rare,)))(1e-20)
    np.testing.assert_allclose(probs, np.array([0, 3, 3, 1, 1]) / 8, rtol=1e-14)
    np.testing.assert_allclose(slopes, np.array([0, -3, -3, 3, 3]) / 32, rtol=1e-14)


def test_a_chain_with_many_stationary_distributions_is_refused():
    with pytest.raises(dx.InputError, match="many stationary"):
        normal(dx.stationary(), np.eye(2), [0, 1])
