import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import dynax as dx
from tests.inference.particle_problems import (
    IN_BED,
    INPUTS,
    KEY,
    SCALAR,
    SCALAR_LOG_LIKELIHOOD,
    SCALAR_Y,
    Epidemic,
    Regimes,
    Y,
    assert_mean_is,
    coupled,
    over_keys,
)

MANY = 20_000
ERROR = 4 / np.sqrt(MANY / 10)
"""Four standard errors of a mean, in standard deviations, if a tenth of the particles count."""


def halfway(model, x, y, u):
    return dx.MultivariateNormal((x + y) / 2, 1.5)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("proposal", "auxiliary", "resampling", "threshold"),
    [
        (None, False, "systematic", 0),
        (None, False, "systematic", 0.5),
        (None, False, "residual", 1),
        (halfway, lambda model, x, y, u: -((y - x) ** 2), "multinomial", 0.5),
        slow("optimal", True, "stratified", 1),
        slow("optimal", False, "residual", 0.5),
        slow(None, True, "systematic", 0.5),
    ],
)
def test_the_likelihood_is_unbiased(proposal, auxiliary, resampling, threshold):
    method = dx.ParticleFilter(
        20, proposal=proposal, auxiliary=auxiliary, resampling=resampling, threshold=threshold
    )
    found = over_keys(
        lambda key: dx.log_likelihood(SCALAR, SCALAR_Y, method=method, key=key), 20_000
    )
    assert_mean_is(np.exp(found - SCALAR_LOG_LIKELIHOOD), 1)


def assert_close(found, exact):
    assert np.abs((found.mean - exact.mean) / exact.std).max() < ERROR
    assert np.abs(found.std / exact.std - 1).max() < ERROR
    for ours, theirs in zip(found.interval(0.9), exact.interval(0.9), strict=True):
        assert np.abs((ours - theirs) / exact.std).max() < 2 * ERROR


@pytest.mark.parametrize(
    ("verb", "options"),
    [
        (dx.filter, {"proposal": "optimal", "auxiliary": True}),
        (dx.smooth, {}),
        slow(dx.smooth, {"smoother": "ancestors"}),
    ],
)
@pytest.mark.slow
def test_posteriors_match_kalman_s(verb, options):
    method = dx.ParticleFilter(MANY, **options)
    found = verb(coupled(), Y, inputs=INPUTS[:8], method=method, key=KEY)
    exact = verb(coupled(), Y, inputs=INPUTS[:8])
    assert_close(found, exact)
    assert abs(found.log_likelihood - exact.log_likelihood) < np.sqrt(len(Y)) * ERROR
    assert found.particles is None


@pytest.mark.slow
def test_forecasts_match_kalman_s():
    found = dx.forecast(coupled(10), Y, 2, inputs=INPUTS, method=dx.ParticleFilter(MANY), key=KEY)
    exact = dx.forecast(coupled(10), Y, 2, inputs=INPUTS)
    assert_close(found, exact)
    assert_close(found.states, exact.states)


@pytest.mark.slow
def test_fixed_lag_on_labelled_series_of_two_lengths_in_float32():
    series = [pd.Series(np.float32(y)) for y in ([1, 2, 3, 1, 0], [1, 2, 3, 5])]
    method = dx.ParticleFilter(MANY, smoother=1, keep_particles=True)
    posts = dx.smooth(SCALAR, dx.Sequences(series), method=method, key=KEY)
    for number, y in enumerate(series):
        steps, post = np.arange(len(y)), posts[number]
        exact = [dx.smooth(SCALAR, y.where(steps <= t + 1).values).mean[t, 0] for t in steps]
        np.testing.assert_allclose(post.mean[0], exact, atol=ERROR)
        np.testing.assert_allclose(
            (post.weights * post.particles[..., 0]).sum(axis=1), post.mean[0], atol=1e-4
        )
        assert posts.ess[number].index.equals(y.index)
        assert posts.quantile(0.5)[number].equals(post.quantile(0.5))
        assert post.cov.dtype == np.float32


def test_paths_of_a_pytree_with_a_discrete_part():
    model, y = Regimes(0.8), np.array([0.3, 2.5, 1.0, -0.5, 2.0])
    paths = dx.sample_posterior(model, y, method=dx.ParticleFilter(MANY), key=KEY, num_samples=MANY)
    assert paths["regime"].dtype == np.int32
    np.testing.assert_allclose(paths["regime"].mean(axis=0), model.exactly(y)[1], atol=ERROR / 2)


@pytest.mark.slow
def test_a_singular_transition_gives_constant_paths():
    model = dx.LinearGaussian(F=1.0, H=1.0, Q=0.0, R=1.0, m0=0.0, P0=1.0)
    method = dx.ParticleFilter(MANY)
    paths = dx.sample_posterior(model, SCALAR_Y, method=method, key=KEY, num_samples=MANY)
    assert np.ptp(paths, axis=1).max() == 0
    np.testing.assert_allclose([paths.mean(), paths.std()], [1.5, 0.5], atol=ERROR / 2)


