"""pandas in and out: labels are kept, and an index is never taken to be even when it is not."""

import datetime
import io
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynax as dx
from tests.oracles import scalar_model

T, STEPS = 12, 3
Y = np.sin(np.arange(T))
DAYS = pd.date_range("2024-01-01", periods=T + STEPS, name="day")
MODEL, DRIVEN = scalar_model(), scalar_model(B=1.0)
TIMED = scalar_model(Q=lambda dt: dt)
UNEVEN = DAYS[0] + pd.to_timedelta(np.cumsum(np.arange(T + STEPS) % 4), "h")


def dates(start, freq, tz=None):
    return pd.date_range(start, periods=T + STEPS, freq=freq, tz=tz)


def series(index):
    """As if read from a file, which knows no frequency."""
    index = index if isinstance(index, pd.RangeIndex) else pd.Index(list(index), name=index.name)
    return pd.Series(np.resize(Y, len(index)), index, name="flow")


CALENDARS = ["D", "B", "W-WED", "2W", "MS", "ME", "BME", "QE", "QS-FEB", "YE", "YS", "SMS"]
REGULAR = [
    *(dates("2023-12-20", freq) for freq in [*CALENDARS, "WOM-3FRI", "bh", "15min", "100ms"]),
    dates("2023-07-15", pd.DateOffset(months=1)),
    dates("2024-03-19", "D", "Europe/London"),
    dates("2024-03-25", "D", "Europe/London"),
    dates("2024-10-26 13:00", "h", "Europe/London"),
    dates("2024-10-26 20:00", "h", "Europe/London"),
    *(pd.period_range("2020-01", periods=T + STEPS, freq=freq) for freq in ["M", "Q", "2M"]),
    pd.timedelta_range(0, periods=T + STEPS, freq="250ms"),
    pd.Index(np.arange(1900, 1975, 5), name="year"),
    pd.RangeIndex(3, 3 + T + STEPS),
    pd.Index(np.arange(T + STEPS) / 4),
]


def test_results_keep_the_labels_and_the_numbers():
    model = dx.LinearGaussian(F=0.9, Q=1.0, H=[[1.0], [2.0]], R=1.0, P0=1.0)
    frame = pd.DataFrame({"b": Y, "a": Y[::-1]}, DAYS[:T])
    ahead, plain = (dx.forecast(model, y, STEPS) for y in (frame, frame.to_numpy()))
    for got, want, index, columns in [
        (dx.filter(model, frame), dx.filter(model, frame.to_numpy()), DAYS[:T], [0]),
        (ahead, plain, DAYS[T:], ["b", "a"]),
        (ahead.states, plain.states, DAYS[T:], [0]),
    ]:
        np.testing.assert_array_equal(got.cov, want.cov)
        for table, array in zip(
            *((r.mean, r.std, *r.interval()) for r in (got, want)), strict=True
        ):
            pd.testing.assert_frame_equal(table, pd.DataFrame(array, index, columns))


@pytest.mark.parametrize("index", REGULAR, ids=lambda index: str(getattr(index, "freq", "")))
def test_forecasts_continue_the_index(index):
    for y in (series(index[:T]), pd.Series(Y, index[:T])):
        assert list(dx.forecast(MODEL, y, STEPS).mean.index) == list(index[T:])


@pytest.mark.parametrize(
    ("index", "following"),
    [
        (pd.to_datetime(["2023-01-31", "2023-02-28"]), pd.Timestamp("2023-03-31")),
        (pd.to_datetime(["2023-07-15", "2023-08-15", "2023-09-15"]), pd.Timestamp("2023-10-15")),
        (
            pd.Index([datetime.date(2024, 2, 27), datetime.date(2024, 2, 28)]),
            DAYS[0] + 59 * DAYS.freq,
        ),
        (pd.Index([1990, 1991], dtype="Int64"), 1992),
        (pd.Index([1958.208, 1958.292, 1958.375]), pytest.approx(1958.458, abs=1e-3)),
        (
            pd.date_range("2024-03-29 01:30", periods=2, tz="Europe/London"),
            pd.Timestamp("2024-03-31 02:00", tz="Europe/London"),
        ),
    ],
)
def test_short_and_awkward_indexes_are_continued(index, following):
    assert dx.forecast(MODEL, pd.Series(1.0, index), STEPS).mean.index[0] == following


@given(st.sampled_from(REGULAR), st.integers(3, T - 3))
def test_a_dropped_row_is_refused(index, row):
    with pytest.raises(dx.InputError, match=r"skips|not evenly spaced"):
        dx.filter(MODEL, series(index[: T + 1].delete(row)))


