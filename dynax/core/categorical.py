"""The distribution of one of several outcomes."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from dynax.core.distributions.base import Distribution, aligned, as_floats, parameter, with_rank
from dynax.core.distributions.domains import SIMPLEX, Domain
from dynax.core.errors import InputError
from dynax.core.probabilities import nan_unless_probs
from dynax.numerics.semirings import safe_log

_CHOSEN_AMONG = 8
"""Up to this many outcomes, comparisons beat a look-up, which cannot be part of a fused loop."""


class Categorical(Distribution):
    """Outcomes 0, 1, ... with the probabilities along the last axis of `probs`."""

    probs: Any = parameter()

    domains: ClassVar[dict[str, Domain]] = {"probs": SIMPLEX}
    is_discrete: ClassVar[bool] = True

    def _outcomes(self) -> tuple[Array, Array]:
        (probs,) = as_floats(self.probs)
        if not probs.ndim:
            raise InputError("Categorical needs a vector of probs. For one, use dx.Bernoulli.")
        outcomes = jax.lax.broadcasted_iota(probs.dtype, probs.shape, probs.ndim - 1)
        return nan_unless_probs(probs), outcomes

    def _aligned(self, value: Any) -> tuple[Array, Array, Array]:
        probs, outcomes = self._outcomes()
        value = aligned(value=value, probs=probs[..., 0])[0][..., None]
        return with_rank(probs, value.ndim), with_rank(outcomes, value.ndim), value

    @property
    def mean(self) -> Float[Array, " *entries"]:
        """The mean of the outcome's number."""
        probs, outcomes = self._outcomes()
        return jnp.sum(probs * outcomes, -1)

    @property
    def variance(self) -> Float[Array, " *entries"]:
        """The variance of the outcome's number."""
        probs, outcomes = self._outcomes()
        return jnp.sum(probs * (outcomes - self.mean[..., None]) ** 2, -1)

    def sample(self, key: PRNGKeyArray) -> Int[Array, " *entries"]:
        """One draw, as integers; -1 if `probs` are not probabilities."""
        probs = self._outcomes()[0]
        draw = jax.random.categorical(key, safe_log(probs)).astype(jnp.int32)
        return jnp.where(jnp.isnan(probs[..., 0]), -1, draw)

    def log_prob(self, value: Any) -> Float[Array, " *entries"]:
        """The log-probability of each entry."""
        probs, _, value = self._aligned(value)
        place = jnp.clip(value, 0, probs.shape[-1] - 1).astype(jnp.int32)
        if probs.shape[-1] > _CHOSEN_AMONG:
            found = jnp.take_along_axis(safe_log(probs), place, -1, mode="clip")
        else:
            columns = jnp.split(safe_log(probs), probs.shape[-1], -1)
            found = jax.lax.select_n(*jnp.broadcast_arrays(place, *columns))
        is_invalid = jnp.isnan(value) | jnp.isnan(found)
        return jnp.where(is_invalid, jnp.nan, jnp.where(place == value, found, -jnp.inf))[..., 0]

    def cdf(self, value: Any) -> Float[Array, " *entries"]:
        """The probability that each entry is at most `value`."""
        probs, outcomes, value = self._aligned(value)
        return jnp.sum(probs * jnp.heaviside(value - outcomes, 1), -1)

    def sf(self, value: Any) -> Float[Array, " *entries"]:
        """The probability that each entry is above `value`."""
        probs, outcomes, value = self._aligned(value)
        return jnp.sum(probs * jnp.heaviside(outcomes - value, 0), -1)
