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
from dynax.numerics.roots import checked_covariance, decorrelate

_UNROLLED = 5
"""Up to this many entries, a product is written out, which XLA vectorises over the steps."""


class Whitener(NamedTuple):
    """A lower-triangular root of the precision of the present entries, with 0 for the others."""

    root: Float[Array, "m m"] | Float[Array, " m"]
    log_peak: Float[Array, ""]
    """The log-density of no noise."""

    @classmethod
    def of(cls, cov: Array, present: Bool[Array, " m"]) -> Whitener:
        """That of a covariance or of its diagonal; NaN if it is singular."""
        if cov.ndim == 1:
            sd = jnp.sqrt(jnp.where(present, cov, 1))
            root = present / sd
        else:
            both, identity = present[:, None] & present[None, :], jnp.eye(len(cov), dtype=cov.dtype)
            factor = jnp.linalg.cholesky(jnp.where(both, cov, identity))
            root, sd = both * solve_triangular(factor, identity, lower=True), jnp.diagonal(factor)
        return cls(root, -jnp.sum(present * (jnp.log(sd) + math.log(2 * math.pi) / 2)))

    @classmethod
    def guarded(cls, cov: Array, present: Bool[Array, " m"]) -> tuple[Whitener, Bool[Array, ""]]:
        """That of a matrix, finite even if it is not definite, and whether it is."""
        unmix, variances = decorrelate((cov + cov.T) / 2, present)
        usable = variances > 0
        variances = jnp.where(usable, variances, 1)
        peak = -0.5 * jnp.sum(jnp.where(usable, jnp.log(2 * math.pi * variances), 0))
        root = unmix * jnp.where(usable, lax.rsqrt(variances), 0)[:, None]
        return cls(root, peak), (usable == present).all()

    def log_density(self, residual: Float[Array, " m"]) -> Float[Array, ""]:
        """That of one residual."""
        if self.root.ndim == 1 or len(residual) > _UNROLLED:
            return self.log_peak - 0.5 * jnp.sum(jnp.square(self.whiten(residual)))
        terms = [*residual]
        white = (
            sum(map(jnp.multiply, row, terms[: i + 1], strict=False))
            for i, row in enumerate(self.root)
        )
        return self.log_peak - 0.5 * sum(entry * entry for entry in white)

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
