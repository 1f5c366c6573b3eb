"""Square roots of covariances, and the reflections that change them.

A root of a covariance `P` is any matrix with `root.T @ root == P`. Each row is an
independent standard normal source and each column a variable that loads on the
sources. Mixing the rows by an orthogonal matrix leaves `P` as it is, and is all that
a square-root filter ever does.

Reflections pivot on the largest entry (Powell and Reid 1969), which keeps small rows
accurate beside large ones: a prior variance of 1e10 does not wipe out a noise
variance of 1e-6, even in float32.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from dynax.numerics.algebra import (
    SMALL,
    diagonal,
    dot,
    drop_residue,
    epsilon,
    first_largest,
    indices,
    outer,
    put,
    sweep,
    take,
    total,
)
from dynax.numerics.dispatch import by_platform, fused
from dynax.numerics.fusion import call_as_kernel

_LIBRARY_MERGE = 32
"""Past this many variables, LAPACK's unpivoted reflections are worth trying first."""


class Reflection(NamedTuple):
    """A root rearranged so that one scalar loads on a single source."""

    source: Float[Array, " v"]
    """The row of the source that is the standardised scalar."""
    others: Float[Array, "k v"]
    """The rows independent of the scalar, a root of the conditional covariance."""
    vacant: Int[Array, ""]
    """The row of `others` that the source has left, and that now means nothing."""
    variance: Float[Array, ""]
    """The scalar's variance, exactly 0 if it is too small to square accurately."""
    inverse_sd: Float[Array, ""]
    """One over the scalar's standard deviation, or 0 where that is 0."""


def rounding(x: Array) -> float:
    """The relative size below which a difference is taken to be rounding."""
    return 8 * epsilon(x)


def residue(x: Array) -> float:
    """The `rounding` of arithmetic alone, which is less where `x` was widened from float32."""
    return 8 * float(jnp.finfo(x.dtype).eps)


def reflect(
    rows: Float[Array, "k v"], loads: Float[Array, " k"], idle: Int[Array, ""], tolerance: float
) -> Reflection:
    """Gather into one source a scalar that has these `loads` on the rows.

    If the scalar is constant, nothing is mixed, and the row `idle` leaves as the source.
    """
    variance = total(loads * loads)
    # Below this some squares underflow, and the reflection is no longer orthogonal.
    active = ~(variance < float(jnp.finfo(rows.dtype).tiny) / epsilon(rows))
    sd = lax.sqrt(jnp.where(active, variance, 1))
    pivot = lax.select(active, first_largest(lax.abs(loads)), idle)
    pivot_load, pivot_row = take(loads, pivot), take(rows, pivot)

    covariance = dot(loads, rows)
    normal = covariance + jnp.where(pivot_load < 0, -sd, sd) * pivot_row
    normal *= jnp.where(active, 1 / (sd * (sd + lax.abs(pivot_load))), 0)
    inverse_sd = jnp.where(active, 1 / sd, 0)
    source = jnp.where(active, covariance * inverse_sd, pivot_row)
    if min(rows.shape) > SMALL:
        # Otherwise XLA works these out again for every row, and cannot update in place.
        rows, loads, normal, source = lax.optimization_barrier((rows, loads, normal, source))
    return Reflection(
        source=source,
        others=drop_residue(rows - outer(loads, normal), rows, tolerance),
        vacant=pivot,
        variance=jnp.where(active, variance, 0),
        inverse_sd=inverse_sd,
    )


def without_vacancy(rows: Float[Array, "k v"], vacant: Int[Array, ""]) -> Float[Array, "k-1 v"]:
    """`rows` with the last moved into the vacant one."""
    return jnp.where((indices(len(rows) - 1) == vacant)[:, None], rows[-1:], rows[:-1])


def _merge_by_reflections(
    rows: Float[Array, "k v"], triangle: Float[Array, "n v"]
) -> tuple[Float[Array, "n v"], Float[Array, "k v"]]:
    n, columns = len(triangle), indices(rows.shape[1])

    def eliminate(state: tuple[Array, Array], step: tuple[Array, Array]) -> tuple[tuple, Array]:
        (rows, newest), (j, following) = state, step
        done = reflect(rows, take(rows, j, axis=1), newest, residue(rows))
        state = put(done.others, done.vacant, following), done.vacant
        return state, jnp.where(columns >= j, done.source, 0)

    # Each row of the triangle joins in the place that the one before it has left.
    state = lax.concatenate([rows, triangle[:1]], 0), jnp.int32(len(rows))
    if n < len(columns):
        state, done = sweep(eliminate, state, (indices(n), jnp.pad(triangle[1:], ((0, 1), (0, 0)))))
        return done, without_vacancy(*state)

    # With no columns after it, the last variable needs only its variance.
    state, done = (
        sweep(eliminate, state, (indices(n - 1), triangle[1:])) if n > 1 else (state, triangle[1:])
    )
    loads = state[0][:, -1]
    last = jnp.where(columns == n - 1, standard_deviations(total(loads * loads)), 0)
    return lax.concatenate([done, last[None]], 0), rows


