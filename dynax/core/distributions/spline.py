"""A density of any shape: a weighted sum of B-splines (Langrock, Kneib, Sohn and DeRuiter 2015).

Each piece is itself a density, so the weights are probabilities and EM has a closed form.
"""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from dynax.core.arrays import as_array
from dynax.core.checks import check_count
from dynax.core.distributions.base import (
    Distribution,
    aligned,
    as_floats,
    log_weighted_sum,
    parameter,
    with_rank,
)
from dynax.core.distributions.domains import REAL, SIMPLEX, Axes, Domain, concrete
from dynax.core.errors import InputError
from dynax.core.parameters import simplex
from dynax.numerics.semirings import safe_log

_FEWEST = 3


def _bump(z: Array) -> Array:
    """The cubic B-spline with knots at the whole numbers from -2 to 2."""
    return (jnp.maximum(2 - abs(z), 0) ** 3 - 4 * jnp.maximum(1 - abs(z), 0) ** 3) / 6


def _bump_cdf(z: Array) -> Array:
    side = jnp.where(z < 0, -1, 1)
    beyond = (jnp.maximum(2 - side * z, 0) ** 4 - 4 * jnp.maximum(1 - side * z, 0) ** 4) / 24
    return jnp.where(z < 0, beyond, 1 - beyond)


def _log_end(z: Array) -> Array:
    """The logistic density that has the variance of a bump, 1/3."""
    return math.log(math.pi) - math.pi * z - 2 * jax.nn.softplus(-math.pi * z)


def _pieces(inner: Array, ends: Array) -> Array:
    return jnp.concatenate([ends[..., :1], inner[..., 1:-1], ends[..., -1:]], axis=-1)


