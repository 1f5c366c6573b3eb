"""Whether pandas data that come in pieces fit together."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from dynax.core.arrays import is_pandas
from dynax.core.errors import InputError
from dynax.core.frames.labels import Labels
from dynax.core.frames.spacing import check_spacing

_KEPT = 16
"""Enough stamps to show a calendar's step."""


def check_column_order(pieces: Iterable[Any], name: str) -> None:
    """Refuse pieces whose columns, or None if unnamed, are the same ones in another order."""
    orders = {}
    for order in (list(columns) for columns in pieces if columns is not None):
        if (first := orders.setdefault(frozenset(order), order)) != order:
            raise InputError(
                f"The columns of {name} are {order}, after {first}, but they are read by "
                f"position. Put them in one order, as {name}[{first}] does."
            )


class History(NamedTuple):
    """What is remembered of the labels of a running filter's data."""

    columns: dict[str, Any]
    """Those of "y" and of "inputs", once they have had any."""
    stamps: Any = None
    """The last few, if the latest rows had any."""
    inputs: Any = None
    """All the inputs' numbers for each of `stamps`, among which may be the time steps."""

    def _named(self, **given: Any) -> dict[str, Any]:
        given = {name: columns for name, columns in given.items() if columns is not None}
        for name, columns in given.items():
            check_column_order([self.columns.get(name), columns], name)
        return self.columns | given

    def after_row(self, y: Any, u: Any) -> History:
        """The history after one step, whose stamp is unknown."""
        if self.stamps is None and not (is_pandas(y) or is_pandas(u)):
            return self
        y, u = (row.index if is_pandas(row) else None for row in (y, u))
        return History(self._named(y=y, inputs=u))

    def after_rows(self, y: Any, inputs: Any, rows: PyTree | None, model: Any) -> History:
        """The history after `y` and `inputs`, of which `rows` are the arrays."""
        columns = self._named(
            y=getattr(y, "columns", None), inputs=getattr(inputs, "columns", None)
        )
        if not is_pandas(y):
            return History(columns)
        stamps, leaves = y.index, [x.reshape(len(y), -1) for x in jax.tree.leaves(rows)]
        table = np.hstack([np.empty((len(y), 0)), *leaves])
        # An index that starts again at 0 only counts its own rows.
        if self.stamps is not None and not (stamps.dtype.kind == "i" and stamps[0] == 0):
            stamps = _joined(self.stamps, stamps)
            table = np.vstack([np.resize(self.inputs, (len(self.stamps), table.shape[1])), table])
            try:
                check_spacing(Labels(stamps, None), model, table if table.size else None)
            except InputError as error:
                raise InputError(f"y must go on from the rows before it. {error}") from None
        return History(columns, stamps[-_KEPT:], table[-_KEPT:].copy())


def _joined(earlier: Any, later: Any) -> Any:
    """The stamps end to end, under the calendar of the earlier ones if they keep to it."""
    from dynax.core.frames import stamps

    joined = earlier.append(later)
    if joined.dtype.kind != "M" or (step := getattr(earlier, "freq", None)) is None:
        return joined
    grid = stamps.date_grid(joined[0], len(joined), step)
    return grid if (grid == joined).all() else joined
