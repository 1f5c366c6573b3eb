"""Checks of concrete values, with messages that name the argument and the step."""

from typing import Any

import jax
import numpy as np

from dynax.core.errors import InputError


def covariance_slack(dtype: Any) -> float:
    """How far, in correlations, rounding may leave a covariance from a valid one."""
    return float(np.sqrt(np.finfo(dtype).eps))


def refuse(bad: np.ndarray, name: str, complaint: str, first_step: int | None) -> None:
    """Raise if any entry is `bad`. With `first_step`, time leads and the step is named."""
    if bad.any():
        where = "" if first_step is None else f" at step {np.argwhere(bad)[0, 0] + first_step}"
        raise InputError(f"{name}{where} {complaint}.")


def check_finite(values: np.ndarray, name: str, first_step: int | None = None) -> None:
    """Refuse NaN and inf. With `first_step`, the first axis is time and starts there."""
    refuse(~np.isfinite(values), name, "has a missing or infinite entry", first_step)


def check_observations(y: np.ndarray, first_step: int = 0) -> None:
    """Refuse inf, which unlike NaN does not mean a missing value."""
    refuse(np.isinf(y), "y", "is infinite. Mark a missing value with NaN", first_step)


def check_covariance(cov: np.ndarray, name: str, first_step: int | None = None) -> None:
    """Refuse a scalar, diagonal or matrix that is not a covariance, in any units."""
    check_finite(cov, name, first_step)
    is_matrix = cov.ndim - (first_step is not None) == 2
    variances = np.diagonal(cov, axis1=-2, axis2=-1) if is_matrix else cov
    is_lone = name.endswith("variance") and not cov.ndim
    refuse(variances < 0, name, "is negative" if is_lone else "has a negative variance", first_step)
    if not is_matrix:
        return
    slack, sd = covariance_slack(cov.dtype), np.sqrt(variances, dtype=np.float64)
    scale = sd[..., :, None] * sd[..., None, :]
    refuse(np.abs(cov - cov.mT) > slack * scale, name, "is not symmetric", first_step)
    indefinite = "is not positive semi-definite"
    refuse(np.abs(cov) > (1 + slack) * scale, name, indefinite, first_step)
    eigenvalues = np.linalg.eigvalsh(cov / np.where(scale == 0, 1, scale))
    refuse(eigenvalues < -slack, name, indefinite, first_step)


def check_count(count: Any, name: str) -> int:
    """`count` as an int, which must be at least 1."""
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 1:
        raise InputError(f"{name} must be a whole number of at least 1, not {count!r}.")
    return int(count)


def check_level(level: Any, name: str = "level", example: float = 0.95) -> float:
    """`level`, which must be a probability other than 0 and 1."""
    if not hasattr(level, "__float__") or not 0 < level < 1:
        raise InputError(f"{name} must lie between 0 and 1, such as {example}, not {level!r}.")
    return float(level)


def check_key(key: Any) -> Any:
    """`key`, which must be a JAX random key."""
    if not isinstance(key, jax.Array | np.ndarray):
        raise InputError(f"key must be a JAX random key, such as jax.random.key(0), not {key!r}.")
    return key
