"""EM's steps for models with finitely many states."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import dynax as dx
from dynax.core.parameters.moving import moved_to
from dynax.models.discrete.relabelling import permuted
from tests.learning.earthquakes import COUNTS
from tests.learning.hidden import EM, PLAIN, normal, path, sticky, wrapped

COLLAPSING = np.array([5, 5, 5, 5, 5, 5, -1, 0.3, 1.2, -0.7])


def test_iterations_are_the_published_ones():
    model = wrapped(dx.Poisson(dx.positive([10.0, 20, 30])), sticky(3))
    fit = dx.fit(model, COUNTS, method=EM)
    assert_allclose(-fit.history[:3], [342.90781, 332.12143, 330.63689], atol=2e-5, rtol=0)
    assert fit.converged and fit.log_likelihood == pytest.approx(-328.52748, abs=1e-4)


@pytest.mark.parametrize("method", [EM, None])
def test_a_collapsing_variance_is_finite_and_reported(method):
    fit = dx.fit(wrapped(normal([5, 0], [1, 1]), sticky(2)), COLLAPSING, method=method)
    assert fit.status == "collapsed" and "collapsed onto" in fit.summary()
    assert np.isfinite(fit.log_likelihood) and np.isfinite(dx.log_likelihood(fit.model, COLLAPSING))
    assert all(np.isfinite(value).all() for value in fit.params.values())


@pytest.mark.slow
def test_a_bound_stops_a_collapse():
    emissions = dx.Normal(dx.free([5.0, 0.0]), dx.interval([1.0, 1.0], 0.1, 10))
    fit = dx.fit(wrapped(emissions, sticky(2)), COLLAPSING, method=EM, max_iterations=8)
    assert_allclose(fit.params["emissions.scale"], [0.1, COLLAPSING[6:].std()], rtol=1e-6)


@pytest.mark.slow
def test_a_bound_of_zero_does_not_stop_a_collapse():
    emissions = dx.Normal(dx.free([5.0, 0.0]), dx.interval([1.0, 1.0], 0, 10))
    assert dx.fit(wrapped(emissions, sticky(2)), COLLAPSING, method=EM).status == "collapsed"


@pytest.mark.parametrize(("target", "reached"), [(1e-3, 1e-3), (-1.0, 0.0), (2e30, 1e30)])
def test_a_step_goes_all_the_way_however_wide_the_bounds(target, reached):
    moved = moved_to(dx.interval(1.0, 0, 1e30), np.float64(target))
    assert np.isfinite(moved.raw) and moved.value == pytest.approx(reached, rel=1e-12, abs=1e-20)


def test_renumbering_keeps_the_smallest_probabilities():
    probs, order = np.array([0.5, 0.5, 1e-90]), np.array([2, 0, 1])
    assert_allclose(permuted(dx.simplex(probs), order).value, probs[order], rtol=1e-12)


def test_an_unused_state_keeps_its_parameters():
    model = wrapped(dx.Normal(dx.free([0.0, 1, 1000]), np.ones(3)), sticky(3))
    fit = dx.fit(model, [0, 1, 0, 1, 0, 1], method=EM, max_iterations=8)
    matrix = fit.params["transition_matrix"]
    assert fit.params["emissions.loc"][2] == 1000
    assert_allclose(matrix[2], sticky(3)[2])
    assert_allclose(matrix.sum(axis=1), 1)


def test_zeros_and_fixed_entries_survive():
    matrix = [[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]]
    loc = dx.free([0.0, 5, 10], fixed=[False, True, False])
    fit = dx.fit(
        wrapped(dx.Normal(loc, 1.0), matrix, [1, 0, 0]), [0, 10, 10], method=EM, max_iterations=8
    )
    assert fit.history[0] == pytest.approx(-16.643106) and fit.log_likelihood > fit.history[0]
    assert_array_equal(fit.params["transition_matrix"][np.equal(matrix, 0)], 0)
    assert_array_equal(fit.params["initial_probs"], [1, 0, 0])
    assert fit.params["emissions.loc"][1] == 5


def known_states(random, steps=80):
    """States that a first column gives away, so that one iteration reaches the maximum."""
    states = path(sticky(2), steps, random)
    return states, dx.Normal(np.array([0.0, 100.0]), 1.0), 100.0 * states


@pytest.mark.slow
def test_one_iteration_gives_the_textbook_estimates_despite_gaps():
    random = np.random.default_rng(0)
    states, telltale, first = known_states(random)
    draws = [random.normal(1e6 + states), random.poisson(3 + states), random.random(80) < 0.3]
    y = np.column_stack([first, *draws, random.integers(3, size=80), random.normal(size=(80, 2))])
    y[:, 1:5][random.random((80, 4)) < 0.2] = np.nan
    y[::7, 5:] = np.nan
    parts = (
        normal([0, 0], 1e7),
        dx.Poisson(dx.positive([1.0, 1.0])),
        dx.Bernoulli(dx.interval([0.5, 0.5], 0, 1)),
        dx.Categorical(dx.simplex(np.full((2, 3), 1 / 3))),
        dx.MultivariateNormal(dx.free(np.zeros((2, 2))), dx.covariance(np.eye(2)[None])),
    )
    model = wrapped(dx.Independent(telltale, *parts[:-1]), sticky(2))
    found = dx.unwrap(dx.fit(model, y[:, :5], method=EM, max_iterations=1).model)
    means = np.array([np.nanmean(y[states == k], axis=0) for k in (0, 1)])
    _, gauss, poisson, bernoulli, categorical = found.emissions.parts
    assert_allclose(gauss.loc, means[:, 1], rtol=1e-14)
    assert_allclose(gauss.scale, np.nanstd(y[:, 1] - means[states, 1]), rtol=1e-9)
    assert_allclose(np.stack([poisson.rate, bernoulli.probs], axis=1), means[:, 2:4])
    counts = np.array([[np.sum(y[states == k, 4] == v) for v in range(3)] for k in (0, 1)])
    assert_allclose(categorical.probs, counts / counts.sum(axis=1, keepdims=True))
    moves = np.histogram2d(states[:-1], states[1:], 2)[0]
    assert_allclose(found.transition_matrix, moves / moves.sum(axis=1, keepdims=True))

    model = wrapped(dx.Independent(telltale, parts[-1]), sticky(2))
    fit = dx.fit(model, y[:, [0, 5, 6]], method=EM, max_iterations=1)
    left = (y[:, 5:] - means[states, 5:])[~np.isnan(y[:, 5])]
    assert_allclose(fit.params["emissions.parts.1.loc"], means[:, 5:])
    assert_allclose(fit.params["emissions.parts.1.cov"][0], np.cov(left.T, ddof=0))


def assert_climbs_to_a_maximum(model, y, iterations=400, **options):
    """Plain iterations rise, with no help from the probes, to where L-BFGS finds no more."""
    fit = dx.fit(model, y, method=PLAIN, max_iterations=iterations, **options)
    assert fit.converged and (np.diff(fit.history[:6]) > 0).all()
    assert dx.fit(fit.model, y, **options).log_likelihood < fit.log_likelihood + 1e-5
    return fit


@pytest.mark.slow
def test_vectors_with_missing_components_in_many_series():
    random = np.random.default_rng(1)
    y = random.normal(size=(150, 3)) @ [[1, 0.6, 0], [0, 1, -0.7], [0, 0, 1]]
    y += 2.0 * path(sticky(2), 150, random)[:, None]
    y[random.random(y.shape) < 0.25] = np.nan
    loc, cov = dx.free([[0.0, 0, 0], [1, 1, 1]]), dx.covariance(np.stack([np.eye(3)] * 2))
    model = wrapped(dx.MultivariateNormal(loc, cov), sticky(2))
    assert_climbs_to_a_maximum(model, dx.Sequences([y[:40], y[40:90], y[90:]]))


@pytest.mark.slow
def test_families_with_no_closed_form_match_scipy_in_any_units():
    random = np.random.default_rng(2)
    states, telltale, first = known_states(random, 300)
    draws = random.gamma(2 + states), random.standard_t(3, 300), random.vonmises(states, 2)
    y = np.column_stack([first, 1e-6 * draws[0], 1e6 * draws[1], draws[2]])
    ones = np.ones(2)
    emissions = dx.Independent(
        telltale,
        dx.Gamma(dx.positive(ones), dx.positive(1e5 * ones)),
        dx.StudentT(dx.positive(10 * ones), dx.free(0 * ones), dx.positive(1e7 * ones)),
        dx.VonMises(dx.free(0 * ones), dx.positive(ones)),
    )
    fit = dx.fit(wrapped(emissions, sticky(2)), y, method=PLAIN, max_iterations=15)
    _, gamma, student, circular = dx.unwrap(fit.model).emissions.parts
    own = [x[states == 1] for x in draws]
    shape, _, scale = stats.gamma.fit(own[0], floc=0)
    assert_allclose([gamma.concentration[1], 1e6 / gamma.rate[1]], [shape, scale], rtol=1e-6)
    found = student.df[1], student.loc[1] / 1e6, student.scale[1] / 1e6
    assert_allclose(found, stats.t.fit(own[1]), atol=1e-3)
    found = circular.concentration[1], circular.loc[1]
    assert_allclose(found, stats.vonmises.fit(own[2], fscale=1)[:2], rtol=1e-6)


class Logistic(eqx.Module):
    centre: jax.Array

    def sample(self, key):
        return self.centre + jax.random.logistic(key, jnp.shape(self.centre))

    def log_prob(self, value):
        return jax.scipy.stats.logistic.logpdf(value - self.centre)


@pytest.mark.slow
def test_a_users_distribution_with_a_prior():
    random = np.random.default_rng(3)
    states = path(sticky(2), 60, random)
    y = 100 * states + random.logistic(size=60)
    emissions = Logistic(dx.free([3.0, 90.0], prior=dx.Normal(50.0, 10.0)))
    fit = dx.fit(wrapped(emissions, sticky(2)), y, method=PLAIN, max_iterations=12)
    best = optimize.brentq(
        lambda c: np.tanh((y[states == 0] - c) / 2).sum() - (c - 50) / 100, -5, 5
    )
    assert fit.params["emissions.centre"][0] == pytest.approx(best, abs=1e-7)


@pytest.mark.slow
def test_a_parametric_model_with_covariates_and_shared_parameters():
    def build(slope, gap):
        def matrix(u):
            stay = jax.nn.sigmoid(1 + slope * u)
            return jnp.array([[stay, 1 - stay], [1 - stay, stay]])

        emissions = dx.Normal(jnp.stack([-gap, gap]), 1.0)
        return dx.HMM(initial_probs=[0.5, 0.5], transition_matrix=matrix, emissions=emissions)

    u = np.random.default_rng(4).normal(size=200)
    _, y = dx.simulate(build(1.0, 1.5), steps=200, inputs=u, key=jax.random.key(0))
    model = dx.parametric(build, slope=dx.free(-1.0), gap=dx.positive(0.5))
    assert_climbs_to_a_maximum(model, np.asarray(y, float), inputs=u)


@pytest.mark.slow
def test_a_large_alphabet_converges_without_a_probe_for_each_symbol():
    random = np.random.default_rng(5)
    states = path(sticky(2, 0.95), 3000, random)
    y = 100 * states + random.integers(100, size=3000)
    fit = dx.fit(dx.hmm(2, dx.Categorical), y, method=EM, restarts=2, key=jax.random.key(0))
    assert fit.converged
    assert_allclose(fit.params["emissions.probs"][:, :100].sum(axis=1), [1, 0], atol=0.01)


def test_another_e_step_is_refused():
    model = wrapped(normal([5, 0], [1, 1]), sticky(2))
    with pytest.raises(dx.InputError, match="ForwardBackward"):
        dx.fit(model, COLLAPSING, method=EM, inference=dx.EKF())


@pytest.mark.slow
def test_a_collapse_ends_the_search_long_before_its_limit():
    fit = dx.fit(dx.hmm(5), [1.0, 2, 3], restarts=0)
    assert fit.status == "collapsed" and len(fit.history) < 300


@pytest.mark.slow
def test_a_fit_names_the_series_and_step_that_are_impossible():
    model = wrapped(dx.Categorical(probs=[[0.5, 0.5, 0], [0.2, 0.8, 0]]), sticky(2))
    with pytest.raises(dx.InferenceError, match="Series 1: y is impossible at step 1"):
        dx.fit(model, dx.Sequences([[0, 1, 0], [0, 2, 1]]))
