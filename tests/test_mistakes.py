"""What newcomers try: it works, or the error names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats

import dynax as dx
from tests.learning.problems import NILE, level

KEY = jax.random.key(0)
Y = np.sin(np.arange(12))
SECONDS = np.cumsum(1.0 + np.arange(12) % 3)
STAMPED = pd.Series(Y, pd.to_datetime(SECONDS, unit="s"))
MOVING = dx.constant_velocity(dt="inputs", diffusion=1.0) + dx.noise(1.0)
PRICED = dx.regression(["price"]) + dx.noise(1.0)
CHAIN = {"initial_probs": [0.5, 0.5], "transition_matrix": [[0, 1], [1, 0]]}
MONTHS = [202007, 202008, 202009, 202010, 202011, 202012, *range(202101, 202107)]


class Bare(dx.StateSpaceModel):
    def initial(self):
        return dx.Normal(0.0, 1.0)

    def transition(self, x, u):
        return x / 2

    def emission(self, x, u):
        return dx.Normal(x, 1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dx.smooth(dx.fit(level(), NILE), Y, inputs=Y * np.nan), r"Pass fit\.model"),
        (lambda: dx.fit(Y, level()), "model comes before y"),
        (lambda: dx.fit(dx.level, Y), "Call it"),
        (lambda: dx.filter(PRICED, Y), "regression is a function of the input"),
        (lambda: dx.filter(PRICED, Y, inputs=Y), "{'price': values}"),
        (lambda: dx.filter(MOVING, STAMPED, inputs=SECONDS), "the times themselves"),
        (lambda: dx.filter(MOVING, STAMPED, inputs=STAMPED.index), "time_steps"),
        (lambda: dx.filter(MOVING, Y, inputs=pd.Series(STAMPED.index).diff()), "time_steps"),
        (lambda: dx.constant_velocity(dt=dx.per_step(Y)), 'dt="inputs"'),
        (lambda: dx.time_steps(STAMPED.index), "need a unit"),
        (lambda: dx.time_steps(STAMPED.index, 1), "need a unit"),
        (lambda: dx.time_steps(STAMPED.index, "fortnight"), "need a unit"),
        (lambda: dx.time_steps(STAMPED.index, "0s"), "need a unit"),
        (lambda: dx.time_steps(SECONDS, "1s"), "have their own"),
        (lambda: dx.filter(level(), pd.Series(Y, MONTHS)), "format='%Y%m'"),
        (lambda: dx.Sequences({"a": Y}), r"series\.values"),
        (lambda: dx.Sequences(STAMPED.groupby(Y > 0)), "groupby"),
        (lambda: dx.HMM(**CHAIN, emissions=dx.Normal), r"dx\.hmm"),
        (lambda: dx.HSMM(**CHAIN, emissions=dx.Normal(0, 1), dwell=dx.Poisson), "dwell must be"),
        (lambda: dx.LinearGaussian(F=np.ones((9, 1, 1)), H=1, Q=1, R=1, P0=1), "per_step"),
        (lambda: dx.level(-1), "variance is negative"),
        (lambda: dx.simulate(Bare(), 3, key=KEY), "transition must return a distribution"),
        (lambda: dx.filter(Bare(), Y, method=dx.UKF()), "transition must return a distribution"),
        (lambda: dx.filter(Bare(), Y, method=dx.ParticleFilter(9, key=KEY)), "a distribution"),
    ],
)
def test_the_error_names_the_cause(call, message):
    with pytest.raises(dx.InputError, match=message):
        call()


@pytest.mark.parametrize("unit", ["s", "1s", pd.Timedelta(seconds=1), np.timedelta64(1, "s")])
def test_a_unit_of_time_is_spelled_in_any_way(unit):
    np.testing.assert_array_equal(dx.time_steps(STAMPED.index, unit)[1:], np.diff(SECONDS))


def test_gaps_that_grow_with_the_times_are_not_taken_for_them():
    y = pd.Series(Y, 2.0 ** np.arange(12))
    found = dx.log_likelihood(MOVING, y, inputs=dx.time_steps(y.index))
    assert found == dx.log_likelihood(MOVING, Y, inputs=np.diff(y.index, prepend=1))


def test_the_components_of_a_forecast_refuse_the_inputs_of_the_past():
    inputs = pd.DataFrame({"price": np.arange(1.0, 15)})
    ahead = dx.forecast(PRICED, pd.Series(Y), 2, inputs=inputs)
    for given in (inputs, inputs[-2:], {"price": list(inputs["price"])}):
        np.testing.assert_allclose(
            dx.components(PRICED, ahead, given)["regression"].mean, ahead.mean
        )
    with pytest.raises(dx.InputError, match="index of inputs"):
        dx.components(PRICED, ahead, inputs[:12])


def test_a_slice_of_many_series_keeps_their_inputs_and_labels():
    many = dx.Sequences([Y[:3], STAMPED, Y[:5]], [Y[:4], np.append(Y, 7), Y[:6]])
    some = many[1:]
    assert (repr(some), some.ahead) == ("Sequences(2 series of 5 to 12 steps)", 1)
    assert some[0].index.equals(STAMPED.index)
    np.testing.assert_array_equal(some.data(0).inputs, np.append(Y, 7))
    posts = dx.filter(level(), dx.Sequences([NILE[:5], NILE[:3]]))
    assert [len(post.mean) for post in posts[::-1]] == [3, 5]


def test_gaussian_results_have_quantiles_like_all_others():
    moments = dx.Moments(np.array([[1.0, 2.0]]), np.diag([4.0, np.inf])[None])
    assert moments.quantile(0.1)[0, 0] == pytest.approx(scipy.stats.norm(1, 2).ppf(0.1))
    np.testing.assert_array_equal(moments.quantile(0.5), moments.mean)


def test_a_printed_model_shows_its_small_arrays():
    model = dx.LinearGaussian(F=0.25, H=np.ones((50, 1)), Q=jnp.ones(1), R=dx.positive(2), P0=1)
    assert all(x in repr(model) for x in ("F=0.25", "H=f64[50,1]", "Q=[1.]", "R=positive(2.)"))
    assert "variance=0.5" in repr(dx.level(0.5))


def test_the_key_of_diagnose_reaches_a_method_that_draws():
    model = dx.LinearGaussian(F=0.5, H=1, Q=1, R=1, P0=1)
    found = dx.diagnose(model, Y, method=dx.ParticleFilter(2000), key=KEY).standardised
    np.testing.assert_allclose(found, dx.innovations(model, Y).standardised, atol=0.15)


def test_a_switching_autoregression_shows_its_start():
    y = np.repeat([0.0, 9.0], 12) + np.tile(Y, 2)
    start = dx.markov_switching(2).started_from(y)
    np.testing.assert_allclose(np.sort(start.mean.value), [0, 9], atol=0.5)
    assert start.started_from(-y) is start
