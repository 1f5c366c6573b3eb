"""A model to start a fit from, when only the number of states is known."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from dynax.api.batching import as_series
from dynax.api.starting import each_series
from dynax.core.arrays import is_traced
from dynax.core.checks import check_count, check_observations
from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.parameters import covariance, free
from dynax.learning.subspace import Table, identify_matrices
from dynax.models.linear_gaussian import LinearGaussian

Standardised = tuple[list[Table], np.ndarray, np.ndarray]


def _tables(data: Data) -> tuple[Table, Table]:
    """One series and its inputs, of which there may be no columns."""
    y, inputs = np.asarray(data.y, np.float64), data.inputs
    check_observations(y)
    if inputs is None:
        return y, y[:, :0]
    if getattr(inputs, "ndim", None) not in (1, 2):
        raise InputError("B and D multiply the inputs, which must be one (T, k) array.")
    return y, np.asarray(inputs, np.float64)[: len(y)].reshape(len(y), -1)


def _check_sensors(y: Table) -> None:
    spans = np.fmax.reduce(y, axis=0) - np.fmin.reduce(y, axis=0)
    if len(idle := np.flatnonzero(~(spans > 0))):
        raise InputError(
            f"Columns {idle.tolist()} of y are constant or all missing, so they have no noise "
            "to learn. Leave them out."
        )


def _standardised(tables: tuple[Table, ...]) -> Standardised:
    """The tables in units of their common spread, and their means and spreads."""
    whole = np.vstack(tables)
    varies = np.nanmax(whole, axis=0) > np.nanmin(whole, axis=0)
    mean = np.where(varies, np.nanmean(whole, axis=0), whole[0])
    sd = np.where(varies, np.nanstd(whole, axis=0), 1)
    return [(table - mean) / sd for table in tables], mean, sd


def standardised_series(series: Iterable[Data]) -> tuple[Standardised, Standardised]:
    """The observations and the inputs of series on the host."""
    ys, us = zip(*map(_tables, series), strict=True)
    _check_sensors(np.vstack(ys))
    return _standardised(ys), _standardised(us)


def identify(y: Any, *, states: int, inputs: Any = None, diagonal: bool = False) -> LinearGaussian:
    """A wrapped `LinearGaussian` that roughly explains `y`, for `fit` to start from.

    The data cannot tell the states' units, so `Q` is held at the identity. The first state
    starts near zero, with the spread of all the others.

    Args:
        y: One series or `Sequences`, which may have gaps.
        states: The size of the state, which may be above or below the number of sensors.
        inputs: A row for each step. With them, `B`, `D`, `b` and `m0` are learned too.
        diagonal: Whether the sensors' noises are independent.
    """
    states, data = check_count(states, "states"), as_series(y, inputs, None)
    if is_traced(data):
        raise InputError("identify runs in NumPy, so it cannot be traced.")
    (ys, y_mean, y_sd), (us, u_mean, u_sd) = standardised_series(each_series(data))
    found = identify_matrices(ys, us, states)

    B, D = found.B / u_sd, y_sd[:, None] * found.D / u_sd
    R = found.R * np.outer(y_sd, y_sd)
    # `b` and `d` together can shift all the states. If `m0` resisted, EM would crawl that way.
    driven = {"b": -B @ u_mean, "B": B, "D": D, "m0": np.zeros(states)} if len(u_mean) else {}
    return LinearGaussian(
        F=free(found.F),
        Q=1.0,
        H=free(y_sd[:, None] * found.H),
        R=covariance(R.diagonal() if diagonal else R),
        d=free(y_mean - D @ u_mean),
        P0=found.spread,
        **{name: free(value) for name, value in driven.items()},
    )
