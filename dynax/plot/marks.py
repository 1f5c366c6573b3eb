"""Lines, bands and dots for one quantity over time, however long the series."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

MOST_POINTS = 20_000
"""A longer line or band is thinned: no screen shows more, and it is slow to draw."""
_STRETCHES = 2_000


class Band(NamedTuple):
    """One quantity's mean, and the ends of its interval, which may be infinite."""

    mean: Float[np.ndarray, " T"]
    lower: Float[np.ndarray, " T"]
    upper: Float[np.ndarray, " T"]


def _width(count: int) -> int:
    """How many steps are drawn as one."""
    return 1 if count <= MOST_POINTS else -(-count // _STRETCHES)


def stretch_starts(count: int) -> Int[np.ndarray, " stretches"]:
    """The first of each run of steps that are drawn as one."""
    return np.arange(0, count, _width(count))


def extremes(values: Float[np.ndarray, " T"]) -> Int[np.ndarray, " kept"]:
    """The ends, and the lowest and highest step of each stretch, so that no spike is lost."""
    width, last = _width(len(values)), len(values) - 1
    rows = np.pad(values, (0, -len(values) % width), "edge").reshape(-1, width)
    low = np.where(np.isnan(rows), np.inf, rows).argmin(axis=1)
    high = np.where(np.isnan(rows), -np.inf, rows).argmax(axis=1)
    starts = stretch_starts(len(values))
    return np.unique(np.minimum(np.r_[0, starts + low, starts + high, last], last))


def draw_dots(ax: Any, x: np.ndarray, values: Float[np.ndarray, " T"], **style: Any) -> None:
    """Every observation: thinning them would misstate how many lie far out."""
    size = float(np.clip(90 / np.sqrt(len(values)), 2.5, 6))
    style = {"color": "0.35", "zorder": 1.5, "rasterized": len(values) > MOST_POINTS} | style
    ax.plot(x, values, ".", markersize=size, markeredgewidth=0, **style)


def join_dots(ax: Any, x: np.ndarray, values: Float[np.ndarray, " T"]) -> None:
    """A faint line through observations that no mean runs through. It breaks at gaps."""
    kept = extremes(values)
    ax.plot(x[kept], values[kept], color="0.7", linewidth=0.8, zorder=1.4)


def _envelope(x: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, ...]:
    """The widest ends of each stretch."""
    starts = np.union1d(stretch_starts(len(x)), [len(x) - 1])
    return x[starts], np.fmin.reduceat(lower, starts), np.fmax.reduceat(upper, starts)


def fill(ax: Any, x: np.ndarray, lower: np.ndarray, upper: np.ndarray, **style: Any) -> None:
    """The area between two curves, where they are finite."""
    ax.fill_between(*_envelope(x, lower, upper), **style)


def _shade_unbounded(ax: Any, x: np.ndarray, band: Band, color: Any) -> None:
    """Fill the axes' whole height, up to the steps on either side that have a band."""
    x, _, upper = _envelope(x, band.lower, band.upper)
    where = np.convolve(np.isinf(upper), np.ones(3))[1:-1] > 0
    across = ax.get_xaxis_transform()
    ax.fill_between(x, 0, 1, where=where, transform=across, color=color, alpha=0.1, linewidth=0)


def _frame(ax: Any, limits: np.ndarray, band: Band) -> None:
    """Fit the view to the band, but for first steps so vague that they would flatten the rest."""
    ax.dataLim.intervaly = limits
    widths = band.upper - band.lower
    if (known := np.isfinite(widths)).any():
        typical = np.median(widths[known])
        span = np.ptp(band.mean[widths <= typical])
        shown = known & np.logical_or.accumulate(widths <= max(5 * typical, span))
        ends = [(0, band.lower[shown].min()), (0, band.upper[shown].max())]
        ax.update_datalim(ends, updatex=False)
    ax.autoscale_view()


def draw_band(
    ax: Any, x: np.ndarray, band: Band, label: str | None, band_label: str | None
) -> None:
    """A mean in the axes' next colour, with its interval. An undetermined mean is left out."""
    mean = np.where(np.isfinite(band.upper - band.lower), band.mean, np.nan)
    kept, is_lone, limits = extremes(mean), len(x) == 1, ax.dataLim.intervaly.copy()
    (line,) = ax.plot(x[kept], mean[kept], label=label, marker="o" if is_lone else None)
    color = line.get_color()
    style = {"color": color, "alpha": 0.25, "label": band_label}
    if is_lone:
        ax.vlines(x, band.lower, band.upper, linewidth=6, **style)
    else:
        fill(ax, x, band.lower, band.upper, linewidth=0, **style)
    if np.isinf(band.upper).any():
        _shade_unbounded(ax, x, band, color)
    _frame(ax, limits, band)
