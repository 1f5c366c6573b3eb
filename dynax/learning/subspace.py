"""A linear model read off the data, by canonical variate analysis (Larimore 1990).

A state is what the past says about the future. So the combinations of the recent past
that best predict the near future stand in for the states, and regressions on them give the
matrices. The result is a starting point for a fit, and not an estimate in its own right.

Everything here is in float64, on variables with mean 0 and variance 1.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view

from dynax.core.errors import InputError

Table = Float[np.ndarray, "steps columns"]

_SHORTEST_WINDOW = 10
"""The steps of past and of future to use, if the data are long enough."""

_ROWS_PER_COLUMN = 5

_RIDGE = 1e-10
"""The share of the largest variance below which a direction counts as constant."""

_LEAST_NOISE = 0.02
"""The share of each noise that is spread evenly, since EM cannot move a state that has none."""


class Matrices(NamedTuple):
    """A model whose state noise is the identity."""

    F: Float[np.ndarray, "n n"]
    B: Float[np.ndarray, "n k"]
    H: Float[np.ndarray, "m n"]
    D: Float[np.ndarray, "m k"]
    R: Float[np.ndarray, "m m"]
    spread: float
    """The states' variance in the direction in which it is largest."""


def bridged(y: Table) -> Table:
    """`y` with straight lines across its gaps, and zeros for a sensor that never reads."""
    steps, filled = np.arange(len(y)), np.zeros_like(y)
    for sensor in np.flatnonzero(~np.isnan(y).all(axis=0)):
        seen = ~np.isnan(y[:, sensor])
        filled[:, sensor] = np.interp(steps, steps[seen], y[seen, sensor])
    return filled


def _whitener(table: Table) -> Float[np.ndarray, "columns columns"]:
    """The symmetric map that makes the columns uncorrelated, of variance at most 1."""
    values, vectors = np.linalg.eigh(table.T @ table / len(table))
    return vectors / np.sqrt(values.clip(0) + _RIDGE * values.max(initial=1)) @ vectors.T


def regress(target: Table, regressors: Table) -> tuple[np.ndarray, Table]:
    """The coefficients, with a row for each target, and the residuals."""
    coefficients = np.linalg.lstsq(regressors, target, rcond=math.sqrt(_RIDGE))[0]
    return coefficients.T, target - regressors @ coefficients


def _window(lengths: np.ndarray, states: int, sensors: int, inputs: int) -> int:
    """The longest useful window that leaves enough rows to regress on it."""
    least = math.ceil(states / sensors)
    for size in range(max(2 * least, _SHORTEST_WINDOW), least - 1, -1):
        rows = np.sum((lengths - 2 * size).clip(0))
        if rows > size * (sensors + 2 * inputs) * (_ROWS_PER_COLUMN if size > least else 1):
            return size
    needed = least * (2 + sensors + 2 * inputs) + 1
    raise InputError(f"y is too short to show {states} states: one series needs {needed} steps.")


def _past_and_future(series: list[Table], size: int) -> tuple[Table, Table]:
    """For each step with room on both sides, the `size` steps before it and from it on."""
    both = np.concatenate([sliding_window_view(table, 2 * size, axis=0) for table in series])
    past, future = (half.reshape(len(both), -1) for half in np.split(both, 2, axis=2))
    return past, future


def _states(ys: list[Table], us: list[Table], count: int, size: int) -> Table:
    """The best `count` predictors of the future, less what future inputs explain."""
    (past_y, future), (past_u, future_u) = _past_and_future(ys, size), _past_and_future(us, size)
    past = np.hstack([past_y, past_u])
    own_past, own_future = (regress(table, future_u)[1] for table in (past, future))
    to_white = _whitener(own_past)
    correlations = to_white @ (own_past.T @ own_future) @ _whitener(own_future)
    weights = to_white @ np.linalg.svd(correlations, full_matrices=False)[0][:, :count]
    # A singular vector's sign is arbitrary, and must not hang on rounding.
    return past @ (weights * np.where(weights.sum(axis=0) < 0, -1, 1))


def floored(cov: Float[np.ndarray, "columns columns"]) -> Float[np.ndarray, "columns columns"]:
    """The covariance, with some noise in every direction."""
    return cov + np.diag(_LEAST_NOISE * cov.diagonal() + _RIDGE)


def _noise(residuals: Table) -> Float[np.ndarray, "columns columns"]:
    return floored(residuals.T @ residuals / len(residuals))


def identify_matrices(ys: list[Table], us: list[Table], states: int) -> Matrices:
    """A model of `states` states, for series with gaps and their inputs."""
    ys = [bridged(y) for y in ys]
    # Many sensors would swamp the regressions, and the states show in their main components.
    main = np.linalg.eigh(sum(y.T @ y for y in ys))[1][:, ::-1][:, : 2 * states]
    main = main if main.shape[1] < len(main) else np.eye(len(main))
    main = main * np.where(main.sum(axis=0) < 0, -1, 1)
    size = _window(np.array([len(y) for y in ys]), states, main.shape[1], us[0].shape[1])
    ys, us = ([table for table in each if len(table) > 2 * size] for each in (ys, us))

    x = _states([y @ main for y in ys], us, states, size)
    y, u = (np.vstack([table[size : len(table) - size + 1] for table in each]) for each in (ys, us))
    lasts = np.cumsum([len(table) - 2 * size + 1 for table in ys]) - 1
    before, known = np.delete(np.arange(len(x)), lasts), np.hstack([x, u])
    moves, shocks = regress(x[before + 1], known[before])
    readings, innovations = regress(y, known)

    # These states predate their step's input, while a model's have felt it: they differ by B u.
    F, H = moves[:, :states], readings[:, :states]
    B = np.linalg.lstsq(F, moves[:, states:], rcond=_LEAST_NOISE)[0]
    F = F / max(1, np.abs(np.linalg.eigvals(F)).max())
    # One innovation drives both equations here. In the model they are independent, and share it.
    root = np.linalg.cholesky(_noise(shocks))
    return Matrices(
        F=np.linalg.solve(root, F @ root),
        B=np.linalg.solve(root, B),
        H=H @ root,
        D=readings[:, states:] - H @ B,
        R=_noise(innovations) / 2,
        spread=max(1.0, float(np.linalg.norm(np.linalg.solve(root, x.T), 2)) ** 2 / len(x)),
    )
