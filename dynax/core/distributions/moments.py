"""The moments of any distribution with NumPyro's names for them, in the shape of its draws."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dynax.core.angles import wrap
from dynax.core.distributions.base import as_floats
from dynax.core.distributions.stacks import draw_like
from dynax.core.errors import InputError
from dynax.numerics.algebra import diagonal


def _stated(distribution: Any, name: str) -> Array:
    try:
        (moment,) = as_floats(getattr(distribution, name))
    except (AttributeError, NotImplementedError) as error:
        kind = type(getattr(distribution, "stack", distribution)).__name__
        raise InputError(f"This needs a {name}, which a {kind} lacks.") from error
    return jnp.broadcast_to(moment, draw_like(distribution).shape)


def mean_of(distribution: Any) -> Float[Array, "..."]:
    """The mean of each entry."""
    return _stated(distribution, "mean")


def variance_of(distribution: Any) -> Float[Array, "..."]:
    """The variance of each entry."""
    return _stated(distribution, "variance")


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
    circular: np.ndarray | np.bool_ | bool = False,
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
