import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import dynax as dx
from tests.enumeration import of_chain

KEY = jax.random.key(0)
JOINT = np.array(list(itertools.product(range(2), repeat=3)))
HOT = np.eye(2)[JOINT]
Y = np.array([[0.3, -1.0], [np.nan, 0.8], [np.nan, np.nan], [1.5, 0.2]])


def arrays(seed=0, chains=3, states=2, sensors=2):
    random = np.random.default_rng(seed)
    root = random.normal(size=(sensors, sensors))
    return {
        "initial_probs": random.dirichlet(np.ones(states), chains),
        "transition_matrix": random.dirichlet(np.ones(states), (chains, states)),
        "means": random.normal(size=(chains, states, sensors)),
        "cov": root @ root.T / 4 + 0.3 * np.eye(sensors),
    }


def enumerated(given, y=Y):
    means, logs = np.einsum("sck,ckm->sm", HOT, given["means"]), np.zeros((len(y), 8))
    for row, seen, own in zip(y, ~np.isnan(y), logs, strict=True):
        if seen.any():
            noise = stats.multivariate_normal(cov=given["cov"][np.ix_(seen, seen)])
            own[:] = noise.logpdf(row[seen] - means[:, seen])
    names = "initial_probs", "transition_matrix"
    return of_chain(*(functools.reduce(np.kron, given[name]) for name in names), logs)


def test_every_verb_agrees_with_enumeration():
    model, expected = dx.FactorialHMM(**arrays()), enumerated(arrays())
    post = dx.smooth(model, Y)
    np.testing.assert_allclose(post.log_likelihood, expected.log_likelihood, rtol=1e-12)
    np.testing.assert_allclose(post.probs, np.einsum("ts,sck->tck", expected.probs, HOT))
    pairs = np.einsum("tab,aci,bcj->tcij", expected.pairs, HOT, HOT)
    np.testing.assert_allclose(dx.pair_posteriors(model, Y), pairs)
    np.testing.assert_array_equal(dx.viterbi(model, Y), JOINT[expected.best])


def moved(step):
    """Along a line that changes every array, and keeps rows summing to 1."""
    return jax.tree.map(lambda a, b: a + step * (b - a), arrays(), arrays(1))


@pytest.mark.slow
def test_gradient_agrees_with_enumeration(x64):
    found = jax.grad(lambda step: dx.log_likelihood(dx.FactorialHMM(**moved(step)), Y))(0.0)
    above, below = (enumerated(moved(step)).log_likelihood for step in (1e-6, -1e-6))
    np.testing.assert_allclose(found, (above - below) / 2e-6, rtol=1e-6)


@given(st.integers(0, 1000))
def test_bound_is_below_the_likelihood_and_never_falls(seed):
    model = dx.FactorialHMM(**arrays(seed))
    post = dx.smooth(model, Y, method=dx.Variational(annealing=0))
    assert post.converged and post.lower_bound <= dx.smooth(model, Y).log_likelihood
    assert np.diff(post.history).min() >= -1e-12
    np.testing.assert_allclose(post.history[-1], post.lower_bound)
    with pytest.raises(dx.InputError, match="lower_bound"):
        _ = post.log_likelihood


@pytest.mark.slow
def test_bound_is_tight_where_the_chains_are_independent():
    apart = arrays(sensors=3) | {"means": np.eye(3)[:, None] * [[1.0], [-2.0]], "cov": np.eye(3)}
    y = np.column_stack([Y, Y[::-1, 0]])
    post = dx.smooth(dx.FactorialHMM(**apart), y, method=dx.Variational())
    expected = enumerated(apart, y)
    np.testing.assert_allclose(post.lower_bound, expected.log_likelihood)
    np.testing.assert_allclose(post.probs, np.einsum("ts,sck->tck", expected.probs, HOT))


@pytest.mark.slow
def test_gradient_of_the_bound_is_its_slope(x64):
    method = dx.Variational(tolerance=0)

    @jax.jit
    @jax.value_and_grad
    def bound(step):
        return dx.smooth(dx.FactorialHMM(**moved(step)), jnp.asarray(Y), method=method).lower_bound

    np.testing.assert_allclose(bound(0.0)[1], (bound(1e-7)[0] - bound(-1e-7)[0]) / 2e-7, rtol=1e-6)


