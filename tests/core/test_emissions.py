"""Every kind of distribution as the emissions of an HMM, against SciPy and enumeration."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as foreign
import pytest
from scipy import stats

import dynax as dx
from dynax.core.masking import masked_log_prob
from dynax.core.per_state import log_probs, of_state
from tests import enumeration

FIRST, MATRIX = np.array([0.6, 0.4]), np.array([[0.8, 0.2], [0.3, 0.7]])
LOW, HIGH, KEY = np.array([0.5, 2.0]), np.array([3.0, 1.5]), jax.random.key(0)
LINE = np.array([0.3, 2.5, np.nan, 1.1, 0.7])[:, None]
COUNTS = np.array([0, 1, np.nan, 1, 0])[:, None]
PAIRS = np.array([[0.3, 1], [2.5, np.nan], [np.nan, np.nan], [np.nan, 0], [0.7, 2]])
LOC, COV = np.c_[LOW, HIGH], np.array([[[2, 0.5], [0.5, 1]], [[1, -0.3], [-0.3, 3]]])


class Laplace(eqx.Module):
    loc: list
    scale: float

    def sample(self, key):
        return self.loc + self.scale * jax.random.laplace(key, jnp.shape(self.loc))

    def log_prob(self, value):
        return jax.scipy.stats.laplace.logpdf(value, self.loc, self.scale)


class Plain:
    """No pytree: it answers for all the states at once."""

    def sample(self, key):
        return LOW + jax.random.normal(key, (2,))

    def log_prob(self, value):
        return jax.scipy.stats.norm.logpdf(value, LOW)


def gaussian(y, cov=COV):
    def one(row, k):
        seen = ~np.isnan(row)
        own = LOC[k, seen], cov[k][np.ix_(seen, seen)]
        return stats.multivariate_normal.logpdf(row[seen], *own) if seen.any() else 0

    return np.array([[one(row, k) for k in range(2)] for row in y])


def mixed(y):
    return np.log(np.sum(MATRIX * stats.norm.pdf(y[..., None], LOC), -1))


def two_columns(first, second):
    return lambda y: np.nansum([first(y[:, :1]), second(y[:, 1:])], 0)


CASES = {
    "gamma": (lambda: dx.Gamma(HIGH, LOW), LINE, stats.gamma(HIGH, scale=1 / LOW).logpdf),
    "t": (lambda: dx.StudentT(4, LOW, HIGH), LINE, stats.t(4, LOW, HIGH).logpdf),
    "von mises": (lambda: dx.VonMises(LOW, HIGH), LINE, stats.vonmises(HIGH, LOW).logpdf),
    "bernoulli": (lambda: dx.Bernoulli([0, 0.7]), COUNTS, stats.bernoulli([0, 0.7]).logpmf),
    "categorical": (lambda: dx.Categorical(MATRIX), COUNTS, stats.bernoulli([0.2, 0.7]).logpmf),
    "negative binomial": (
        lambda: dx.NegativeBinomial(mean=LOW, concentration=2),
        COUNTS,
        stats.nbinom(2, 2 / (2 + LOW)).logpmf,
    ),
    "gaussian": (lambda: dx.MultivariateNormal(LOC, COV), PAIRS, gaussian),
    "tied": (
        lambda: dx.MultivariateNormal(LOC, COV[:1]),
        PAIRS,
        lambda y: gaussian(y, COV[[0, 0]]),
    ),
    "mixture": (lambda: dx.Mixture(MATRIX, dx.Normal(LOC, 1)), LINE, mixed),
    "product": (
        lambda: dx.Independent(dx.Normal(LOW, 1), dx.Poisson(HIGH)),
        PAIRS,
        two_columns(stats.norm(LOW).logpdf, stats.poisson(HIGH).logpmf),
    ),
    "own": (lambda: Laplace([0.5, 2], 1.5), LINE, stats.laplace(LOW, 1.5).logpdf),
    "plain": (Plain, LINE, stats.norm(LOW).logpdf),
    "numpyro": (lambda: foreign.LogNormal(LOW, 2.0), LINE, stats.lognorm(2, 0, np.exp(LOW)).logpdf),
    "numpyro counts": (
        lambda: foreign.Binomial(3, LOW / 4),
        COUNTS,
        stats.binom(3, LOW / 4).logpmf,
    ),
    "numpyro gaussian": (lambda: foreign.MultivariateNormal(LOC, COV), PAIRS, gaussian),
    "numpyro to_event": (
        lambda: foreign.Normal(LOC, 1.0).to_event(1),
        PAIRS,
        two_columns(stats.norm(LOW).logpdf, stats.norm(HIGH).logpdf),
    ),
    "numpyro inside": (lambda: dx.Mixture(MATRIX, foreign.Normal(LOC, 1.0)), LINE, mixed),
}


def hmm(emissions):
    return dx.HMM(initial_probs=FIRST, transition_matrix=MATRIX, emissions=emissions)


def expected_logs(name):
    _, y, log_density = CASES[name]
    return np.where(np.isnan(y).all(1, keepdims=True), 0, log_density(y))


@jax.jit
def over_steps(emissions, y):
    return jax.vmap(lambda row: log_probs(emissions, row, 2))(y)


@pytest.mark.parametrize("name", CASES)
def test_each_state_has_its_own_density_and_draws(name, x64):
    build, y, _ = CASES[name]
    emissions = hmm(build()).emissions
    found = eqx.filter_jit(over_steps.__wrapped__)(emissions, y)
    np.testing.assert_allclose(found, expected_logs(name), rtol=1e-10)
    assert jax.eval_shape(lambda k: of_state(emissions, k).sample(KEY), 1).size == y.shape[1]


@pytest.mark.slow
def test_numpyro_runs_under_the_verbs(x64):
    build, y, _ = CASES["numpyro"]
    model, exact = hmm(build()), enumeration.of_chain(FIRST, MATRIX, expected_logs("numpyro"))
    post = dx.smooth(model, y)
    np.testing.assert_allclose(post.log_likelihood, exact.log_likelihood)
    np.testing.assert_allclose(post.probs, exact.probs)
    states, drawn = dx.simulate(model, 2000, key=KEY)
    for k in range(2):
        assert stats.ttest_1samp(np.log(drawn[states == k, 0]), LOW[k]).pvalue > 1e-4


@pytest.mark.slow
def test_any_number_of_gaps_in_a_long_gaussian_vector(x64):
    rng = np.random.default_rng(0)
    roots, units = rng.normal(size=(2, 7, 9)), 10.0 ** np.arange(-9, 12, 3)
    emissions = dx.MultivariateNormal(
        roots[..., 0] * units, roots @ roots.mT * np.outer(units, units)
    )

    def plain(emissions, y):
        return jnp.stack(
            [
                jax.vmap(lambda row, k=k: masked_log_prob(of_state(emissions, k), row))(y)
                for k in range(2)
            ],
            1,
        )

    def with_slopes(function):
        return jax.jit(jax.value_and_grad(lambda d, y: function(d, y).sum()))

    ours, theirs = with_slopes(over_steps), with_slopes(plain)
    for most in (0, 2, 6):
        gaps = rng.permuted(np.arange(7) < np.array([0, most, most // 2, 7])[:, None], axis=1)
        y = np.where(gaps, np.nan, rng.normal(size=(4, 7)) * units)
        (value, slopes), (expected, wanted) = ours(emissions, y), theirs(emissions, y)
        np.testing.assert_allclose(value, expected, rtol=1e-11)
        np.testing.assert_allclose(slopes.loc, wanted.loc, rtol=1e-8)
        np.testing.assert_allclose(slopes.cov, (wanted.cov + wanted.cov.mT) / 2, rtol=1e-8)


def test_an_invalid_parameter_counts_only_where_something_is_seen(x64):
    found = jax.jit(jax.value_and_grad(lambda d, y: over_steps(d, y).sum()))
    value, slopes = found(dx.Normal(LOW, [1, 0]), np.full((5, 1), np.nan))
    assert value == 0 and not np.any(jax.tree.leaves(slopes))
    assert np.isnan(found(dx.Normal(LOW, [1, 0]), LINE)[0])
    for cov in ([[1, 2], [2, 1]], [[1, 0.5], [0, 1]]):
        bad = over_steps(dx.MultivariateNormal(LOC, [COV[0], cov]), PAIRS)
        assert np.isnan(bad[0]).tolist() == [False, True]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: dx.Gamma([1, -2]), r"emissions.concentration \(state 1\) must be"),
        (lambda: dx.Categorical([0.5, 0.5]), r"emissions.probs has shape \(2,\)"),
        (lambda: dx.Mixture([0.5, 0.5], dx.Normal(LOC, 1)), r"emissions.weights has shape \(2,\)"),
        (
            lambda: dx.Poisson([1, 2, 3]),
            r"emissions.rate has shape \(3,\), but must lead with the 2",
        ),
        (lambda: foreign.Poisson(np.ones(3)), r"emissions has shape \(3,\)"),
    ],
)
def test_bad_emissions_are_named(build, message):
    with pytest.raises(dx.InputError, match=message):
        hmm(build())
