"""The verb: its options, its warnings, and what it refuses."""

import os
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import dynax as dx

KEY = jax.random.key(0)
Y = np.array([1.0, 2, np.nan, 3, 1, 2])
GIBBS = dx.ParticleGibbs(5)


def level(unit=1.0, start=0.0, Q=1.0):
    prior = dx.Normal(0.0, 10 * unit)
    m0 = dx.free(start * unit, prior=prior)
    return dx.LinearGaussian(F=1.0, H=1.0, Q=Q * unit**2, R=unit**2, m0=m0, P0=unit**2)


def exact_level():
    """The posterior mean and standard deviation of `m0`."""
    t = np.flatnonzero(~np.isnan(Y))
    weights = np.linalg.solve(1 + np.minimum.outer(t, t) + np.eye(len(t)), np.ones(len(t)))
    precision = weights.sum() + 1 / 100
    return weights @ Y[t] / precision, precision**-0.5


@pytest.mark.parametrize(("unit", "start"), [(1e-12, 0), (1e12, 0), (1, 1e-9), (1, 500)])
def test_warm_up_finds_the_posterior_in_any_units_from_any_start(unit, start):
    chains, (mean, std) = dx.mcmc(level(unit, start), unit * Y, key=KEY), exact_level()
    assert chains.ess["m0"] > 1000
    assert abs(chains.params["m0"].mean() / unit - mean) < 4.5 * std / np.sqrt(chains.ess["m0"])
    assert "mixed" not in chains.summary()


def test_units_change_nothing_else():
    plain, scaled = (dx.mcmc(level(unit, 1.0), unit * Y, key=KEY) for unit in (1.0, 1e5))
    np.testing.assert_allclose(scaled.params["m0"] / 1e5, plain.params["m0"], atol=1e-6)


def test_warm_up_learns_a_narrow_ridge():
    m0 = dx.free([0.0, 0.0], prior=dx.Normal(0.0, 100.0))
    model = dx.LinearGaussian(F=np.eye(2), H=[[1.0, 1.0]], Q=1.0, R=1.0, m0=m0, P0=1.0)
    chains = dx.mcmc(model, Y, key=KEY)
    assert chains.ess["m0"].min() > 500
    assert np.std(chains.params["m0"] @ [1, -1]) == pytest.approx(100 * np.sqrt(2), rel=0.12)


def test_the_key_decides_the_draws_and_thinning_picks_from_them():
    whole = dx.mcmc(level(), Y, key=KEY, num_samples=1407)
    thinned = dx.mcmc(level(), Y, key=KEY, num_samples=201, thin=7)
    other = dx.mcmc(level(), Y, key=jax.random.key(1), num_samples=1407)
    assert np.array_equal(thinned.params["m0"], whole.params["m0"][:, 6::7])
    assert len(np.unique([whole.params["m0"][:, -1], other.params["m0"][:, -1]])) == 8
    assert whole.paths is None


def test_pandas_gives_the_same_and_nothing_compiles_again(caplog):
    expected = dx.mcmc(level(), Y, key=KEY)
    series = pd.Series(Y, pd.date_range("2020", periods=len(Y)), dtype="Float64")
    with jax.log_compiles():
        found = dx.mcmc(level(), series, key=KEY, num_samples=1100)
    assert np.array_equal(found.params["m0"], expected.params["m0"][:, :1100])
    assert "Compiling" not in caplog.text


def test_progress_is_shown_on_request(capsys):
    dx.mcmc(level(), Y, key=KEY)
    assert not capsys.readouterr().err
    dx.mcmc(level(), Y, key=KEY, progress=True)
    assert "Sampling" in capsys.readouterr().err


def test_short_chains_are_called_unmixed():
    with pytest.warns(dx.MixingWarning, match="have not mixed.*for m0"):
        chains = dx.mcmc(level(start=500.0), Y, key=KEY, warmup=1, num_samples=30)
    assert not chains.mixed
    assert "have not mixed" in repr(chains)


class Window:
    """Uniform within 1 of the state, and NaN throughout if `broken`."""

    def __init__(self, x, broken):
        self.x, self.broken = x, broken

    def log_prob(self, y):
        return jnp.where(self.broken, jnp.nan, jnp.where(abs(y - self.x) < 1, 0, -jnp.inf))


class Fragile(dx.StateSpaceModel):
    mean: float
    scale: float

    def initial(self):
        return dx.Normal(self.mean, self.scale)

    def transition(self, x, u):
        return self.initial()

    def emission(self, x, u):
        return Window(x, self.mean > 0.5)


def fragile(y, start=0.0, scale=1e-9, **options):
    model = Fragile(dx.interval(start, -5, 5), scale)
    return dx.mcmc(model, y, key=KEY, inference=dx.ParticleFilter(3), **options)


