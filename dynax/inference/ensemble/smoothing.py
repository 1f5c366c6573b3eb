"""The ensemble Rauch-Tung-Striebel smoother (Raanes 2016).

Going back in time, each member takes its share of the correction to its own forecast, by
regression of this step's members on their forecasts.
"""

import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Float

from dynax.inference.ensemble.localisation import Neighbours
from dynax.numerics.algebra import epsilon
from dynax.numerics.roots import standard_deviations

Members = Float[Array, "N n"]


def _tapered(left: Members, right: Members, near: Neighbours) -> Float[Array, "n k"]:
    """The entries of `left.T @ right` between neighbours."""
    return jnp.sum(left.T[:, None] * right.T[near.places], axis=2) * near.weights


def _times(band: Float[Array, "n k"], x: Float[Array, "n N"], near: Neighbours) -> Array:
    return jnp.sum(band[:, :, None] * x[near.places], axis=1)


def carried_back(
    filtered: Members, forecast: Members, correction: Members, near: Neighbours | None
) -> Members:
    """The correction to the filtered members, given departures and that to their forecasts."""
    scale = standard_deviations(jnp.sum(forecast**2, axis=0, keepdims=True))
    forecast, correction = (x / jnp.where(scale == 0, 1, scale) for x in (forecast, correction))
    tolerance = epsilon(scale) ** 0.5
    if near is None:
        factors = [correction, jnp.linalg.pinv(forecast, rtol=tolerance), filtered]
        return jnp.linalg.multi_dot(factors, precision=lax.Precision.HIGHEST)
    band = _tapered(forecast, forecast, near)
    solved, _ = cg(lambda x: _times(band, x, near), correction.T, tol=tolerance, maxiter=1000)
    return _times(_tapered(filtered, forecast, near), solved, near).T
