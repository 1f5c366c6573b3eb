"""Seasonal ARIMA, in as few states as one shock allows.

With B the lag, the model is `differences(B) y = ma(B) / ar(B) e`. Long division splits
off the first d terms of the ratio, where d is the degree of `differences`:

    ma(B) / ar(B) = head(B) + B^d tail(B) / ar(B)

The first d states undo the differences, take the shock through `head` and start flat.
The rest run `tail / ar`, which is stationary, and feed them. Both are in the observer
form of Harvey (1989, section 3.4). Moving-average terms sit in a covariance of rank
one, so without autoregressive terms `F` is constant, and gradients are cheaper.
"""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from dynax.core.errors import InputError
from dynax.core.parameters import free, invertible, stable
from dynax.core.system import Prior
from dynax.models.ready.arguments import (
    as_parameter,
    as_variance,
    check_stable,
    is_held_at,
    known_value,
    whole_numbers,
)
from dynax.models.ready.clues import Clues, Spectrum, typical_square, typical_value
from dynax.models.ready.part import Block, Part, left_out
from dynax.models.ready.sums import Sum
from dynax.numerics.algebra import outer
from dynax.numerics.lyapunov import stationary_covariance


def _polynomial(ordinary: Any, seasonal: Any, period: int, sign: int) -> Float[Array, " terms"]:
    """The coefficients of `(1 + sign ordinary(B)) (1 + sign seasonal(B^period))`."""
    first, second = (
        jnp.ones(1) if terms is None else jnp.append(1, sign * terms)
        for terms in (ordinary, seasonal)
    )
    lags = np.add.outer(np.arange(len(first)), period * np.arange(len(second)))
    products = first[:, None] * second[None]
    return jnp.zeros(lags.max() + 1, products.dtype).at[lags].add(products)


def _differences(count: int, seasonal_count: int, period: int) -> Float[np.ndarray, " terms"]:
    polynomial = np.ones(1)
    for lag in [1] * count + [period] * seasonal_count:
        polynomial = np.pad(polynomial, (0, lag)) - np.pad(polynomial, (lag, 0))
    return polynomial


def _divided(ma: Float[Array, " n"], ar: Float[Array, " terms"], steps: int) -> Float[Array, " n"]:
    """The quotient of `ma / ar` after `steps` steps of long division, then the remainder."""
    if not steps or len(ar) == 1:
        return ma
    row, column = np.indices((len(ma), len(ma)))
    subtracts = (column < steps) & (row > column) & (row - column < len(ar))
    multiples = jnp.where(subtracts, ar[np.where(subtracts, row - column, 0)], 0)
    return solve_triangular(multiples, ma, lower=True, unit_diagonal=True)


