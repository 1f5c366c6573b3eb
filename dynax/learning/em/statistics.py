"""The sufficient statistics of one equation of a linear-Gaussian model.

The equation is a regression of its noise `e = Q r` on the regressors `z` whose coefficients
are learned. The noise is what the present coefficients leave over, and all sums are taken
about their means, so nothing large is ever subtracted for data far from zero.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dynax.core.parameters.backend import matmul, ratio
from dynax.inference.gaussian.expectations import Expected
from dynax.numerics.algebra import outer


def cross_products(a: Float[Array, "k rows"], b: Float[Array, "k rows"], like: Array) -> Array:
    """`a.T @ b`, or only its diagonal if `like` is a diagonal."""
    return matmul(a.T, b) if like.ndim == 2 else jnp.sum(a * b, axis=0)


class Statistics(NamedTuple):
    """A number of steps, the means over them, and sums of products about those means."""

    steps: Float[Array, ""]
    z: Float[Array, " k"]
    r: Float[Array, " rows"]
    zz: Float[Array, "k k"]
    rz: Float[Array, "rows k"]
    rr: Float[Array, "rows rows"] | Float[Array, " rows"] | None
    """Less the sum of `N`. It is None if the noise's covariance is not learned."""

    @classmethod
    def of(
        cls, found: Expected, known: list[Float[Array, "steps _"]], weights: Array
    ) -> Statistics:
        """Those of weighted steps. The regressors are any states, and then the `known` ones."""
        weights = weights.astype(found.r.dtype)[:, None]
        count = jnp.sum(weights)

        def centred(values: Array) -> tuple[Array, Array]:
            values = jnp.where(weights > 0, values, 0)
            mean = ratio(jnp.sum(weights * values, axis=0), count)
            return mean, jnp.sqrt(weights) * (values - mean[None])

        z_mean, z = centred(jnp.hstack([found.r[:, :0] if found.x is None else found.x, *known]))
        r_mean, r = centred(found.r)
        zz, rz = matmul(z.T, z), matmul(r.T, z)
        if found.cov is not None and found.cross is not None:
            rest = (0, len(zz) - len(found.cov))
            zz, rz = zz + jnp.pad(found.cov, rest), rz - jnp.pad(found.cross, ((0, 0), rest))
        rr = None if found.N is None else cross_products(r, r, found.N) - found.N
        return cls(count, z_mean, r_mean, zz, rz, rr)

    def _sums_about(self, z: Array, r: Array) -> tuple[Any, Any, Any]:
        z, r, rr = self.z - z, self.r - r, self.rr
        if rr is not None:
            rr += self.steps * (outer(r, r) if rr.ndim == 2 else r * r)
        return self.zz + self.steps * outer(z, z), self.rz + self.steps * outer(r, z), rr

    def pooled(self) -> Statistics:
        """The statistics of all the steps of a stack of them."""
        count = self.steps.sum()
        z, r = (
            ratio(jnp.sum(self.steps[:, None] * means, axis=0), count) for means in (self.z, self.r)
        )
        sums = jax.vmap(Statistics._sums_about, (0, None, None))(self, z, r)
        return Statistics(count, z, r, *jax.tree.map(lambda each: each.sum(axis=0), sums))
