"""Moving a wrapper to a new value, with its mask, bounds and prior as they were.

A stored number must be finite, so a value on a bound is taken as near as can be told from
it. Every formula serves NumPy and traced code.
"""

import math
from typing import Any, TypeGuard

import equinox as eqx
import numpy as np

from dynax.core.arrays import AnyArray
from dynax.core.parameters.backend import namespace
from dynax.core.parameters.base import ArrayParameter
from dynax.core.parameters.bounded import Interval, Positive, Simplex, sums_onward
from dynax.core.parameters.covariance import Covariance, covariance


def negligible(like: AnyArray) -> float:
    """A probability or an expected count that is lost in the rounding of many sums."""
    return float(np.finfo(like.dtype).eps) ** 1.5


def is_plain(node: Any, *kinds: type[ArrayParameter]) -> TypeGuard[ArrayParameter]:
    """Whether `node` is a wrapper of one of these kinds, with something to learn and no prior."""
    return isinstance(node, kinds) and node.prior is None and not node.fixed.array.all()


def takes_counts(node: Any) -> TypeGuard[ArrayParameter]:
    """Whether `from_counts` gives the best value of `node`."""
    return is_plain(node, Simplex)


def with_raw[Wrapper: ArrayParameter](
    parameter: Wrapper, raw: AnyArray, where: Any = True
) -> Wrapper:
    """The parameter with new stored numbers, `where` there are any."""
    xp, old = namespace(raw, parameter.raw), parameter.raw
    return eqx.tree_at(lambda p: p.raw, parameter, xp.where(where, raw, old).astype(old.dtype))


def _from_shares[Wrapper: ArrayParameter](
    parameter: Wrapper, shares: AnyArray, farthest: Any
) -> Wrapper:
    """A simplex in proportion to `shares`, with log-odds of at most `farthest` either way."""
    xp = namespace(shares, parameter.raw)
    shares = xp.where(parameter.fixed.array, 0, shares)
    from_here, later = sums_onward(shares)
    with np.errstate(all="ignore"):
        logits = xp.clip(xp.log(shares) - xp.log(later), -farthest, farthest)
    # The last free entry of a row takes what is left, and its stored number is not read.
    return with_raw(parameter, logits, from_here != 0)


def from_counts[Wrapper: ArrayParameter](parameter: Wrapper, counts: AnyArray) -> Wrapper:
    """A simplex whose free entries are in proportion to `counts`. A row with none is kept.

    A step towards 0 stops where the rest of it is `negligible`, so that the next can come back.
    One that starts further out is not drawn in.
    """
    xp = namespace(counts, parameter.raw)
    farthest = xp.fmax(-math.log(negligible(parameter.raw)), xp.abs(parameter.raw))
    return _from_shares(parameter, counts, farthest)


def _place(parameter: Interval, value: AnyArray) -> AnyArray:
    """The logit of `value`. One at or past a bound is negligibly inside, however wide they are."""
    xp, width = namespace(value, parameter.raw), parameter.upper - parameter.lower

    def log_gap(gap: AnyArray, bound: AnyArray) -> AnyArray:
        size = xp.maximum(abs(value), abs(bound))
        least = xp.log(xp.where(size > 0, xp.minimum(size, width), width))
        return xp.where(gap <= 0, least + math.log(negligible(parameter.raw)), xp.log(gap))

    below, above = (
        xp.minimum(x, width) for x in (value - parameter.lower, parameter.upper - value)
    )
    with np.errstate(all="ignore"):
        return log_gap(below, parameter.lower) - log_gap(above, parameter.upper)


def moved_to[Wrapper: ArrayParameter](
    parameter: Wrapper, value: AnyArray, where: Any = True
) -> Wrapper:
    """The parameter at `value`, or at its nearest bound, in the free entries `where` marks."""
    xp, fixed = namespace(value, parameter.raw), parameter.fixed.array
    if isinstance(parameter, Simplex):
        farthest = -math.log(np.finfo(parameter.raw.dtype).tiny)
        return _from_shares(parameter, xp.where(where, value, 0), farthest)
    if isinstance(parameter, Covariance):
        value = xp.where(where & ~fixed, value, parameter.value)
        wrapped: Any = covariance(value, fixed=fixed)
        return with_raw(parameter, wrapped.raw, where)
    if isinstance(parameter, Interval):
        value = _place(parameter, value)
    elif isinstance(parameter, Positive):
        with np.errstate(all="ignore"):
            value = xp.log(value)
    return with_raw(parameter, value, where & ~fixed)
