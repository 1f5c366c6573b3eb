"""What is drawn is what was computed, whatever the data look like."""

import io
import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import dates, pyplot
from matplotlib.figure import Figure
from scipy import stats

import dynax as dx
from tests.oracles import scalar_model

matplotlib.use("agg")

T = 12
Y = np.sin(np.arange(T))
DAYS = pd.date_range("2024-01-01", periods=T + 3)
COV = np.array([[4.0, 1.5], [1.5, 1.0]])
PLANE = dx.Moments(np.c_[np.arange(T), Y], np.tile(COV, (T, 1, 1)))


@pytest.fixture(autouse=True)
def no_trace_is_left():
    before = dict(matplotlib.rcParams)
    yield
    pyplot.close("all")
    assert dict(matplotlib.rcParams) == before


def moments(mean, variance, index=None):
    mean = np.asarray(mean, float)[:, None]
    cov = np.broadcast_to(np.reshape(variance, (-1, 1, 1)), (len(mean), 1, 1))
    return dx.Moments(mean if index is None else pd.DataFrame(mean, index), cov)


def band_at(ax, x):
    vertices = np.concatenate([path.vertices for path in ax.collections[0].get_paths()])
    own = vertices[vertices[:, 0] == x, 1]
    return own.min(), own.max()


def test_states_are_drawn_with_their_intervals():
    first, second = dx.plot.states(PLANE, Y + 1, select=[1, 0], level=0.8)
    dots, line = first.lines
    np.testing.assert_array_equal(dots.get_ydata(), Y + 1)
    np.testing.assert_array_equal(line.get_ydata(), Y)
    np.testing.assert_allclose(band_at(second, 3), stats.norm(3, 2).interval(0.8))
    assert (first.get_ylabel(), second.get_ylabel()) == ("State 1", "State 0")


def test_given_axes_are_drawn_on_and_returned():
    one, two = Figure().subplots(), Figure().subplots(2)
    assert dx.plot.states(PLANE, ax=one) is one
    assert dx.plot.states(PLANE, ax=two) is two
    assert dx.plot.track(PLANE, ax=two[0]) is two[0]
    assert len({line.get_color() for line in one.lines}) == 2
    assert not pyplot.get_fignums()


@pytest.mark.parametrize(
    ("index", "last"),
    [
        (DAYS, dates.date2num(DAYS[-1])),
        (DAYS.tz_localize("Asia/Tokyo"), dates.date2num(DAYS[-1]) - 9 / 24),
        (DAYS.to_period(), dates.date2num(DAYS[-1])),
        (pd.Index(DAYS.date), dates.date2num(DAYS[-1])),
        (DAYS - DAYS[0], 14 * 86400),
        (pd.RangeIndex(2000, 2015), 2014),
        (None, 14),
    ],
)
def test_a_forecast_follows_its_data(index, last):
    y = Y if index is None else pd.Series(Y, index[:T])
    ahead = dx.forecast(scalar_model(), y, 3)
    dots, _, line = dx.plot.forecast(ahead, y).lines
    x = np.r_[dots.get_xydata()[:, 0], line.get_xydata()[:, 0]]
    np.testing.assert_allclose(x, last + (x[1] - x[0]) * np.arange(-14, 1))
    np.testing.assert_array_equal(line.get_ydata(), np.asarray(ahead.mean)[:, 0])


def test_a_forecast_is_in_view_on_axes_that_pandas_drew():
    y = pd.Series(Y, pd.date_range("2020-01-31", periods=T, freq="ME"))
    ax = dx.plot.forecast(dx.forecast(scalar_model(), y, 3), ax=y.plot())
    past, future = (line.get_xydata()[:, 0] for line in ax.lines)
    assert future[0] == past[-1] + 1
    assert ax.get_xlim()[1] >= future[-1]


def test_vague_first_steps_do_not_flatten_the_rest():
    ax = dx.plot.states(moments(np.r_[0, 1e4, Y + 50], np.r_[np.inf, 1e9, np.ones(T)]))
    assert np.isnan(ax.lines[0].get_ydata()[0])
    assert 45 < ax.get_ylim()[0] < 47.1 and 52.9 < ax.get_ylim()[1] < 55
    assert np.isfinite(dx.plot.states(moments(Y, np.inf), Y * np.nan).get_ylim()).all()


