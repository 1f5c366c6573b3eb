"""Fits from the default starts, in any units."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from statsmodels.tsa.arima.model import ARIMA
from statsmodels.tsa.statespace.dynamic_factor import DynamicFactor

import dynax as dx
from dynax.api.starting import own_starts
from dynax.core.data import Data
from dynax.learning.layout import Layout

EVERYTHING = (
    dx.trend()
    + dx.seasonal(4)
    + dx.cycle()
    + dx.regression("price", variance=None)
    + dx.arima((1, 0, 1), mean=None)
    + dx.constant_velocity(dt="gap")
    + dx.linear_sde(-1.0, H=1.0, dt="gap")
    + dx.noise()
)


def maximum(model, y):
    fit = dx.fit(model, y)
    assert fit.converged
    return fit.log_likelihood


def cycle_on_a_walk(period, seed=0, steps=400):
    real, imaginary, walk, noise = np.random.default_rng(seed).normal(size=(4, steps))
    cycle = lfilter([1], [1, -0.95 * np.exp(2j * np.pi / period)], real + 1j * imaginary).real
    return cycle + 0.2 * walk.cumsum() + noise


@given(st.floats(-30, 30))
def test_guessed_variances_scale_with_the_data(exponent):
    y, unit = cycle_on_a_walk(9, steps=60), 10**exponent
    inputs = {"price": np.cos(np.arange(60)), "gap": np.arange(60) % 3}
    plain, scaled = (EVERYTHING.started_from(c * y, inputs).parts for c in (1, unit))
    for name, part in EVERYTHING.parts.items():
        for field in part.to_guess:
            power = {"mean": 1, "period": 0, "damping": 0}.get(field, 2)
            wanted = getattr(plain[name], field).value * unit**power
            assert_allclose(getattr(scaled[name], field).value, wanted, rtol=1e-9)


@pytest.mark.parametrize(
    "y", [[3.0], [3.0] * 9, [0.0] * 9, [np.nan] * 9, [1.0, np.inf, 2.0, 0.0], [1e200, 0, 3e200, 1]]
)
def test_guesses_are_finite_on_any_series(y):
    inputs = dict.fromkeys(["price", "gap"], np.zeros(len(y)))
    models = EVERYTHING.started_from(y, inputs), dx.dynamic_factors(2, 2).started_from(np.c_[y, y])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(models))


@pytest.mark.parametrize(("model", "sensors"), [(EVERYTHING, 1), (dx.dynamic_factors(3, 2), 3)])
def test_a_batch_starts_where_each_of_its_series_would(model, sensors):
    rng, lengths = np.random.default_rng(0), np.array([40, 25])
    y, inputs = rng.normal(size=(2, 40, sensors)), {"price": rng.normal(size=(2, 40))}
    inputs["gap"] = rng.uniform(size=(2, 40))
    found = own_starts(model, Data(y, inputs, lengths))
    for row, length in enumerate(lengths):
        own = model.started_from(y[row, :length], {k: u[row, :length] for k, u in inputs.items()})
        assert_allclose(found[row], Layout.of(own).start)


def test_only_starts_that_nobody_gave_are_guessed():
    y = 1e6 * cycle_on_a_walk(9)
    started = (dx.level(dx.positive(1.0)) + dx.noise()).started_from(y)
    assert started.parts["level"].variance.value == 1
    assert started.parts["noise"].variance.value > 1e11
    assert started.started_from(y / 1e6) is started


def test_cycles_are_looked_for_beside_the_seasons_and_each_other():
    y = cycle_on_a_walk(5) + cycle_on_a_walk(30, seed=1) + 9 * np.sin(np.arange(400) * np.pi / 6)
    model = dx.level() + dx.seasonal(12, 1) + dx.cycle(name="a") + dx.cycle(name="b") + dx.noise()
    parts = model.started_from(y).parts
    assert_allclose(sorted(float(parts[name].period) for name in "ab"), [5, 30], rtol=0.25)


@pytest.mark.parametrize("period", [3, 11, 40])
def test_a_cycle_reaches_the_maximum_near_the_truth(period):
    y = cycle_on_a_walk(period)
    truth = dx.cycle(dx.interval(period, 2, 200), damping=dx.interval(0.95, 0, 1))
    default, informed = (maximum(dx.level() + c + dx.noise(), y) for c in (dx.cycle(), truth))
    assert_allclose(default, informed, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_each_of_many_series_gets_its_own_start():
    model = dx.level() + dx.cycle() + dx.noise()
    series = [cycle_on_a_walk(3), 1e9 * cycle_on_a_walk(40)[:390]]
    wanted = [maximum(model, y) for y in series]
    assert_allclose(dx.fit_each(model, series).log_likelihood, wanted, rtol=0, atol=1e-4)
    assert_allclose(maximum(model, dx.Sequences([series[0]] * 2)), 2 * wanted[0], rtol=0, atol=1e-4)


@pytest.mark.slow
def test_arma_finds_a_distant_mean():
    y = lfilter([1, -0.7], [1, -0.97], np.random.default_rng(0).normal(size=200))
    found = maximum(dx.arima((1, 0, 1), mean=None), 1e-8 * (y + 1e5)) + 200 * np.log(1e-8)
    assert_allclose(found, ARIMA(y, order=(1, 0, 1)).fit().llf, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_factors_do_not_mind_each_series_having_its_own_units():
    rng = np.random.default_rng(0)
    factors = np.array([lfilter([1], [1, -ar], rng.normal(size=200)) for ar in (0.8, -0.3)]).T
    y = factors @ rng.normal(size=(2, 6)) + 0.7 * rng.normal(size=(200, 6))
    units = 10.0 ** np.array([3, -4, 0, 6, -2, 1])
    found = maximum(dx.dynamic_factors(6, 2), (y + 100) * units) + 200 * np.log(units).sum()
    # statsmodels has no means to learn, and the samples' are nearly the best.
    peer = DynamicFactor(y - y.mean(axis=0), 2, 1).fit(disp=False, maxiter=500).llf
    assert peer - 1e-3 < found < peer + 0.1
