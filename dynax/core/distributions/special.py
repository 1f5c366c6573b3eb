"""Gamma and beta functions, in the forms that the families need."""

import functools
import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

_STIRLING_FROM = 20
"""From here on, four terms of Stirling's series are exact to double precision."""

HALF_LOG_TURN = math.log(2 * math.pi) / 2


def _stirling_remainder(x: Float[Array, "..."]) -> Float[Array, "..."]:
    r = 1 / x
    return r * (1 / 12 - r * r * (1 / 360 - r * r * (1 / 1260 - r * r / 1680)))


def stirling_error(a: Float[Array, "..."]) -> Float[Array, "..."]:
    """`lgamma(a + 1)` less Stirling's formula, which tends to 0 as `a` grows."""
    is_large = a >= _STIRLING_FROM
    small, large = jnp.where(is_large, 1, a), jnp.where(is_large, a, _STIRLING_FROM)
    direct = lax.lgamma(small + 1) - (small + 0.5) * jnp.log(small) + small - HALF_LOG_TURN
    return jnp.where(is_large, _stirling_remainder(large), direct)


def factorial_excess(count: Array, log_count: Array) -> Float[Array, "..."]:
    """`log(count! / (count / e)**count)` of whole numbers, fit for a fused loop."""
    found = log_count / 2 + HALF_LOG_TURN + _stirling_remainder(jnp.maximum(count, _STIRLING_FROM))
    for small in range(_STIRLING_FROM):
        exact = math.lgamma(small + 1) - small * (math.log(max(small, 1)) - 1)
        found = lax.select(count == small, lax.full_like(found, exact), found)
    return found


def divergence(count: Array, mean: Array, log_ratio: Array) -> Float[Array, "..."]:
    """`count * log(count / mean) - (count - mean)`, given the difference of their logarithms.

    Where a large count is near its mean, that difference has too few digits in float32.
    In float64 it has enough, and costs no logarithm for each pair.
    """
    gap = count - mean
    if gap.dtype != jnp.float64:
        near = (mean > _STIRLING_FROM) & (2 * abs(gap) < mean)
        excess = jnp.where(near, gap, 0) / jnp.where(near, mean, 1)
        log_ratio = jnp.where(near, jnp.log1p(excess), log_ratio)
    return count * log_ratio - gap


def scaled_log1p(a: Float[Array, "..."], n: Float[Array, "..."] | float) -> Float[Array, "..."]:
    """`a * log1p(n / a)`. Its slope in `log(a)` falls to 0, and not to rounding."""
    is_small = abs(n / a) < 0.01
    x = jnp.where(is_small, n / a, 0)
    series = functools.reduce(lambda rest, k: 1 / k - x * rest, range(8, 0, -1), 0 * x)
    return jnp.where(is_small, n * series, a * jnp.log1p(n / a))


def beta_tail(
    upper: Bool[Array, "..."] | bool, a: Array, b: Array, odds: Array
) -> Float[Array, "..."]:
    """The probability that x ~ Beta(a, b) is below `1 / (1 + odds)`, or if `upper` above.

    `betainc` loses a digit for each that `a` has. Where `a` is large, the density of `-log(x)`
    is expanded about a gamma's instead, with an error that falls as the fourth power of `a`.
    """
    a, b, odds = jnp.broadcast_arrays(a, b, odds)
    rate = jnp.maximum(a + (b - 1) / 2, 1)
    reach = (b + 1) / rate + jnp.log1p(odds)
    is_large = (reach < 0.5) & (reach**4 < 100 * jnp.finfo(odds.dtype).eps * rate)
    # Each way is given numbers that are harmless, and quick, where the other is chosen.
    shape, y = jnp.where(is_large, b, 1), rate * jnp.log1p(jnp.where(is_large, odds, 1))
    y *= 1 - (shape - 1) / rate * (shape + 1 + y) / (24 * rate)
    limit = jnp.where(upper, lax.igamma(shape, y), lax.igammac(shape, y))
    a, b, odds = (jnp.where(is_large, 1, x) for x in (a, b, odds))
    share = jnp.where(upper, odds, 1) / (1 + odds)
    plain = lax.betainc(jnp.where(upper, b, a), jnp.where(upper, a, b), share)
    return jnp.where(is_large, limit, plain)
