"""The shading and the bands are those of the regimes, whatever holds them."""

import io
import types

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import dates, pyplot

import dynax as dx

matplotlib.use("agg")

SECOND = np.array([0.1, 0.2, 0.8, 0.9, 0.3, 0.6])
PROBS, PATH, Y = np.c_[1 - SECOND, SECOND], (SECOND > 0.5) * 1, np.arange(6.0)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def height(band, x):
    """How much of the axes' height a band covers at each `x`."""
    up = np.arange(0.005, 1, 0.01)
    (outline,) = band.get_paths()
    return np.array([outline.contains_points(np.c_[np.full(100, at), up]).mean() for at in x])


def test_data_are_shaded_above_the_probabilities():
    data, probs = dx.plot.regimes(types.SimpleNamespace(probs=PROBS), Y)
    np.testing.assert_array_equal(data.lines[0].get_ydata(), Y)
    for x in (Y - 0.4, Y + 0.4):
        np.testing.assert_array_equal([height(b, x) for b in data.collections], [1 - PATH, PATH])
        np.testing.assert_allclose([height(band, x) for band in probs.collections], PROBS.T)


def test_a_path_with_dates_and_awkward_names():
    months, names = pd.period_range("1950-01", periods=6, freq="M"), ["_calm", r"$\bad$", "unseen"]
    y = pd.Series(Y, months, name=r"$\worse$")
    data, path = dx.plot.regimes(pd.Series(PATH, months), y, names=names, select=1)
    (band,) = data.collections
    np.testing.assert_array_equal(height(band, dates.date2num(months.to_timestamp())), PATH)
    assert [label.get_text() for label in path.get_yticklabels()] == names
    data.figure.savefig(io.BytesIO())


def test_one_axes_takes_the_data_alone():
    ax = pyplot.subplots()[1]
    assert dx.plot.regimes(np.where(Y[:, None] < 1, np.nan, PROBS), Y, ax=ax) is ax
    assert height(ax.collections[0], Y).tolist() == [0, 1, 0, 0, 1, 0]


def test_one_step_has_a_width():
    for times in ([3], pd.date_range("2024-01-01", periods=1)):
        assert np.ptp(dx.plot.regimes([1], times=times).get_xlim()) == pytest.approx(1)


def test_a_long_series_is_averaged():
    band = dx.plot.regimes(np.arange(400_000) % 4 // 3).collections[1]
    assert len(band.get_paths()[0].vertices) < 10_000
    np.testing.assert_allclose(height(band, [1000, 300_000]), 0.25)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([dx.Moments(PROBS, None)], {}, "result must be"),
        ([np.stack([PROBS, PROBS], 1)], {}, "pick one"),
        ([Y / 7], {}, "result must be"),
        ([PROBS, Y[1:]], {}, "the result's 6 steps"),
        ([PROBS], {"names": "one"}, "names has 1"),
        ([PATH], {"names": "one"}, "path reaches 1"),
        ([PROBS], {"select": 2}, "select must be"),
    ],
)
def test_bad_input_is_named(arguments, options, message):
    with pytest.raises(dx.InputError, match=message):
        dx.plot.regimes(*arguments, **options)
