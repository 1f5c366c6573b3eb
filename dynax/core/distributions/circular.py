"""The von Mises distribution of an angle."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from dynax.core.distributions.base import Entrywise, parameter, with_rank
from dynax.core.distributions.domains import NOT_NEGATIVE, REAL, Domain
from dynax.numerics.derivatives import pin

_VARIANCE_SERIES = (1 / 2, 1 / 8, 1 / 8, 25 / 128, 13 / 32, 1073 / 1024)
_NODES = 32
_NEGLIGIBLE = 40
"""A tail is integrated until its log-density has fallen by this, which is past rounding."""


def _turns(angle: Array) -> Array:
    return lax.stop_gradient(jnp.round(angle / (2 * math.pi)))


def _wrapped(angle: Array) -> Array:
    return angle - 2 * math.pi * _turns(angle)


def _log_density(miss: Array, concentration: Array) -> Array:
    # `cos(miss) - 1` would cancel just where a large concentration puts its mass.
    constant = jnp.log(2 * math.pi * lax.bessel_i0e(concentration))
    return -2 * concentration * jnp.sin(miss / 2) ** 2 - constant


def _mass_beyond(miss: Array, concentration: Array) -> Array:
    """The probability between `miss` in [0, pi] and pi, by Gauss-Legendre quadrature."""
    height = jnp.sin(miss / 2) ** 2 + _NEGLIGIBLE / (2 * concentration)
    width = 2 * jnp.arcsin(jnp.sqrt(jnp.minimum(lax.stop_gradient(height), 1))) - miss
    nodes, weights = (
        with_rank(jnp.asarray(x, miss.dtype), width.ndim + 1)
        for x in np.polynomial.legendre.leggauss(_NODES)
    )
    angles = miss[..., None] + width[..., None] * (nodes + 1) / 2
    return (
        width / 2 * jnp.sum(weights * jnp.exp(_log_density(angles, concentration[..., None])), -1)
    )


def _arc(start: Array, end: Array, concentration: Array) -> Array:
    """The probability of an arc, measured from the mode. Small tails never meet a 1."""
    whole, part = 0, 0
    for sign, angle in ((1, end), (-1, start)):
        side = jnp.where(_wrapped(angle) > 0, 1, -1)
        whole += sign * (_turns(angle) + (side > 0))
        part -= sign * side * _mass_beyond(side * _wrapped(angle), concentration)
    return jnp.clip(whole + part, 0, 1)


def _draw_about_zero(key: PRNGKeyArray, concentration: Array) -> Array:
    """Rejection from a wrapped Cauchy (Best and Fisher 1979), in terms that never cancel."""
    shape, dtype = concentration.shape, concentration.dtype
    spread = 1 / (2 * concentration + jnp.hypot(2 * concentration, 1))
    best = 2 * spread / (1 + spread)

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        key, first, second = jax.random.split(state[0], 3)
        angle = 2 * jnp.arctan(jnp.sqrt(spread) * jax.random.cauchy(first, shape, dtype))
        # `fall`, like `best`, is 1 less a cosine.
        fall = 2 * jnp.sin(angle / 2) ** 2
        envelope = (best + fall - best * fall) / (best * (2 - best))
        chance = envelope * jnp.exp(concentration * (best - fall))
        accepted = jnp.isnan(state[1]) & ~(jax.random.uniform(second, shape, dtype) >= chance)
        return key, jnp.where(accepted, angle, state[1])

    undrawn = jnp.full(shape, jnp.nan, dtype)
    return lax.while_loop(lambda state: jnp.isnan(state[1]).any(), attempt, (key, undrawn))[1]


class VonMises(Entrywise):
    """Angles in radians about the direction `loc`. A `concentration` of 0 is uniform.

    A value may be in any turn. Draws lie in [-pi, pi], and `cdf` counts from -pi.
    """

    loc: Any = parameter()
    concentration: Any = parameter()

    domains: ClassVar[dict[str, Domain]] = {"loc": REAL, "concentration": NOT_NEGATIVE}
    is_circular: ClassVar[bool] = True

    @property
    def mean(self) -> Float[Array, "..."]:
        """The mean direction of each entry, in [-pi, pi]."""
        return _wrapped(self._broadcast()[0])

    @property
    def variance(self) -> Float[Array, "..."]:
        """The circular variance of each entry: 1 less the mean of `cos(angle - loc)`."""
        concentration = self._broadcast()[1]
        # The ratio of Bessel functions nears 1, and then its series in 1 / concentration is better.
        is_large = concentration > 1.2 * float(jnp.finfo(concentration.dtype).eps) ** (-1 / 7)
        r = 1 / jnp.where(is_large, concentration, 1)
        series = sum(term * r**power for power, term in enumerate(_VARIANCE_SERIES, 1))
        ratio = lax.bessel_i1e(concentration) / lax.bessel_i0e(concentration)
        return jnp.where(is_large, series, 1 - ratio)

    def _draw(self, key: PRNGKeyArray, *parameters: Array) -> Array:
        loc, concentration = parameters
        held = lax.stop_gradient(concentration)
        miss = _draw_about_zero(key, held)
        # A draw moves with the concentration so as to keep its quantile.
        shift = _mass_beyond(abs(miss), concentration) / jnp.exp(_log_density(miss, held))
        return _wrapped(loc + pin(miss, jnp.sign(miss) * shift))

    def _log_prob(self, value: Array, *parameters: Array) -> Array:
        return _log_density(value - parameters[0], parameters[1])

    def _tail(self, upper: bool, value: Array, *parameters: Array) -> Array:
        loc, concentration = parameters
        here = _wrapped(value) - loc
        ends = (here, math.pi - loc) if upper else (-math.pi - loc, here)
        return _arc(*ends, concentration)
