"""The updates of normal emissions: the means, and then the spread about the new means."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from dynax.core.distributions import MultivariateNormal, Normal
from dynax.core.parameters.backend import matmul, ratio
from dynax.core.parameters.bounded import Interval, Positive
from dynax.core.parameters.covariance import Covariance
from dynax.core.parameters.free import Free
from dynax.core.parameters.moving import is_plain, moved_to
from dynax.learning.em.regression import collapses
from dynax.learning.em.weighted import Rows, Shares, Table, Weighted, in_parts, unless_slight
from dynax.models.discrete.members import Members, shape_of, with_field
from dynax.numerics.algebra import dot, epsilon, outer
from dynax.numerics.chunking import for_whole_batch, where_rows
from dynax.numerics.roots import decorrelate

Covariances = Float[Array, "M m m"]
Sums = tuple[Float[Array, " M"], Table, Covariances]
"""The weights, and the weighted sums of the deviations from a centre and of their squares."""


def _resolution(loc: Array) -> Array:
    """The variance that may be only the rounding of values near `loc`."""
    return (8 * epsilon(loc) * loc) ** 2


def _with_loc(normal: Any, data: Weighted, variances: Array) -> Any:
    members, loc = data.members, normal.loc
    if not is_plain(loc, Free, Interval):
        return normal
    sums, counts = data.sums(lambda y: y - members.table(loc)[None])
    # Those that share a mean have a say in it by their precision.
    precision = 1 if loc.raw.size == sums.size else variances.min() / variances
    change, known = members.mean(sums * precision, counts * precision, loc.shape)
    return with_field(normal, "loc", moved_to(loc, loc.value + change, known))


def _of_entries(normal: Any, data: Weighted, name: str, power: int) -> Any:
    """For independent entries, whose variances are the field `name` to a `power`."""
    members, spread = data.members, getattr(normal, name)
    if not (members.fits(normal.loc, data.sensors) and members.fits(spread, data.sensors)):
        return normal
    normal = _with_loc(normal, data, members.table(spread) ** power)
    if not is_plain(spread, Positive, Interval):
        return normal
    loc = members.table(normal.loc)
    sums, counts = data.sums(lambda y: (y - loc[None]) ** 2)
    variances, known = members.mean(sums, counts, spread.shape)
    least = members.mean(counts * _resolution(loc), counts, spread.shape)[0]
    is_held_up = isinstance(spread, Interval) and spread.lower > 0
    variances = jnp.where(is_held_up | (variances > least), variances, jnp.nan)
    return with_field(normal, name, moved_to(spread, variances ** (1 / power), known))


def normal(distribution: Normal, data: Weighted) -> Normal:
    """Weighted means and standard deviations."""
    return _of_entries(distribution, data, "scale", 2)


def _products(deviations: Float[Array, "M m T"], shares: Shares) -> Sums:
    weighted = shares.T[:, None] * deviations
    return shares.T.sum(axis=1), weighted.sum(axis=2), matmul(weighted, deviations.mT)


def _filled(y: Array, loc: Array, cov: Array) -> tuple[Float[Array, " m"], Float[Array, "m m"]]:
    """The mean and the covariance of a whole observation, given the entries that are present."""
    present = ~jnp.isnan(y)
    separate, variances = decorrelate(cov, present)
    links = dot(separate, jnp.where(present[:, None], cov, 0))
    gains = (links * jnp.where(present, ratio(jnp.ones_like(y), variances), 0)[:, None]).T
    mean = loc + dot(gains, dot(separate, jnp.where(present, y - loc, 0)))
    doubt = jnp.where(outer(~present, ~present), cov - dot(gains, links), 0)
    return jnp.where(present, y, mean), doubt


def _sums_about(centres: Table, loc: Table, cov: Covariances, y: Rows, shares: Shares) -> Sums:
    """Those of one series. Missing entries count as hidden, and missing rows not at all."""
    gaps = jnp.isnan(y)
    seen = ~gaps.all(axis=1)
    shares = where_rows(seen, shares, 0)

    def whole(y: Rows, shares: Shares) -> Sums:
        return _products(jnp.where(jnp.isnan(y), 0, y).T[None] - centres[..., None], shares)

    def partial(y: Rows, shares: Shares) -> Sums:
        means, doubts = jax.vmap(jax.vmap(_filled, (0, None, None)), (None, 0, 0))(y, loc, cov)
        count, first, second = _products(means.mT - centres[..., None], shares)
        return count, first, second + jnp.sum(shares.T[..., None, None] * doubts, axis=1)

    return lax.cond(
        for_whole_batch(~jnp.any(gaps.any(axis=1) & seen)),
        lambda: in_parts(whole, y, shares, loc.size),
        lambda: in_parts(partial, y, shares, cov.size),
    )


def _held_whole(parameter: Any, rank: int) -> bool:
    """Whether each member's vector or matrix is either learned or fixed throughout."""
    fixed, axes = parameter.fixed.array, tuple(range(-rank, 0))
    return np.array_equal(fixed.any(axis=axes), fixed.all(axis=axes))


