"""What every switching model is: a Markov chain of K regimes, each a Gaussian model.

The regime at step t governs the transition into t and the emission at t.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Shaped

from dynax.core.distributions import MultivariateNormal
from dynax.core.precision import Precision
from dynax.models.base import StateSpaceModel
from dynax.models.switching import chain
from dynax.numerics.algebra import indices


class RegimeState(NamedTuple):
    """The whole state of a switching model."""

    regime: Int[Array, "..."]
    x: Float[Array, "... n"]


def of_regime(values: Shaped[Array, "K *rest"], regime: Int[Array, ""] | int) -> Array:
    """One regime's entry. Unlike indexing, this stays elementwise under `vmap`."""
    chosen = jnp.expand_dims(indices(len(values)) == regime, range(1, values.ndim))
    return jnp.sum(values, axis=0, where=chosen, dtype=values.dtype)


class _Joint(eqx.Module):
    """A regime drawn from `probs`, and then `x` from that regime's Gaussian."""

    probs: Float[Array, " K"]
    gaussians: MultivariateNormal

    def sample(self, key: PRNGKeyArray) -> RegimeState:
        regime_key, key = jax.random.split(key)
        regime = jax.random.categorical(regime_key, jnp.log(self.probs)).astype(jnp.int32)
        # Drawing in every regime lets many particles share the factored covariances.
        x = of_regime(jax.vmap(lambda gaussian: gaussian.sample(key))(self.gaussians), regime)
        return RegimeState(regime, jnp.where(jnp.any(jnp.isnan(self.probs)), jnp.nan, x))

    def log_prob(self, value: RegimeState) -> Float[Array, ""]:
        regime, x = value
        densities = jax.vmap(lambda gaussian: gaussian.log_prob(x))(self.gaussians)
        return jnp.log(of_regime(self.probs, regime)) + of_regime(densities, regime)


class SwitchingModel(StateSpaceModel):
    """A model whose state is a `RegimeState`."""

    initial_probs: eqx.AbstractVar[Any]
    transition_matrix: eqx.AbstractVar[Any]
    num_regimes: eqx.AbstractVar[int]

    @abc.abstractmethod
    def in_each_regime(self, function: Callable[..., PyTree], *stacked: PyTree) -> PyTree:
        """`function(regime's model, *regime's rows of stacked)`, stacked over the regimes."""

    @abc.abstractmethod
    def gaussians(self, of: Callable[[Any], MultivariateNormal]) -> MultivariateNormal:
        """`of(regime's model)`, with parameters that lead with K."""

    def first_probs(self, dtype: Any) -> Float[Array, " K"]:
        """The probability of each regime at the first step; NaN if they are not valid."""
        return chain.first_probs(self.initial_probs, self.transition_matrix, dtype)

    def transition_probs(self, u: PyTree | None, dtype: Any) -> Float[Array, "K K"]:
        """The probability of a move from each row's regime; NaN if they are not valid."""
        return chain.transition_probs(self.transition_matrix, self.num_regimes, u, dtype)

    def initial(self) -> Any:
        """The distribution of the first regime and state."""
        dtype = jax.dtypes.canonicalize_dtype(Precision.of(self).dtype)
        model = paramax.unwrap(self)
        return _Joint(model.first_probs(dtype), model.gaussians(lambda regime: regime.initial()))

    def transition(self, x: RegimeState, u: PyTree | None = None) -> Any:
        """The distribution of this step's regime and state, given the last step's."""
        model, (regime, state) = paramax.unwrap(self), x
        probs = of_regime(model.transition_probs(u, jnp.result_type(float, state)), regime)
        return _Joint(probs, model.gaussians(lambda regime: regime.transition(state, u)))

    def emission(self, x: RegimeState, u: PyTree | None = None) -> MultivariateNormal:
        """The distribution of this step's observation, given this step's regime and state."""
        regime, state = x
        gaussians = paramax.unwrap(self).gaussians(lambda regime: regime.emission(state, u))
        return jax.tree.map(lambda values: of_regime(values, regime), gaussians)