@pytest.mark.slow
def test_an_epidemic_that_can_only_be_sampled():
    """The exact value is from a recursion over all states. One run's error is about 0.05."""
    post = dx.smooth(Epidemic(1.9, 0.52, 1.0), IN_BED, method=dx.ParticleFilter(MANY), key=KEY)
    assert abs(post.log_likelihood + 59.14875) < 0.2
    assert (np.diff(post.mean[:, 0]) < 0).all()


def test_volatility_against_a_grid_and_step_by_step():
    mu, rho, sigma = -1.0, 0.9, 0.4
    model, y = dx.stochastic_volatility(mu, rho, sigma), np.array([0.5, -2.0, 0.0, np.nan, 1.0])
    grid = np.linspace(-8, 6, 400)
    moves = stats.norm.pdf(grid, mu + rho * (grid[:, None] - mu), sigma) * np.diff(grid)[0]
    mass = stats.norm.pdf(grid, mu, sigma / np.sqrt(1 - rho**2)) * np.diff(grid)[0]
    for value in y:
        mass = mass @ moves * (1 if np.isnan(value) else stats.norm.pdf(value, 0, np.exp(grid / 2)))
    method = dx.ParticleFilter(MANY, key=KEY)
    total, live = dx.log_likelihood(model, y, method=method), dx.Online(model, method=method)
    assert abs(total - np.log(mass.sum())) < ERROR
    for value in y:
        live.step(value)
    assert abs(live.mean[0] - mass @ grid / mass.sum()) < ERROR
    np.testing.assert_allclose(live.log_likelihood, total, rtol=1e-12)


@pytest.mark.slow
def test_angles():
    same = {"f": lambda x, u: x, "h": lambda x, u: x, "state_angles": 0, "observation_angles": 0}
    model = dx.NonlinearGaussian(Q=0.01, R=0.01, m0=3.1, P0=0.01, **same)
    post = dx.filter(model, [-3.1], method=dx.ParticleFilter(MANY, proposal="optimal"), key=KEY)
    assert abs(abs(post.mean[0, 0]) - np.pi) < ERROR * 0.005**0.5
    np.testing.assert_allclose(post.cov, 0.005, rtol=ERROR)


class Compass(dx.StateSpaceModel):
    state_angles = observation_angles = (0,)

    def initial(self):
        return dx.Normal(3.1, 0.1)

    def transition(self, x, u):
        return dx.Normal(x, 0.1)

    emission = transition


@pytest.mark.parametrize(("verb", "proposal"), [(dx.filter, None), slow(dx.smooth, "optimal")])
def test_angles_that_a_model_of_one_s_own_declares(verb, proposal):
    y = np.array([-3.1, 3.1, -3.0])
    post = verb(Compass(), y, method=dx.ParticleFilter(MANY, proposal=proposal), key=KEY)
    line = dx.LinearGaussian(F=1.0, H=1.0, Q=0.01, R=0.01, m0=3.1, P0=0.01)
    exact = verb(line, np.unwrap(np.r_[3.1, y])[1:])
    assert abs(post.log_likelihood - exact.log_likelihood) < ERROR
    assert np.abs(np.exp(1j * post.mean) - np.exp(1j * exact.mean)).max() < ERROR * 0.07
    np.testing.assert_allclose(post.std, exact.std, rtol=ERROR)


class Counts(dx.StateSpaceModel):
    scale: float

    def initial(self):
        return dx.Normal(0.0, self.scale)

    def transition(self, x, u):
        return dx.Normal(x, self.scale)

    def emission(self, x, u):
        return dx.Poisson(jnp.exp(x))


def test_collapse_and_failure_are_reported():
    def run(scale, last):
        return dx.filter(Counts(scale), [1, 2, last], method=dx.ParticleFilter(50), key=KEY)

    with pytest.warns(dx.CollapseWarning, match="step 2: fewer than 2"):
        assert run(0.5, 1000).collapsed.tolist() == [False, False, True]
    with pytest.warns(dx.CollapseWarning, match="step 2: no particle"):
        assert run(0.5, -1).log_likelihood == -np.inf
    with pytest.raises(dx.InferenceError, match="step 0"):
        run(-0.5, 1)
    with pytest.raises(dx.InputError, match=r"0\.15 quantile"):
        run(0.5, 1).interval(0.7)


@pytest.mark.parametrize(
    "options",
    [
        {"proposal": "best"},
        {"auxiliary": 1},
        {"resampling": "even"},
        {"threshold": 50},
        {"smoother": "forward"},
        {"smoother": 0},
        {"quantiles": [95]},
        {"key": 0},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(dx.InputError, match=next(iter(options))):
        dx.ParticleFilter(10, **options)


def test_what_a_model_lacks_is_named():
    def run(verb, y=(1.0,), key=KEY, **options):
        method = dx.ParticleFilter(10, **options)
        jax.eval_shape(lambda: verb(Regimes(0.5), jnp.array(y), method=method, key=key))

    with pytest.raises(dx.InputError, match="key="):
        run(dx.filter, key=None)
    with pytest.raises(dx.InputError, match="y has 2 per step"):
        run(dx.filter, y=[[1.0, 2.0]])
    with pytest.raises(dx.InputError, match="optimal"):
        run(dx.filter, proposal="optimal")
