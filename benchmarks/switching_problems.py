"""Switching linear models for the benchmarks, and data drawn from them."""

import itertools
from typing import Any

import jax
import numpy as np
from scipy.linalg import expm

import dynax as dx


def _sticky(regimes: int, stay: float) -> dict[str, np.ndarray]:
    leave = (1 - stay) / (regimes - 1)
    matrix = np.full((regimes, regimes), leave) + (stay - leave) * np.eye(regimes)
    return {"initial_probs": np.full(regimes, 1 / regimes), "transition_matrix": matrix}


def rotations(seed: int) -> dx.SwitchingLinearGaussian:
    """Three regimes, each of which turns four states its own way about a point of its own."""
    random = np.random.default_rng(seed)
    turns = 0.15 * random.normal(size=(3, 4, 4))
    return dx.SwitchingLinearGaussian(
        **_sticky(3, 0.97),
        F=0.95 * expm(turns - turns.mT),
        b=0.1 * random.normal(size=(3, 4)),
        Q=0.1,
        H=random.normal(size=(10, 4)),
        R=0.5,
        P0=1.0,
    )


def target(noise: float = 1.0) -> dx.SwitchingLinearGaussian:
    """A target in the plane that cruises, turns left or turns right. Its position is seen."""
    drift = np.zeros((3, 4, 4))
    drift[:, :2, 2:] = np.eye(2)
    drift[:, 2:, 2:] = np.array([0, 0.2, -0.2])[:, None, None] * np.array([[0, -1], [1, 0]])
    return dx.SwitchingLinearGaussian(
        **_sticky(3, 0.95),
        F=expm(drift),
        Q=0.01 * np.kron([[1 / 3, 1 / 2], [1 / 2, 1]], np.eye(2)),
        H=np.eye(2, 4),
        R=noise**2,
        m0=np.array([0, 0, 3.0, 0]),
        P0=1.0,
    )


def drawn(model: dx.SwitchingLinearGaussian, steps: int, seed: int = 0) -> tuple[Any, np.ndarray]:
    """The regimes and states, and the observations."""
    return dx.simulate(model, steps, key=jax.random.key(seed))


def share_right(probs: np.ndarray, regimes: np.ndarray) -> float:
    """The share of steps whose likeliest regime is the true one, under the best renumbering."""
    labels, orders = probs.argmax(axis=1), itertools.permutations(range(probs.shape[1]))
    return max(float(np.mean(np.array(order)[labels] == regimes)) for order in orders)