@pytest.mark.parametrize("index", [*REGULAR[:12], *REGULAR[16:-1]], ids=str)
def test_the_fix_for_a_dropped_row_restores_it(index):
    whole = series(index[:T])
    y = whole.drop(whole.index[7])
    with pytest.raises(dx.InputError, match=f"skips {str(index[7])[:10]}") as error:
        dx.filter(MODEL, y)
    fix = str(error.value).split("them: use ")[1].split(". ")[0]
    assert list(eval(fix, {"y": y, "pd": pd}).index) == list(whole.index)


def read(stamps, **options):
    text = "day,flow\n" + "\n".join(f"{stamp},1" for stamp in stamps)
    return pd.read_csv(io.StringIO(text), index_col="day", **options)


BAD = [
    (series(DAYS[::-1]), "not sorted: 2024-01-14 at step 1 comes after 2024-01-15.*sort_index"),
    (series(DAYS[[0, 1, 1, 2]]), "duplicate stamp 2024-01-02, at steps 1 and 2"),
    (series(DAYS.insert(2, pd.NaT)), r"missing stamp \(NaT\) at step 2, after 2024-01-02"),
    (pd.Series([1, 2, None, 4, 5]).dropna(), r"skips 2, .*reindex\(range\(0, 5, 1\)\)"),
    (series(pd.Index([1912, 1913, 1919, 1920])), "skips 1914 and 4 more"),
    (
        series(pd.bdate_range("2024-12-16", "2024-12-31").drop("2024-12-25")),
        "skips 2024-12-25.*CDay",
    ),
    (series(DAYS.insert(3, DAYS[2] + pd.Timedelta("7h"))), "not evenly spaced.*07:00:00 at step 3"),
    (read(DAYS.strftime("%Y-%m-%d")), "holds text, from '2024-01-01'.*to_datetime"),
    (read([*DAYS, "Total"], parse_dates=True), "holds text, from .* to 'Total'"),
    (read(DAYS, usecols=["day"]), "no columns.*separator"),
    (pd.Series(["1.5", None, "n.a."]), r"holds text, such as 'n\.a\.'"),
    (read(dates("2020", "MS").strftime("%d/%m/%Y"), parse_dates=True), "swapped.*dayfirst"),
    (read(DAYS.strftime("%d/%m/%Y"), parse_dates=True, date_format="mixed"), "swapped.*dayfirst"),
    (pd.concat({"a": series(DAYS), "b": series(DAYS)}), "MultiIndex.*Sequences"),
]
LEARNED = scalar_model(Q=dx.positive(1.0))


@pytest.mark.parametrize(("y", "message"), BAD)
@pytest.mark.parametrize(
    "verb",
    [
        dx.log_likelihood,
        dx.filter,
        dx.smooth,
        dx.fit,
        lambda model, y: dx.forecast(model, y, STEPS),
        lambda model, y: dx.sample_posterior(model, y, key=jax.random.key(0)),
        lambda model, y: dx.fit_each(model, [y]),
        lambda model, y: dx.fit(model, dx.Sequences([y])),
        lambda model, y: dx.smooth(model, dx.Sequences([y])),
    ],
)
def test_every_verb_names_the_stamp_at_fault(verb, y, message):
    with pytest.raises(dx.InputError, match=message):
        verb(LEARNED, y)


def test_trading_days_pass_with_a_calendar():
    days = pd.bdate_range("2024-12-11", "2024-12-27").drop("2024-12-25")
    y = series(days).asfreq(pd.offsets.CDay(holidays=["2024-12-25"]))
    ahead = dx.forecast(MODEL, y, STEPS)
    assert ahead.mean.index[0] == pd.Timestamp("2024-12-30")
    np.testing.assert_array_equal(ahead.mean, dx.forecast(MODEL, Y, STEPS).mean)


def test_models_that_keep_time_take_irregular_stamps():
    y, dt = series(UNEVEN[:T]), dx.time_steps(UNEVEN, "30min")
    np.testing.assert_array_equal(dt, 2 * (np.arange(T + STEPS) % 4))
    want = dx.log_likelihood(TIMED, Y, inputs=dt.to_numpy()[:T])
    assert dx.log_likelihood(TIMED, y, inputs=dt[:T]) == want
    squared = scalar_model(Q=dx.per_step(dt[:T] ** 2))
    assert dx.log_likelihood(squared, y) == dx.log_likelihood(squared, Y)
    assert dx.forecast(TIMED, y, STEPS, inputs=dt).mean.index.equals(UNEVEN[T:])
    assert list(dx.forecast(TIMED, y, STEPS, inputs=dt.to_numpy()).mean.index) == [1, 2, 3]
    with pytest.raises(dx.InputError, match="not sorted"):
        dx.filter(TIMED, y[::-1], inputs=dt.to_numpy()[:T])


