"""Gaussian noise made standard, for a step in which some of its entries are missing."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from dynax.core.checks import covariance_slack
from dynax.core.parameters.backend import matmul
from dynax.numerics.chunking import for_whole_batch
from dynax.numerics.roots import checked_covariance


class Whitener(NamedTuple):
    """A root of the precision of the entries that are present, with zeros for the others."""

    root: Float[Array, "m m"] | Float[Array, " m"]
    log_peak: Float[Array, ""]
    """The log-density of no noise."""

    @classmethod
    def of(cls, cov: Array, present: Bool[Array, " m"]) -> "Whitener":
        """That of a covariance or of its diagonal; NaN if it is singular."""
        if cov.ndim == 1:
            sd = jnp.sqrt(jnp.where(present, cov, 1))
            root = present / sd
        else:
            both, identity = present[:, None] & present[None, :], jnp.eye(len(cov), dtype=cov.dtype)
            factor = jnp.linalg.cholesky(jnp.where(both, cov, identity))
            root, sd = both * solve_triangular(factor, identity, lower=True), jnp.diagonal(factor)
        return cls(root, -jnp.sum(present * (jnp.log(sd) + math.log(2 * math.pi) / 2)))

    def whiten(self, x: Float[Array, "... m"]) -> Float[Array, "... m"]:
        """Vectors in the coordinates in which the noise is standard."""
        if self.root.ndim == 2:
            return matmul(x, self.root.T)
        return x * jnp.broadcast_to(self.root, x.shape)

    def weigh(self, x: Float[Array, "... m"]) -> Float[Array, "... m"]:
        """Vectors times the precision."""
        return self._replace(root=self.root.T).whiten(self.whiten(x))

    def precision(self) -> Float[Array, "m m"] | Float[Array, " m"]:
        """The precision, or its diagonal if that is all there is."""
        return matmul(self.root.T, self.root) if self.root.ndim == 2 else self.root * self.root


def with_whitener(
    function: Callable[[Whitener], Any], cov: Array, present: Bool[Array, " m"]
) -> Any:
    """`function` of one step's `Whitener`, which must give zeros if nothing is present.

    Under a `vmap` over steps, a matrix is factorised only once unless some are partly missing.
    """
    checked = checked_covariance(lax.stop_gradient(cov), covariance_slack(jnp.float32))
    cov = jnp.where(jnp.isnan(checked), jnp.nan, cov)

    def own() -> Any:
        return function(Whitener.of(cov, present))

    def shared() -> Any:
        found = function(Whitener.of(cov, jnp.ones_like(present)))
        return jax.tree.map(lambda x: x * present.any(), found)

    if cov.ndim == 1:
        return own()
    # Without the checkpoint, a gradient would keep room for the branch that is not taken.
    is_whole = for_whole_batch(present.all() | ~present.any())
    return lax.cond(is_whole, jax.checkpoint(shared), jax.checkpoint(own))
