"""Axes, their time axis, and text on them."""

from typing import Any

import numpy as np

from dynax.core.errors import InputError


def new_axes(rows: int, columns: int, size: tuple[float, float], **options: Any) -> Any:
    """Axes on a new pyplot figure: one, or a flat array of them."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            "dx.plot needs matplotlib. Install it, or from dynax's folder: pip install '.[plot]'"
        ) from error
    grid = pyplot.subplots(rows, columns, figsize=size, layout="constrained", **options)[1]
    for ax in np.ravel(grid):
        ax.spines[["top", "right"]].set_visible(False)
    return grid.ravel() if rows * columns > 1 else grid


def each_axes(ax: Any, count: int, may_share: bool = False) -> list[Any]:
    """The axes for each of `count` panels."""
    given = list(np.ravel(ax))
    if not all(hasattr(one, "plot") and hasattr(one, "xaxis") for one in given):
        raise InputError(f"ax must be matplotlib axes, not {ax!r}.")
    if len(given) != count and not (may_share and len(given) == 1):
        raise InputError(f"ax has {len(given)} axes, but the plot has {count} panels.")
    return given * (count // len(given))


def as_text(name: Any) -> dict[str, Any]:
    """The properties of a `Text` that shows a user's name as it is."""
    return {"text": str(name), "parse_math": False, "usetex": False}


def as_legend_label(name: Any) -> str:
    """A user's name as an artist's label, in which `$` starts maths and `_` hides it."""
    label = str(name).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + label if label.startswith("_") else label


def add_legend(ax: Any) -> None:
    """A legend above the axes' right end, where it hides nothing."""
    if count := len(ax.get_legend_handles_labels()[0]):
        ax.legend(
            loc="lower right",
            bbox_to_anchor=(1, 1),
            ncols=min(count, 4),
            frameon=False,
            fontsize="small",
            borderaxespad=0,
            columnspacing=1.2,
            handlelength=1.5,
        )


def positions(times: Any) -> np.ndarray:
    """Times as matplotlib takes them: numbers, or `datetime64` in UTC."""
    if hasattr(times, "to_timestamp") and hasattr(times, "freq"):
        times = times.to_timestamp()
    if getattr(times, "tz", None) is not None:
        times = times.tz_convert(None)
    times = np.asarray(times)
    if times.dtype.kind in "OUT":
        import pandas as pd

        from dynax.core.frames.stamps import as_times

        return positions(as_times(pd.Index(times), "times"))
    return times / np.timedelta64(1, "s") if times.dtype.kind == "m" else times


def set_time_axis(ax: Any, times: Any) -> None:
    """Give dates short labels in their own zone, unless the axis is in use already."""
    if positions(times[:1]).dtype.kind == "M" and not ax.xaxis.have_units():
        from matplotlib import dates

        zone = getattr(times, "tz", None)
        locator = dates.AutoDateLocator(zone, minticks=4, maxticks=10)
        ax.xaxis_date(zone)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, zone))


def time_label(times: Any) -> str:
    """What the time axis shows."""
    name = getattr(times, "name", None)
    if times.dtype.kind == "m":
        return "Seconds" if name is None else f"{name}, seconds"
    counts = times.dtype.kind == "i" and np.array_equal(times, np.arange(len(times)))
    return str(name) if name is not None else "Step" if counts else ""
