"""Distributions of whole numbers, which are drawn as floats so that NaN can mark a gap."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from dynax.core.distributions.base import Entrywise, once, parameter
from dynax.core.distributions.domains import NOT_NEGATIVE, POSITIVE, PROBABILITY, Domain
from dynax.core.distributions.special import (
    beta_tail,
    divergence,
    factorial_excess,
    scaled_log1p,
    stirling_error,
)
from dynax.numerics.semirings import safe_log


def _against(mean: Array, value: Array) -> tuple[Array, Array, Array]:
    """The count, `log(count / mean)`, and its `factorial_excess` or inf if it cannot happen."""
    is_count = (value >= 0) & (value < jnp.inf) & (value == jnp.floor(value))
    count = jnp.where(is_count, value, 0)
    log_count = once(jnp.log(jnp.maximum(count, 1)))
    excess = once(jnp.where(is_count, factorial_excess(count, log_count), jnp.inf))
    # The plain formula has no derivative at a mean of 0, which an extinct population has.
    log_ratio = log_count - jnp.log(jnp.where(mean == 0, 1, mean))
    return count, log_ratio, jnp.where((mean == 0) & (count != 0), jnp.inf, excess)


class Bernoulli(Entrywise):
    """Independent entries that are 1 with the probabilities `probs`, and otherwise 0."""

    probs: Any = parameter()

    domains: ClassVar[dict[str, Domain]] = {"probs": PROBABILITY}
    is_discrete: ClassVar[bool] = True

    @property
    def mean(self) -> Float[Array, "..."]:
        """The mean of each entry."""
        return self._broadcast()[0]

    @property
    def variance(self) -> Float[Array, "..."]:
        """The variance of each entry."""
        return self.mean * (1 - self.mean)

    def _draw(self, key: PRNGKeyArray, *parameters: Array) -> Array:
        return jax.random.bernoulli(key, parameters[0])

    def _log_prob(self, value: Array, *parameters: Array) -> Array:
        (probs,) = parameters
        of_zero = jnp.where(probs == 1, -jnp.inf, jnp.log1p(-jnp.where(probs == 1, 0, probs)))
        return jnp.where(value == 1, safe_log(probs), jnp.where(value == 0, of_zero, -jnp.inf))

    def _tail(self, upper: bool, value: Array, *parameters: Array) -> Array:
        between = parameters[0] if upper else 1 - parameters[0]
        return jnp.where(value < 0, float(upper), jnp.where(value < 1, between, float(not upper)))


class Poisson(Entrywise):
    """Independent counts with means `rate`."""

    rate: Any = parameter()

    domains: ClassVar[dict[str, Domain]] = {"rate": NOT_NEGATIVE}
    is_discrete: ClassVar[bool] = True

    @property
    def mean(self) -> Float[Array, "..."]:
        """The mean of each entry."""
        return self._broadcast()[0]

    variance = mean

    def _draw(self, key: PRNGKeyArray, *parameters: Array) -> Array:
        return jax.random.poisson(key, parameters[0])

    def _log_prob(self, value: Array, *parameters: Array) -> Array:
        (rate,) = parameters
        count, log_ratio, excess = _against(rate, value)
        return -divergence(count, rate, log_ratio) - excess

    def _tail(self, upper: bool, value: Array, *parameters: Array) -> Array:
        tail = jax.scipy.special.gammainc if upper else jax.scipy.special.gammaincc
        inside = tail(jnp.floor(jnp.maximum(value, 0)) + 1, parameters[0])
        return jnp.where(value < 0, float(upper), inside)


class NegativeBinomial(Entrywise):
    """Counts from 0 with this `mean`, and the variance `mean + mean**2 / concentration`.

    A `concentration` of 1 is the geometric, and a large one nears the Poisson. This is
    NumPyro's `NegativeBinomial2`; as other forms abound, the parameters must be named.
    """

    mean: Any = parameter(kw_only=True)
    concentration: Any = parameter(kw_only=True)

    domains: ClassVar[dict[str, Domain]] = {"mean": NOT_NEGATIVE, "concentration": POSITIVE}
    is_discrete: ClassVar[bool] = True

    @property
    def variance(self) -> Float[Array, "..."]:
        """The variance of each entry."""
        mean, concentration = self._broadcast()
        return mean + mean**2 / concentration

    def _draw(self, key: PRNGKeyArray, *parameters: Array) -> Array:
        (mean, concentration), (first, second) = parameters, jax.random.split(key)
        factor = jax.random.gamma(first, concentration, dtype=mean.dtype) / concentration
        return jax.random.poisson(second, mean * factor)

    def _log_prob(self, value: Array, *parameters: Array) -> Array:
        # Every term stays small for a large count, and for the `shape` without bound of a Poisson.
        mean, shape = parameters
        count, log_ratio, excess = _against(mean, value)
        # The factor on the mean that `count` suggests.
        far = 2 * (shape + count) < shape + mean
        gap = jnp.where(far, 0, count - mean)
        factor = jnp.where(far, (shape + count) / (shape + mean), 1 + gap / (shape + mean))
        near = (gap - scaled_log1p(shape + mean, gap)) / (1 + mean / shape)
        of_factor = jnp.where(far, shape * (factor - 1 - jnp.log(factor)), near)
        of_count = divergence(count, mean * factor, log_ratio - jnp.log(factor))
        errors = stirling_error(shape + count) - stirling_error(shape)
        return errors - jnp.log1p(count / shape) / 2 - excess - of_count - of_factor

    def _tail(self, upper: bool, value: Array, *parameters: Array) -> Array:
        (mean, concentration), after = parameters, jnp.floor(jnp.maximum(value, 0)) + 1
        inside = beta_tail(upper, concentration, after, mean / concentration)
        return jnp.where(value < 0, float(upper), inside)