def test_likelihoods_of_zero_and_nan_are_rejected():
    chains = fragile(np.zeros(6))
    draws = chains.params["mean"]
    assert np.isfinite(chains.log_likelihood).all()
    assert -1 < draws.min() < -0.95
    assert 0.45 < draws.max() <= 0.5
    assert abs(draws.mean() + 0.25) < 4.5 * draws.std() / np.sqrt(chains.ess["mean"])
    assert "was NaN for" in chains.summary()


@pytest.mark.filterwarnings("ignore::dynax.learning.mcmc.result.MixingWarning")
def test_a_noisy_likelihood_is_named():
    assert "too noisy" in fragile(np.zeros(6), scale=2.0, num_samples=100).summary()


@pytest.mark.filterwarnings("ignore::dynax.inference.failures.CollapseWarning")
def test_a_start_with_no_likelihood_is_explained():
    with pytest.raises(dx.InputError, match="likelihood is zero at the model's values"):
        fragile(np.zeros(6), start=-3.0)
    with pytest.raises(dx.InputError, match="y at step 1 is infinite"):
        fragile(np.array([0, np.inf, 0, 0, 0, 0]))


def test_a_start_that_the_prior_rules_out_is_explained():
    with pytest.raises(dx.InputError, match="m0 starts at a value"):
        dx.mcmc(level(start=1e200), Y, key=KEY)


def test_gibbs_says_when_paths_stick_and_refuses_those_without_density():
    with pytest.warns(dx.MixingWarning, match="paths have not mixed"):
        dx.mcmc(level(), 30 * Y, key=KEY, method=GIBBS, warmup=200, num_samples=300)
    with pytest.raises(dx.InputError, match="no noise"):
        dx.mcmc(level(Q=0.0), Y, key=KEY, method=GIBBS)


class Absorbed(dx.StateSpaceModel):
    scale: float

    def initial(self):
        return dx.Normal(3.0, 1.0)

    def transition(self, x, u):
        return dx.Normal(x, jnp.where(x < 1, 0, self.scale))

    def emission(self, x, u):
        return dx.Normal(x, 2.0)


def test_gibbs_refuses_a_transition_that_only_sometimes_has_a_density():
    with pytest.raises(dx.InferenceError, match="no density"):
        dx.mcmc(Absorbed(dx.interval(1.0, 0, 2)), Y, key=KEY, method=GIBBS)


class OnlyDrawn(Absorbed):
    def transition(self, x, u):
        return type("Simulator", (), {"sample": dx.Normal(x, self.scale).sample})()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (dx.stochastic_volatility(), {}, "No prior is given for mu, sigma,"),
        (dx.unwrap(level()), {}, "nothing to learn"),
        (Absorbed(dx.interval(1.0, 0, 2)), {}, "No method is exact"),
        (OnlyDrawn(dx.interval(1.0, 0, 2)), {"method": GIBBS}, "log_prob of transition"),
        (level(), {"method": dx.ParticleFilter(5)}, "filter goes in inference="),
        (level(), {"method": GIBBS, "inference": dx.Kalman()}, "either method= or inference="),
        (level(), {"chains": 0}, "chains must be"),
        (level(), {"thin": 1.5}, "thin must be"),
        (level(), {"key": 0}, "key must be"),
        (level(), {"mesh": 2}, "mesh must be"),
        ("level", {}, "model must be"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(dx.InputError, match=message):
        dx.mcmc(model, Y, **{"key": KEY} | options)


def test_tracing_and_a_lone_particle_are_refused():
    with pytest.raises(dx.InputError, match="cannot be traced"):
        eqx.filter_jit(dx.mcmc)(level(), Y, key=KEY)
    with pytest.raises(dx.InputError, match="at least 2"):
        dx.ParticleGibbs(1)


def on_two_devices():
    mesh = jax.make_mesh((2,), ("chains",))
    options = {"inference": dx.ParticleFilter(20), "warmup": 100, "num_samples": 400, "paths": True}
    spread, together = (
        dx.mcmc(level(), Y, key=KEY, chains=3, mesh=own, **options) for own in (mesh, None)
    )
    np.testing.assert_allclose(spread.params["m0"], together.params["m0"], atol=1e-8)
    np.testing.assert_allclose(spread.paths, together.paths, atol=1e-8)


@pytest.mark.slow
def test_a_mesh_gives_the_same_draws():
    """The number of devices is fixed when JAX starts, so this runs in a new process."""
    code = "from tests.learning.mcmc.test_mcmc import on_two_devices; on_two_devices()"
    flags = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    flags["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # Compiling takes most of the time.
    root = Path(__file__).parents[3]
    subprocess.run([sys.executable, "-c", code], cwd=root, env=os.environ | flags, check=True)
