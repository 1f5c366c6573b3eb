"""Points and weights for integrating against a standard normal."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from dynax.core.errors import InputError

_MOST_POINTS = 10**6


class Rule(NamedTuple):
    """Points in opposite pairs, about a centre that takes whatever weight is left."""

    points: Float[np.ndarray, "pairs n"]
    """One of each pair."""
    weights: Float[np.ndarray, " pairs"]
    """Of both together."""
    surplus: float = 0.0
    """How much more the centre weighs in covariances than in means."""

    @property
    def reach(self) -> float:
        """How far out the first point lies along the first axis."""
        return abs(float(self.points[0, 0]))

    @property
    def recentring(self) -> float:
        """The `t` for which the weighted squares of `r - t * mean(r)` sum to the covariance.

        Here `r` is a value less that at the centre. The centre, whose weight may be hugely
        negative, then drops out, and the covariance is a sum of squares.
        """
        total = float(self.weights.sum())
        return (1 - math.sqrt(max(1 + total * (self.surplus - 1), 0))) / total


def unscented(n: int, alpha: float, beta: float, kappa: float) -> Rule:
    """The scaled unscented transform (Julier 2002). With 1, 0 and 0 it is the cubature rule."""
    if n + kappa <= 0 or beta + alpha**2 * kappa / n < 0:
        raise InputError(
            f"With {n} states, alpha={alpha}, beta={beta} and kappa={kappa} can give a negative "
            "variance. They need n + kappa > 0 and beta + alpha**2 * kappa / n >= 0."
        )
    reach = alpha * math.sqrt(n + kappa)
    return Rule(reach * np.eye(n), np.full(n, reach**-2), 1 - alpha**2 + beta)


def gauss_hermite(n: int, order: int) -> Rule:
    """The product rule with `order` points on each axis (Ito and Xiong 2000)."""
    if order**n > _MOST_POINTS:
        raise InputError(
            f"Gauss-Hermite of order {order} needs {order}**{n} points for {n} states, and the "
            f"limit is {_MOST_POINTS:,}. Use dx.UKF()."
        )
    nodes, weights = np.polynomial.hermite_e.hermegauss(order)
    first_half = np.array(list(itertools.product(range(order), repeat=n)))[: order**n // 2]
    return Rule(nodes[first_half], 2 * (weights / weights.sum())[first_half].prod(axis=1))