def _with_cov(parameter: Any, members: Members, squares: Array, counts: Array, loc: Table) -> Any:
    shape, matrices = parameter.shape, (-1, *parameter.shape[-2:])
    counts = counts[:, None, None, None]
    cov, known = members.mean(squares[:, None], counts, shape, 2)
    cov = (cov + cov.mT) / 2
    least = members.mean(
        counts * _resolution(loc)[:, None, None], counts, (*shape[:-2], 1, shape[-1]), 2
    )[0]
    flat = jax.vmap(collapses)(parameter.value.reshape(matrices), cov.reshape(matrices))
    narrow = jnp.any(jnp.diagonal(cov, axis1=-2, axis2=-1) <= least[..., 0, :], axis=-1)
    failed = (flat.reshape(shape[:-2]) | narrow)[..., None, None]
    return moved_to(parameter, jnp.where(failed, jnp.nan, cov), known)


def _of_vectors(normal: MultivariateNormal, data: Weighted) -> MultivariateNormal:
    members = data.members
    loc, cov = members.table(normal.loc), members.table(normal.cov, 2)[:, 0]
    moves_loc = is_plain(normal.loc, Free) and _held_whole(normal.loc, 1)
    moves_loc = moves_loc and normal.loc.raw.size == loc.size
    moves_cov = is_plain(normal.cov, Covariance) and _held_whole(normal.cov, 2)
    if not (moves_loc or moves_cov):
        return normal
    # Sums about a point near the new means lose no digits, however far off the old ones are.
    centres = loc + ratio(*data.sums(lambda y: y - loc[None]))
    count, first, second = data.total(lambda y, shares: _sums_about(centres, loc, cov, y, shares))
    count = unless_slight(count, count)
    if moves_loc:
        best = (centres + ratio(first, count[:, None])).reshape(normal.loc.shape)
        known = (count != 0).reshape(*members.shape, 1)
        normal = with_field(normal, "loc", moved_to(normal.loc, best, known))
    if not moves_cov:
        return normal
    shift = members.table(normal.loc) - centres
    cross = shift[:, None] * (first - count[:, None] * shift / 2)[..., None]
    squares = unless_slight(second - cross - cross.mT, count[:, None, None])
    return with_field(normal, "cov", _with_cov(normal.cov, members, squares, count, centres))


def multivariate_normal(distribution: MultivariateNormal, data: Weighted) -> MultivariateNormal:
    """Weighted means and covariances: full, diagonal, or multiples of the identity."""
    if distribution.angles:
        return distribution
    if len(shape_of(distribution.cov)) < len(data.members.shape) + 2:
        return _of_entries(distribution, data, "cov", 1)
    return _of_vectors(distribution, data)