class SplineDensity(Distribution):
    """Independent entries, each a sum of B pieces with the probabilities `weights` (..., B).

    The pieces are centred at equal steps from `lower` to `upper`. All are cubic B-splines but
    the first and last, which are logistic. So beyond the range the density falls by a factor
    of exp(pi) a step, and a new record is unlikely rather than impossible.
    """

    weights: Any = parameter()
    lower: Any = parameter()
    upper: Any = parameter()

    domains: ClassVar[dict[str, Domain]] = {"weights": SIMPLEX, "lower": REAL, "upper": REAL}

    @classmethod
    def from_data(cls, y: Any, *, states: int, pieces: int = 20) -> SplineDensity:
        """Learnable densities over the range of `y`, each state's leaning to its own quantiles.

        `y` is (T,), or (T, m) for a density of each sensor. More `pieces` follow finer detail.
        """
        states, y = check_count(states, "states"), np.asarray(as_array(y, "y"))
        if check_count(pieces, "pieces") < _FEWEST:
            raise InputError(f"pieces must be at least {_FEWEST}, not {pieces}.")
        if y.ndim not in (1, 2) or np.isinf(y).any():
            raise InputError(f"y must be (T,) or (T, m) with no inf; it has shape {y.shape}.")
        columns = [np.sort(column[~np.isnan(column)]) for column in y.reshape(len(y), -1).T]
        if not all(len(column) >= states and column[0] < column[-1] for column in columns):
            raise InputError(f"Each sensor of y needs {states} values or more, not all equal.")
        weights = np.stack([_leaning(column, states, pieces) for column in columns], axis=1)
        lower, upper = np.nanmin(y, axis=0), np.nanmax(y, axis=0)
        if y.ndim == 1:
            return cls(simplex(weights[:, 0]), float(lower), float(upper))
        return cls(simplex(weights), lower[None], upper[None])

    def _grid(self, value: Any = 0.0) -> tuple[Array, Array, Array, Array]:
        """The weights, `value`, `lower` and the step, which is NaN if anything is invalid."""
        weights, value, lower, upper = as_floats(self.weights, value, self.lower, self.upper)
        if not weights.ndim or weights.shape[-1] < _FEWEST:
            raise InputError(f"weights has shape {weights.shape}, but needs {_FEWEST} pieces.")
        rows, value, lower, upper = aligned(
            weights=weights[..., 0], value=value, lower=lower, upper=upper
        )
        weights = with_rank(weights, rows.ndim + 1)
        step = (upper - lower) / (weights.shape[-1] - 1)
        return weights, value, lower, jnp.where((step > 0) & (step < jnp.inf), step, jnp.nan)

    def _offsets(self, value: Any) -> tuple[Array, Array, Array]:
        """The weights, how many steps `value` is from each centre, and the step."""
        weights, value, lower, step = self._grid(value)
        return weights, ((value - lower) / step)[..., None] - _numbers(weights), step

    @property
    def mean(self) -> Float[Array, "..."]:
        """The mean of each entry."""
        weights, _, lower, step = self._grid()
        return lower + step * jnp.sum(weights * _numbers(weights), -1)

    @property
    def variance(self) -> Float[Array, "..."]:
        """The variance of each entry."""
        weights, z, step = self._offsets(self.mean)
        return step**2 * (jnp.sum(weights * z * z, -1) + 1 / 3)

    def sample(self, key: PRNGKeyArray) -> Float[Array, "..."]:
        """One draw of each entry."""
        (weights, _, lower, step), keys = self._grid(), jax.random.split(key, 3)
        shape, dtype = jnp.broadcast_shapes(weights.shape[:-1], step.shape), step.dtype
        piece = jax.random.categorical(keys[0], safe_log(weights), shape=shape)
        inner = jax.random.uniform(keys[1], (4, *shape), dtype).sum(0) - 2
        end = jax.random.logistic(keys[2], shape, dtype) / math.pi
        noise = jnp.where((piece == 0) | (piece == weights.shape[-1] - 1), end, inner)
        return _guarded(weights, lower + step * (piece.astype(dtype) + noise))

    def log_basis(self, value: Any) -> Float[Array, "... B"]:
        """The log-density of each piece at `value`, whatever the weights."""
        _, z, step = self._offsets(value)
        return _pieces(safe_log(_bump(z)), _log_end(z)) - jnp.log(step)[..., None]

    def log_prob(self, value: Any) -> Float[Array, "..."]:
        """The log-density of each entry."""
        weights, z, step = self._offsets(value)
        inner = jnp.sum(weights[..., 1:-1] * _bump(z[..., 1:-1]), -1)
        shares = jnp.broadcast_arrays(weights[..., 0], inner, weights[..., -1])
        logs = _log_end(z[..., 0]), jnp.zeros_like(z[..., 0]), _log_end(z[..., -1])
        density = log_weighted_sum(jnp.stack(shares), jnp.stack(logs))
        return _guarded(weights, density - jnp.log(step))

    def _tail(self, sign: int, value: Any) -> Float[Array, "..."]:
        weights, z, _ = self._offsets(value)
        masses = _pieces(_bump_cdf(sign * z), jax.nn.sigmoid(sign * math.pi * z))
        return _guarded(weights, jnp.sum(weights * masses, -1))

    def cdf(self, value: Any) -> Float[Array, "..."]:
        """The probability that each entry is at most `value`."""
        return self._tail(1, value)

    def sf(self, value: Any) -> Float[Array, "..."]:
        """The probability that each entry is above `value`, accurate however small."""
        return self._tail(-1, value)

    def check_values(self, name: str = "", axes: Axes = ()) -> None:
        """Raise an `InputError` for a concrete parameter that is invalid."""
        super().check_values(name, axes)
        for (lower, _), (upper, _) in zip(
            concrete(self.lower, axes), concrete(self.upper, axes), strict=False
        ):
            # Transposed, the two broadcast along their leading axes.
            if (lower.T >= upper.T).any():
                raise InputError(f"{self.named(name, 'lower')} must be below upper.")


def _numbers(weights: Float[Array, "... B"]) -> Float[Array, "... B"]:
    return with_rank(jnp.arange(weights.shape[-1], dtype=weights.dtype), weights.ndim)


def _guarded(weights: Float[Array, "... B"], result: Float[Array, "..."]) -> Float[Array, "..."]:
    return jnp.where(SIMPLEX.contains(weights), result, jnp.nan)


def _leaning(ordered: np.ndarray, states: int, pieces: int) -> Float[np.ndarray, "states pieces"]:
    """Half a histogram of each state's share of the sorted data, and half spread over all."""
    nearest = np.rint((ordered - ordered[0]) / np.ptp(ordered) * (pieces - 1)).astype(int)
    own = [
        np.bincount(part, minlength=pieces) / len(part) for part in np.array_split(nearest, states)
    ]
    # EM never revives a weight of 0.
    return (own + (np.mean(own, axis=0) + 1 / pieces) / 2) / 2
