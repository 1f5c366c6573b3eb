"""The moments of any distribution with NumPyro's names for them, in the shape of its draws."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from dynax.core.distributions.base import as_floats
from dynax.core.distributions.stacks import draw_like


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
