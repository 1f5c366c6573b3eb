"""Each ready-made model against statsmodels, by writing out its joint Gaussian."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.tsa.statespace.dynamic_factor import DynamicFactor
from statsmodels.tsa.statespace.sarimax import SARIMAX
from statsmodels.tsa.statespace.structural import UnobservedComponents

import dynax as dx
from tests.oracles import dense_posterior, over_time

RNG = np.random.default_rng(0)
Y = RNG.normal(size=30).cumsum()
X = RNG.normal(size=(30, 2))
GAPPY = np.where(np.isin(np.arange(30), [2, 11, 12, 20]), np.nan, Y)


def dense_log_likelihood(model, y):
    """From the model's matrices alone, which compiles no filter."""
    with jax.enable_x64(True):
        system = jax.jit(lambda m: dx.unwrap(m).system(None, np.float64))(model)
    arrays = {name: getattr(system, name) for name in ("F", "Q", "b", "H", "R", "d", "m0", "P0")}
    arrays = {name: np.asarray(x) for name, x in arrays.items() if x is not None}
    m, n = arrays["H"].shape
    arrays = {"b": np.zeros(n), "d": np.zeros(m)} | arrays
    arrays["P0"] = np.diag(arrays["P0"]) if arrays["P0"].ndim == 1 else arrays["P0"]
    problem, y = over_time(arrays, len(y)), y.reshape(len(y), -1)
    return dense_posterior(problem, y, system.diffuse)[0]


@pytest.mark.parametrize(
    ("order", "seasonal_order", "mean"),
    [
        ((0, 0, 0), (0, 0, 0, 0), 0.7),
        ((2, 0, 3), (0, 0, 0, 0), 0.7),
        ((0, 2, 0), (0, 0, 0, 0), 0.0),
        ((2, 1, 0), (0, 0, 0, 0), 0.7),
        ((0, 1, 3), (0, 0, 0, 0), 0.0),
        ((1, 1, 2), (1, 1, 1, 4), 0.7),
        ((1, 0, 0), (0, 1, 2, 3), 0.0),
    ],
)
def test_arima_is_statsmodels(order, seasonal_order, mean):
    counts = {"ar": order[0], "ma": order[2]}
    counts |= {"seasonal_ar": seasonal_order[0], "seasonal_ma": seasonal_order[2]}
    terms = {name: [0.5, -0.3, 0.2][:count] for name, count in counts.items() if count}
    model = dx.arima(order, seasonal_order, variance=1.3, mean=mean, **terms) + dx.noise(0.4)
    intercept = mean * (1 - sum(terms.get("ar", []))) * (1 - sum(terms.get("seasonal_ar", [])))
    options = {"trend": "c", "measurement_error": True, "use_exact_diffuse": True}
    peer = SARIMAX(GAPPY, order=order, seasonal_order=seasonal_order, **options)
    params = np.hstack([intercept, *terms.values(), 0.4, 1.3])
    assert_allclose(dense_log_likelihood(model, GAPPY), peer.loglike(params), rtol=1e-8)


@pytest.mark.parametrize(
    ("model", "options", "params"),
    [
        (dx.level(0.5), {"level": "llevel"}, [0.5]),
        (dx.trend(0, 0.1), {"level": "strend"}, [0.1]),
        (
            dx.trend(0.5, 0.1) + dx.seasonal(4, variance=0.2),
            {"level": "lltrend", "seasonal": 4},
            [0.5, 0.1, 0.2],
        ),
        (
            dx.level(0.5) + dx.seasonal(7, 2, variance=0.2),
            {"level": "llevel", "freq_seasonal": [{"period": 7, "harmonics": 2}]},
            [0.5, 0.2],
        ),
        (
            dx.level(0.5) + dx.cycle(7.5, damping=1, variance=0.2),
            {"level": "llevel", "cycle": True, "stochastic_cycle": True},
            [0.5, 0.2, 2 * np.pi / 7.5],
        ),
    ],
)
def test_structural_models_are_statsmodels(model, options, params):
    peer = UnobservedComponents(GAPPY, use_exact_diffuse=True, **options)
    found = dense_log_likelihood(model + dx.noise(0.4), GAPPY)
    assert_allclose(found, peer.loglike(np.array([0.4, *params])), rtol=1e-8)


