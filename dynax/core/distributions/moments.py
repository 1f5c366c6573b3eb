"""The moments of any distribution with NumPyro's names for them, in the shape of its draws."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dynax.core.angles import wrap
from dynax.core.distributions.base import as_floats
from dynax.core.distributions.stacks import draw_like
from dynax.numerics.algebra import diagonal


def mean_of(distribution: Any) -> Float[Array, "..."]:
    """The mean of each entry."""
    return jnp.broadcast_to(as_floats(distribution.mean)[0], draw_like(distribution).shape)


def variance_of(distribution: Any) -> Float[Array, "..."]:
    """The variance of each entry."""
    return jnp.broadcast_to(distribution.variance, draw_like(distribution).shape)


def covariance_of(distribution: Any) -> Float[Array, "m m"]:
    """The covariance of the flattened entries, which are independent unless it has its own."""
    if hasattr(distribution, "covariance_matrix"):
        return distribution.covariance_matrix
    return jnp.diag(variance_of(distribution).ravel())


def average(weights: Float[Array, " c"], values: Float[Array, "c ..."]) -> Float[Array, "..."]:
    """The weighted sum, to which a component of no weight adds nothing, even if it is infinite."""
    weights = weights.reshape(-1, *(1,) * (values.ndim - 1))
    return jnp.sum(weights * jnp.where((weights == 0) & jnp.isinf(values), 0, values), axis=0)


def pooled_moments(
    weights: Float[Array, " c"],
    means: Float[Array, "c m"],
    covs: Float[Array, "c m m"],
    circular: np.ndarray | bool = False,
) -> tuple[Float[Array, " m"], Float[Array, "m m"]]:
    """Those of a mixture. `circular` entries have a mean direction and a circular variance."""
    mean = average(weights, means)
    apart = means - mean[None]
    if np.any(circular):
        chosen = np.broadcast_to(circular, means.shape)
        lengths = jnp.where(chosen, 1 - jax.vmap(diagonal)(covs), 1)
        sides = (average(weights, lengths * part(means)) for part in (jnp.sin, jnp.cos))
        mean = jnp.where(circular, jnp.arctan2(*sides), mean)
        turns = wrap(means - mean[None], tuple(np.flatnonzero(circular).tolist()))
        apart = jnp.where(chosen, jnp.sqrt(2 * lengths) * jnp.sin(turns / 2), apart)
    return mean, average(weights, covs + apart[:, :, None] * apart[:, None, :])
