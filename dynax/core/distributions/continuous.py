"""Skewed and heavy-tailed distributions on the line."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from dynax.core.distributions.base import Entrywise, once, parameter
from dynax.core.distributions.domains import POSITIVE, REAL, Domain
from dynax.core.distributions.special import (
    HALF_LOG_TURN,
    beta_tail,
    divergence,
    scaled_log1p,
    stirling_error,
)


class Gamma(Entrywise):
    """Positive numbers with mean `concentration / rate`.

    Exactly 0 is outside the support, unless `concentration` is 1, which is the exponential.
    """

    concentration: Any = parameter()
    rate: Any = parameter(default=1.0)

    domains: ClassVar[dict[str, Domain]] = {"concentration": POSITIVE, "rate": POSITIVE}

    @property
    def mean(self) -> Float[Array, "..."]:
        """The mean of each entry."""
        concentration, rate = self._broadcast()
        return concentration / rate

    @property
    def variance(self) -> Float[Array, "..."]:
        """The variance of each entry."""
        return self.mean / self._broadcast()[1]

    def _draw(self, key: PRNGKeyArray, *parameters: Array) -> Array:
        concentration, rate = parameters
        draw = jax.random.gamma(key, concentration, dtype=rate.dtype) / rate
        # A small concentration has draws that would underflow out of the support.
        return jnp.maximum(draw, jnp.finfo(rate.dtype).tiny)

    def _log_prob(self, value: Array, *parameters: Array) -> Array:
        concentration, rate = parameters
        inside = (value > 0) & (value < jnp.inf)
        x = jnp.where(inside, value, 1)
        log_x, log_shape = once(jnp.log(x)), jnp.log(concentration)
        misfit = divergence(concentration, rate * x, log_shape - jnp.log(rate) - log_x)
        constant = log_shape / 2 - HALF_LOG_TURN - stirling_error(concentration)
        edge = jnp.where((value == 0) & (concentration == 1), jnp.log(rate), -jnp.inf)
        return jnp.where(inside, constant - log_x - misfit, edge)

    def _tail(self, upper: bool, value: Array, *parameters: Array) -> Array:
        concentration, rate = parameters
        tail = jax.scipy.special.gammaincc if upper else jax.scipy.special.gammainc
        inside = tail(concentration, rate * jnp.where(value > 0, value, 1))
        return jnp.where(value > 0, inside, float(upper))


class StudentT(Entrywise):
    """`loc + scale * t`, where t has Student's distribution with `df` degrees of freedom."""

    df: Any = parameter()
    loc: Any = parameter(default=0.0)
    scale: Any = parameter(default=1.0)

    domains: ClassVar[dict[str, Domain]] = {"df": POSITIVE, "loc": REAL, "scale": POSITIVE}

    @property
    def mean(self) -> Float[Array, "..."]:
        """The mean of each entry; NaN where `df` is at most 1."""
        df, loc, _ = self._broadcast()
        return jnp.where(df > 1, loc, jnp.nan)

    @property
    def variance(self) -> Float[Array, "..."]:
        """The variance of each entry; infinite where `df` is at most 2."""
        df, _, scale = self._broadcast()
        return jnp.where(df > 2, scale**2 * df / jnp.where(df > 2, df - 2, 1), jnp.inf)

    def _draw(self, key: PRNGKeyArray, *parameters: Array) -> Array:
        df, loc, scale = parameters
        return loc + scale * jax.random.t(key, df, df.shape, df.dtype)

    def _log_prob(self, value: Array, *parameters: Array) -> Array:
        df, loc, scale = parameters
        # Fits drive `df` up without bound, where a difference of two log-gammas is all rounding.
        errors = stirling_error((df + 1) / 2) - stirling_error(df / 2)
        constant = (scaled_log1p(df, 1.0) - 1) / 2 + errors - HALF_LOG_TURN - jnp.log(scale)
        square = ((value - loc) / scale) ** 2
        return constant - (scaled_log1p(df, square) + jnp.log1p(square / df)) / 2

    def _tail(self, upper: bool, value: Array, *parameters: Array) -> Array:
        df, loc, scale = parameters
        t = (loc - value if upper else value - loc) / scale
        # Near the centre, df / (df + t * t) rounds to 1 and its complement is the accurate one.
        central = abs(t) < 1
        mass = beta_tail(central, df / 2, jnp.full_like(df, 0.5), t * t / df) / 2
        beyond = jnp.where(central, 0.5 - mass, mass)
        return jnp.where(t < 0, beyond, 1 - beyond)
