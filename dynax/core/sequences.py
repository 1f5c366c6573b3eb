"""Many series of any lengths, as the verbs take them."""

from collections.abc import Mapping
from typing import Any, cast

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Int

from dynax.core.arrays import as_array
from dynax.core.checks import check_finite
from dynax.core.data import Data
from dynax.core.errors import InputError, naming_series
from dynax.core.frames.continuity import check_column_order
from dynax.core.frames.labels import Labels, on_sensors
from dynax.core.frames.spacing import check_spacing
from dynax.core.modules import with_fields
from dynax.core.packing import Group, Places, packed_array, packed_list
from dynax.core.precision import on_host
from dynax.numerics.sharding import indexable


def _labels(ys: list[Any], inputs: Any) -> tuple[Labels | None, ...] | None:
    for name, pieces in (("y", ys), ("inputs", () if inputs is None else inputs)):
        check_column_order((getattr(piece, "columns", None) for piece in pieces), name)
    each = []
    for number, y in enumerate(ys):
        with naming_series(number):
            each.append(Labels.of(y, None if inputs is None else inputs[number]))
    return tuple(each) if any(each) else None


class Sequences(eqx.Module):
    """Independent series under one model, for any verb.

    `series` is a list of series of any lengths, or one (B, T) or (B, T, m) array.
    `inputs` has an entry for each series; for `forecast`, each reaches as many steps past
    its series as are to be forecast. A `per_step` quantity covers the longest series, and
    shorter ones use its first entries.
    """

    groups: tuple[Group, ...]
    places: Places
    ahead: int = eqx.field(static=True)
    """How many steps the inputs reach past each series."""
    labels: tuple[Labels | None, ...] | None = eqx.field(static=True, repr=False)
    """Those of each series, if any came from pandas."""

    def __init__(self, series: Any, inputs: Any = None) -> None:
        if isinstance(series, Mapping) or hasattr(type(series), "get_group"):
            raise InputError(
                "series must be a list, as results go by position. Of a dict, pass "
                "list(series.values()); of a groupby, [part for _, part in series]."
            )
        if hasattr(series, "columns"):
            raise InputError(
                "A DataFrame is ambiguous as many series. For one series in each column, "
                "pass [frame[name] for name in frame]; for one of many sensors, pass [frame]."
            )
        if getattr(series, "dtype", np.dtype(object)).kind != "O":
            groups, self.ahead = packed_array(as_array(series, "series"), inputs)
            self.labels = None
        else:
            series = list(series)
            groups, self.ahead = packed_list(series, inputs)
            self.labels = _labels(series, None if inputs is None else list(inputs))
        self.groups, self.places = tuple(groups), Places.of(groups)

    @property
    def lengths(self) -> Int[np.ndarray, " series"]:
        """Each series' number of steps."""
        return self.places.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, number: int | slice) -> Any:
        """One series, or for a slice the `Sequences` of some, with their inputs."""
        labels = self.labels[number] if self.labels else None
        if not isinstance(number, slice):
            return on_sensors(self.data(number).y, cast(Labels | None, labels))
        each = [self.data(i) for i in range(len(self))[number]]
        inputs = None if self.groups[0].data.inputs is None else [data.inputs for data in each]
        return with_fields(Sequences([data.y for data in each], inputs), labels=labels)

    def __repr__(self) -> str:
        steps = " to ".join(map(str, sorted({self.lengths.min(), self.lengths.max()})))
        return f"Sequences({len(self)} series of {steps} steps)"

    def check_spacing(self, model: Any) -> None:
        """Refuse a pandas index for whose rows the model cannot take one step each."""
        passed, has_inputs = None, self.groups[0].data.inputs is not None
        for number, labels in enumerate(self.labels or ()):
            # The columns of one frame share an index, which need be read only once.
            if labels is not None and (has_inputs or not labels.index.identical(passed)):
                with naming_series(number):
                    check_spacing(labels, model, self.data(number).inputs if has_inputs else None)
                passed = labels.index

    def check_inputs(self) -> None:
        """Refuse a concrete input that is missing or infinite."""
        for group in self.groups:
            for row in np.flatnonzero(group.has_bad_inputs):
                for leaf in jax.tree.leaves(on_host(group.data.inputs)):
                    with naming_series(int(group.series[row])):
                        check_finite(leaf[row], "inputs", first_step=0)

    def data(self, number: int) -> Data:
        """One series and its inputs, without padding."""
        group, row, length = self.places.table[number].tolist()
        y, inputs, _ = indexable(self.groups[group].data)
        return Data(y[row, :length], jax.tree.map(lambda u: u[row, : length + self.ahead], inputs))
