"""A switching linear model read off the data, as a starting point for a fit.

The main components of the latest observations stand in for the states. Stretches of the
series are sorted into regimes by which of K autoregressions predicts them best, as k-means
sorts points. Weighted regressions then give each regime's matrices.

Everything here is in float64, on variables with mean 0 and variance 1.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view

from dynax.core.errors import InputError
from dynax.learning.subspace import Table, bridged, floored, regress
from dynax.models.discrete.clustering import transitions
from dynax.models.equations import EMISSION, TRANSITION, Equation

Weights = Float[np.ndarray, "steps K"]

_REACH = 3
"""A step is judged with this many on either side of it."""

_ROUNDS = 20

_MOST_ROWS = 4000
"""How many rows choose between the tries."""

_DOUBT = 1e-3
"""The weight that every regime gives every step, so that none is left empty."""

_SENSOR_NOISE = 0.05
"""The share of a sensor's changes that starts as noise, whatever the states explain."""


def _components(table: Table, count: int) -> Table:
    """The main `count` principal components, each of variance 1."""
    values, axes = np.linalg.eigh(table.T @ table / len(table))
    values, axes = values[::-1][:count], axes[:, ::-1][:, :count]
    signs = np.where(axes.sum(axis=0) < 0, -1, 1)
    return table @ (axes * signs / np.sqrt(values.clip(np.finfo(float).eps * values[0])))


def _lagged(table: Table, places: np.ndarray, lags: range) -> Table:
    """Earlier rows side by side. A series' first, where `places` is 0, stands for any before it."""
    return np.hstack([table[np.arange(len(table)) - np.minimum(lag, places)] for lag in lags])


def _weighted(target: Table, regressors: Table, weights: np.ndarray) -> np.ndarray:
    scale = np.sqrt(weights)[:, None]
    return regress(scale * target, scale * regressors)[0]


def _sorted_again(target: Table, regressors: Table, weights: Weights) -> tuple[Weights, float]:
    """The weights under the regressions that `weights` give, and how well those fit."""
    fits = []
    for own in weights.T + _DOUBT:
        misses = target - regressors @ _weighted(target, regressors, own).T
        root = np.linalg.cholesky(floored(misses.T @ (own[:, None] * misses) / own.sum()))
        white = misses @ np.linalg.inv(root).T
        fits.append(-np.vecdot(white, white) / 2 - np.log(root.diagonal()).sum())
    padded = np.pad(np.transpose(fits), ((_REACH, _REACH), (0, 0)))
    sums = sliding_window_view(padded, 2 * _REACH + 1, axis=0).sum(axis=2)
    totals = np.logaddexp.reduce(sums, axis=1, keepdims=True)
    return np.exp(sums - totals), float(totals.sum())


def _regimes(
    target: Table, regressors: Table, count: int, tries: int, random: np.random.Generator
) -> Weights:
    """The best of some `tries`, each from a random stretch for each regime."""
    some, found = (target[:_MOST_ROWS], regressors[:_MOST_ROWS]), []
    steps, half = np.arange(len(some[0]))[:, None], regressors.shape[1] + target.shape[1]
    for _ in range(tries):
        weights, fit = 1.0 * (np.abs(steps - random.integers(len(steps), size=count)) <= half), 0.0
        for _ in range(_ROUNDS):
            weights, fit = _sorted_again(*some, weights)
        found.append((fit, weights))
    # Tries that end in the same place must not be told apart by rounding.
    best = max(fit for fit, _ in found)
    weights = next(weights for fit, weights in found if fit > best - 1)
    weights = np.pad(weights, ((0, len(target) - len(weights)), (0, 0)))
    for _ in range(3):
        weights = _sorted_again(target, regressors, weights)[0]
    return weights[:, np.argsort(-weights.sum(axis=0), kind="stable")]


def _equation(
    equation: Equation, tables: tuple[Table, Table, Table], weights: Weights, switching: Collection
) -> dict[str, np.ndarray]:
    """An equation's quantities, leading with K, from its left side, its state and the inputs."""
    (target, x, u), weights = tables, weights.T + _DOUBT
    sizes = weights.sum(axis=1)

    def settled(name: str, values: np.ndarray) -> np.ndarray:
        common = np.average(values, axis=0, weights=sizes)
        return values if name in switching else np.broadcast_to(common, values.shape)

    regressors = np.hstack([x, u, np.ones((len(x), 1))])
    slopes = np.array([_weighted(target, regressors, own) for own in weights])
    matrix = settled(equation.matrix, slopes[..., : x.shape[1]])
    control = settled(equation.control, slopes[..., x.shape[1] : -1])
    misses, shares = target - x @ matrix.mT - u @ control.mT, (weights.T / sizes).T[..., None]
    offset = settled(equation.offset, np.sum(shares * misses, axis=1))
    misses = misses - offset[:, None]
    noise = settled(equation.noise, np.array([*map(floored, misses.mT @ (shares * misses))]))
    return dict(zip(equation, (matrix, noise, offset, control), strict=True))


class Plan(NamedTuple):
    """The size of a model, and the names of its quantities that switch."""

    regimes: int
    states: int
    switching: tuple[str, ...]


def _informative(ys: list[Table], places: np.ndarray, needed: int) -> np.ndarray:
    """The rows to learn from. The line that bridges a gap would pass for a regime."""
    present = ~np.isnan(np.vstack(ys)).all(axis=1)
    for rows in (present & _lagged(present, places, range(1, 2)), present):
        if np.sum(rows & (places > 0)) >= needed:
            return rows
    raise InputError(
        f"y is too short to show so many regimes and states: one series needs {needed + 1} "
        "observed steps."
    )


def identify_regimes(
    ys: list[Table], us: list[Table], plan: Plan, tries: int, random: np.random.Generator
) -> dict[str, np.ndarray]:
    """The transition matrix, and both equations' quantities for each regime, by name."""
    (regimes, states, switching), y, u = plan, np.vstack([*map(bridged, ys)]), np.vstack(us)
    places, sensors = np.concatenate([np.arange(len(own)) for own in ys]), y.shape[1]
    rows = _informative(ys, places, regimes * (states + u.shape[1] + 2))
    later = rows & (places > 0)
    x = _components(_lagged(y, places, range(math.ceil(states / sensors))), states)
    # Regimes with sensors of their own can each show in other directions.
    seen = _components(
        y, min(sensors, regimes * (states + 1) if {*EMISSION} & {*switching} else states)
    )
    past = _lagged(seen, places, range(1, 1 + math.ceil(states / seen.shape[1])))
    regressors = np.hstack([past, u, np.ones((len(y), 1))])
    weights = _regimes(seen[rows], regressors[rows], regimes, tries, random)

    moves = x[later], x[np.roll(later, -1)], u[later]
    found = _equation(TRANSITION, moves, weights[later[rows]], switching)
    found |= _equation(EMISSION, (y[rows], x[rows], u[rows]), weights, switching)
    changes = np.mean(np.diff(y, axis=0)[later[1:]] ** 2, axis=0)
    found["R"] = found["R"] + np.diag(_SENSOR_NOISE * changes)
    found["Q"] = found["Q"] + _SENSOR_NOISE * np.diag(found["Q"].mean(axis=0).diagonal())
    return found | {"transition_matrix": transitions(weights)}