def test_a_damped_cycle_has_its_autocovariances():
    lags = np.abs(np.subtract.outer(np.arange(30), np.arange(30)))
    cov = 0.2 / (1 - 0.8**2) * 0.8**lags * np.cos(2 * np.pi * lags / 7.5)
    wanted = -(Y @ np.linalg.solve(cov, Y) + np.linalg.slogdet(2 * np.pi * cov)[1]) / 2
    assert_allclose(dense_log_likelihood(dx.cycle(7.5, damping=0.8, variance=0.2), Y), wanted)


def test_a_damped_smooth_trend_is_an_arima():
    trend, arima = dx.trend(0, 0.3, damping=0.8), dx.arima((1, 1, 0), ar=0.8, variance=0.3)
    assert_allclose(*(dense_log_likelihood(m + dx.noise(0.4), GAPPY) for m in (trend, arima)))


def test_dynamic_factors_are_statsmodels():
    y, loadings = np.c_[GAPPY, X], np.array([[1.0, 0.2], [0.5, -1.0], [0.3, 0.7]])
    first, second, noise = [[0.5, 0.1], [-0.2, 0.3]], [[0.1, 0.0], [0.1, -0.2]], [0.3, 0.6, 0.9]
    ar = np.hstack([first, second])
    given = {"loadings": loadings, "ar": ar, "variance": 1.0, "noise_variance": noise}
    model = dx.dynamic_factors(3, 2, 2, mean=[1, 2, 3], **given)
    peer = DynamicFactor(y - [1, 2, 3], 2, 2)
    wanted = peer.loglike(np.hstack([loadings.ravel(), noise, ar.ravel()]))
    assert_allclose(dense_log_likelihood(model, y), wanted, rtol=1e-8)


class TestRegression:
    def test_constant_coefficients_are_least_squares(self):
        model = dx.regression(2, variance=[0.0, 0.0]) + dx.noise(0.4)
        parts = dx.components(model, dx.filter(model, Y, inputs=X), X)
        best, cov = np.linalg.lstsq(X, Y)[0], 0.4 * np.linalg.inv(X.T @ X)
        assert_allclose([parts[f"regression.{i}"].mean[-1, 0] for i in range(2)], best)
        assert_allclose(parts["regression"].mean[-1], X[-1] @ best)
        assert_allclose(parts["regression"].cov[-1], X[-1] @ cov @ X[-1])
        assert np.isposinf(parts["regression.0"].cov[0]).all()

    def test_drifting_coefficients_are_statsmodels(self):
        model = dx.regression(2, variance=[0.1, 0.2]) + dx.noise(0.4)
        options = {"time_varying_regression": True, "mle_regression": False}
        peer = SARIMAX(Y, X, order=(0, 0, 0), use_exact_diffuse=True, **options)
        wanted = peer.loglike(np.array([0.1, 0.2, 0.4]))
        assert_allclose(dx.filter(model, Y, inputs=X).log_likelihood, wanted)

    def test_coefficients_as_parameters_need_no_state(self):
        model = dx.regression(2, coefficients=dx.free([0.0, 0.0])) + dx.noise()
        fit = dx.fit(model, Y, inputs=X)
        best, (squares,), *_ = np.linalg.lstsq(X, Y)
        assert_allclose(fit.params["regression.coefficients"], best, atol=1e-4)
        assert_allclose(fit.params["noise.variance"], squares / 30, rtol=1e-4)

    def test_a_forecast_reads_the_inputs_ahead_and_keeps_its_dates(self):
        frame = pd.DataFrame(X, pd.period_range("2020-01", periods=30, freq="M"), ["a", "b"])
        model, y = dx.regression(frame.columns) + dx.noise(0.4), pd.Series(Y, frame.index)[:25]
        ahead = dx.forecast(model, y, steps=5, inputs=frame[["b", "a"]].assign(town="Ely"))
        effect = dx.components(model, ahead, frame)["regression"].mean
        assert effect.index.equals(frame.index[25:])
        assert_allclose(effect[0], X[25:] @ np.linalg.lstsq(X[:25], Y[:25])[0])


