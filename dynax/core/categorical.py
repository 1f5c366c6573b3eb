"""The distribution of one of several outcomes."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from dynax.core.probabilities import nan_unless_probs
from dynax.numerics.semirings import safe_log


class Categorical(eqx.Module):
    """Outcomes 0, 1, ... with the probabilities along the last axis of `probs`."""

    probs: Float[ArrayLike, "*entries outcomes"]

    def _outcomes(self) -> tuple[Array, Array]:
        probs = nan_unless_probs(jnp.asarray(self.probs))
        return probs, jax.lax.broadcasted_iota(probs.dtype, probs.shape, probs.ndim - 1)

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
        """One draw."""
        return jax.random.categorical(key, safe_log(self._outcomes()[0])).astype(jnp.int32)

    def log_prob(self, value: ArrayLike) -> Float[Array, " *entries"]:
        """The log-probability of each entry."""
        probs, outcomes, value = jnp.broadcast_arrays(
            *self._outcomes(), jnp.asarray(value)[..., None]
        )
        return safe_log(jnp.sum(probs * (outcomes == value), -1))
