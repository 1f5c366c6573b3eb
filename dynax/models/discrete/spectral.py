"""An HMM from the moments of three consecutive steps (Anandkumar, Hsu and Kakade 2012).

Observations are put in cells, which grow finer with the data, so that no form is assumed for
the emissions (De Castro, Gassiat and Le Corff 2017). Given the middle state, the three cells
are independent. So the table of the first and third, for each middle cell, is diagonal in one
and the same basis, with that cell's probability in each state as its eigenvalues.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from dynax.core.errors import InputError
from dynax.models.discrete.clustering import Weights

_TRIES = 20
"""How many mixtures of the tables are diagonalised. Some have eigenvalues too close to part."""

Cells = Int[np.ndarray, " T"]
"""The cell of each step, or -1 at a gap."""


class Chain(NamedTuple):
    """A stationary chain that emits cells."""

    pairs: Float[np.ndarray, "K K"]
    """The probability of each pair of consecutive states."""
    emitted: Float[np.ndarray, "cells K"]

    @property
    def probs(self) -> Float[np.ndarray, " K"]:
        """The probability of each state."""
        return self.pairs.sum(axis=0)

    @property
    def matrix(self) -> Float[np.ndarray, "K K"]:
        """The transition matrix."""
        return self.pairs / self.pairs.sum(axis=1, keepdims=True)

    def joint(self, triples: Int[np.ndarray, "3 n"]) -> Weights:
        """The probability of each triple together with each middle state."""
        # A gap reads the last row, and says nothing.
        emitted = np.vstack([self.emitted, np.ones(len(self.pairs))])
        views = emitted @ self.pairs, emitted, emitted @ self.matrix.T
        return views[0][triples[0]] * views[1][triples[1]] * views[2][triples[2]]


class Estimate(NamedTuple):
    """A chain, and what it says of the state at each step of the series, end to end."""

    chain: Chain
    weights: Weights
    clarity: float
    """The weakest of the K correlations across two steps, in units of what chance would give."""


def _table(rows: Cells, columns: Cells, size: int) -> Float[np.ndarray, "cells cells"]:
    return np.bincount(rows * size + columns, minlength=size**2).reshape(size, size) / len(rows)


def _valid(emitted: np.ndarray, neighbours: np.ndarray, shares: np.ndarray, least: float) -> Chain:
    """The nearest probabilities. None is 0, which EM could never leave."""
    emitted = np.maximum(emitted, least * shares[:, None])
    emitted /= emitted.sum(axis=0)
    inverse = np.linalg.pinv(emitted / np.sqrt(shares)[:, None])
    pairs = np.maximum(inverse @ neighbours @ inverse.T, least)
    return Chain(pairs / pairs.sum(), emitted)


def estimate(series: list[Cells], states: int) -> Estimate:
    """The likeliest of the chains that the moments give. Every cell must occur."""
    padded = [np.pad(cells, 1, constant_values=-1) for cells in series]
    steps = np.hstack([np.stack([x[:-2], x[1:-1], x[2:]]) for x in padded])
    triples, size = steps[:, (steps >= 0).all(axis=0)], steps.max() + 1
    count = triples.shape[1]
    if min(size, count) < states:
        raise InputError(
            f"{states} states need as many distinct values, and as many runs of three steps "
            f"without a gap, but y has {size} and {count}."
        )
    shares = np.bincount(steps[1][steps[1] >= 0]) / np.sum(steps[1] >= 0)
    roots, (first, middle, last) = np.sqrt(shares)[:, None], triples
    left, strengths, right = np.linalg.svd(_table(first, last, size) / (roots * roots.T))
    if strengths[states - 1] <= size * np.finfo(float).eps:
        raise InputError(f"Steps two apart in y tell fewer than {states} states from each other.")
    left, right = (x[:, :states] / roots / np.sqrt(strengths[:states]) for x in (left, right.T))
    seen, repeats = np.unique((first * size + middle) * size + last, return_counts=True)
    seen = np.array(np.unravel_index(seen, (size,) * 3))
    tables = np.bincount(np.ravel_multi_index(tuple(seen), (size,) * 3), repeats / count, size**3)
    tables = left.T @ tables.reshape((size,) * 3).swapaxes(0, 1) @ right
    neighbours = _table(first, middle, size) / (roots * roots.T)
    # Only these mixtures of cells differ from state to state.
    telling = np.linalg.svd(neighbours)[2][:states] / roots.T

    def chain(mixture: Float[np.ndarray, " K"]) -> Chain:
        vectors = np.linalg.eig(np.tensordot(mixture @ telling, tables, 1))[1]
        # Noise can make two vectors complex, and then these two span the same plane.
        basis = np.real(vectors) + np.imag(vectors)
        emitted = np.diagonal(np.linalg.pinv(basis) @ tables @ basis, axis1=1, axis2=2)
        return _valid(emitted, neighbours, shares, 1 / count)

    chains = map(chain, np.random.default_rng(0).standard_normal((_TRIES, states)))
    best = max(chains, key=lambda one: repeats @ np.log(one.joint(seen).sum(axis=1)))
    joint, chance = best.joint(steps), 2 * np.sqrt((size - states + 1) / count)
    clarity = strengths[states - 1] / chance if states > 1 else np.inf
    return Estimate(best, joint / joint.sum(axis=1, keepdims=True), clarity)
