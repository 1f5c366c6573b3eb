"""Steered draws, reweighted by `log p - log q`, must have the model's own distribution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro import distributions as nd

import dynax as dx
from dynax.learning.amortised.moves import as_move, draw_gaussian, steer
from dynax.learning.amortised.network import Advice
from tests.oracles import random_covariance

DRAW = jax.jit(draw_gaussian)


@given(st.integers(0, 999), st.sampled_from([3, 8]))
def test_a_draw_has_the_mean_and_density_of_its_precision(seed, size):
    rng = np.random.default_rng(seed)
    precision, (pull, normals) = random_covariance(rng, size), rng.normal(size=(2, size))
    with jax.enable_x64(True):
        draw, log_root = map(np.asarray, DRAW(precision, pull, normals))
    departure = draw - np.linalg.solve(precision, pull)
    assert departure @ precision @ departure == pytest.approx(normals @ normals)
    assert 2 * log_root == pytest.approx(np.linalg.slogdet(precision)[1])


@pytest.mark.parametrize(
    ("make", "mean"),
    [
        (lambda: dx.MultivariateNormal(np.array([1.0, 2]), np.array([[4.0, 2], [2, 1]])), [1, 2]),
        (lambda: nd.LogNormal(np.array([0.0, 1]), 0.5).to_event(1), np.exp([0.125, 1.125])),
        pytest.param(lambda: dx.Gamma(np.array([3.0, 8]), 2.0), [1.5, 4], marks=pytest.mark.slow),
        pytest.param(
            lambda: nd.Dirichlet(np.array([2.0, 3, 5])), [0.2, 0.3, 0.5], marks=pytest.mark.slow
        ),
    ],
    ids=["singular", "log-normal", "gamma", "simplex"],
)
def test_reweighted_draws_have_the_mass_and_mean_of_the_model(make, mean, x64):
    rng, n, count = np.random.default_rng(0), len(mean), 80_000
    advice = Advice(0.1 * rng.normal(size=(n, n)), rng.normal(size=n), np.full(n, 0.3))

    @jax.jit
    def draws(normals):
        move = as_move(make(), np.float64)
        return jax.vmap(lambda own: steer(move, advice, own))(normals)

    states, log_ratios = map(np.asarray, draws(rng.normal(size=(count, n))))
    terms = np.exp(log_ratios)[:, None] * np.column_stack([np.ones(count), states])
    errors = terms.std(axis=0) / np.sqrt(count)
    assert (errors < 0.01 * terms.mean(axis=0)).all()
    assert (np.abs(terms.mean(axis=0) - [1, *mean]) < 4 * errors).all()


class Tailed:
    """It draws by rejection, and states no moments."""

    def __init__(self, loc, df=4.0):
        self.loc, self.df = loc, jnp.exp(jnp.log(df))

    def sample(self, key):
        return self.loc + jax.random.t(key, self.df)

    def log_prob(self, value):
        return jax.scipy.stats.t.logpdf(value, self.df, self.loc)


def test_a_sampler_that_would_bias_the_gradient_is_refused():
    def centre(df):
        return as_move(Tailed(0.0, df), np.float32).centre[0]

    with pytest.raises(dx.InputError, match="needs a `mean` and a `variance`"):
        jax.eval_shape(jax.grad(centre), 4.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda x: dx.Gamma(jnp.exp(x), 2.0),
        lambda x: dx.StudentT(2 + jnp.exp(x), x, 2.0),
        lambda x: dx.Mixture(jax.nn.softmax(jnp.array([x, 0])), dx.Normal([0.0, 3.0], [1.0, 1.0])),
        lambda x: nd.Gamma(jnp.exp(x), 2.0),
        lambda x: nd.InverseGamma(jnp.exp(x), 2.0),
        lambda x: nd.Beta(jnp.exp(x), 2.0),
        lambda x: nd.TruncatedCauchy(x, 1.0, low=0.0),
        Tailed,
    ],
    ids=["gamma", "student", "mixture", "their gamma", "inverse", "beta", "cut", "own"],
)
def test_the_gradient_sees_all_of_the_change_in_a_draw(make, x64):
    """The slopes must add up to the difference, which they do not across a jump."""
    advice, grid = Advice(np.ones((1, 1)), np.ones(1), np.ones(1)), np.linspace(-1, 2, 2001)

    def drawn(x):
        state, log_ratio = steer(as_move(make(x), np.float64), advice, jnp.array([0.7]))
        return (jnp.append(state, log_ratio),) * 2

    slopes, values = jax.jit(jax.vmap(jax.jacrev(drawn, has_aux=True)))(grid)
    change = values[-1] - values[0]
    np.testing.assert_allclose(np.trapezoid(slopes, grid, axis=0), change, 1e-4, atol=1e-12)
