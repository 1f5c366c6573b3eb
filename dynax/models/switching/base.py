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
from dynax.core.errors import InputError
from dynax.core.precision import Precision
from dynax.core.probabilities import nan_unless_probs, stationary_probs
from dynax.core.system import Prior
from dynax.models.base import StateSpaceModel
from dynax.models.discrete import chain
from dynax.models.equations import EMISSION, TRANSITION
from dynax.models.linear_gaussian import LinearGaussian
from dynax.models.quantities import as_quantity, step_shape
from dynax.models.starts import Start
from dynax.numerics.algebra import indices


class RegimeState(NamedTuple):
    """The whole state of a switching model."""

    regime: Int[Array, "..."]
    x: Float[Array, "... n"]


def of_regime(values: Shaped[Array, "K *rest"], regime: Int[Array, ""] | int) -> Array:
    """One regime's entry. Unlike indexing, this stays elementwise under `vmap`."""
    chosen = jnp.expand_dims(indices(len(values)) == regime, range(1, values.ndim))
    return jnp.sum(values, axis=0, where=chosen, dtype=values.dtype)


def as_chain(initial_probs: Any, transition_matrix: Any) -> tuple[Any, Any, dict[str, int]]:
    """The two as a model stores them, and the number of regimes of each that tells it."""
    first = chain.as_initial_probs(initial_probs)
    matrix = as_quantity(transition_matrix, "transition_matrix")
    chain.count_regimes(first, matrix)
    if isinstance(first, Start) and callable(matrix):
        raise InputError(
            "initial_probs is stationary, but transition_matrix is a function of u. Give the "
            "probabilities."
        )
    named = {"initial_probs": step_shape(first), "transition_matrix": step_shape(matrix)}
    return first, matrix, {name: shape[0] for name, shape in named.items() if shape}


def agreed_count(counts: dict[str, int]) -> int:
    """The number of regimes, on which all the named arguments must agree."""
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise InputError(f"The numbers of regimes disagree: {listed}.")
    return next(iter(counts.values()))


def check_proper(regime: StateSpaceModel) -> None:
    """Refuse a regime with a diffuse start."""
    if isinstance(regime, LinearGaussian) and regime.start_partition().diffuse:
        raise InputError(
            "P0 is diffuse, under which the regimes have no probabilities. Give the first state "
            "a covariance, however large: as P0, or by a ready-made model's with_start."
        )


def reads_inputs(regime: StateSpaceModel) -> bool:
    """Whether a regime may depend on `u`."""
    if not isinstance(regime, LinearGaussian):
        return True
    functions = any(callable(getattr(regime, name)) for name in (*TRANSITION, *EMISSION))
    return functions or regime.B is not None or regime.D is not None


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
    def priors(self, dtype: Any) -> Prior:
        """The distribution of the first state, in arrays that lead with K."""

    @abc.abstractmethod
    def reads_inputs(self) -> bool:
        """Whether anything in the model may depend on `u`."""

    def check_inputs_are_read(self, u: PyTree | None) -> None:
        """Refuse an input that the model would ignore."""
        if u is not None and not self.reads_inputs():
            raise InputError("inputs were given, but the model has no B, D or function of u.")

    @abc.abstractmethod
    def gaussians(self, of: Callable[[Any], MultivariateNormal]) -> MultivariateNormal:
        """`of(regime's model)`, with parameters that lead with K."""

    def first_probs(self, dtype: Any) -> Float[Array, " K"]:
        """The probability of each regime at the first step; NaN if they are not valid."""
        if isinstance(self.initial_probs, Start):
            return stationary_probs(self.transition_probs(None, dtype))
        return nan_unless_probs(jnp.asarray(self.initial_probs, dtype))

    def transition_probs(self, u: PyTree | None, dtype: Any) -> Float[Array, "K K"]:
        """The probability of a move from each row's regime; NaN if they are not valid."""
        return chain.matrix_at(self.transition_matrix, u, self.num_regimes).astype(dtype)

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
        """The distribution of this step's observation. It is NaN if there is no such regime."""
        regime, state = x
        exists = (regime >= 0) & (regime < self.num_regimes)
        gaussians = paramax.unwrap(self).gaussians(lambda regime: regime.emission(state, u))
        return jax.tree.map(lambda x: jnp.where(exists, of_regime(x, regime), jnp.nan), gaussians)
