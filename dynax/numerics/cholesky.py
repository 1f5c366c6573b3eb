"""Cholesky's elimination without pivots, for covariances that are far from singular.

It is several times faster than the reflections in `roots`, and loses as many digits as the
variables explain of one another. So its callers check `exceeds`, and have another way.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from dynax.numerics.algebra import SMALL, diagonal, dot, epsilon, indices, outer, put, sweep, take
from dynax.numerics.dispatch import by_platform
from dynax.numerics.fusion import call_as_kernel

_BY_ENTRY, _BY_ROW = 4, 48
"""The most variables for which each way beats the next."""

Table = Float[Array, "k v"]


def _by_entry(table: Table) -> Table:
    """With only a division between one pivot and the next, and no trip through memory."""
    k, v = table.shape
    rows = [
        [table[i, j] if j >= i else jnp.zeros_like(table, shape=()) for j in range(v)]
        for i in range(k)
    ]
    for p, above in enumerate(rows):
        inverse = 1 / above[p]
        for i in range(p + 1, k):
            rows[i][i:] = [rows[i][j] - above[i] * inverse * above[j] for j in range(i, v)]
    return jnp.array(rows) * lax.rsqrt(jnp.array([rows[p][p] for p in range(k)]))[:, None]


def _by_row(table: Table) -> Table:
    def next_row(done: Table, given: tuple[Array, Array]) -> tuple[Table, None]:
        p, row = given
        row -= dot(take(done, p, axis=1), done)
        return put(
            done, p, jnp.where(indices(len(row)) >= p, row * lax.rsqrt(take(row, p)), 0)
        ), None

    return sweep(next_row, jnp.zeros_like(table), (indices(len(table)), table))[0]


def _by_library(table: Table) -> Table:
    k = len(table)
    lower = lax.linalg.cholesky(table[:, :k], symmetrize_input=False)
    if table.shape[1] == k:
        return lower.T
    return jnp.concatenate([lower.T, solve_triangular(lower, table[:, k:], lower=True)], axis=1)


_medium = by_platform(_by_library, on_cpu=lambda table: call_as_kernel(_by_row, (table,)))


@jax.custom_jvp
def _eliminated(table: Table) -> Table:
    k = len(table)
    ways = (_BY_ENTRY, _by_entry), (SMALL, _by_row), (_BY_ROW, _medium), (k, _by_library)
    return next(way for most, way in ways if k <= most)(table)


@_eliminated.defjvp
def _eliminated_jvp(primals: Sequence[Table], tangents: Sequence[Table]) -> tuple[Table, Table]:
    """A few products, where the elimination's own derivative is long to compile and to run."""
    (k, v), identity = primals[0].shape, jnp.eye(len(primals[0]), dtype=primals[0].dtype)
    done, whitening = jnp.split(_eliminated(jnp.concatenate([primals[0], identity], 1)), [v], 1)
    moved = dot(whitening, tangents[0])
    lower = (jnp.tril(jnp.ones_like(identity)) - identity / 2) * dot(moved[:, :k], whitening.T)
    return done, moved - dot(lower, done)


def cholesky(
    cov: Float[Array, "k k"], beside: Float[Array, "k v"] | None = None
) -> tuple[Array, Array]:
    """The upper-triangular `root` of `cov`, and `inv(root.T) @ beside`."""
    k = len(cov)
    done = _eliminated(cov if beside is None else jnp.concatenate([cov, beside], axis=1))
    return done[:, :k], done[:, k:]


def exceeds(cov: Float[Array, "n n"], floor: Float[Array, " n"]) -> Bool[Array, ""]:
    """Whether `cov - diag(floor)` is positive definite, and finite."""
    return jnp.all(diagonal(cholesky(cov - jnp.diag(floor))[0]) > 0)


def is_surely_covariance(cov: Float[Array, "n n"] | Float[Array, " n"]) -> Bool[Array, ""]:
    """Whether `cov`, or the matrix of which it is the diagonal, is a covariance to rounding."""
    if cov.ndim == 1:
        return jnp.all((cov >= 0) & lax.is_finite(cov))
    variances, margin = diagonal(cov), 8 * len(cov) * epsilon(cov)
    room = outer(*[lax.sqrt(variances)] * 2)
    symmetric = (lax.abs(cov - cov.T) <= margin * room) & (lax.abs(cov) <= 2 * room)
    return jnp.all(symmetric) & exceeds(cov, jnp.where(variances == 0, -1, -margin * variances))