def _merge_by_library(
    rows: Float[Array, "k v"], triangle: Float[Array, "n v"]
) -> tuple[Float[Array, "n v"], Float[Array, "k v"]]:
    """LAPACK's answer, unless some variable is so nearly fixed by others that it needs pivots."""
    n, stacked = len(triangle), jnp.concatenate([triangle, rows])
    upper = jnp.linalg.qr(stacked, mode="r")
    own = diagonal(upper[:n, :n])
    safe = jnp.all(own * own > epsilon(rows) ** 0.5 * total(stacked[:, :n] ** 2))
    rest = jnp.pad(upper[n:], ((0, len(stacked) - len(upper)), (0, 0)))
    return lax.cond(
        safe,
        lambda: (lax.sign(own)[:, None] * upper[:n], rest),
        lambda: call_as_kernel(_merge_by_reflections, (rows, triangle)),
    )


_merge_medium = fused(_merge_by_reflections)
_merge_large = by_platform(_merge_by_reflections, on_cpu=_merge_by_library)


def merge(
    rows: Float[Array, "k v"], triangle: Float[Array, "n v"]
) -> tuple[Float[Array, "n v"], Float[Array, "k v"]]:
    """Mix `rows` into an upper-triangular root of the first n variables.

    Returns the new triangle, whose diagonal is not negative, and the remaining rows,
    in which only the columns past n mean anything.
    """
    if len(triangle) <= SMALL:
        return _merge_by_reflections(rows, triangle)
    return (_merge_medium if len(triangle) <= _LIBRARY_MERGE else _merge_large)(rows, triangle)


def triangular_root(rows: Float[Array, "k n"]) -> Float[Array, "n n"]:
    """The upper-triangular root with the same covariance as `rows`."""
    size = rows.shape[1]
    return merge(rows, jnp.zeros((size, size), rows.dtype))[0]


def covariance_root(
    cov: Float[Array, "n n"] | Float[Array, " n"], slack: float
) -> Float[Array, "n n"]:
    """The triangular root of a covariance that may be singular, or of its diagonal.

    It is NaN if `cov` is asymmetric or indefinite by more than `slack`, measured in
    correlations.
    """
    if cov.ndim == 1:
        return jnp.diag(standard_deviations(cov))
    variances = diagonal(cov)
    sd = standard_deviations(variances)
    floor = len(cov) * rounding(cov) / 4

    def eliminate(rest: Array, _: Array) -> tuple[Array, Array]:
        share = diagonal(rest) / jnp.where(variances > 0, variances, 1)
        pivot = first_largest(share)
        row, active = take(rest, pivot), take(share, pivot) > floor
        row = jnp.where(active, row * lax.rsqrt(jnp.where(active, take(row, pivot), 1)), 0)
        return rest - outer(row, row), row

    rest, rows = sweep(eliminate, cov, indices(len(cov)))
    valid = jnp.all(lax.abs(rest) <= slack * outer(sd, sd))
    return jnp.where(valid, triangular_root(rows), jnp.nan)


def checked_covariance(cov: Array, slack: float) -> Array:
    """`cov`, or NaN if it is not a covariance or the diagonal of one."""
    root = standard_deviations(cov) if cov.ndim == 1 else covariance_root(cov, slack)
    return jnp.where(jnp.any(jnp.isnan(root)), jnp.nan, cov)


def standard_deviations(variances: Float[Array, " *n"]) -> Float[Array, " *n"]:
    """Square roots that are NaN for a bad variance, with a finite derivative at 0."""
    zero = variances == 0
    sd = jnp.where(zero, 0, lax.sqrt(jnp.where(zero, 1, variances)))
    return jnp.where(lax.is_finite(variances), sd, jnp.nan)


def decorrelate(
    cov: Float[Array, "m m"], present: Bool[Array, " m"]
) -> tuple[Float[Array, "m m"], Float[Array, " m"]]:
    """A unit lower-triangular map that makes the present variables independent.

    Returns the map and the variances after it. Absent variables pass unchanged.
    """
    size = len(cov)
    floor = size * rounding(cov) / 4 * diagonal(cov)
    cov = jnp.where(present[:, None] & present[None, :], cov, 0)

    def eliminate(table: Array, step: tuple[Int[Array, ""], Array]) -> tuple[Array, Array]:
        j, least = step
        row = take(table, j)
        variance = take(row, j)
        active = ~(variance <= least)
        below = active & (indices(size) > j)
        weights = jnp.where(below, row[:size] / jnp.where(active, variance, 1), 0)
        return table - outer(weights, row), jnp.where(active, variance, 0)

    table = jnp.concatenate([cov, jnp.eye(size, dtype=cov.dtype)], axis=1)
    table, variances = sweep(eliminate, table, (indices(size), floor))
    return table[:, size:], variances
