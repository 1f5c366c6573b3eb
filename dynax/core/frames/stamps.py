"""Reading an index as times: their order, their step, and the times that follow them."""

import contextlib
import datetime
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from dynax.core.errors import InputError

JITTER = 0.01
"""How far, in steps, a stamp may lie from its place: 1958.208 stands for a month of 1958."""

BY_ROW = "To count each row as one step whatever its stamp, pass y.reset_index(drop=True)."

_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal")


def shown(stamp: Any) -> str:
    """A stamp as a user would write it."""
    return str(stamp).removesuffix(" 00:00:00")


def as_times(index: pd.Index, name: str = "y") -> Any:
    """The index as dates, periods, durations or NumPy's numbers, with none missing."""
    if isinstance(index, pd.MultiIndex):
        raise InputError(
            f"{name} has a MultiIndex, but needs one level of times. For many series, pass "
            "dx.Sequences([part.droplevel(0) for _, part in y.groupby(level=0)]). " + BY_ROW
        )
    if index.hasnans:
        row = int(np.argmax(index.isna()))
        after = f", after {shown(index[row - 1])}" if row else ""
        raise InputError(
            f"The index of {name} has a missing stamp ({index[row]}) at step {row}{after}. "
            f"Correct it, or drop such rows with {name}[{name}.index.notna()]."
        )
    if isinstance(index, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex | pd.RangeIndex):
        return index
    index = pd.Index(index.to_numpy())
    kind = index.inferred_type
    if kind in _NUMBERS:
        return index.astype(np.int64 if kind == "integer" else np.float64)
    if kind in ("datetime64", "timedelta64", "period"):
        return index
    if kind in ("date", "datetime"):
        # Stamps with several UTC offsets share no time zone but UTC.
        return pd.to_datetime(index, utc=getattr(index[0], "tzinfo", None) is not None)
    held = (
        "text"
        if any(isinstance(stamp, str) for stamp in index)
        else f"{type(index[0]).__name__} objects"
    )
    raise InputError(
        f"The index of {name} holds {held}, from {index[0]!r} to {index[-1]!r}, so its order "
        "and spacing are unknown. Drop any rows of totals or notes, and parse the dates with "
        f"pd.to_datetime({name}.index, format=...). {BY_ROW}"
    )


def elapsed(times: Any) -> Float[np.ndarray, " T"]:
    """The time since the first stamp, in the index's own unit."""
    numbers = times.to_numpy() if times.dtype.kind in "if" else times.asi8
    return (numbers - numbers[0]).astype(np.float64)


def duration(unit: Any) -> np.timedelta64:
    """A user's unit of time, such as "s", "15min" or a `timedelta`."""
    with contextlib.suppress(ValueError):
        if isinstance(unit, str | datetime.timedelta | np.timedelta64):
            length: Any = pd.Timedelta(f"1{unit}" if str(unit).isalpha() else unit)
            if length > pd.Timedelta(0):
                return length.to_timedelta64()
    raise InputError(f'Dates and durations need a unit, such as "1s" or "1D", not {unit!r}.')


def usual(gaps: Any) -> Any:
    """A median that is one of the gaps."""
    return np.quantile(gaps, 0.5, method="lower")


def calendar_steps(dates: Any) -> Iterator[Any]:
    """The offsets by which sorted dates might advance, were none of them skipped.

    `pandas.infer_freq` needs three dates, overlooks some gaps and misses the 15th of each month.
    """
    wall, offsets = dates.tz_localize(None).to_numpy(), pd.offsets
    hours = usual(np.diff(wall)) / np.timedelta64(1, "h")
    days, first = int(hours // 24), dates[0]
    if days >= 26 and (months := round(days / 30.4375)):
        yield from (offsets.MonthBegin(months), offsets.MonthEnd(months))
        yield pd.DateOffset(months=months)
        yield from (offsets.BMonthBegin(months), offsets.BMonthEnd(months))
    if days:
        yield offsets.Day(days) if days % 7 else offsets.Week(days // 7, weekday=first.weekday())
    if 1 <= days <= 3:
        yield offsets.BDay()
    if 13 <= days <= 17:
        yield from (offsets.SemiMonthBegin(), offsets.SemiMonthEnd())
    if days in (28, 35) and first.day <= 28:
        yield offsets.WeekOfMonth(week=(first.day - 1) // 7, weekday=first.weekday())
    if hours == 1 and np.diff(wall).max() >= np.timedelta64(17, "h"):
        yield offsets.BusinessHour()


def date_grid(first: Any, count: int, step: Any) -> pd.DatetimeIndex:
    """`count` dates from `first` on."""
    is_days = isinstance(step, pd.offsets.Day)
    is_duration = isinstance(step, pd.Timedelta | pd.offsets.Tick) and not is_days
    if first.tz is not None and not is_duration:
        wall: Any = pd.date_range(
            first.tz_localize(None), periods=count, freq=step, unit=first.unit
        )
        if wall.tz_localize(first.tz, "NaT", "NaT").hasnans:
            # Some day's stamp falls in the hour that a change of clocks skips or repeats.
            return wall.tz_localize(first.tz, np.ones(count, bool), "shift_forward")
    return pd.date_range(first, periods=count, freq=step, unit=first.unit)


def _is_grid(dates: Any, step: Any) -> bool:
    return bool((date_grid(dates[0], len(dates), step) == dates).all())


def _advances_by(dates: Any, step: Any) -> bool:
    """Whether the dates are a whole grid. pandas builds some grids slowly, but shifts them fast."""
    if not (step.is_on_offset(dates[0]) and _is_grid(dates[:2], step)):
        return False
    wall = dates.tz_localize(None)
    shifts = not isinstance(step, pd.offsets.WeekOfMonth | pd.offsets.BusinessHour)
    return (shifts and (wall[:-1] + step).equals(wall[1:])) or _is_grid(dates, step)


def _calendar_step(dates: pd.DatetimeIndex) -> Any:
    return next((step for step in calendar_steps(dates) if _advances_by(dates, step)), None)


def step_of(times: Any) -> Any:
    """What leads from each of the sorted, distinct times to the next; None if nothing does."""
    if isinstance(times, pd.RangeIndex):
        return times.step
    if not isinstance(times, pd.PeriodIndex) and getattr(times, "freq", None) is not None:
        return times.freq
    if len(times) == 1:
        return times.freq if isinstance(times, pd.PeriodIndex) else {"i": 1}.get(times.dtype.kind)
    if isinstance(times, pd.DatetimeIndex) and (step := _calendar_step(times)) is not None:
        return step
    since, gaps = elapsed(times), len(times) - 1
    if np.abs(since - np.linspace(0, since[-1], len(since))).max() > JITTER * since[-1] / gaps:
        return None
    if isinstance(times, pd.PeriodIndex):
        return times[1] - times[0]
    step: Any = (times[-1] - times[0]) / gaps
    return int(np.round(step)) if times.dtype.kind == "i" else step


def following(times: Any, step: Any, count: int) -> pd.Index:
    """The `count` times after the last."""
    last = times[-1]
    if isinstance(times, pd.DatetimeIndex):
        future = date_grid(last, count + 1, step)[1:]
    elif isinstance(times, pd.TimedeltaIndex):
        future = pd.timedelta_range(last, periods=count + 1, freq=step)[1:]
    elif times.dtype.kind == "i":
        future = pd.RangeIndex(last + step, last + step * (count + 1), step)
    else:
        future = pd.Index([last + step * ahead for ahead in range(1, count + 1)])
    return future.rename(times.name)
