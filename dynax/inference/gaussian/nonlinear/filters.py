"""The extended and unscented Kalman filters, which differ only in how they draw their lines."""

import math
import numbers
from typing import Self

import equinox as eqx

from dynax.core.checks import check_count
from dynax.core.errors import InputError
from dynax.inference.gaussian.nonlinear import rules
from dynax.inference.gaussian.nonlinear.linearising import Linearising
from dynax.inference.gaussian.nonlinear.rules import Rule


class EKF(Linearising):
    """The extended Kalman filter, with Jacobians by automatic differentiation.

    With `iterations` above 1, each update is redone about its own result: the iterated
    filter, whose mean approaches the mode of the step's posterior.
    """

    iterations: int = eqx.field(default=1, static=True, kw_only=True)

    def rule(self, n: int) -> None:
        """None: it takes the tangent at the mean."""


class UKF(Linearising):
    """The unscented Kalman filter, on 2n + 1 points.

    They lie `alpha * sqrt(n + kappa)` standard deviations out along the columns of the
    lower Cholesky factor, and `beta` adds weight to the centre in covariances. With
    `iterations` above 1, each update is redone about its own result: the iterated
    posterior-linearisation filter.
    """

    alpha: float = eqx.field(default=1.0, static=True, kw_only=True)
    beta: float = eqx.field(default=2.0, static=True, kw_only=True)
    kappa: float = eqx.field(default=0.0, static=True, kw_only=True)
    iterations: int = eqx.field(default=1, static=True, kw_only=True)

    def __check_init__(self) -> None:
        given = self.alpha, self.beta, self.kappa
        if (
            not all(isinstance(x, numbers.Real) and math.isfinite(x) for x in given)
            or given[0] <= 0
        ):
            raise InputError(f"alpha, beta and kappa must be numbers, alpha above 0, not {given}.")

    @classmethod
    def cubature(cls, *, iterations: int = 1) -> Self:
        """The cubature filter (Arasaratnam and Haykin 2009), whose centre has no weight."""
        return cls(beta=0.0, iterations=iterations)

    @staticmethod
    def gauss_hermite(order: int = 3, *, iterations: int = 1) -> GaussHermite:
        """The filter on `order ** n` points, exact for polynomials below degree `2 * order`."""
        return GaussHermite(order, iterations)

    def rule(self, n: int) -> Rule:
        """The scaled unscented transform."""
        return rules.unscented(n, self.alpha, self.beta, self.kappa)


class GaussHermite(Linearising):
    """The filter that `UKF.gauss_hermite` makes."""

    order: int = eqx.field(static=True)
    iterations: int = eqx.field(static=True)

    def __check_init__(self) -> None:
        if check_count(self.order, "order") < 2:
            raise InputError("order must be at least 2: one point has no spread.")

    def rule(self, n: int) -> Rule:
        """The grid."""
        return rules.gauss_hermite(n, self.order)
