"""The samplers against the posterior on a grid, from a likelihood by dense linear algebra."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import dynax as dx
from dynax.learning.mcmc.convergence import Convergence

pytestmark = pytest.mark.slow

KEY, STEPS, SIGMAS = jax.random.key(0), 12, 4.5
RANDOM = np.random.default_rng(0)
INPUTS, NOISES = RANDOM.normal(size=(STEPS, 1)), RANDOM.uniform(0.2, 1, STEPS)
Y = np.cumsum(INPUTS[:, 0]) / 2 + RANDOM.normal(size=STEPS)
Y[[3, 7]] = np.nan
MODEL = dx.LinearGaussian(
    F=dx.interval(0.5, -1, 1),
    Q=dx.positive(1.0, prior=dist.Gamma(2.0, 2.0)),
    B=[[1.0]],
    H=1.0,
    R=dx.per_step(NOISES),
    m0=0.5,
    P0=1.0,
)
F, Q = np.meshgrid(np.linspace(-0.99, 0.99, 100), np.linspace(0.025, 6.975, 140))
SAMPLERS = {
    "exact": {},
    "marginal": {"inference": dx.ParticleFilter(30)},
    "gibbs": {"method": dx.ParticleGibbs(4)},
}


def on_grid(y):
    """The log-likelihood, and the means and variances of the states, at each point of the grid."""
    t, seen = np.arange(len(y)), ~np.isnan(y)
    reach = np.tril(F[..., None, None] ** np.abs(t[:, None] - t))
    mean = reach @ np.r_[0.5, INPUTS[1 : len(y), 0]]
    cov = reach * np.where(t == 0, 1, Q[..., None, None]) @ reach.mT
    of_y = cov[..., seen, :][..., seen] + np.diag(NOISES[t][seen])
    miss, inverse = (y - mean)[..., seen, None], np.linalg.inv(of_y)
    gain = cov[..., seen] @ inverse
    misfit = (miss.mT @ inverse @ miss)[..., 0, 0] + np.linalg.slogdet(of_y)[1]
    variances = np.diagonal(cov - gain @ cov[..., seen, :], axis1=-2, axis2=-1)
    return -misfit / 2, mean + (gain @ miss)[..., 0], variances


def assert_mean(draws, expected):
    error = draws.std() / np.sqrt(Convergence.of(draws).ess)
    assert abs(draws.mean() - expected) < SIGMAS * error


def assert_posterior(chains, series, paths):
    grids = list(map(on_grid, series))
    weights = np.exp(sum(grid[0] for grid in grids)) * stats.gamma(2, scale=0.5).pdf(Q)
    weights /= weights.sum()
    assert chains.mixed
    for name, values in {"F": F, "Q": Q}.items():
        mean = np.sum(weights * values)
        assert_mean(chains.params[name], mean)
        assert_mean((chains.params[name] - mean) ** 2, np.sum(weights * (values - mean) ** 2))
    for (_, means, variances), own in zip(grids, paths, strict=True):
        assert own.shape == (*chains.log_likelihood.shape, means.shape[-1], 1)
        for t in range(means.shape[-1]):
            mean, drawn = np.sum(weights * means[..., t]), own[:, :, t, 0]
            assert_mean(drawn, mean)
            spread = variances[..., t] + (means[..., t] - mean) ** 2
            assert_mean((drawn - mean) ** 2, np.sum(weights * spread))


@functools.cache
def sampled(name):
    options = SAMPLERS[name] | {"num_samples": 6000, "paths": True}
    return dx.mcmc(MODEL, Y, inputs=INPUTS, key=KEY, **options)


@pytest.mark.parametrize("name", SAMPLERS)
def test_parameters_and_states_have_the_exact_posterior(name):
    assert_posterior(sampled(name), [Y], [sampled(name).paths])


@pytest.mark.parametrize("name", ["marginal", "gibbs"])
def test_series_of_two_lengths_share_the_parameters(name):
    series = [Y[:5][::-1], Y]
    many = dx.Sequences(series, [INPUTS[:5], INPUTS])
    chains = dx.mcmc(MODEL, many, key=KEY, num_samples=5000, paths=True, **SAMPLERS[name])
    assert_posterior(chains, series, chains.paths)


def test_a_rejection_keeps_the_estimate_and_the_path():
    chains = sampled("marginal")
    stays = np.diff(chains.params["Q"]) == 0
    assert np.array_equal(np.diff(chains.log_likelihood) == 0, stays)
    assert not np.diff(chains.paths, axis=1)[stays].any()
    np.testing.assert_allclose(chains.acceptance, 1 - stays.mean(axis=1), atol=1e-3)


def test_noise_is_that_of_the_filter():
    chains, method = sampled("marginal"), SAMPLERS["marginal"]["inference"]

    def estimates(chain):
        model, keys = chains.model_at(chain, -1), jax.random.split(KEY, 200)
        run = functools.partial(dx.log_likelihood, model, Y, inputs=INPUTS, method=method)
        return jax.vmap(lambda key: run(key=key))(keys)

    assert sampled("exact").noise == 0
    expected = np.mean([np.std(estimates(chain)) for chain in range(4)])
    assert chains.noise == pytest.approx(expected, rel=0.4)


def test_each_draw_has_its_model():
    chains = sampled("exact")
    found = dx.log_likelihood(chains.model_at(2, 17), Y, inputs=INPUTS)
    assert found == pytest.approx(chains.log_likelihood[2, 17], rel=1e-10)


def test_groups_for_arviz_lead_with_chains_and_draws():
    groups = sampled("gibbs").to_dict()
    assert list(groups["posterior"]) == ["F", "Q", "states"]
    assert list(groups["sample_stats"]) == ["acceptance_rate", "lp"]
    assert {leaf.shape[:2] for leaf in jax.tree.leaves(groups)} == {(4, 6000)}


class Flip:
    """A state with a discrete part, which is 1 with some chance."""

    def __init__(self, chance):
        self.chance = chance

    def sample(self, key):
        return {"on": jax.random.bernoulli(key, self.chance).astype(np.int32)}

    def log_prob(self, x):
        return jnp.log(jnp.where(x["on"] == 1, self.chance, 1 - self.chance))


class Switch(dx.StateSpaceModel):
    stay: float

    def initial(self):
        return Flip(0.5)

    def transition(self, x, u):
        return Flip(jnp.where(x["on"] == 1, self.stay, 1 - self.stay))

    def emission(self, x, u):
        return dx.Normal(2.0 * x["on"], 1.0)


def test_gibbs_with_two_particles_on_a_discrete_pytree_matches_enumeration():
    y, stay = np.array([0.1, -0.4, 2.2, 1.7, 2.5]), np.linspace(0.0025, 0.9975, 200)[:, None]
    paths = np.indices([2] * len(y)).reshape(len(y), -1).T
    flips = np.abs(np.diff(paths)).sum(axis=1)
    weights = stay ** (4 - flips) * (1 - stay) ** flips * stats.norm.pdf(y, 2 * paths).prod(axis=1)
    weights /= weights.sum()
    model, method = Switch(dx.interval(0.5, 0, 1)), dx.ParticleGibbs(2)
    with jax.enable_x64(False):
        options = {"method": method, "num_samples": 5000, "paths": True}
        chains = dx.mcmc(model, jnp.asarray(y), key=KEY, **options)
    assert isinstance(chains.params["stay"], jax.Array)
    assert (chains.params["stay"].dtype, chains.paths["on"].dtype) == (np.float32, np.int32)
    assert_mean(np.asarray(chains.params["stay"]), np.sum(weights * stay))
    for t, chance in enumerate(weights.sum(axis=0) @ paths):
        assert_mean(np.asarray(chains.paths["on"][..., t], float), chance)
