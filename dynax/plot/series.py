"""States, forecasts and components over time, each in its band."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from dynax.core.arrays import is_pandas
from dynax.core.errors import InputError
from dynax.core.frames.spacing import STEPS_AHEAD
from dynax.plot import arguments, canvas
from dynax.plot.marks import Band, draw_band, draw_dots, join_dots


class _Panel(NamedTuple):
    name: Any
    band: Band | None
    observed: np.ndarray | None = None


def _bands(result: Any, level: float) -> list[Band]:
    arrays = (np.asarray(array, np.float64).T for array in (result.mean, *result.interval(level)))
    return [Band(*columns) for columns in zip(*arrays, strict=True)]


def _draw(panels: list[_Panel], times: Any, past: Any, word: str, level: float, ax: Any) -> Any:
    """Each panel's band at `times`, and its observations at `past`."""
    if ax is None:
        ax = canvas.new_axes(len(panels), 1, (8, max(3.6, 0.6 + 1.6 * len(panels))), sharex=True)
    each = canvas.each_axes(ax, len(panels), may_share=True)
    is_shared, said = len(panels) > 1 and each[0] is each[1], set()

    def once(label: str) -> str | None:
        return None if label in said else said.add(label) or label

    x, x_past = canvas.positions(times), canvas.positions(past)
    for own, (name, band, observed) in zip(each, panels, strict=True):
        canvas.set_time_axis(own, times)
        if observed is not None:
            draw_dots(own, x_past, observed, label=once("Observed") if band else None)
            if band is None or past is not times:
                join_dots(own, x_past, observed)
        if band is not None:
            label = canvas.as_legend_label(name) if is_shared else once(word)
            draw_band(own, x, band, label, once(f"{100 * level:g}% interval"))
        if not is_shared:
            own.yaxis.label.set(**canvas.as_text(name))
    each[-1].xaxis.label.set(**canvas.as_text(canvas.time_label(past)))
    each[0].figure.align_ylabels(each)
    for own in dict.fromkeys(each):
        canvas.add_legend(own)
    return ax


def _observed(observed: Any, count: int, what: str) -> list[Any]:
    """A column of observations, or None, for each of `count` panels."""
    columns = [] if observed is None else list(arguments.as_columns(observed, "observed").T)
    if len(columns) > count:
        raise InputError(f"observed has {len(columns)} columns, but there are {count} {what}.")
    return columns + [None] * (count - len(columns))


def _stamped(mean: Any, observed: Any) -> Any:
    """Whichever of a mean and the observations of its steps knows their times."""
    if observed is not None:
        arguments.check_same_rows(observed, mean)
    return observed if is_pandas(observed) else mean


def states(
    result: Any,
    observed: Any = None,
    *,
    select: Any = None,
    names: Any = None,
    times: Any = None,
    level: float = 0.95,
    ax: Any = None,
) -> Any:
    """Each state's mean and central interval, in a panel of its own.

    Args:
        result: From `filter` or `smooth`, a forecast's `.states`, or one component.
        observed: Data to show as dots: the first column in the first panel, and so on.
        select: The indices of the states to show. By default, all.
        names: One for each state shown.
        times: One for each step. By default, the pandas index.
        level: The probability of the band.
        ax: Axes for each panel, or one for all of them.
    """
    bands = _bands(arguments.check_moments(result, "result"), level)
    places = arguments.as_selection(select, len(bands), "select")
    own = arguments.column_names(result.mean) or [f"State {i}" for i in range(len(bands))]
    names = arguments.as_names(names, [own[place] for place in places])
    dots = _observed(observed, len(places), "states shown")
    times = arguments.times_of(_stamped(result.mean, observed), times)
    panels = list(map(_Panel, names, [bands[place] for place in places], dots, strict=False))
    return _draw(panels, times, times, "Mean", level, ax)


def _past_and_future(observed: Any, mean: Any, times: Any) -> tuple[Any, Any]:
    if observed is None:
        return (arguments.times_of(mean, times, first=1),) * 2
    count = len(observed)
    is_dated = is_pandas(mean) and mean.index.name != STEPS_AHEAD
    if times is None and is_dated and is_pandas(observed):
        return observed.index, mean.index
    times = arguments.times_of(range(count + len(mean)), times)
    return times[:count], times[count:]


def forecast(
    result: Any,
    observed: Any = None,
    *,
    select: Any = None,
    names: Any = None,
    times: Any = None,
    level: float = 0.95,
    ax: Any = None,
) -> Any:
    """Each sensor's forecast and central interval, after its observations.

    `observed` is the data, or their last rows. `times` covers those and the steps ahead.
    The other options are those of `states`.
    """
    bands = _bands(arguments.check_moments(result, "result"), level)
    places = arguments.as_selection(select, len(bands), "select")
    dots = _observed(observed, len(bands), "sensors")
    if observed is not None and dots[-1] is None:
        raise InputError(f"observed needs a column for each of the {len(bands)} sensors.")
    own = arguments.sensor_names(len(bands), result.mean, observed)
    names = arguments.as_names(names, [own[place] for place in places])
    panels = [_Panel(name, bands[i], dots[i]) for name, i in zip(names, places, strict=True)]
    past, future = _past_and_future(observed, result.mean, times)
    ax = _draw(panels, future, past, "Forecast", level, ax)
    for own_ax in np.ravel(ax):
        # After `y.plot()` the view is pinned to the data, which would hide the forecast.
        own_ax.autoscale(axis="x")
    return ax


def components(
    parts: Mapping[str, Any],
    observed: Any = None,
    *,
    select: Any = None,
    times: Any = None,
    level: float = 0.95,
    ax: Any = None,
) -> Any:
    """A panel for each column of each part from `dx.components`, below any for the data.

    `select` names the parts to show, in order. The other options are those of `states`.
    """
    if not isinstance(parts, Mapping) or not parts:
        raise InputError("parts must be the dict that dx.components returns.")
    chosen = (
        list(parts) if select is None else [select] if isinstance(select, str) else list(select)
    )
    if not chosen or not set(chosen) <= set(parts):
        raise InputError(f"select must name some of {list(parts)}, not {select!r}.")
    panels = []
    if observed is not None:
        columns = arguments.as_columns(observed, "observed").T
        names = arguments.column_names(observed) or ["Observed"] * len(columns)
        panels += [_Panel(name, None, dots) for name, dots in zip(names, columns, strict=True)]
    for name in chosen:
        bands = _bands(arguments.check_moments(parts[name], f"parts[{name!r}]"), level)
        own = arguments.column_names(parts[name].mean) or range(len(bands))
        names = [f"{name}[{column}]" for column in own] if len(bands) > 1 else [name]
        panels += map(_Panel, names, bands, strict=False)
    times = arguments.times_of(_stamped(parts[chosen[0]].mean, observed), times)
    return _draw(panels, times, times, "Mean", level, ax)
