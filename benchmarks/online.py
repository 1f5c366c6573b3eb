"""One observation at a time, reading the mean back after each, against filterpy."""

from functools import partial

import numpy as np
from filterpy.kalman import KalmanFilter

import dynax as dx
from benchmarks.problems import random_problem
from benchmarks.race import Race, Runner

STEPS = 1000


def _steps(n: int, m: int, gaps: float) -> dict[str, Runner]:
    """A share `gaps` of the steps is missing, which keeps the gain from settling."""
    arrays, y = random_problem(n, m, STEPS + 1)
    missing = np.random.default_rng(1).random(STEPS) < gaps
    rows = [None if gap else row for gap, row in zip(missing, y[1:], strict=True)]

    live, peer = dx.Online(dx.LinearGaussian(**arrays)), KalmanFilter(n, m)
    peer.F, peer.Q, peer.H, peer.R = (arrays[name] for name in "FQHR")
    peer.x, peer.P = arrays["m0"], arrays["P0"]
    live.step(y[0])
    peer.update(y[0])

    def theirs(row: np.ndarray | None) -> np.ndarray:
        peer.predict()
        peer.update(row)
        return peer.x

    return {
        "dynax": lambda: np.array([live.step(row) for row in rows]),
        "filterpy": lambda: np.array([theirs(row) for row in rows]),
    }


RACES = [
    Race(f"1,000 online steps, n={n} m={m}{words}", 1, partial(_steps, n, m, gaps))
    for gaps, words in ((0, ""), (0.05, ", 5% of steps missing"))
    for n, m in ((2, 1), (4, 2), (8, 4), (16, 4), (32, 8))
]