def test_a_million_steps_are_thinned_but_keep_their_spikes():
    mean, variance = np.zeros(10**6), np.ones(10**6)
    mean[123_457], variance[765_431] = -70, 50**2
    ax = dx.plot.states(moments(mean, variance))
    (path,) = ax.collections[0].get_paths()
    assert len(path.vertices) + len(ax.lines[0].get_xdata()) < 10**4
    assert ax.lines[0].get_ydata().min() == -70
    assert path.vertices[:, 1].max() == pytest.approx(50 * stats.norm.ppf(0.975))


def test_names_stay_text():
    names = ["_hidden", r"$\nonsense$ in $"]
    for ax in (None, Figure().subplots()):
        drawn = np.ravel(dx.plot.states(PLANE, names=names, ax=ax))[0]
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            drawn.figure.savefig(svg := io.StringIO(), format="svg")
        assert all(f"{name}</text>" in svg.getvalue() for name in names)


def test_ellipses_are_contours_that_hold_their_share():
    ax = dx.plot.track(PLANE, ellipses=3, level=0.9)
    assert len(ax.patches) == 3
    angles = np.linspace(0, 6, 7)
    rim = ax.patches[-1].get_patch_transform().transform(np.c_[np.cos(angles), np.sin(angles)])
    away = rim - PLANE.mean[-1]
    distances = np.sum(away @ np.linalg.inv(COV) * away, axis=1)
    np.testing.assert_allclose(distances, stats.chi2(2).ppf(0.9))


def test_components_get_a_panel_for_each_column():
    axes = dx.plot.components({"b": PLANE, "a": moments(Y, 1)}, pd.Series(Y, DAYS[:T], name="y"))
    assert [ax.get_ylabel() for ax in axes] == ["y", "b[0]", "b[1]", "a"]
    assert axes[-1].lines[0].get_xydata()[0, 0] == dates.date2num(DAYS[0])


def test_diagnostics_show_the_report():
    report = dx.diagnose(scalar_model(), pd.Series(Y, DAYS[:T]).mask(Y > 0.95))
    errors, nis, autocorrelation, quantiles = dx.plot.diagnostics(report)
    z = report.standardised[0].to_numpy()
    np.testing.assert_array_equal(errors.lines[0].get_ydata(), z)
    np.testing.assert_allclose(nis.lines[0].get_ydata(), z**2)
    heights = [bar.get_height() for bar in autocorrelation.containers[1]]
    np.testing.assert_array_equal(heights, report.autocorrelation[0])
    np.testing.assert_array_equal(quantiles.lines[0].get_ydata(), np.sort(z[np.isfinite(z)]))


def test_history_shows_the_climb():
    model = scalar_model(Q=dx.positive(1.0))
    fit, fits = dx.fit(model, Y), dx.fit_each(model, np.array([Y, 5 * Y]))
    np.testing.assert_array_equal(dx.plot.history(fit).lines[0].get_ydata(), fit.history)
    gains = fits.history[:, -1] - fits.history[:, 0]
    assert np.nanmax(dx.plot.history(fits).lines[0].get_ydata()) == gains.max()


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: dx.plot.states(Y), "result must be what filter"),
        (lambda: dx.plot.states(PLANE, select=2), "select must be indices below 2"),
        (lambda: dx.plot.states(PLANE, Y[1:]), "observed must have the result's 12 steps"),
        (lambda: dx.plot.states(moments(Y, 1, DAYS[:T]), pd.Series(Y)), "and its index"),
        (lambda: dx.plot.states(PLANE, times=DAYS), "needs 12 entries"),
        (lambda: dx.plot.states(PLANE, names="one"), "names has 1 entries"),
        (lambda: dx.plot.states(PLANE, ax=Figure().subplots(3)), "3 axes, but the plot has 2"),
        (lambda: dx.plot.forecast(PLANE, Y), "a column for each of the 2 sensors"),
        (lambda: dx.plot.track(PLANE, level=95), "level must lie between"),
        (lambda: dx.plot.track(moments(Y, 1)), "select must be indices below 1"),
        (lambda: dx.plot.components({"a": PLANE}, select="b"), r"some of \['a'\]"),
        (lambda: dx.plot.diagnostics(PLANE), "what dx.diagnose returns"),
        (lambda: dx.plot.history(PLANE), "what dx.fit or dx.fit_each returns"),
    ],
)
def test_bad_arguments_are_named(draw, message):
    with pytest.raises(dx.InputError, match=message):
        draw()


def test_a_missing_matplotlib_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"pip install '\.\[plot\]'"):
        dx.plot.states(PLANE)
