"""Whether a model may take one step for each row of an index, and the stamps of a forecast."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
import paramax
from jaxtyping import Float, PyTree

from dynax.core.arrays import is_traced
from dynax.core.errors import InputError
from dynax.core.frames.labels import Labels
from dynax.core.time_variation import is_per_step

STEPS_AHEAD = "steps ahead"
"""The name of the index of a forecast whose stamps are unknown."""


def time_steps(index: Any, unit: Any = None) -> Any:
    """A Series of the time since the stamp before, starting with 0: inputs for `dt="inputs"`.

    For dates and durations, `unit` is the length of one unit of time, such as "1s" or "1D".
    Numbers and periods are in their own units.
    """
    import pandas as pd

    from dynax.core.frames import stamps

    index = pd.Index(index.index if isinstance(index, pd.DataFrame) else index)
    times = _sorted_times(index)
    if times.dtype.kind not in "mM" and unit is not None:
        raise InputError("unit is for dates and durations. Numbers and periods have their own.")
    gaps = np.diff(stamps.elapsed(times), prepend=0.0)
    if times.dtype.kind in "mM":
        gaps /= stamps.duration(unit) / np.timedelta64(1, times.unit)
    return pd.Series(gaps, index, name="dt")


def _sorted_times(index: Any) -> Any:
    from dynax.core.frames import stamps, unevenness

    times = stamps.as_times(index)
    if not times.is_monotonic_increasing:
        raise InputError(unevenness.why_unsorted(times))
    return times


def _step(times: Any) -> Any:
    from dynax.core.frames import stamps

    return stamps.step_of(times) if times.is_unique else None


def _transition_varies(model: Any) -> bool:
    def varies(model: Any) -> bool:
        model = paramax.unwrap(model)
        quantities = getattr(model, "F", None), getattr(model, "Q", None)
        return any(is_per_step(quantity) or callable(quantity) for quantity in quantities)

    return eqx.filter_eval_shape(varies, model)


def _clocks(times: Any, model: Any, inputs: PyTree) -> Iterator[Float[np.ndarray, " steps"]]:
    """The columns of inputs and `per_step` quantities that hold the gaps, in any unit."""
    from dynax.core.frames import stamps

    gaps = np.diff(stamps.elapsed(times))
    varying = [node for node in jax.tree.leaves(model, is_per_step) if is_per_step(node)]
    for leaf in jax.tree.leaves((inputs, varying)):
        if gaps.any() and not is_traced(leaf) and np.ndim(leaf) and len(leaf) >= len(times):
            for column in np.reshape(np.asarray(leaf, np.float64), (len(leaf), -1)).T:
                own = column[1 : len(times)]
                wanted = gaps * own.sum() / gaps.sum()
                if own.sum() > 0 and np.allclose(own, wanted, rtol=stamps.JITTER, atol=0):
                    yield column


def _has_clock(times: Any, model: Any, inputs: PyTree) -> bool:
    return any(True for _ in _clocks(times, model, inputs))


def _keeps_time(times: Any, model: Any, inputs: PyTree) -> bool:
    """Whether the model can tell a long gap from a short one."""
    return _has_clock(times, model, inputs) or _transition_varies(model)


def _check_gaps_are_not_times(times: Any, model: Any, inputs: PyTree) -> None:
    """Refuse the times themselves as the `dt` of a ready-made model."""
    if not getattr(model, "reads_time_steps", False) or len(times) < 4 or is_traced(inputs):
        return
    changes = jax.tree.map(lambda x: np.diff(np.asarray(x, float), axis=0, prepend=0), inputs)
    if _has_clock(times, None, changes) and not _has_clock(times, None, inputs):
        raise InputError(
            "inputs holds the times themselves, but dt is the time since the step before. Pass "
            "dx.time_steps(y.index, unit). If the inputs are right, pass y.to_numpy()."
        )


def check_spacing(labels: Labels | None, model: Any, inputs: PyTree) -> None:
    """Refuse an index that is unsorted, or uneven under a model whose steps are all alike."""
    if labels is None:
        return
    from dynax.core.frames import unevenness

    times = _sorted_times(labels.index)
    if len(times) > 1 and _step(times) is None:
        if not _keeps_time(times, model, inputs):
            raise InputError(unevenness.why_uneven(times))
        _check_gaps_are_not_times(times, model, inputs)


def labels_ahead(labels: Labels | None, model: Any, inputs: PyTree, steps: int) -> Labels | None:
    """The labels of a forecast: the inputs' stamps, or those that continue the index.

    Where neither says when the steps fall, they are numbered from 1.
    """
    if labels is None:
        return None
    import pandas as pd

    from dynax.core.frames import stamps

    times = stamps.as_times(labels.index)
    step = _step(times)
    if labels.input_index is not None:
        _check_inputs_ahead(times, step, labels.input_index, model, inputs)
        return Labels(labels.input_index[len(times) :].rename(times.name), labels.columns)
    clocks = _clocks(times, model, inputs)
    changes_pace = any(not np.allclose(dt[1:], dt[1], stamps.JITTER, 0) for dt in clocks)
    if step is None or (changes_pace and _transition_varies(model)):
        return Labels(pd.RangeIndex(1, steps + 1, name=STEPS_AHEAD), labels.columns)
    return Labels(stamps.following(times, step, steps), labels.columns)


def _check_inputs_ahead(times: Any, step: Any, index: Any, model: Any, inputs: PyTree) -> None:
    """Refuse inputs whose stamps past the data are not the steps that the model takes."""
    from dynax.core.frames import stamps

    stamped = stamps.as_times(index, "inputs")
    given = stamped[len(times) :]
    wanted = None if step is None else stamps.following(times, step, len(given))
    if wanted is not None and (given == wanted).all():
        return
    if stamped.is_monotonic_increasing and (
        _step(stamped) is not None or _keeps_time(stamped, model, inputs)
    ):
        return
    row = 0 if wanted is None else int(np.argmax(given != wanted))
    due = "a later stamp" if wanted is None else stamps.shown(wanted[row])
    raise InputError(
        f"The index of inputs goes on with {stamps.shown(given[row])} at step {len(times) + row}, "
        f"where the forecast needs {due}. Give inputs a row for each step ahead, in order, or "
        "pair rows by position with inputs.to_numpy()."
    )