class Arima(Part):
    """A seasonal ARIMA process. Coefficients of order 0, and a mean of 0, are None."""

    ar: Any
    ma: Any
    seasonal_ar: Any
    seasonal_ma: Any
    variance: Any
    mean: Any
    differences: int = eqx.field(static=True)
    seasonal_differences: int = eqx.field(static=True)
    period: int = eqx.field(static=True)

    def block(self, sensors: int) -> Block:
        """The first state is the process, less its mean if it is stationary."""
        differences = _differences(self.differences, self.seasonal_differences, self.period)
        ar = _polynomial(self.ar, self.seasonal_ar, self.period, -1)
        ma = _polynomial(self.ma, self.seasonal_ma, self.period, 1)
        d, p = len(differences) - 1, len(ar) - 1
        n = max(d + p, len(ma))

        shift, H = np.eye(n, k=1), np.eye(1, n)
        shift[:d, 0] = -differences[1:]
        F = jnp.asarray(shift).at[d : d + p, d].set(-ar[1:]) if p else shift
        shock = _divided(jnp.pad(ma, (0, n - len(ma))), ar, d)
        Q = self.variance * outer(shock, shock)
        cov = jnp.zeros(n)
        if n > d:
            cov = jnp.pad(stationary_covariance(jnp.asarray(F[d:, d:], Q.dtype), Q[d:, d:]), (d, 0))
        if len(ma) == 1 and not (d and p):
            Q = self.variance * H[0]

        block = Block(Prior(np.zeros(n), cov, tuple(range(d))), F, Q, H)
        if self.mean is None:
            return block
        if d:
            return block._replace(b=self.mean * H[0])
        return block._replace(d=jnp.reshape(self.mean, 1))

    def guesses(self, clues: Clues) -> dict[str, Any]:
        """The mean and the variance of the differences, as if they were noise."""
        changes = clues.y[:, 0]
        for lag in [1] * self.differences + [self.period] * self.seasonal_differences:
            changes = changes[lag:] - changes[:-lag]
        mean = typical_value(changes)
        variance = typical_square(changes - mean, clues.variance)
        return {"mean": mean, "variance": variance}

    def spectra(self, clues: Clues, guesses: dict[str, Any]) -> list[Spectrum]:
        """The peaks that undoing the differences makes."""
        harmonics = range(1, self.period // 2 + 1) if self.seasonal_differences else ()
        lines = [clues.resonance(self.period / harmonic) for harmonic in harmonics]
        order = self.differences + self.seasonal_differences
        return lines + [clues.resonance(np.inf) ** (power + 1) for power in range(order)]


def _as_orders(orders: Any, name: str, letters: str) -> tuple[int, ...]:
    meaning = f"({', '.join(letters)}), whole numbers from 0"
    if len(whole := whole_numbers(orders, name, meaning)) != len(letters):
        raise InputError(f"{name} must be {meaning}, not {orders!r}.")
    return whole


def _as_coefficients(value: Any, name: str, order: int) -> Any:
    if not order:
        if value is not None:
            raise InputError(f"{name} is given, but its order is 0.")
        return None
    is_ar = name.endswith("ar")
    if value is None:
        return (stable if is_ar else invertible)(np.zeros(order))
    value = as_parameter(value, name, [(order,)] + [()] * (order == 1))
    if is_ar and (known := known_value(value)) is not None:
        check_stable(known.reshape(1, -1), name)
    return value


def arima(
    order: tuple[int, int, int],
    seasonal_order: tuple[int, int, int, int] = (0, 0, 0, 0),
    *,
    ar: Any = None,
    ma: Any = None,
    seasonal_ar: Any = None,
    seasonal_ma: Any = None,
    variance: Any = None,
    mean: Any = 0.0,
    name: str = "arima",
) -> Sum:
    """ARIMA(p, d, q)(P, D, Q) with period s, in the signs of statsmodels and R.

        (1 - ar(B)) (1 - seasonal_ar(B^s)) (w - mean) = (1 + ma(B)) (1 + seasonal_ma(B^s)) e

    `w` is the differenced series and `e` has this `variance`. Learned terms stay
    stationary and invertible. `mean=None` learns the mean, which with differences is a drift.
    """
    p, d, q = _as_orders(order, "order", "pdq")
    P, D, Q, period = _as_orders(seasonal_order, "seasonal_order", "PDQs")
    if (P or D or Q) and period < 2:
        raise InputError(f"seasonal_order must end in a period of at least 2, not {period}.")
    to_guess = left_out(mean=mean, variance=variance)
    mean = as_parameter(free(0.0) if mean is None else mean, "mean", [()])
    part = Arima(
        _as_coefficients(ar, "ar", p),
        _as_coefficients(ma, "ma", q),
        _as_coefficients(seasonal_ar, "seasonal_ar", P),
        _as_coefficients(seasonal_ma, "seasonal_ma", Q),
        as_variance(variance, "variance", 1.0),
        None if is_held_at(mean, 0) else mean,
        d,
        D,
        period,
        to_guess=to_guess,
    )
    return Sum.of({name: part})
