"""Data shaded by regime, above the regimes' probabilities."""

from typing import Any

import numpy as np
from jaxtyping import Float

from dynax.core.arrays import as_array, is_pandas, is_traced
from dynax.core.checks import covariance_slack
from dynax.core.errors import InputError
from dynax.plot import arguments, canvas
from dynax.plot.marks import MOST_POINTS, draw_dots, extremes, stretch_starts

_MOST_NAMED = 12
"""The regimes of a legend: more would crowd the panels out."""
_MOST_DOTTED = 300
"""With more steps, dots on the line of the data would only thicken it."""


def _read(given: Any, named: int) -> np.ndarray:
    """Probabilities (T, K), or a path (T,) of whole numbers, below `named` if that is not 0."""
    is_array = is_pandas(given) or isinstance(given, list | tuple) or hasattr(given, "dtype")
    values = as_array(given, "result") if is_array else None
    if values is not None and values.size and not is_traced(values):
        values = np.asarray(values, np.float64)
        if values.ndim == 1 and ((values >= 0) & (values == values.round())).all():
            if 0 < named <= values.max():
                raise InputError(
                    f"names has {named} entries, but the path reaches {values.max():g}."
                )
            return values.astype(int)
        is_table = values.ndim == 2 and not (values < 0).any()
        if is_table and not (abs(values.sum(1) - 1) > covariance_slack(np.float32)).any():
            return np.nan_to_num(values)
    raise InputError(
        "result must be for one series, outside jax.jit: what filter or smooth returns for a "
        "model with regimes, a forecast's .states, probabilities (T, K), or a path (T,) from "
        "dx.viterbi. Of several series or chains, pick one, as in posts[0] or post.probs[:, 0]."
    )


def _edges(x: np.ndarray) -> np.ndarray:
    """Where each step's share of the time axis begins, and where the last one's ends."""
    is_dated = x.dtype.kind == "M"
    x = x.astype("datetime64[us]" if is_dated else np.float64)
    gaps = np.diff(x) if len(x) > 1 else x + (np.timedelta64(1, "D") if is_dated else 1) - x
    return np.concatenate([x[:1] - gaps[:1] / 2, x + np.append(gaps, gaps[-1])[: len(x)] / 2])


def _stack(
    ax: Any, edges: np.ndarray, shares: Float[np.ndarray, "T k"], styles: list[dict[str, Any]]
) -> None:
    """Bands that take their `shares` of the axes' height, averaged where steps are too many."""
    starts = stretch_starts(len(shares))
    shares = np.add.reduceat(shares, starts, dtype=float) / np.diff([*starts, len(shares)])[:, None]
    # Steps that repeat the one before add nothing to the outline.
    new = np.append(True, (shares[1:] != shares[:-1]).any(axis=1))
    x, shares = np.append(edges[starts][new], edges[-1]), np.vstack([shares[new], shares[-1:]])
    tops, across = shares.cumsum(axis=1), ax.get_xaxis_transform()
    for top, share, style in zip(tops.T, shares.T, styles, strict=True):
        ax.fill_between(x, top - share, top, step="post", transform=across, linewidth=0, **style)
    ax.set_xmargin(0)


def _draw_data(ax: Any, x: np.ndarray, values: Float[np.ndarray, " T"]) -> None:
    kept, seen = extremes(values), np.pad(~np.isnan(values), 1)
    ax.plot(x[kept], values[kept], color="0.2", linewidth=0.8)
    # A reading between two gaps has no line.
    dotted = seen[1:-1] & ((len(x) <= _MOST_DOTTED) | ~(seen[:-2] | seen[2:]))
    if dotted.any():
        draw_dots(ax, x, np.where(dotted, values, np.nan), color="0.2")


def _draw_path(ax: Any, edges: np.ndarray, path: np.ndarray, names: list[Any]) -> None:
    kept = extremes(path) if len(path) > MOST_POINTS else np.flatnonzero(np.diff(path, prepend=-1))
    ax.step(np.append(edges[kept], edges[-1]), path[[*kept, -1]], where="post", color="0.2")
    ax.set_ylim(-0.5, len(names) - 0.5)
    if len(names) <= _MOST_NAMED:
        ax.set_yticks(range(len(names)), map(str, names), parse_math=False, usetex=False)


def _colors(count: int) -> list[Any]:
    from matplotlib import colormaps, rcParams

    if count <= len(rcParams["axes.prop_cycle"]):
        return [f"C{regime}" for regime in range(count)]
    return list(colormaps["turbo"](np.linspace(0, 1, count)))


def regimes(
    result: Any,
    observed: Any = None,
    *,
    select: Any = None,
    names: Any = None,
    times: Any = None,
    ax: Any = None,
) -> Any:
    """Each sensor's data, shaded by the most probable regime, above all regimes' probabilities.

    Args:
        result: Anything with `.probs` (T, K), such probabilities, or a path from `dx.viterbi`.
        observed: The data, which get a panel for each column.
        select: The indices of the regimes to shade. By default, all.
        names: One for each regime, shaded or not.
        times: One for each step. By default, the pandas index.
        ax: Axes for each panel. Without one for the last, only the data are drawn.
    """
    given = getattr(result, "probs", result)
    names = [names] if isinstance(names, str) else None if names is None else list(names)
    values = _read(given, len(names or ()))
    is_path = values.ndim == 1
    path = values if is_path else np.where(values.any(axis=1), values.argmax(axis=1), -1)
    count = (len(names or ()) or int(path.max()) + 1) if is_path else values.shape[1]
    own = None if is_path else arguments.column_names(given)
    names = arguments.as_names(names, own or [f"Regime {k}" for k in range(count)])
    places = list(dict.fromkeys(arguments.as_selection(select, count, "select")))
    columns = [] if observed is None else list(arguments.as_columns(observed, "observed").T)
    if observed is not None:
        arguments.check_same_rows(observed, given)
    times = arguments.times_of(observed if is_pandas(observed) else given, times)

    if ax is None:
        heights = [2.2] * len(columns) + [1.1 if columns else 2.2]
        size = (8, 0.8 + sum(heights))
        ax = canvas.new_axes(len(heights), 1, size, sharex=True, height_ratios=heights)
    each = canvas.each_axes(ax, len(columns) + (not columns or np.size(ax) != len(columns)))
    x, colors = canvas.positions(times), _colors(count)
    edges, shaded = _edges(x), path[:, None] == np.array(places)
    sensors = arguments.sensor_names(len(columns), observed)
    for panel, own_ax in enumerate(each):
        canvas.set_time_axis(own_ax, times)
        is_data = panel < len(columns)
        is_named = panel == 0 and len(places) <= _MOST_NAMED and (is_data or not is_path)
        styles = [
            {
                "facecolor": colors[k],
                "alpha": 0.25 if is_data or is_path else 0.7,
                "label": canvas.as_legend_label(names[k]) if is_named else None,
            }
            for k in places
        ]
        if is_data:
            _draw_data(own_ax, x, columns[panel])
            own_ax.yaxis.label.set(**canvas.as_text(sensors[panel]))
        elif is_path:
            _draw_path(own_ax, edges, path, names)
        else:
            own_ax.set(ylim=(0, 1), ylabel="Probability")
        _stack(own_ax, edges, shaded if is_data or is_path else values[:, places], styles)
    each[-1].xaxis.label.set(**canvas.as_text(canvas.time_label(times)))
    each[0].figure.align_ylabels(each)
    canvas.add_legend(each[0])
    return ax
