"""Models and data that the fitting tests share, so that each compiles once."""

import numpy as np

import dynax as dx

NILE = np.asarray(dx.datasets.nile(), np.float64)
NILE_VARIANCES = {"Q": 1469.18, "R": 15098.5}
NILE_LOG_LIKELIHOOD = -633.4646


def level(q=1e3, r=1e4):
    return dx.LinearGaussian(F=1.0, H=1.0, Q=dx.positive(q), R=dx.positive(r), P0=dx.diffuse())


def walks(count, seed=0):
    """Noisy random walks as long as the Nile series."""
    steps, noise = np.random.default_rng(seed).normal(size=(2, count, len(NILE)))
    return np.cumsum(steps, axis=1) + noise
