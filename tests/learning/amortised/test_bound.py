import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dynax as dx
from tests.oracles import as_model, dense_smoother, over_time, random_problem

KEY, ADAM = jax.random.key(0), optax.adam(1e-2)
OPTIONS = {"inference": dx.Amortised(), "optimizer": ADAM, "key": KEY}
T, ARRAYS = 40, random_problem(3, n=2, m=2, T=1)[0]
MODEL = as_model(ARRAYS)


def simulated(seed):
    """A series of MODEL with a tenth of its entries missing."""
    rng, (F, Q, b, H, R, d, m0, P0) = np.random.default_rng(seed), ARRAYS.values()
    x, y = rng.multivariate_normal(m0, P0), np.empty((T, 2))
    for t in range(T):
        y[t], x = rng.multivariate_normal(H @ x + d, R), rng.multivariate_normal(F @ x + b, Q)
    return np.where(rng.random(y.shape) < 0.1, np.nan, y)


Y = simulated(0)
EXACT, MEAN, COV = dense_smoother(over_time(ARRAYS, T), Y)


@pytest.fixture(scope="module")
def fit():
    return dx.fit(MODEL, Y, **OPTIONS, max_iterations=500)


def test_the_bound_comes_within_a_hundredth_of_the_log_likelihood_from_below(fit):
    assert fit.history[0] < 1.1 * EXACT
    assert 1.01 * EXACT < fit.lower_bound < EXACT


def test_the_posterior_is_near_the_exact_one(fit):
    post = dx.smooth(fit.model, Y, method=fit.inference)
    std = np.sqrt(np.diagonal(COV, axis1=1, axis2=2))
    assert 1.01 * EXACT < post.lower_bound < EXACT
    assert np.sqrt(np.mean(((post.mean - MEAN) / std) ** 2)) < 0.1
    assert np.sqrt(np.mean((post.std / std - 1) ** 2)) < 0.1
    with pytest.raises(dx.InputError, match="lower_bound"):
        _ = post.log_likelihood
    with pytest.raises(dx.InputError, match=r"sizes \(1, 0, 2\).*trained for \(2, 0, 2\)"):
        dx.smooth(fit.model, Y[:, 0], method=fit.inference)


def test_the_bound_never_passes_for_a_log_likelihood(fit):
    text = fit.summary()
    assert fit.is_bound and "lower_bound=" in repr(fit)
    assert "Lower bound" in text and "Log-likelihood" not in text
    for name in ("log_likelihood", "aic", "bic", "stderr"):
        with pytest.raises(dx.InputError, match=r"fit\.lower_bound"):
            getattr(fit, name)


def test_training_goes_on_from_a_fit_and_compiles_nothing(fit, caplog):
    with jax.log_compiles():
        more = dx.fit(fit.model, Y, **OPTIONS | {"inference": fit.inference}, max_iterations=1)
    assert not caplog.records
    assert more.history[0] == pytest.approx(fit.lower_bound, rel=0.02)


def test_a_saved_network_opens_on_its_own(fit, tmp_path):
    dx.save(fit.inference, tmp_path / "network")
    methods = fit.inference, dx.load(tmp_path / "network")
    np.testing.assert_array_equal(*(dx.smooth(MODEL, Y, method=m).mean for m in methods))


def test_infinite_data_is_named(fit):
    with pytest.raises(dx.InputError, match="y at step 3 is infinite"):
        dx.smooth(fit.model, np.where(np.arange(T)[:, None] == 3, np.inf, Y), method=fit.inference)


@pytest.mark.slow
def test_series_of_any_lengths_teach_the_parameters_and_serve_new_data():
    """In minibatches, in JAX's float32, and in units far from 1."""
    unit = 1e-6

    def model(F, Q, R):
        return dx.LinearGaussian(F=F, H=1.0, Q=Q, R=R, m0=0.0, P0=unit**2)

    rng, series = np.random.default_rng(0), []
    for length in rng.integers(20, 33, 72):
        x = [rng.normal()]
        for _ in range(length - 1):
            x.append(0.8 * x[-1] + rng.normal())
        series.append(unit * (x + 0.7 * rng.normal(size=length)))
    start = model(dx.stable(0.3), dx.positive(0.3 * unit**2), dx.positive(2 * unit**2))
    seen = dx.Sequences([jnp.asarray(y, jnp.float32) for y in series[:64]])
    fit, exact = dx.fit(start, seen, **OPTIONS, batch_size=16), dx.fit(start, seen)
    assert fit.lower_bound.dtype == jnp.float32
    assert 0 < exact.log_likelihood - fit.lower_bound < 0.01 * fit.observations
    for name, value in exact.params.items():
        assert abs(fit.params[name] - value) < exact.stderr[name]

    new = dx.Sequences(series[64:])
    truth = dx.smooth(fit.model, new)
    paths = dx.sample_posterior(fit.model, new, method=fit.inference, key=KEY, num_samples=400)
    errors = [(p.mean(0) - t.mean) / t.std for p, t in zip(paths, truth, strict=False)]
    spreads = [p.std(0) / t.std for p, t in zip(paths, truth, strict=False)]
    assert np.sqrt(np.mean(np.concatenate(errors) ** 2)) < 0.15
    assert np.mean(np.concatenate(spreads)) == pytest.approx(1, abs=0.05)


class Counts(dx.StateSpaceModel):
    """A scalar state with heavy tails, seen through counts."""

    def initial(self):
        return dx.Normal(2.0, 0.5)

    def transition(self, x, u):
        return dx.StudentT(df=5.0, loc=2 + 0.8 * (x - 2), scale=0.25)

    def emission(self, x, u):
        return dx.Poisson(jnp.exp(x))


@pytest.mark.slow
def test_a_model_that_is_nowhere_gaussian_is_bounded_closely():
    from scipy import stats

    y = np.array([6, 9, 12, 7, 25, 19, 14, np.nan, 8, 3, 5, 4, 9, 7, 11, 6])
    grid, width = np.linspace(-4, 8, 1201, retstep=True)
    moves = width * stats.t.pdf(grid[None], 5, 2 + 0.8 * (grid[:, None] - 2), 0.25)
    mass = width * stats.norm.pdf(grid, 2, 0.5)
    for count in y:
        mass = (mass if np.isnan(count) else mass * stats.poisson.pmf(count, np.exp(grid))) @ moves
    exact = np.log(mass.sum())
    assert 1.02 * exact < dx.fit(Counts(), y, **OPTIONS).lower_bound < exact
