"""`exp` and `log` on the ranges that rescaled probabilities need, to within rounding.

They skip the special cases, and vectorise on every version. In float64 each saves up to a fifth
of the time of a step with few states. They have no derivatives.
"""

import math

import numpy as np
from jax import lax
from jaxtyping import Array, Float

_FRACTION_BITS, _BIAS = np.int64(52), 1023
_LOG_2 = 0.6931471803691238, 1.9082149292705877e-10
"""In two parts, of which the first has exact products with any exponent."""


def exp_of_negative(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """`exp(x)` for `x <= 0` or NaN: a power of 2 times the (6, 6) Padé approximant of the rest."""
    if x.dtype != np.float64:
        return lax.exp(x)
    x = lax.select(x < -709, lax.full_like(x, -709), x)
    exponent = lax.floor(x * math.log2(math.e) + 0.5)
    rest = x - exponent * _LOG_2[0] - exponent * _LOG_2[1]
    square = rest * rest
    odd = rest * (1 / 2 + square * (1 / 66 + square * (1 / 15840)))
    even = 1 + square * (5 / 44 + square * (1 / 792 + square * (1 / 665280)))
    # Added to 2**52, a whole number stands in the lowest bits.
    bits = lax.bitcast_convert_type(exponent + (2.0**52 + _BIAS), np.int64)
    power = lax.bitcast_convert_type(lax.shift_left(bits, _FRACTION_BITS), np.float64)
    return (even + odd) * power / (even - odd)


def log_of_positive(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """`log(x)` for finite `x > 0`: its exponent, and the series of `atanh` for the rest."""
    if x.dtype != np.float64:
        return lax.log(x)
    bits = lax.bitcast_convert_type(x, np.int64)
    exponent = lax.shift_right_arithmetic(bits - np.sqrt(0.5).view(np.int64), _FRACTION_BITS)
    rest = lax.bitcast_convert_type(bits - lax.shift_left(exponent, _FRACTION_BITS), np.float64)
    ratio, series = (rest - 1) / (rest + 1), 0.0
    for power in range(19, 0, -2):
        series = 2 / power + ratio * ratio * series
    return exponent.astype(np.int32).astype(np.float64) * math.log(2) + ratio * series
