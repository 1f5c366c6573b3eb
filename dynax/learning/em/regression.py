"""The M-step of one equation: least squares for its coefficients, and then its noise.

Both come as changes that vanish with the score, so rounding can slow EM but cannot move
the point at which it ends. Where some coefficients are held and the noise is correlated,
each of the two is the maximum given the other (Meng and Rubin 1993).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Int

from dynax.core.parameters.backend import matmul, ratio
from dynax.learning.em.statistics import Statistics, cross_products
from dynax.numerics.algebra import diagonal, epsilon
from dynax.numerics.roots import decorrelate, rounding

HELD = -1
"""The label of a coefficient that is not learned."""

Noise = Float[Array, "rows rows"] | Float[Array, " rows"]


def _resolution(x: Array) -> float:
    """The share of a sum of products that may be only its rounding."""
    return epsilon(x) ** (3 / 4)


def _times(values: Float[Array, "k rows"], noise: Noise) -> Float[Array, "k rows"]:
    return matmul(values, noise) if noise.ndim == 2 else values * noise[None]


def _least_squares(design: Float[Array, "k p"], target: Float[Array, "k *rows"]) -> Array:
    """The solution that moves least, in any units, where the data leave it open."""
    norms = jnp.linalg.norm(design, axis=0, keepdims=True)
    # LAPACK need not return from a matrix that is not finite.
    design = jnp.nan_to_num(ratio(design, norms))
    solution = jnp.linalg.lstsq(design, target, rcond=_resolution(design))[0]
    return ratio(solution, norms.T if target.ndim == 2 else norms[0])


class Regression(NamedTuple):
    """A few made-up steps with the statistics of all the real ones. The last holds the means."""

    regressors: Float[Array, "k+1 k"]
    residuals: Float[Array, "k+1 rows"]

    @classmethod
    def of(cls, statistics: Statistics, noise: Noise) -> Regression:
        """The steps from a root of the regressors' sums of products, which may be singular."""
        count, z, r, zz, rz, _ = statistics
        sd = jnp.sqrt(diagonal(zz))[None]
        identity = jnp.eye(len(z), dtype=z.dtype)
        correlations = jnp.where(identity == 1, 1 + _resolution(z), ratio(ratio(zz, sd), sd.T))
        root = jnp.linalg.cholesky(correlations)
        slopes = solve_triangular(root, ratio(rz, sd).T, lower=True)
        regressors = jnp.vstack([root.T * sd, jnp.sqrt(count) * z])
        return cls(regressors, _times(jnp.vstack([slopes, jnp.sqrt(count) * r]), noise))

    def _generalised(self, labels: Int[np.ndarray, "rows k"], noise: Noise) -> Array:
        """One least squares for all the rows, made independent."""
        unmix, variances = jnp.eye(len(noise), dtype=noise.dtype), noise
        if noise.ndim == 2:
            unmix, variances = decorrelate(noise, jnp.ones(len(noise), bool))
        whiten = ratio(unmix, jnp.sqrt(variances)[:, None])
        rows, columns = np.nonzero(labels != HELD)
        entries = whiten.T[rows, :, None] * self.regressors.T[columns, None, :]
        numbers = labels[rows, columns]
        design = jax.ops.segment_sum(entries.reshape(len(rows), -1), numbers, numbers.max() + 1)
        change = _least_squares(design.T, matmul(whiten, self.residuals.T).ravel())
        return jnp.where(labels == HELD, 0, change[labels])

    def change(self, labels: Int[np.ndarray, "rows k"], noise: Noise) -> Float[Array, "rows k"]:
        """The best change in the coefficients. Those with one label are one number."""
        free = labels != HELD
        is_tied = len(np.unique(labels[free])) < free.sum()
        if not is_tied and (free == free[0]).all():
            return _least_squares(self.regressors * free[:1], self.residuals).T
        if not is_tied and noise.ndim == 1:
            return jax.vmap(_least_squares)(self.regressors[None] * free[:, None], self.residuals.T)
        return self._generalised(labels, noise)


def collapses(before: Float[Array, "n n"], after: Float[Array, "n n"]) -> Bool[Array, ""]:
    """Whether a covariance has become singular to within rounding, and may be indefinite."""

    def is_redundant(cov: Array) -> Array:
        own = decorrelate(cov, jnp.ones(len(cov), bool))[1]
        return own <= 2 * len(cov) * rounding(cov) * diagonal(cov)

    return jnp.any(is_redundant(after) & ~is_redundant(before))


def best_noise(
    statistics: Statistics, noise: Noise, steps: Regression, change: Float[Array, "rows k"]
) -> Noise:
    """The covariance of what is left over, once the coefficients have changed."""
    rr = statistics.rr
    assert rr is not None
    excess = matmul(noise, matmul(rr, noise)) if noise.ndim == 2 else noise * rr * noise
    fitted = matmul(steps.regressors, change.T)
    bias = steps.residuals[-1:] - fitted[-1:]
    explained = cross_products(fitted[:-1], 2 * steps.residuals[:-1] - fitted[:-1], noise)
    # Each subtraction stops short by its own rounding, or it could leave a negative variance.
    nearly = 1 - _resolution(noise)
    excess += cross_products(bias, bias, noise) - nearly * explained
    best = noise + nearly * excess / jnp.maximum(statistics.steps, 1)
    return (best + best.T) / 2
