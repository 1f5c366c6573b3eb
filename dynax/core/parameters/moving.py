"""Moving a wrapper to a new value, with its mask, bounds and prior as they were.

A stored number must be finite, so a value on a bound is taken as near as can be told from
it. Every formula serves NumPy and traced code.
"""

import math
from typing import Any, TypeGuard, TypeVar

import equinox as eqx
import numpy as np

from dynax.core.arrays import AnyArray
from dynax.core.parameters.backend import namespace
from dynax.core.parameters.base import ArrayParameter
from dynax.core.parameters.bounded import Interval, Positive, Simplex
from dynax.core.parameters.covariance import Covariance, covariance

Wrapper = TypeVar("Wrapper", bound=ArrayParameter)


def negligible(like: AnyArray) -> float:
    """A probability or an expected count that is lost in the rounding of many sums."""
    return float(np.finfo(like.dtype).eps) ** 1.5


def is_plain(node: Any, *kinds: type[ArrayParameter]) -> TypeGuard[ArrayParameter]:
    """Whether `node` is a wrapper of one of these kinds, with something to learn and no prior."""
    return isinstance(node, kinds) and node.prior is None and not node.fixed.array.all()


def takes_counts(node: Any) -> TypeGuard[ArrayParameter]:
    """Whether `from_counts` gives the best value of `node`."""
    return is_plain(node, Simplex)


def with_raw(parameter: Wrapper, raw: AnyArray, where: Any = True) -> Wrapper:
    """The parameter with new stored numbers, `where` there are any."""
    xp, old = namespace(raw, parameter.raw), parameter.raw
    return eqx.tree_at(lambda p: p.raw, parameter, xp.where(where, raw, old).astype(old.dtype))


def _logits(parameter: ArrayParameter, these: AnyArray, others: AnyArray) -> AnyArray:
    """The log-odds, which go no further out than is negligible, or than they are already."""
    xp = namespace(these, others, parameter.raw)
    farthest = xp.fmax(-math.log(negligible(parameter.raw)), xp.abs(parameter.raw))
    with np.errstate(all="ignore"):
        return xp.clip(xp.log(these) - xp.log(others), -farthest, farthest)


def from_counts(parameter: Wrapper, counts: AnyArray) -> Wrapper:
    """A simplex whose free entries are in proportion to `counts`. A row with none is kept."""
    xp = namespace(counts, parameter.raw)
    counts = xp.where(parameter.fixed.array, 0, counts)
    from_here = xp.flip(xp.cumsum(xp.flip(counts, -1), -1), -1)
    later = xp.concatenate([from_here[..., 1:], xp.zeros_like(counts[..., :1])], axis=-1)
    # The last free entry of a row takes what is left, and its stored number is not read.
    return with_raw(parameter, _logits(parameter, counts, later), from_here != 0)


def moved_to(parameter: Wrapper, value: AnyArray, where: Any = True) -> Wrapper:
    """The parameter at `value`, or at its nearest bound, in the free entries `where` marks."""
    xp, fixed = namespace(value, parameter.raw), parameter.fixed.array
    if isinstance(parameter, Simplex):
        return from_counts(parameter, xp.where(where, value, 0))
    if isinstance(parameter, Covariance):
        value = xp.where(where & ~fixed, value, parameter.value)
        wrapped: Any = covariance(value, fixed=fixed)
        return with_raw(parameter, wrapped.raw, where)
    if isinstance(parameter, Interval):
        below, above = value - parameter.lower, parameter.upper - value
        value = _logits(parameter, xp.maximum(below, 0), xp.maximum(above, 0))
    elif isinstance(parameter, Positive):
        with np.errstate(all="ignore"):
            value = xp.log(value)
    return with_raw(parameter, value, where & ~fixed)
