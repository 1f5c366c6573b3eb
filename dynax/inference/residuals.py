"""Prediction errors, and their rescaling to independent standard normals."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dynax.numerics.algebra import diagonal, dot
from dynax.numerics.roots import decorrelate


class Residuals(NamedTuple):
    """Observations less their one-step predictions; NaN where they are missing."""

    error: Float[Array, "*T m"]
    cov: Float[Array, "*T m m"] | None
    standardised: Float[Array, "*T m"]
    """Each sensor's error given those before it, over its standard deviation."""


def scaled(errors: Float[Array, " m"], precisions: Float[Array, " m"]) -> Float[Array, " m"]:
    """Independent errors in standard deviations; NaN where the precision is 0."""
    told = precisions != 0
    return jnp.where(told, errors * lax.sqrt(jnp.where(told, precisions, 1)), jnp.nan)


def standardise(error: Float[Array, " m"], cov: Float[Array, "m m"]) -> Float[Array, " m"]:
    """`error` over the Cholesky factor of `cov`, of the sensors where both are finite."""
    present = ~jnp.isnan(error) & ~jnp.isinf(diagonal(cov))
    unmix, variances = decorrelate(cov, present)
    varies = variances != 0
    precisions = jnp.where(varies, 1 / jnp.where(varies, variances, 1), 0)
    return scaled(dot(unmix, jnp.where(present, error, 0)), precisions)
