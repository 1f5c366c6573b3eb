"""A start for a factorial model: its chains, peeled off the data one at a time.

In whitened data every direction has the same variance, so k-means can only gain where the
points fall into clumps, as they do along the effects of one chain. That chain is subtracted,
and the next is sought in what is left. Each is then sought again with all the others removed.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

_MOST_STEPS = 4000
_TRIES = 24
_ITERATIONS = 15
_ROUNDS = 3


class Separated(NamedTuple):
    """Rough parameters. The first chain carries the level, and the others' state 0 adds 0."""

    transition_matrix: Float[np.ndarray, "M K K"]
    means: Float[np.ndarray, "M K m"]
    cov: Float[np.ndarray, "m m"]


def _without_gaps(y: Float[np.ndarray, "T m"]) -> Float[np.ndarray, "steps m"]:
    """The first rows that hold anything, with each gap bridged by a line."""
    y = y[~np.isnan(y).all(axis=1)][:_MOST_STEPS].astype(np.float64)
    steps = np.arange(len(y))
    for column in y.T:
        seen = ~np.isnan(column)
        column[:] = np.interp(steps, steps[seen], column[seen]) if seen.any() else 0
    return y


def _whitened(y: Float[np.ndarray, "T m"]) -> Float[np.ndarray, "T rank"]:
    centred = y - y.mean(axis=0)
    sd = centred.std(axis=0)
    centred /= np.where(sd > 0, sd, 1)
    values, vectors = np.linalg.eigh(centred.T @ centred)
    kept = values > np.sqrt(np.finfo(y.dtype).eps) * values[-1]
    return centred @ (vectors[:, kept] / np.sqrt(values[kept]))


def _best_clusters(
    z: Float[np.ndarray, "T m"], labels: Int[np.ndarray, " T"], seeds: Int[np.ndarray, "tries K"]
) -> Int[np.ndarray, " T"]:
    """The best of many runs of k-means: from the `labels` so far, and from each row of seeds."""
    states = np.arange(seeds.shape[1])[:, None]

    def centres_of(labels: Int[np.ndarray, "tries T"]) -> tuple[np.ndarray, np.ndarray]:
        members = (labels[:, None] == states).astype(z.dtype)
        sizes = members.sum(axis=-1, keepdims=True)
        return members @ z / np.maximum(sizes, 1), sizes

    (present, sizes), tries = centres_of(labels[None]), labels[None]
    centres = np.concatenate([present, z[seeds]]) if labels.any() else z[seeds]
    for _ in range(_ITERATIONS):
        closeness = centres @ z.T - np.sum(centres**2, axis=-1, keepdims=True) / 2
        tries = closeness.argmax(axis=1)
        centres, sizes = centres_of(tries)
    # Runs that differ only in how they number the clusters tie, and rounding must not choose.
    gains = np.sum(sizes * centres**2, axis=(1, 2))
    return tries[np.argmax(gains >= (1 - 1e-9) * gains.max())]


def _effects(
    y: Float[np.ndarray, "T m"], labels: Int[np.ndarray, "M T"], states: int
) -> Float[np.ndarray, "M K m"]:
    """What each state adds to centred data, by least squares."""
    design = np.eye(states)[labels.T].reshape(len(y), -1)
    solution = np.linalg.lstsq(design.T @ design, design.T @ y, rcond=1e-10)[0]
    return solution.reshape(len(labels), states, -1)


def _transitions(labels: Int[np.ndarray, "M T"], states: int) -> Float[np.ndarray, "M K K"]:
    """The frequencies of the moves, with one more of each so that none starts at 0."""
    visits = np.eye(states)[labels]
    counts = 1 + visits[:, :-1].mT @ visits[:, 1:]
    return counts / counts.sum(axis=-1, keepdims=True)


def from_first_states(means: Float[np.ndarray, "M K m"]) -> Float[np.ndarray, "M K m"]:
    """Means with the same sums, in which state 0 adds nothing but in the first chain."""
    shifts = -means[:, :1]
    shifts[0] = means[1:, :1].sum(axis=0)
    return means + shifts


def separate(
    y: Float[np.ndarray, "T m"], chains: int, states: int, random: np.random.Generator
) -> Separated:
    """A start for a series with NaN for its gaps. It changes with the data's units, as it must."""
    y = _without_gaps(y)
    level = y.mean(axis=0)
    y, labels = y - level, np.zeros((chains, len(y)), int)
    means, rest = np.zeros((chains, states, len(level))), y
    for chain in np.tile(np.arange(chains), _ROUNDS):
        own = _whitened(rest + means[chain, labels[chain]])
        labels[chain] = _best_clusters(own, labels[chain], random.choice(len(y), (_TRIES, states)))
        means = _effects(y, labels, states)
        rest = y - np.take_along_axis(means, labels[..., None], axis=1).sum(axis=0)
    means[0] += level
    # Hard labels fit too well. A wider noise lets the fit change its mind about them.
    spare = np.where(y.var(axis=0) > 0, y.var(axis=0), 1) / (100 * chains)
    cov = rest.T @ rest / len(y) + np.diag(spare)
    return Separated(_transitions(labels, states), from_first_states(means), cov)
