"""Series long enough to be cut into stretches, against hmmlearn's pass in logarithms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hmmlearn.hmm import GaussianHMM

import dynax as dx

STEPS = 2503


def sticky(p):
    return p * np.eye(3) + (1 - p) / 3


CHAINS = {
    "forgets at once": (sticky(0.8), [0, 3, 6]),
    "forgets slowly": (sticky(0.98), [0, 1, 2]),
    "hardly forgets": (sticky(1 - 1e-5), [0, 0.05, 0.1]),
    "never forgets": (np.eye(3), [0, 0.05, 0.1]),
    "periodic": (np.roll(np.eye(3), 1, 1), [0, 0.1, 0.2]),
    "left to right": ([[0.999, 0.001, 0], [0, 0.999, 0.001], [0, 0, 1]], [0, 2, 4]),
    "banded and far apart": ([[0.9, 0.1, 0], [0.1, 0.8, 0.1], [0, 0.1, 0.9]], [0, 40, 80]),
}


def problem(name, dtype=np.float64):
    matrix, means = map(np.array, CHAINS[name])
    first = np.array([0.5, 0.3, 0.2])
    model = dx.HMM(initial_probs=first, transition_matrix=matrix, emissions=dx.Normal(means, 1.0))
    # The data jump between any two states, whether or not the model allows that.
    random = np.random.default_rng(1)
    y = means[np.repeat(random.integers(3, size=STEPS), 150)[:STEPS]] + random.normal(size=STEPS)
    peer = GaussianHMM(3)
    peer.startprob_, peer.transmat_, peer.means_ = first, matrix, means[:, None]
    peer.covars_ = np.ones((3, 1))
    return model, y[:, None].astype(dtype), peer


@pytest.mark.parametrize("name", CHAINS)
def test_long_series_agree_with_hmmlearn(name):
    model, y, peer = problem(name)
    post = dx.smooth(model, y)
    assert post.log_likelihood == pytest.approx(peer.score(y), rel=1e-12)
    np.testing.assert_allclose(post.probs, peer.predict_proba(y), atol=1e-8)
    np.testing.assert_array_equal(dx.viterbi(model, y), peer.predict(y))


@pytest.mark.slow
@pytest.mark.parametrize("name", CHAINS)
def test_long_series_in_single_precision(name):
    model, y, peer = problem(name, np.float32)
    post = dx.smooth(model, y)
    assert post.log_likelihood == pytest.approx(peer.score(y.astype(float)), rel=2e-6)
    np.testing.assert_allclose(post.probs, peer.predict_proba(y.astype(float)), atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", CHAINS)
def test_the_parallel_form_and_the_gradient_agree(x64, name):
    model, y = jax.device_put(problem(name)[:2])
    y, parallel = y.at[700:1100].set(jnp.nan), dx.ForwardBackward(parallel=True)
    ours, theirs = (dx.smooth(model, y, method=method) for method in (None, parallel))
    np.testing.assert_allclose(ours.probs, theirs.probs, atol=1e-8)
    slopes, others = (jax.grad(dx.log_likelihood)(model, y, method=m) for m in (None, parallel))
    expected = np.nansum(theirs.probs * (y - model.emissions.loc[None]), 0)
    np.testing.assert_allclose(slopes.emissions.loc, expected, rtol=1e-7, atol=1e-7)
    np.testing.assert_allclose(slopes.initial_probs, others.initial_probs, rtol=1e-7, atol=1e-7)
    np.testing.assert_allclose(slopes.transition_matrix, others.transition_matrix, 1e-7, 1e-7)


@pytest.mark.slow
def test_series_of_unequal_lengths_equal_each_alone():
    model, y, peer = problem("forgets slowly")
    series = [y, y[:2301], y[:5], y[:7], y[:1]]
    many = dx.Sequences(series)
    posts, paths, pairs = (
        verb(model, many) for verb in (dx.smooth, dx.viterbi, dx.pair_posteriors)
    )
    for own, probs, path, table in zip(series, posts.probs, paths, pairs, strict=True):
        np.testing.assert_allclose(probs, peer.predict_proba(own), atol=1e-9)
        np.testing.assert_allclose(table.sum(2), probs[:-1], atol=1e-9)
        np.testing.assert_array_equal(path, peer.predict(own))


@pytest.mark.parametrize("count", [3, pytest.param(14, marks=pytest.mark.slow)])
def test_a_batch_in_lanes_equals_each_series_alone(x64, count):
    model, ys = jax.device_put(wide(count)), np.random.default_rng(0).normal(size=(101, 37))
    peer = GaussianHMM(count)
    peer.startprob_, peer.transmat_ = map(np.array, (model.initial_probs, model.transition_matrix))
    peer.means_, peer.covars_ = np.array(model.emissions.loc)[:, None], np.ones((count, 1))
    joined = ys.reshape(-1, 1), [37] * 101

    def verbs(y):
        slopes = jax.grad(dx.log_likelihood)(model, y)
        return dx.viterbi(model, y), slopes.initial_probs, slopes.transition_matrix

    paths, in_first, in_matrix = jax.jit(jax.vmap(verbs))(ys)
    probs = peer.predict_proba(*joined).reshape(101, 37, count)
    np.testing.assert_array_equal(paths.ravel(), peer.predict(*joined))
    np.testing.assert_allclose(in_first * peer.startprob_[None], probs[:, 0], rtol=1e-9)
    np.testing.assert_allclose((in_matrix * peer.transmat_[None]).sum(1), probs[:, 1:].sum(1))


def wide(count):
    matrix = np.random.default_rng(0).dirichlet(np.ones(count), count)
    emissions = dx.Normal(np.linspace(-2, 2, count), 1.0)
    return dx.HMM(initial_probs=matrix[0], transition_matrix=matrix, emissions=emissions)


def numbers_held(count, steps, method, function=dx.log_likelihood):
    likelihood = jax.jit(lambda model, y: function(model, y, method=method))
    compiled = likelihood.lower(wide(count), jax.ShapeDtypeStruct((steps,), float)).compile()
    return compiled.memory_analysis().temp_size_in_bytes / 8


@pytest.mark.slow
def test_the_likelihood_holds_no_table_of_states_by_steps(x64):
    assert numbers_held(500, 10**6, None) < 500 * 10**6 / 10


@pytest.mark.slow
def test_the_gradient_holds_two_tables_of_states_by_steps(x64):
    assert numbers_held(500, 10**6, None, jax.grad(dx.log_likelihood)) < 2.2 * 500 * 10**6


@pytest.mark.slow
def test_the_parallel_form_holds_a_few_matrices_for_each_step(x64):
    parallel, y = dx.ForwardBackward(parallel=True), np.array([0.3, -1.5, 2.0, 0.1])
    assert numbers_held(64, 8, parallel) < 8 * 8 * 64**2
    ours, theirs = (dx.smooth(wide(13), y, method=method) for method in (None, parallel))
    np.testing.assert_allclose(ours.probs, theirs.probs, rtol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["forgets at once", "forgets slowly", "hardly forgets"])
def test_stretches_that_are_compared_only_now_and_then(name):
    model, y, peer = problem(name)
    y = np.tile(y, (71, 1))
    post = dx.smooth(model, y)
    peer.implementation = "scaling"
    assert post.log_likelihood == pytest.approx(peer.score(y), rel=1e-11)
    np.testing.assert_allclose(post.probs, peer.predict_proba(y), atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [7, STEPS])
def test_many_states_agree_with_the_pass_in_logarithms(x64, steps):
    random = np.random.default_rng(0)
    matrix, means = random.dirichlet(np.ones(67), 67), random.normal(size=67)
    y, first = random.normal(size=steps), matrix[0]
    peer = GaussianHMM(67)
    peer.startprob_, peer.transmat_, peer.means_ = first, matrix, means[:, None]
    peer.covars_ = np.ones((67, 1))
    model = dx.HMM(initial_probs=first, transition_matrix=matrix, emissions=dx.Normal(means, 1.0))
    probs = peer.predict_proba(y[:, None])
    np.testing.assert_allclose(dx.smooth(model, y).probs, probs, atol=1e-10)
    uses = matrix * jax.grad(dx.log_likelihood)(jax.device_put(model), y).transition_matrix
    np.testing.assert_allclose(uses.sum(1), probs[:-1].sum(0), rtol=1e-9)
    np.testing.assert_allclose(uses.sum(0), probs[1:].sum(0), rtol=1e-9)
