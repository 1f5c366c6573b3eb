"""Saying what is wrong with the order or spacing of times, and how to put it right."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from dynax.core.frames.stamps import (
    BY_ROW,
    JITTER,
    calendar_steps,
    elapsed,
    shown,
    step_of,
    usual,
)

_BY_TIME = (
    'For irregular times, give the model dt="inputs" and pass inputs=dx.time_steps(y.index, unit).'
)
_TRADING = (
    "If no time passes on those days, as on a market's holidays, say so with y.asfreq("
    "pd.offsets.CDay(holidays=pd.bdate_range(y.index[0], y.index[-1]).difference(y.index)))."
)


def _day_first(times: Any) -> str:
    """A remark, if the dates would be regular with day and month swapped where they can be."""
    if not isinstance(times, pd.DatetimeIndex) or len(times) < 4:
        return ""
    wall: Any = times.tz_localize(None)
    can = wall.day <= 12
    month, day = np.where(can, wall.day, wall.month), np.where(can, wall.month, wall.day)
    days = pd.to_datetime(pd.DataFrame({"year": wall.year, "month": month, "day": day}))
    swapped = (pd.DatetimeIndex(days) + (wall - wall.normalize())).sort_values()
    if swapped.equals(wall.sort_values()) or not swapped.is_unique or step_of(swapped) is None:
        return ""
    return (
        " Day and month seem to be swapped: parse the dates again with an explicit format, "
        'such as "%d/%m/%Y", or with dayfirst=True. If they are right, read on.'
    )


def why_unsorted(times: Any) -> str:
    """The message for times that somewhere run backwards."""
    row = int(np.argmax(times[1:] < times[:-1])) + 1
    return (
        f"The index of y is not sorted: {shown(times[row])} at step {row} comes after "
        f"{shown(times[row - 1])}.{_day_first(times)} Pass y.sort_index(). {BY_ROW}"
    )


def _why_repeated(times: Any) -> str:
    row = int(np.argmax(times.duplicated()))
    return (
        f"The index of y has the duplicate stamp {shown(times[row])}, at steps {row - 1} and "
        f"{row}. Keep one row for each stamp, as y.groupby(level=0).mean() does; for many series, "
        f"use dx.Sequences. {_BY_TIME} {BY_ROW}"
    )


def _skipped_dates(dates: pd.DatetimeIndex) -> tuple[pd.Index, str] | None:
    """The fewest dates that would complete a calendar, and the advice on adding them."""
    found, wall = [], dates.tz_localize(None)
    for step in calendar_steps(dates):
        grid = pd.date_range(wall[0], wall[-1], freq=step)
        if wall.isin(grid).all() and len(grid) > len(wall):
            found.append((grid.difference(wall), step))
    if not found:
        return None
    skipped, step = min(found, key=lambda pair: len(pair[0]))
    name = f"pd.DateOffset(months={step.months})" if step.kwds.get("months") else repr(step.freqstr)
    trading = f" {_TRADING}" if isinstance(step, pd.offsets.BDay) else ""
    return skipped, f"y.asfreq({name}).{trading}"


def _filling(times: Any, gap: Any) -> str:
    if isinstance(times, pd.PeriodIndex):
        every = "" if gap == times.freq else f"[::{gap.n // times.freq.n}]"
        return f"y.reindex(pd.period_range(y.index[0], y.index[-1]){every})."
    if times.dtype.kind in "mM":
        kind, freq = "date" if times.dtype.kind == "M" else "timedelta", to_offset(gap).freqstr
        return f"y.reindex(pd.{kind}_range(y.index[0], y.index[-1], freq={freq!r}))."
    if times.dtype.kind == "i":
        return f"y.reindex(range({times[0]}, {times[-1] + 1}, {gap}))."
    return f"y.reindex on times {gap:g} apart."


def _why_skipped(times: Any, first: Any, count: int, fix: str) -> str:
    others = f" and {count - 1} more" if count > 1 else ""
    return (
        f"The index of y skips {shown(first)}{others}, but the model takes one step for each row."
        f"{_day_first(times)} Keep such rows as missing values, rather than dropping them: "
        f"use {fix} {_BY_TIME} {BY_ROW}"
    )


def _date_format(times: Any) -> str | None:
    """That of whole numbers such as 201001 or 20100131, if all are dates of these centuries."""
    if times.dtype.kind != "i" or str(times[0])[:2] not in ("18", "19", "20"):
        return None
    form = {6: "%Y%m", 8: "%Y%m%d"}.get(len(str(times[0])))
    is_dated = form and not pd.to_datetime(times.astype(str), format=form, errors="coerce").hasnans
    return form if is_dated else None


def why_uneven(times: Any) -> str:
    """The message for sorted times that have no one step."""
    if not times.is_unique:
        return _why_repeated(times)
    if form := _date_format(times):
        return (
            f"The index of y holds dates as numbers, such as {times[0]}, which are not evenly "
            f"spaced. Parse them with pd.to_datetime(y.index, format={form!r}). {BY_ROW}"
        )
    if isinstance(times, pd.DatetimeIndex) and (found := _skipped_dates(times)):
        return _why_skipped(times, found[0][0], len(found[0]), found[1])
    gaps = np.diff(elapsed(times))
    steps, typical = gaps / usual(gaps), int(np.argmax(gaps == usual(gaps)))
    gap, whole = times[typical + 1] - times[typical], np.maximum(np.round(steps), 1)
    if whole.max() > 1 and np.abs(steps - whole).max() <= JITTER:
        first = times[int(np.argmax(whole > 1))] + gap
        return _why_skipped(times, first, int(np.sum(whole - 1)), _filling(times, gap))
    row = int(np.argmax(np.abs(steps - 1))) + 1
    return (
        f"The index of y is not evenly spaced, but the model takes one step for each row: "
        f"{shown(times[row])} at step {row} follows {shown(times[row - 1])}, where the usual gap "
        f"is {shown(gap)}.{_day_first(times)} Put y on a grid, as y.resample(...).mean() does. "
        f"{_BY_TIME} {BY_ROW}"
    )
