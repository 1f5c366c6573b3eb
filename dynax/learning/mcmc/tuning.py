"""Fitting the random walk's jumps to the posterior, in whatever units it comes.

Jumps have the posterior's covariance times 2.38^2 / p (Haario, Saksman and Tamminen 2001). A
noisy likelihood lowers the acceptance rate whatever the jumps, so they are only shortened
if it falls below what the noise explains (Sherlock, Thiery, Roberts and Rosenthal 2015).
"""

import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from dynax.core.parameters.base import Kind
from dynax.learning.mcmc.samplers import Positions
from dynax.learning.mcmc.walkers import STRIDE, Walkers

Root = Float[np.ndarray, "p p"]
"""Jumps have the covariance `root.T @ root`."""

_REACH = 2.38
_MOST_DOUBLINGS = 120
_MOST_ROWS = 500
"""A covariance is estimated from about this many draws of each chain, however long it is."""


def likelihood_noise(walkers: Walkers, repeats: int = STRIDE) -> float:
    """The standard deviation of the log-likelihood between runs, where the chains are.

    It is read from quantiles, as a few runs may well give -inf.
    """
    ratios = walkers.probe(np.zeros((repeats, walkers.size)))
    middles = np.median(ratios, axis=1, keepdims=True)
    if not np.isfinite(middles).all():
        return math.inf
    low, high = np.quantile(ratios - middles, [0.16, 0.84], method="nearest")
    return float(high - low) / 2


def _bends(walkers: Walkers, step: Float[np.ndarray, " p"]) -> Float[np.ndarray, " p"]:
    """How far the log-density is from straight, over a `step` each way in each number."""
    jumps = np.concatenate([np.zeros((1, len(step))), np.diag(step), -np.diag(step)])
    ratios = np.median(walkers.probe(jumps), axis=0)
    ahead, behind = np.split(ratios[1:] - np.nan_to_num(ratios[0], neginf=0), 2)
    # At the edge of the support, one side speaks for both.
    both = np.isfinite(ahead + behind)
    return np.abs(np.where(both, (ahead + behind) / 2, np.maximum(ahead, behind)))


def first_scales(
    walkers: Walkers, kinds: Int[np.ndarray, " p"], noise: float
) -> Float[np.ndarray, " p"]:
    """For each number, the distance over which the log-density bends by about a half."""
    position, has_units = np.abs(walkers.points.position[0], dtype=float), kinds == Kind.LINEAR
    step = np.where(has_units & (position > 0), position / 4, 0.25)
    # The bend that is looked for must stand out from the noise.
    limit, longest = 2 + 3 * min(noise, 10), np.where(has_units, np.inf, 2)
    short, long = np.zeros_like(step), np.full_like(step, np.inf)
    for _ in range(_MOST_DOUBLINGS):
        gentle = (_bends(walkers, step) < limit) & (step <= longest)
        short[gentle], long[~gentle] = step[gentle], step[~gentle]
        searching = (short == 0) | (long == np.inf)
        if not searching.any():
            break
        step[searching] *= np.where(gentle, 2, 0.5)[searching]
    return np.where(short > 0, short, step) / math.sqrt(limit)


def _blended(root: Root, deviations: Positions, moves: int) -> Root:
    """The jumps, brought nearer to those that suit the `deviations` after so many `moves`."""
    rows = deviations.reshape(-1, len(root)) * _REACH / math.sqrt(deviations.size)
    # A walk needs about p^2 moves to feel out every direction.
    trust = moves / (moves + 2 * root.size)
    return np.linalg.qr(np.vstack([math.sqrt(trust) * rows, math.sqrt(1 - trust) * root]), "r")


def _expected_acceptance(noise: float) -> float:
    return math.erfc(math.sqrt((_REACH**2 + 2 * noise**2) / 8))


def warm_up(
    walkers: Walkers, kinds: Int[np.ndarray, " p"], iterations: int, report: Callable[[int], object]
) -> Root:
    """Spread the chains out and run them. Returns the jumps that suit them."""
    size, noise = walkers.size, likelihood_noise(walkers)
    scales = first_scales(walkers, kinds, noise)
    walkers.leap(2 * scales)
    root, shortening = np.diag(scales) * _REACH / math.sqrt(size), 1.0
    history = np.empty((walkers.chains, iterations, size))
    for number, begun in enumerate(range(0, iterations, STRIDE), 1):
        end = min(begun + STRIDE, iterations)
        done, taken = walkers.walk(shortening * root, end - begun)
        history[:, begun:end] = done.point.position
        report(end - begun)
        if end == iterations and end - begun < STRIDE:
            break
        if noise and number >= 4 and number.bit_count() == 1:
            noise = likelihood_noise(walkers)
        expected = taken.size * _expected_acceptance(noise)
        shortening = min(1.0, shortening * math.sqrt((taken.sum() + 1) / (expected + 1)))
        # The first half is forgotten, as the chains were then on their way in.
        recent = walkers.sampler.deviations(history[:, end // 2 : end], 1 + end // (2 * _MOST_ROWS))
        root = _blended(root, recent, int(taken.sum()))
    return shortening * root
