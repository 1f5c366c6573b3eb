"""Races of the IMM filter on a target that flies straight or turns either way."""

from functools import partial

import jax
import numpy as np
from filterpy.kalman import IMMEstimator, KalmanFilter
from scipy.linalg import expm

import dynax as dx
from benchmarks.race import Race, Runner

Q = 0.01 * np.kron([[1 / 3, 1 / 2], [1 / 2, 1]], np.eye(2))
H, R, M0, P0 = np.eye(2, 4), np.eye(2), np.array([0.0, 0.0, 2.0, 0.0]), np.eye(4)


def _turn(rate: float) -> np.ndarray:
    drift = np.eye(4, k=2)
    drift[2, 3], drift[3, 2] = -rate, rate
    return expm(drift)


def target(regimes: int) -> dx.SwitchingLinearGaussian:
    """A target with this many rates of turn."""
    return dx.SwitchingLinearGaussian(
        initial_probs=np.full(regimes, 1 / regimes),
        transition_matrix=0.9 * np.eye(regimes) + 0.1 / regimes,
        F=[_turn(rate) for rate in np.linspace(-0.2, 0.2, regimes)],
        Q=Q,
        H=H,
        R=R,
        m0=M0,
        P0=P0,
    )


def _by_filterpy(model: dx.SwitchingLinearGaussian, y: np.ndarray) -> tuple[np.ndarray, ...]:
    filters = [KalmanFilter(4, 2) for _ in model.F]
    for one, F in zip(filters, model.F, strict=True):
        one.F, one.Q, one.H, one.R, one.x, one.P = F, Q, H, R, M0.copy(), P0.copy()
    peer, rows = IMMEstimator(filters, model.initial_probs, model.transition_matrix), []
    for observation in y:
        peer.update(observation)
        rows.append((peer.mu.copy(), peer.x.copy(), peer.P.copy()))
        peer.predict()
    return tuple(map(np.array, zip(*rows, strict=True)))


def _filter(regimes: int, length: int) -> dict[str, Runner]:
    model = target(regimes)
    y = dx.simulate(model, length, key=jax.random.key(0))[1]

    def by_dynax() -> tuple[np.ndarray, ...]:
        post = dx.filter(model, y, method=dx.IMM())
        return post.probs, post.mean, post.cov

    return {"dynax": by_dynax, "filterpy": partial(_by_filterpy, model, y)}


RACES = [
    Race(f"IMM, K={regimes} n=4 m=2 T={length:,}", 50, partial(_filter, regimes, length), 1e-9)
    for regimes, length in [(2, 2003), (3, 2003), (7, 503)]
]