@pytest.mark.slow
def test_forecasts_and_draws_agree_with_enumeration():
    # With only the first step's first sensor seen, and one chain on it, nothing is approximate.
    given, y = arrays(), np.where(np.arange(8).reshape(4, 2), np.nan, Y)
    given["means"][1:, :, 0] = 0
    model, probs = dx.FactorialHMM(**given), enumerated(given, y).probs
    means, by_chain = np.einsum("sck,ckm->sm", HOT, given["means"]), np.tensordot(probs, HOT, 1)
    cov = given["cov"] + np.cov(means.T, aweights=probs[-1], bias=True)
    for method in (None, dx.Variational()):
        ahead = dx.forecast(model, y[:2], 2, method=method)
        np.testing.assert_allclose(ahead.states.probs, by_chain[2:])
        np.testing.assert_allclose(ahead.mean, probs[2:] @ means)
        np.testing.assert_allclose(ahead.cov[-1], cov)
        drawn = dx.sample_posterior(model, y, key=KEY, num_samples=4000, method=method)
        np.testing.assert_allclose(np.eye(2)[drawn].mean(axis=0), by_chain, atol=2 / 4000**0.5)


@pytest.mark.slow
def test_a_forecast_has_exact_intervals_without_a_component_for_each_joint_state(tmp_path):
    given, gaps = arrays(), np.where(np.arange(4)[:, None] < 2, Y, np.nan)
    dx.save(dx.forecast(dx.FactorialHMM(**given), Y[:2], 2), tmp_path / "ahead")
    ahead, means = dx.load(tmp_path / "ahead"), np.einsum("sck,ckm->sm", HOT, given["means"])
    below = stats.norm.cdf(ahead.quantile(0.9)[:, None], means, np.sqrt(given["cov"].diagonal()))
    np.testing.assert_allclose(np.sum(enumerated(given, gaps).probs[2:, :, None] * below, 1), 0.9)
    assert max(leaf.size for leaf in jax.tree.leaves(ahead)) <= 2 * given["means"].size


def test_units_and_an_offset_change_nothing_else():
    given, units = arrays(), np.array([1e-6, 1e5])
    other = given | {"means": (given["means"] + 1e6) * units}
    other["cov"] = given["cov"] * np.outer(units, units)
    for method in (None, dx.Variational(annealing=0)):
        one = dx.smooth(dx.FactorialHMM(**given), Y, method=method)
        two = dx.smooth(dx.FactorialHMM(**other), (Y + 3e6) * units, method=method)
        np.testing.assert_allclose(one.probs, two.probs, atol=1e-7)


def test_too_many_joint_states_are_refused_but_can_be_simulated():
    given = arrays(chains=30, states=3)
    model = dx.FactorialHMM(**given)
    words = r"30 chains of 3 states make 205,891,132,094,649 .*dx.Variational"
    with pytest.raises(dx.InputError, match=words):
        dx.smooth(model, Y)
    with pytest.raises(dx.InputError, match=words):
        dx.fit(dx.factorial_hmm(30, 3), Y)
    x, y = dx.simulate(model, 4000, key=KEY)
    counts = np.einsum("tci,tcj->cij", np.eye(3)[x[:-1]], np.eye(3)[x[1:]])
    visits = counts.sum(axis=2, keepdims=True)
    assert np.all(np.abs(counts - visits * given["transition_matrix"]) <= 4 * (visits / 4) ** 0.5)
    noise = y - given["means"][np.arange(30), x].sum(axis=1)
    np.testing.assert_allclose(np.cov(noise.T), given["cov"], atol=4 * 0.5 * (2 / 4000) ** 0.5)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"transition_matrix": np.full((2, 2), 0.5)}, r"must have shape \(3, 2, 2\)"),
        ({"initial_probs": [[0.5, 0.5], [0.5, 0.6], [1, 0]]}, "Chain 1: initial_probs"),
        ({"cov": np.ones((2, 2))}, "cov is singular"),
        ({"cov": np.ones(3)}, "cov has shape"),
        ({"means": np.full((3, 2, 2), np.nan)}, "means has a missing"),
        ({"means": dx.per_step(np.ones((4, 3, 2, 2)))}, "does not vary"),
        ({"means": np.ones((3, 2)), "cov": 1.0}, "y has 2 entries per step"),
    ],
)
def test_bad_models_are_refused(changes, words):
    with pytest.raises(dx.InputError, match=words):
        dx.log_likelihood(dx.FactorialHMM(**arrays() | changes), Y)
