"""Races of EM iterations that learn every matrix, both offsets and the start."""

from functools import partial
from typing import Any

import jax
import numpy as np
from dynamax.linear_gaussian_ssm import LinearGaussianSSM
from pykalman import KalmanFilter

import dynax as dx
from benchmarks.problems import Arrays, for_dynamax, random_problem
from benchmarks.race import Race, Runner

_PYKALMAN_NAMES = {
    "F": "transition_matrices",
    "Q": "transition_covariance",
    "H": "observation_matrices",
    "R": "observation_covariance",
    "m0": "initial_state_mean",
    "P0": "initial_state_covariance",
}


def _ours(arrays: Arrays, y: np.ndarray, iterations: int) -> Runner:
    wrapped = {
        k: (dx.covariance if k in ("Q", "R", "P0") else dx.free)(v) for k, v in arrays.items()
    }
    model, options = dx.LinearGaussian(**wrapped), {"max_iterations": iterations, "progress": False}

    def run() -> Any:
        fit = dx.fit(model, y, method=dx.EM(), **options)
        assert fit.iterations == iterations
        return fit.params["F"], fit.params["R"]

    return run


def _against_dynamax(n: int, m: int, T: int, iterations: int) -> dict[str, Runner]:
    """`fit_em` compiles at every call, so it goes under `jit`."""
    arrays, y = random_problem(n, m, T)
    model, start = LinearGaussianSSM(n, m), for_dynamax(arrays)
    properties = model.initialize(jax.random.key(0))[1]

    @jax.jit
    def theirs(start: Any, y: jax.Array) -> Any:
        found = model.fit_em(start, properties, y, num_iters=iterations, verbose=False)[0]
        return found.dynamics.weights, found.emissions.cov

    offsets = {"b": np.zeros(n), "d": np.zeros(m)}
    return {"dynax": _ours(arrays | offsets, y, iterations), "dynamax": partial(theirs, start, y)}


def _against_pykalman(n: int, m: int, T: int, iterations: int) -> dict[str, Runner]:
    """Without offsets, which pykalman updates after the matrices and not with them."""
    arrays, y = random_problem(n, m, T)
    given: dict[str, Any] = {_PYKALMAN_NAMES[name]: value for name, value in arrays.items()}

    def theirs() -> Any:
        found = KalmanFilter(**given).em(y, n_iter=iterations, em_vars=list(given))
        return found.transition_matrices, found.observation_covariance

    return {"dynax": _ours(arrays, y, iterations), "pykalman": theirs}


_SIZES = [(2, 1, 100), (4, 2, 1009), (4, 2, 10_000), (8, 4, 2000), (32, 8, 2000)]

# The fits stop before their first extrapolation, so that the results can be compared.
RACES = [
    Race(
        f"EM against {peer}, {count} iterations, n={n} m={m} T={T}",
        target,
        partial(contenders, n, m, T, count),
        tolerance=1e-3,  # dynamax adds jitter to its solves, and drifts.
    )
    for peer, target, contenders, count, sizes in [
        ("dynamax", 3, _against_dynamax, 24, _SIZES),
        ("pykalman", 20, _against_pykalman, 24, _SIZES[:1]),
        ("pykalman", 20, _against_pykalman, 4, _SIZES[1::3]),
    ]
    for n, m, T in sizes
]
