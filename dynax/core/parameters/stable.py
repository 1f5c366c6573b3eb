"""Dynamics that forget their start.

Autoregressions are stored as partial autocorrelations (Monahan 1984), and matrices by
the map of Ansley and Kohn (1986). Each covers the stable region exactly once.
"""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Int

from dynax.core.arrays import AnyArray
from dynax.core.errors import InputError
from dynax.core.parameters.backend import constant, matmul, namespace, repeat
from dynax.core.parameters.base import ArrayParameter, Kind, Parameter, Request
from dynax.core.parameters.bounded import as_interval


def _partial_autocorrelations(coefficients: AnyArray) -> AnyArray:
    xp, partials = namespace(coefficients), []
    for _ in range(coefficients.shape[-1]):
        coefficients, last = coefficients[..., :-1], coefficients[..., -1:]
        coefficients = (coefficients + last * xp.flip(coefficients, -1)) / (1 - last**2)
        partials.insert(0, last)
    return xp.concatenate(partials, axis=-1)


def _identity_like(matrix: AnyArray) -> AnyArray:
    xp = namespace(matrix)
    return xp.broadcast_to(xp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)


def _sum_of_powers(matrix: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The solution of `P = F P F' + I` by doubling, and whether the powers of F died out."""

    def double(_: Any, state: tuple[AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray]:
        total, power = state
        return total + matmul(matmul(power, total), power.mT), matmul(power, power)

    precision = np.finfo(matrix.dtype)
    total, power = repeat(double, precision.nmant, (_identity_like(matrix), matrix))
    return total, (abs(power) < precision.eps).all(axis=(-2, -1), keepdims=True)


def _is_stable(value: AnyArray, rank: int) -> AnyArray:
    if rank == 1:
        return (abs(_partial_autocorrelations(value)) < 1).all(axis=-1, keepdims=True)
    return _sum_of_powers(value)[1]


class Autoregression(ArrayParameter):
    """The coefficients of a stationary autoregression."""

    sign: int = eqx.field(static=True, default=1)
    """-1 for an invertible moving average, whose coefficients are their negatives."""

    def constrained(self) -> AnyArray:
        """The Durbin-Levinson recursion."""
        xp = namespace(self.raw)
        partials = xp.tanh(self.raw / 2)
        coefficients = partials[..., :1]
        for lag in range(1, self.shape[-1]):
            last = partials[..., lag : lag + 1]
            earlier = coefficients - last * xp.flip(coefficients, -1)
            coefficients = xp.concatenate([earlier, last], axis=-1)
        return self.sign * coefficients

    def kinds(self) -> Int[np.ndarray, "..."]:
        """Logits."""
        return self.kinds_where_free(Kind.LOGIT)


class StableMatrix(ArrayParameter):
    """A matrix F with spectral radius below 1, stored as `F L` where `L L' = F L L' F' + I`."""

    def constrained(self) -> AnyArray:
        """The raw matrix divided by L."""
        xp, raw = namespace(self.raw), self.raw
        factor = xp.linalg.cholesky(_identity_like(raw) + matmul(raw, raw.mT))
        return xp.linalg.solve(factor.mT, raw.mT).mT

    def kinds(self) -> Int[np.ndarray, "..."]:
        """Numbers in the ratios of the states' units."""
        return self.kinds_where_free(Kind.LINEAR)


class PartlyFixed(ArrayParameter):
    """Coefficients stored as they are, and NaN where they are not stable.

    No smooth map covers the stable values that have some entries given.
    """

    sign: int = eqx.field(static=True, default=1)
    """As in `Autoregression`."""

    def constrained(self) -> AnyArray:
        """The coefficients, or NaN."""
        xp = namespace(self.raw)
        value = xp.where(self.fixed.array, constant(self.held), self.raw)
        is_stable = _is_stable(self.sign * constant(value), len(self.fixed.shape))
        return xp.where(is_stable, value, xp.nan)

    def kinds(self) -> Int[np.ndarray, "..."]:
        """Plain numbers."""
        return self.kinds_where_free(Kind.LINEAR)


def stable(value: Any, *, fixed: Any = None, prior: Any = None) -> Parameter:
    """Learn stable dynamics. See `positive` for the keywords.

    `value` is a scalar between -1 and 1, the coefficients `a` of a stationary
    autoregression `x[t] = a[0] x[t-1] + a[1] x[t-2] + ...`, or a square matrix with
    spectral radius below 1.
    """
    request = Request.of("stable", value, fixed, prior)
    shape = request.value.shape
    if not shape:
        return as_interval(request, -1.0, 1.0, "must lie strictly between -1 and 1")
    if shape not in (shape[:1], shape[:1] * 2) or 0 in shape:
        raise InputError(
            f"The value of stable() has shape {shape}, but must be a scalar, a vector or a "
            "square matrix."
        )
    needed = "be a stationary autoregression" if len(shape) == 1 else "have spectral radius below 1"
    return _as_stable(request, needed, sign=1)


def invertible(value: Any, *, fixed: Any = None, prior: Any = None) -> Parameter:
    """Learn the coefficients `m` of an invertible moving average `e[t] + m[0] e[t-1] + ...`.

    See `positive` for the keywords.
    """
    request = Request.of("invertible", value, fixed, prior)
    shape = request.value.shape
    if len(shape) != 1 or 0 in shape:
        raise InputError(f"The value of invertible() has shape {shape}, but must be a vector.")
    return _as_stable(request, "be an invertible moving average", sign=-1)


def _as_stable(request: Request, needed: str, sign: int) -> Parameter:
    rank = request.value.ndim
    with np.errstate(all="ignore"):
        request = request.require(_is_stable(sign * request.value, rank), f"must {needed}")
    xp, value = namespace(request.value), request.value
    if request.fixed.any():
        return request.build(PartlyFixed, value, sign=sign)
    if rank == 1:
        logits = 2 * xp.arctanh(_partial_autocorrelations(sign * value))
        return request.build(Autoregression, logits, sign=sign)
    return request.build(StableMatrix, matmul(value, xp.linalg.cholesky(_sum_of_powers(value)[0])))
