"""Positive numbers, numbers in an interval, and probabilities."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from dynax.core.arrays import AnyArray, as_array, is_traced
from dynax.core.checks import covariance_slack
from dynax.core.errors import InputError
from dynax.core.parameters.backend import constant, namespace, sigmoid
from dynax.core.parameters.base import ArrayParameter, Kind, Parameter, Request


class Positive(ArrayParameter):
    """Positive numbers, stored as logarithms."""

    def constrained(self) -> AnyArray:
        """The exponentials."""
        return namespace(self.raw).exp(self.raw)

    def kinds(self) -> Int[np.ndarray, "..."]:
        """Logarithms."""
        return self.kinds_where_free(Kind.LOG)


class Interval(ArrayParameter):
    """Numbers between two bounds, stored as the logits of their positions."""

    lower: AnyArray
    upper: AnyArray

    def constrained(self) -> AnyArray:
        """The weighted mean of the bounds, measured from the nearer so as not to pass it."""
        lower, upper, xp = constant(self.lower), constant(self.upper), namespace(self.raw)
        from_lower = lower + (upper - lower) * sigmoid(self.raw)
        return xp.where(self.raw < 0, from_lower, upper - (upper - lower) * sigmoid(-self.raw))

    def kinds(self) -> Int[np.ndarray, "..."]:
        """Logits."""
        return self.kinds_where_free(Kind.LOGIT)


def _breaks(fixed: Bool[np.ndarray, "... k"]) -> Bool[np.ndarray, "... k"]:
    """The free entries of each row but the last, which takes what the others leave."""
    return ~fixed & (np.cumsum(~fixed, -1) < np.sum(~fixed, -1, keepdims=True))


def sums_onward(rows: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The sum of each row from each entry on, and from the next on."""
    xp = namespace(rows)
    from_here = xp.flip(xp.cumsum(xp.flip(rows, -1), -1), -1)
    return from_here, xp.concatenate([from_here[..., 1:], xp.zeros_like(rows[..., :1])], axis=-1)


class Simplex(ArrayParameter):
    """Rows of probabilities, stored as the logit of the share that each takes of the rest."""

    def constrained(self) -> AnyArray:
        """The pieces of a stick broken at each entry in turn."""
        xp, breaks = namespace(self.raw), _breaks(self.fixed.array)
        left = xp.cumprod(xp.where(breaks, sigmoid(-self.raw), 1), axis=-1)
        before = xp.concatenate([xp.ones_like(left[..., :1]), left[..., :-1]], axis=-1)
        shares = before * xp.where(breaks, sigmoid(self.raw), 1)
        if self.held is None:
            return shares
        return shares * xp.where(self.fixed.array, 0, constant(self.held)).sum(-1, keepdims=True)

    def kinds(self) -> Int[np.ndarray, "..."]:
        """Logits."""
        return np.where(_breaks(self.fixed.array), Kind.LOGIT, Kind.UNUSED)


def as_positive(request: Request) -> Parameter:
    """The parameter for positive numbers, of which fixed ones may be 0."""
    value, fixed = request.value, request.fixed
    valid = ((value > 0) | (fixed & (value == 0))) & (value < np.inf)
    request = request.require(valid, "must be above 0, or 0 in entries that fixed= holds")
    xp = namespace(request.value)
    return request.build(Positive, xp.log(xp.where(fixed, 1, request.value)))


def as_interval(request: Request, lower: AnyArray, upper: AnyArray, complaint: str) -> Parameter:
    """The parameter for numbers between bounds, on which fixed ones may lie."""
    xp, value, fixed = namespace(request.value, lower, upper), request.value, request.fixed
    lower, upper = (xp.full(value.shape, bound, value.dtype) for bound in (lower, upper))
    inside = xp.where(fixed, (lower <= value) & (value <= upper), (lower < value) & (value < upper))
    request = request.require(inside, complaint)
    below, above = (xp.where(fixed, 1, x) for x in (request.value - lower, upper - request.value))
    return request.build(Interval, xp.log(below / above), lower=lower, upper=upper)


def positive(value: Any, *, fixed: Any = None, prior: Any = None) -> Parameter:
    """Learn a number, or an array of numbers, above 0.

    Args:
        value: Where to start.
        fixed: Booleans in the shape of `value`, true for entries to hold. These may be 0.
        prior: Any object with a `log_prob` of the value. `fit` then finds the posterior mode.
    """
    return as_positive(Request.of("positive", value, fixed, prior))


def _as_bound(bound: Any, name: str, shape: tuple[int, ...]) -> AnyArray:
    bound = as_array(bound, name)
    if bound.shape not in ((), shape):
        raise InputError(f"{name} has shape {bound.shape}, but the value has shape {shape}.")
    if is_traced(bound):
        return bound
    if not np.isfinite(bound).all():
        raise InputError(f"{name} must be finite. For a bound on one side, use positive().")
    return np.asarray(bound)


def interval(
    value: Any, lower: Any, upper: Any, *, fixed: Any = None, prior: Any = None
) -> Parameter:
    """Learn numbers between `lower` and `upper`. See `positive` for the keywords."""
    request = Request.of("interval", value, fixed, prior)
    lower = _as_bound(lower, "lower", request.value.shape)
    upper = _as_bound(upper, "upper", request.value.shape)
    complaint = f"must lie strictly between lower, {lower}, and upper, {upper}"
    return as_interval(request, lower, upper, complaint)


def simplex(value: Any, *, fixed: Any = None, prior: Any = None) -> Parameter:
    """Learn probabilities that sum to 1 along the last axis. Exact zeros stay zero.

    See `positive` for the keywords.
    """
    request = Request.of("simplex", value, fixed, prior)
    value = request.value
    if value.ndim == 0:
        raise InputError("The value of simplex() must be a vector or rows, not a scalar.")
    request = request.require(value >= 0, "has a negative probability").require(
        abs(value.sum(-1) - 1) <= covariance_slack(value.dtype), "must sum to 1 in each row"
    )
    if not is_traced(value):
        request = request._replace(fixed=request.fixed | (value == 0))
    xp = namespace(value)
    shares = xp.where(request.fixed, 0, request.value)
    from_here, later = sums_onward(shares)
    # Only under a trace can a free entry, or all after it, be 0: its logit is then infinite.
    breaks = _breaks(request.fixed) & (from_here != 0)
    raw = xp.log(xp.where(breaks, shares, 1)) - xp.log(xp.where(breaks, later, 1))
    return request.build(Simplex, raw)
