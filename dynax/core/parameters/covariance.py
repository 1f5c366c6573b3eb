"""Covariance matrices in spherical coordinates (Pinheiro and Bates 1996).

Each row of the Cholesky factor is a length, stored as a log-variance on the diagonal,
and a direction, stored as angles below it. Angles have no units, and reach a
correlation of 1 at a finite value, where the likelihood has an ordinary maximum. A
fixed covariance has no angle: its Cholesky entry is solved for.
"""

from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from dynax.core.arrays import AnyArray, is_traced
from dynax.core.checks import check_covariance, covariance_slack
from dynax.core.errors import InputError
from dynax.core.parameters.backend import constant, matmul, namespace, ratio, repeat, square_root
from dynax.core.parameters.base import ArrayParameter, Kind, Parameter, Request
from dynax.core.parameters.bounded import as_positive, sums_onward


def _diagonal(matrix: AnyArray) -> AnyArray:
    return matrix.diagonal(axis1=-2, axis2=-1)


def _unexplained(cov: AnyArray, factor: AnyArray, j: Any) -> AnyArray:
    """Column j of `cov`, less what the columns so far in `factor` account for."""
    return cov[..., j] - matmul(factor, factor[..., j, :, None])[..., 0]


def _with_column(factor: AnyArray, j: Any, column: AnyArray) -> AnyArray:
    xp = namespace(factor)
    row, place = np.indices(factor.shape, sparse=True)[-2:]
    return xp.where((j == xp.asarray(place)) & (j <= xp.asarray(row)), column[..., None], factor)


class Covariance(ArrayParameter):
    """A covariance matrix. It is NaN where the free entries leave no room for the fixed."""

    def constrained(self) -> AnyArray:
        """The product of the Cholesky factor with itself."""
        xp = namespace(self.held if is_traced(self.held) else self.raw)
        raw, size = xp.asarray(self.raw), self.shape[-1]
        fixed = xp.broadcast_to(self.fixed.array, raw.shape)
        held = (
            xp.zeros_like(raw) if self.held is None else xp.asarray(constant(self.held), raw.dtype)
        )
        known = _diagonal(fixed)
        rows = xp.broadcast_to(xp.arange(size), known.shape)
        slack = covariance_slack(raw.dtype) * _diagonal(held)

        def add_column(j: Any, state: tuple[AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray]:
            factor, left = state
            column, after = left * xp.sin(raw[..., j]), left * xp.cos(raw[..., j])
            if self.held is not None:
                solved = ratio(_unexplained(held, factor, j), left[..., j, None])
                spare = left**2 - solved**2
                # A free variance grows to make room for a solved entry. A fixed one cannot.
                shrunk = xp.where(spare < -slack, xp.nan, square_root(spare))
                column = xp.where(fixed[..., j], solved, column)
                after = xp.where(fixed[..., j], xp.where(known, shrunk, left), after)
            factor = _with_column(factor, j, xp.where(rows == j, left, column))
            return factor, xp.where(rows > j, after, left)

        length = xp.where(known, square_root(_diagonal(held)), xp.exp(_diagonal(raw) / 2))
        factor, _ = repeat(add_column, size, (xp.zeros_like(raw), length))
        cov = matmul(factor, factor.mT)
        return (cov + cov.mT) / 2

    def kinds(self) -> Int[np.ndarray, "..."]:
        """Logarithms on the diagonal and angles below it."""
        row, column = np.indices(self.fixed.shape, sparse=True)[-2:]
        return self.kinds_where_free(
            np.select([row == column, row > column], [Kind.LOG, Kind.ANGLE], Kind.UNUSED)
        )

    def signed_by(self, labels: Int[np.ndarray, "... n n"]) -> Int[np.ndarray, "2 ... n n"]:
        """For each angle, the labels of the variances of its row and its column."""
        ends = np.broadcast_arrays(_diagonal(labels)[..., None], _diagonal(labels)[..., None, :])
        return np.where(self.kinds() == Kind.ANGLE, ends, -1)


def _cholesky(cov: AnyArray) -> AnyArray:
    """The lower-triangular factor of a covariance that may be singular."""
    xp = namespace(cov)

    def add_column(j: Any, factor: AnyArray) -> AnyArray:
        rest = _unexplained(cov, factor, j)
        return _with_column(factor, j, ratio(rest, square_root(rest[..., j, None])))

    return repeat(add_column, cov.shape[-1], xp.zeros_like(cov))


def _coordinates(factor: AnyArray, fixed: Bool[np.ndarray, "... n n"]) -> AnyArray:
    xp = namespace(factor)
    row, column = np.indices(factor.shape, sparse=True)[-2:]
    squares = xp.where(fixed & ~_diagonal(fixed)[..., None], 0, factor**2)
    from_here, later = sums_onward(squares)
    is_angle = ~fixed & (row > column) & (from_here != 0)
    angles = xp.arctan2(xp.where(is_angle, factor, 0), xp.where(is_angle, square_root(later), 1))
    return angles + xp.log(xp.where(~fixed & (row == column), from_here[..., :1], 1))


def covariance(value: Any, *, fixed: Any = None, prior: Any = None) -> Parameter:
    """Learn a covariance: a matrix or a stack of them, a diagonal, or a multiple of I.

    `fixed` may be any symmetric pattern, and a fixed variance may be 0, which holds its
    row and column at 0 too. See `positive` for the keywords.
    """
    request = Request.of("covariance", value, fixed, prior)
    cov, fixed = request.value, request.fixed
    if cov.ndim < 2:
        return as_positive(request)
    if cov.shape[-1] != cov.shape[-2]:
        raise InputError(f"The value of covariance() has shape {cov.shape}, which is not square.")
    if (fixed != fixed.mT).any():
        raise InputError("fixed must be symmetric, like the covariance that it belongs to.")
    variances = _diagonal(cov)
    if not is_traced(cov):
        for matrix in cov.reshape(-1, *cov.shape[-2:]):
            check_covariance(matrix, "The value of covariance()")
        zero = (variances == 0) & _diagonal(fixed)
        request = request._replace(fixed=fixed | zero[..., None] | zero[..., None, :])
    else:
        factor, sd = _cholesky(cov), square_root(variances)
        slack = covariance_slack(cov.dtype) * sd[..., None] * sd[..., None, :]
        request = request.require(abs(matmul(factor, factor.mT) - cov) <= slack, "is invalid")
    request = request.require(
        (variances > 0) | _diagonal(fixed), "has a variance of 0, which fixed= must hold"
    )
    return request.build(Covariance, _coordinates(_cholesky(request.value), request.fixed))
