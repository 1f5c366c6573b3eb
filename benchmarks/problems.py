"""One random model and its data, in each library's terms."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from dynamax import linear_gaussian_ssm as lgssm
from statsmodels.tsa.statespace.simulation_smoother import SimulationSmoother

Arrays = dict[str, np.ndarray]


def random_problem(
    n: int, m: int, T: int, missing: float = 0.0, diagonal_R: bool = False, seed: int = 0
) -> tuple[Arrays, np.ndarray]:
    """A stable model with full matrices, and a series drawn from it."""
    rng = np.random.default_rng(seed)
    Q_root, R_root = (rng.normal(size=(k, 2 * k)) / np.sqrt(2 * k) for k in (n, m))
    if diagonal_R:
        R_root = np.diag(rng.uniform(0.5, 2, m))
    F, H = 0.95 * np.linalg.qr(rng.normal(size=(n, n)))[0], rng.normal(size=(m, n))
    x = rng.normal(size=(T, 2 * n)) @ Q_root.T
    for t in range(1, T):
        x[t] += F @ x[t - 1]
    y = x @ H.T + rng.normal(size=(T, R_root.shape[1])) @ R_root.T
    y[rng.random(y.shape) < missing] = np.nan
    noise = {"Q": Q_root @ Q_root.T, "R": R_root @ R_root.T}
    return {"F": F, "H": H, "m0": np.zeros(n), "P0": np.eye(n)} | noise, y


def for_statsmodels(arrays: Arrays, y: np.ndarray, **options: Any) -> SimulationSmoother:
    """statsmodels' low-level filter, which is its fastest interface."""
    m, n = arrays["H"].shape
    model = SimulationSmoother(m, n, **options)
    model.bind(np.ascontiguousarray(y))
    model["transition"], model["design"] = arrays["F"], arrays["H"]
    model["state_cov"], model["obs_cov"], model["selection"] = arrays["Q"], arrays["R"], np.eye(n)
    model.initialize_known(arrays["m0"], arrays["P0"])
    return model


def for_dynamax(arrays: Arrays) -> lgssm.ParamsLGSSM:
    """dynamax's parameters."""
    m, n = arrays["H"].shape
    return lgssm.ParamsLGSSM(
        lgssm.ParamsLGSSMInitial(arrays["m0"], arrays["P0"]),
        lgssm.ParamsLGSSMDynamics(arrays["F"], jnp.zeros(n), jnp.zeros((n, 0)), arrays["Q"]),
        lgssm.ParamsLGSSMEmissions(arrays["H"], jnp.zeros(m), jnp.zeros((m, 0)), arrays["R"]),
    )