def test_a_fit_takes_irregular_stamps_under_a_per_step_transition():
    model = scalar_model(Q=dx.per_step(1 + Y**2), R=dx.positive(1.0))
    assert dx.fit(model, series(UNEVEN[:T])).log_likelihood == dx.fit(model, Y).log_likelihood


def test_dates_are_not_continued_over_steps_of_another_length():
    y, dt = series(DAYS[:T]), np.ones(T + STEPS)
    assert dx.forecast(TIMED, y, STEPS, inputs=dt).mean.index.equals(DAYS[T:])
    dt[-1] = 5
    assert dx.forecast(TIMED, y, STEPS, inputs=dt).mean.index.name == "steps ahead"
    assert dx.forecast(DRIVEN, y, STEPS, inputs=dt).mean.index.equals(DAYS[T:])


@pytest.mark.parametrize(
    ("model", "inputs"),
    [(DRIVEN, Y), (scalar_model(R=dx.per_step(Y**2)), None), (dx.level() + dx.regression(1), Y)],
)
def test_regressors_and_varying_sensors_do_not_keep_time(model, inputs):
    with pytest.raises(dx.InputError, match="skips 2024-01-04"):
        dx.filter(model, series(DAYS[: T + 1].delete(3)), inputs=inputs)


def test_inputs_must_have_the_stamps_of_y():
    y, u = series(DAYS[:T]), series(DAYS)
    assert dx.log_likelihood(DRIVEN, y, inputs=u[:T]) == dx.log_likelihood(DRIVEN, Y, inputs=Y)
    with pytest.raises(
        dx.InputError, match=r"2024-01-02 at step 0, where that of y has 2024-01-01"
    ):
        dx.filter(DRIVEN, y, inputs=u[1 : T + 1])
    with pytest.raises(dx.InputError, match=r"inputs\['b'\] has 0 at step 0"):
        dx.filter(DRIVEN, Y, inputs={"a": y, "b": pd.Series(Y)})
    with pytest.raises(dx.InputError, match="Series 0: The index of inputs has 2024-01-12"):
        dx.filter(DRIVEN, dx.Sequences([y]), inputs=[y[::-1]])
    late = series(DAYS[:T].append(DAYS[T:].shift(1)))
    with pytest.raises(dx.InputError, match=r"2024-01-14 at step 12, where .* needs 2024-01-13"):
        dx.forecast(DRIVEN, y, STEPS, inputs=late)


def test_a_simulation_checks_the_index_of_its_inputs():
    with pytest.raises(dx.InputError, match=r"index of the inputs.*skips 2024-01-04"):
        dx.simulate(DRIVEN, T, key=jax.random.key(0), inputs=series(DAYS[: T + 1].delete(3)))


def test_whole_inputs_can_index():
    model = scalar_model(Q=lambda regime: jax.numpy.array([1.0, 4.0])[regime])
    regimes = np.arange(T) % 2
    got = dx.log_likelihood(model, pd.Series(Y), inputs=pd.Series(regimes, dtype="Int64"))
    assert got == dx.log_likelihood(model, Y, inputs=regimes)


def test_each_of_many_series_keeps_its_labels():
    ys = [series(DAYS[:T]), series(pd.RangeIndex(1990, 1995)).rename("other")]
    posts, ahead = dx.filter(MODEL, dx.Sequences(ys)), dx.forecast(MODEL, dx.Sequences(ys), STEPS)
    for i, y in enumerate(ys):
        post, own = dx.filter(MODEL, y), dx.forecast(MODEL, y, STEPS)
        for got, want in [
            (posts.mean[i], post.mean),
            (posts[i].std, post.std),
            (posts.std[i], post.std),
            (posts.interval()[1][i], post.interval()[1]),
            (ahead.interval()[0][i], own.interval()[0]),
            (ahead.states.std[i], own.states.std),
        ]:
            pd.testing.assert_frame_equal(got, want)


def test_pandas_data_work_under_a_trace():
    y = series(DAYS[:T])
    means = jax.jit(lambda model: dx.filter(model, y).mean)(MODEL)
    np.testing.assert_allclose(means, dx.filter(MODEL, Y).mean, atol=1e-6)
    first, second = (jax.tree.structure(dx.Sequences([series(DAYS[:T])])) for _ in range(2))
    assert first == second != jax.tree.structure(dx.Sequences([series(DAYS[1 : T + 1])]))


def test_arrays_never_import_pandas():
    code = (
        "import sys, dynax as dx; m = dx.LinearGaussian(F=1, Q=1, H=1, R=1, P0=1, B=1);"
        "dx.forecast(m, dx.Sequences([[1, 2]]), 1, inputs=[[1, 2, 3]]).interval();"
        "assert not {'pandas', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_series_with_their_columns_in_another_order_are_refused():
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]})
    with pytest.raises(dx.InputError, match="read by position"):
        dx.Sequences([frame, frame[["b", "a"]]])