def test_transforms_reach_through_the_builders_in_float32():
    def log_likelihood(variance):
        return dx.log_likelihood(dx.level(variance) + dx.noise(0.4), jnp.asarray(GAPPY))

    slopes = jax.jit(jax.vmap(jax.grad(log_likelihood)))(jnp.array([0.5, 2.0]))
    peer = UnobservedComponents(GAPPY, "llevel", use_exact_diffuse=True)
    assert slopes.dtype == jnp.float32
    assert_allclose(slopes, [peer.score(np.array([0.4, q]))[1] for q in (0.5, 2.0)], rtol=1e-3)


def test_states_come_in_the_order_of_the_sum():
    model = dx.trend(1, 2, name="z") + dx.noise(4) + dx.level(3, name="a")
    assert_allclose(dx.unwrap(jax.tree.map(np.copy, model)).Q, [1, 2, 3])


def test_components_follow_the_order_of_the_sum_and_not_of_the_alphabet():
    model = dx.trend(1, 2, name="z") + dx.noise(4) + dx.level(3, name="a")
    states = dx.Moments(np.array([[1.0, 2, 3]]), np.diag([4.0, 5, 6])[None])
    found = [(k, x.mean.item(), x.cov.item()) for k, x in dx.components(model, states).items()]
    assert found == [("z", 1, 4), ("z.slope", 2, 5), ("a", 3, 6)]


def test_components_read_a_frames_columns_by_name():
    frame = pd.DataFrame({"b": [10.0], "town": ["Ely"], "a": [1], "unread": [np.nan]})
    model, states = dx.regression(["a", "b"]), dx.Moments(np.array([[2.0, 3]]), np.eye(2)[None])
    assert dx.components(model, states, frame)["regression"].mean.item() == 32
    with pytest.raises(dx.InputError, match=r"lacks the columns \['b'\]"):
        dx.components(model, states, frame[["a"]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dx.level() + dx.level(), "Two parts are called 'level'"),
        (lambda: dx.level() + 1, "Only ready-made"),
        (lambda: dx.level() + dx.constant_velocity(2), "equally many series"),
        (lambda: dx.level().with_start(P0=1) + dx.noise(), "after adding"),
        (lambda: dx.level(name="a b"), "identifier"),
        (lambda: dx.level(-1), "variance"),
        (lambda: dx.trend(damping=1.5), "between 0 and 1"),
        (lambda: dx.seasonal(52.18), "no whole seasons"),
        (lambda: dx.seasonal(12, 7), "no harmonic above 6"),
        (lambda: dx.seasonal(12, [1, 1]), "different"),
        (lambda: dx.cycle(1.5), "at least 2"),
        (lambda: dx.arima((1, 1)), r"\(p, d, q\)"),
        (lambda: dx.arima((0, 1, 1), (0, 1, 1, 0)), "period of at least 2"),
        (lambda: dx.arima((1, 0, 0), ar=1.0), "not stationary"),
        (lambda: dx.arima((1, 0, 0), ma=0.5), "order is 0"),
        (lambda: dx.regression(X), "as inputs="),
        (lambda: dx.regression(1, variance=1, coefficients=2), "drift"),
        (lambda: dx.dynamic_factors(2, 3), "cannot reveal"),
        (lambda: dx.filter(dx.regression(2) + dx.noise(), Y), "inputs are needed"),
        (lambda: dx.filter(dx.regression(3) + dx.noise(), Y, inputs=X), "needs 3 per step"),
        (lambda: dx.filter(dx.regression("a") + dx.noise(), Y, inputs={"b": Y}), "only"),
        (lambda: dx.level().started_from(X), "model has 1 series"),
        (lambda: dx.components(dx.level(), Y), "what filter, smooth or forecast returns"),
        (lambda: dx.components(dx.level(), dx.Moments(X, np.ones((30, 2, 2)))), "2 states"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(dx.InputError, match=message):
        call()
