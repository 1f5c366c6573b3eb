"""Gamma and beta functions, in the forms that the families need."""

import functools
import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

_STIRLING_FROM = 20
"""From here on, four terms of Stirling's series are exact to double precision."""


def _stirling_remainder(x: Float[Array, "..."]) -> Float[Array, "..."]:
    r = 1 / x
    return r * (1 / 12 - r * r * (1 / 360 - r * r * (1 / 1260 - r * r / 1680)))


def log_factorial(count: Float[Array, "..."]) -> Float[Array, "..."]:
    """`lgamma(count + 1)` of whole numbers, at a fraction of the cost and fit for a fused loop."""
    large = jnp.maximum(count, _STIRLING_FROM)
    found = (large + 0.5) * jnp.log(large) - large + 0.5 * math.log(2 * math.pi)
    found += _stirling_remainder(large)
    for small in range(_STIRLING_FROM):
        found = lax.select(count == small, lax.full_like(found, math.lgamma(small + 1)), found)
    return found


def scaled_log1p(a: Float[Array, "..."], n: Float[Array, "..."] | float) -> Float[Array, "..."]:
    """`a * log1p(n / a)` for `n >= 0`. Its slope in `log(a)` falls to 0, and not to rounding."""
    is_small = n / a < 0.01
    x = jnp.where(is_small, n / a, 0)
    series = functools.reduce(lambda rest, k: 1 / k - x * rest, range(8, 0, -1), 0 * x)
    return jnp.where(is_small, n * series, a * jnp.log1p(n / a))


def log_rising(a: Float[Array, "..."], n: Float[Array, "..."] | float) -> Float[Array, "..."]:
    """`log(Gamma(a + n) / (Gamma(a) * a**n))`, which tends to 0 as `a` grows.

    Fits drive `a` up without bound when Student's t is normal or a negative binomial Poisson,
    and a difference of two log-gammas is then all rounding.
    """
    is_large = a >= _STIRLING_FROM
    small, large = jnp.where(is_large, 1, a), jnp.where(is_large, a, _STIRLING_FROM)
    direct = lax.lgamma(small + n) - lax.lgamma(small) - n * jnp.log(small)
    remainders = _stirling_remainder(large + n) - _stirling_remainder(large)
    stirling = scaled_log1p(large, n) - n + (n - 0.5) * jnp.log1p(n / large) + remainders
    return jnp.where(is_large, stirling, direct)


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
