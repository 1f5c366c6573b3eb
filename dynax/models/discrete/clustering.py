"""Rough guesses at the state of each step, by k-means (Lloyd 1982), from which starts are made.

States may differ in level or in spread, and may show in single steps or only in runs of
them. So each random guess looks at the data in a way of its own. None depends on the units.
"""

import numpy as np
from jaxtyping import Float, Int

Rows = Float[np.ndarray, "N m"]
Weights = Float[np.ndarray, "N K"]

_MOST_ROWS = 2000
"""How many rows place the centres."""

_ROUNDS = 10

_DOUBT = 0.02
"""The share of each row that goes to all the states alike, so that none is left empty."""


def _standardised(y: Rows) -> Rows:
    """Columns of mean 0 and variance 1, with the outermost values drawn in and gaps at 0."""
    z = np.zeros(y.shape)
    for column, values in zip(z.T, y.T, strict=True):
        if (seen := np.isfinite(values)).any():
            kept = values[seen]
            inner = kept.clip(*np.quantile(kept[:: 1 + len(kept) // _MOST_ROWS], [0.01, 0.99]))
            kept = inner if np.ptp(inner) else kept
            column[seen] = (kept - kept.mean()) / (kept.std() if np.ptp(kept) else np.inf)
    return z


def _running_mean(z: Rows, reach: int) -> Rows:
    sums, steps = np.cumsum(np.vstack([0 * z[:1], z]), axis=0), np.arange(len(z))
    first, last = np.maximum(steps - reach, 0), np.minimum(steps + reach + 1, len(z))
    return (sums[last] - sums[first]) / (last - first)[:, None]


def _view(z: Rows, random: np.random.Generator) -> Rows:
    """The levels and the spreads of the columns, over a random reach and with random stress."""
    reach = min(int(random.choice([0, 0, 1, 2, 5])), len(z) // 20)
    levels = _running_mean(z, reach)
    spreads = _standardised(_running_mean(np.abs(z), 2 * reach))
    stress = random.exponential(size=z.shape[1])
    return np.hstack([levels * stress, spreads * stress * random.choice([0, 0, 1.5])])


def _distances(z: Rows, centres: Float[np.ndarray, "K m"]) -> Weights:
    """The squared distance of each row from each centre, less a number of the row's own."""
    return np.sum(centres**2, axis=1) - 2 * z @ centres.T


def _along_main_axis(z: Rows, count: int) -> Float[np.ndarray, "K m"]:
    """The means of equal shares of the rows, in order along their first principal component."""
    axis = np.linalg.eigh(z.T @ z)[1][:, -1]
    ranked = z[np.argsort(z @ axis * np.copysign(1, axis[np.abs(axis).argmax()]), kind="stable")]
    ranked = ranked.repeat(count, axis=0)
    return ranked.reshape(count, len(z), -1).mean(axis=1)


def _scattered(z: Rows, count: int, random: np.random.Generator) -> Float[np.ndarray, "K m"]:
    """Rows that tend to lie far apart (Arthur and Vassilvitskii 2007)."""
    centres, nearest = [], np.ones(len(z))
    for _ in range(count):
        centres.append(
            z[random.choice(len(z), p=nearest / nearest.sum() if nearest.any() else None)]
        )
        squares = np.sum((z - centres[-1]) ** 2, axis=1)
        nearest = np.minimum(nearest, squares) if len(centres) > 1 else squares
    return np.array(centres)


def labels(z: Rows, count: int, random: np.random.Generator | None) -> Int[np.ndarray, " N"]:
    """The cluster of each row of `z`, which has no gaps."""
    some = z[np.linspace(0, len(z) - 1, min(len(z), _MOST_ROWS)).astype(int)]
    centres = _along_main_axis(some, count) if random is None else _scattered(some, count, random)
    # Random centres move little, or they would all end in the same places.
    for _ in range(_ROUNDS if random is None else 2):
        members = np.eye(count)[_distances(some, centres).argmin(axis=1)]
        sizes = members.sum(axis=0)[:, None]
        centres = np.where(sizes > 0, members.T @ some / np.maximum(sizes, 1), centres)
    return _distances(z, centres).argmin(axis=1)


def cells(y: Rows, count: int) -> Int[np.ndarray, " N"]:
    """A partition of the rows into at most `count` compact sets."""
    return labels(_standardised(y), count, None)


def memberships(series: list[Rows], states: int, random: np.random.Generator | None) -> Weights:
    """For the rows of all the series, end to end, a share in each state.

    States are in order of the mean of the first column. With `random`, each call differs.
    """
    y = np.concatenate(series)
    z, seen = _standardised(y), np.isfinite(y).any(axis=1)
    weights = np.full((len(y), states), 1 / states)
    if seen.any():
        found = labels((z if random is None else _view(z, random))[seen], states, random)
        weights[seen] = (1 - _DOUBT) * np.eye(states)[found] + _DOUBT / states
    return weights[:, np.argsort(z[:, 0] @ weights / weights.sum(axis=0), kind="stable")]


def transitions(weights: Weights) -> Float[np.ndarray, "K K"]:
    """The moves between consecutive rows, drawn towards a chain that tends to stay."""
    states = weights.shape[1]
    counts = weights[:-1].T @ weights[1:] + 1 / states
    return 0.6 * counts / counts.sum(axis=1, keepdims=True) + 0.3 * np.eye(states) + 0.1 / states
