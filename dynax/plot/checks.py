"""What a filter's innovations look like, beside what they should look like."""

from statistics import NormalDist
from typing import Any

import numpy as np

from dynax.core.checks import check_level
from dynax.core.errors import InputError
from dynax.diagnostics.diagnosis import Diagnosis
from dynax.plot import arguments, canvas
from dynax.plot.marks import draw_dots, fill

_EXPECTED = {"color": "0.5", "alpha": 0.2, "linewidth": 0, "zorder": 0.5}
_MOST_NAMED = 8
"""The sensors of a legend: more would crowd the panels out."""
_QUANTILES = 500


def _draw_nis(ax: Any, x: np.ndarray, report: Diagnosis, level: float) -> None:
    nis = report.nis
    lower, upper = map(np.asarray, nis.band(level))
    fill(ax, x, lower, upper, step="mid", **_EXPECTED)
    draw_dots(ax, x, np.asarray(nis.values))
    ax.set_title(f"NIS: {100 * nis.outside(level):.1f}% outside the band", loc="left")


def _draw_autocorrelation(ax: Any, report: Diagnosis, reach: float) -> None:
    values, stderr = np.asarray(report.autocorrelation), np.asarray(report.autocorrelation_stderr)
    (count, sensors), lags = values.shape, np.arange(1, len(values) + 1)
    ax.use_sticky_edges = False
    for sensor in range(sensors):
        # Each sensor has its own band, as its gaps are its own.
        at, half = lags + (sensor - (sensors - 1) / 2) / sensors, reach * stderr[:, sensor]
        ax.bar(at, 2 * half, 1 / sensors, -half, **_EXPECTED)
        ax.bar(at, values[:, sensor], 0.5 / sensors, color=f"C{sensor}")
    ax.axhline(0, color="0.35", linewidth=0.8)
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="Lag", xlim=(0.5, count + 0.5))
    ax.set_title("Autocorrelation", loc="left")


def _draw_quantiles(ax: Any, columns: np.ndarray) -> None:
    for sensor, column in enumerate(columns):
        values = np.sort(column[np.isfinite(column)])
        # Of many values, those that are evenly spaced on the normal scale, tails and all.
        ranks = np.arange(len(values))
        if len(values) > _QUANTILES:
            edge = NormalDist().inv_cdf(0.5 / len(values))
            shares = [NormalDist().cdf(z) for z in np.linspace(edge, -edge, _QUANTILES)]
            ranks = np.unique((np.array(shares) * len(values)).astype(int))
        normal = [NormalDist().inv_cdf((rank + 0.5) / len(values)) for rank in ranks]
        ax.plot(normal, values[ranks], ".", markersize=4, color=f"C{sensor}")
    ax.axline((0, 0), slope=1, color="0.35", linewidth=0.8)
    ax.set_xlabel("Standard normal")
    ax.set_title("Quantiles", loc="left")


def diagnostics(
    report: Diagnosis, *, times: Any = None, level: float = 0.95, ax: Any = None
) -> Any:
    """Four panels of what `dx.diagnose` found, with a colour for each sensor.

    They show the standardised innovations, their sum of squares, their autocorrelation and
    their quantiles. Under a right model a share `level` of the marks lies in the grey bands.
    """
    if not isinstance(report, Diagnosis):
        raise InputError(f"report must be what dx.diagnose returns, not {type(report).__name__}.")
    reach, z = NormalDist().inv_cdf(0.5 + check_level(level) / 2), report.standardised
    columns, times = np.asarray(z).T, arguments.times_of(z, times)
    if getattr(times, "nlevels", 1) > 1:
        times = np.arange(len(z))
    if ax is None:
        ax = canvas.new_axes(2, 2, (10, 6))
        ax[0].figure.suptitle(f"The filter is {report.verdict}")
    errors, nis, autocorrelation, quantiles = canvas.each_axes(ax, 4)
    for over_time in (errors, nis):
        canvas.set_time_axis(over_time, times)
        over_time.xaxis.label.set(**canvas.as_text(canvas.time_label(times)))
    x, names = canvas.positions(times), arguments.column_names(z) or range(len(columns))
    for sensor, (name, column) in enumerate(zip(names, columns, strict=True)):
        label = canvas.as_legend_label(name) if 1 < len(columns) <= _MOST_NAMED else None
        draw_dots(errors, x, column, color=f"C{sensor}", label=label)
    errors.axhspan(-reach, reach, **_EXPECTED)
    errors.set_title("Standardised innovations", loc="left")
    if (entries := errors.get_legend_handles_labels())[0]:
        quantiles.legend(*entries, loc="upper left", frameon=False, fontsize="small", markerscale=2)
    _draw_nis(nis, x, report, level)
    _draw_autocorrelation(autocorrelation, report, reach)
    _draw_quantiles(quantiles, columns)
    return ax
