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

_MOST_SYMBOLS, _MOST_CELLS = 24, 100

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


def _main_axis(scatter: Float[np.ndarray, "m m"]) -> Float[np.ndarray, " m"]:
    axis = np.linalg.eigh(scatter)[1][:, -1]
    return axis * np.copysign(1, axis[0])


def _along_main_axis(z: Rows, count: int) -> Float[np.ndarray, "K m"]:
    """The means of equal shares of the rows, in order along their first principal component."""
    ranked = z[np.argsort(z @ _main_axis(z.T @ z), kind="stable")].repeat(count, axis=0)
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
    blocks = np.array_split(z, 1 + len(z) // (8 * _MOST_ROWS))
    return np.concatenate([_distances(block, centres).argmin(axis=1) for block in blocks])


def _commonest(y: Rows, most: int) -> Int[np.ndarray, " N"]:
    """The rank of each row by how often it comes, up to `most - 1` for all the rest."""
    rows = np.where(np.isnan(y), np.inf, y)
    # NumPy sorts a single column far faster as a vector than as rows.
    rows = rows[:, 0] if y.shape[1] == 1 else rows
    _, kinds, counts = np.unique(rows, return_inverse=True, return_counts=True, axis=0)
    return np.minimum(np.argsort(np.argsort(-counts, kind="stable")), most - 1)[kinds.ravel()]


def frequencies(column: Float[np.ndarray, " N"]) -> Rows:
    """How often each of the commonest symbols comes around each step."""
    ranks, seen = _commonest(column[:, None], _MOST_SYMBOLS), ~np.isnan(column[:, None])
    return np.where(seen, _running_mean(np.eye(ranks.max() + 1)[ranks] * seen, 2), np.nan)


def cells(y: Rows, places: Rows | None, states: int) -> Int[np.ndarray, " N"]:
    """A partition of the rows that is finer the more they are, with -1 for those that are missing.

    Rows whose `places` are near each other go together. Without places, only equal rows do.
    """
    seen, found = ~np.isnan(y).all(axis=1), np.full(len(y), -1)
    count = min(max(round(seen.sum() ** (1 / 3)), 3 * states), _MOST_CELLS)
    if places is None or len(np.unique(y[seen][:_MOST_ROWS], axis=0)) <= count:
        found[seen] = _commonest(y[seen], _MOST_CELLS)
    else:
        own = labels(_standardised(places[seen]), count, None)
        found[seen] = np.unique(own, return_inverse=True)[1]
    return found


def _doubted(found: Int[np.ndarray, " N"], count: int) -> Weights:
    return (1 - _DOUBT) * np.eye(count)[found] + _DOUBT / count


def _cuts(count: int, random: np.random.Generator | None) -> Float[np.ndarray, " count-1"]:
    """Where to cut the unit interval in `count` parts: evenly, or roughly so."""
    parts = np.full(count, 1 / count) if random is None else random.dirichlet(np.full(count, 4))
    return np.cumsum(parts)[:-1]


def in_turn(lengths: list[int], states: int, random: np.random.Generator | None) -> Weights:
    """Shares by which each series passes through the states in order."""
    progress = np.concatenate([np.arange(length) / length for length in lengths])
    return _doubted(np.searchsorted(_cuts(states, random), progress, "right"), states)


def divided(
    y: Rows, weights: Float[np.ndarray, " N"], count: int, random: np.random.Generator | None
) -> Weights:
    """One state's `weights`, dealt out to components by slices across its widest direction."""
    z = _standardised(y)
    z -= weights @ z / weights.sum()
    order = np.argsort(z @ _main_axis((z.T * weights) @ z), kind="stable")
    below = np.empty(len(z))
    below[order] = np.cumsum(weights[order]) / weights.sum()
    return weights[:, None] * _doubted(np.searchsorted(_cuts(count, random), below), count)


def memberships(series: list[Rows], states: int, random: np.random.Generator | None) -> Weights:
    """For the rows of all the series, end to end, a share in each state.

    States are in order of the mean of the first column. With `random`, each call differs.
    """
    y = np.concatenate(series)
    z, seen = _standardised(y), np.isfinite(y).any(axis=1)
    weights = np.full((len(y), states), 1 / states)
    if seen.any():
        found = labels((z if random is None else _view(z, random))[seen], states, random)
        weights[seen] = _doubted(found, states)
    return weights[:, np.argsort(z[:, 0] @ weights / weights.sum(axis=0), kind="stable")]


def transitions(weights: Weights) -> Float[np.ndarray, "K K"]:
    """The moves between consecutive rows, drawn towards a chain that tends to stay."""
    states = weights.shape[1]
    counts = weights[:-1].T @ weights[1:] + 1 / states
    return 0.6 * counts / counts.sum(axis=1, keepdims=True) + 0.3 * np.eye(states) + 0.1 / states
