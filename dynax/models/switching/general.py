"""Switching between whole models, which may be nonlinear."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from dynax.core.angles import Angles
from dynax.core.distributions import MultivariateNormal
from dynax.core.errors import InputError, naming
from dynax.core.parameters.base import unwrap
from dynax.core.system import Prior
from dynax.models.base import StateSpaceModel
from dynax.models.conditionals import declared_angles
from dynax.models.discrete.chain import check_chain
from dynax.models.linear_gaussian import LinearGaussian
from dynax.models.nonlinear_gaussian import NonlinearGaussian
from dynax.models.switching.base import (
    SwitchingModel,
    agreed_count,
    as_chain,
    check_proper,
    reads_inputs,
)
from dynax.numerics.algebra import as_matrix


def _agreed(what: str, values: list[Any]) -> Any:
    if len(set(values)) > 1:
        raise InputError(f"The regimes must have the same {what}, but have {values}.")
    return values[0]


def _stack(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


class Switching(SwitchingModel):
    """A Markov chain that switches between K `regimes`, all with the same state and sensors.

    Each is a `LinearGaussian` or a `NonlinearGaussian`, or builds one, as ready-made and
    `parametric` models do. `initial_probs` may be `stationary()`.
    """

    initial_probs: Any
    transition_matrix: Any
    regimes: tuple[Any, ...]

    def __init__(
        self, *, initial_probs: Any, transition_matrix: Any, regimes: Sequence[StateSpaceModel]
    ) -> None:
        if not isinstance(regimes, list | tuple) or not regimes:
            raise InputError(f"regimes must be a list of models, not {regimes!r}.")
        self.initial_probs, self.transition_matrix, counts = as_chain(
            initial_probs, transition_matrix
        )
        agreed_count(counts | {"regimes": len(regimes)})
        self.regimes = tuple(regimes)

    def __check_init__(self) -> None:
        self.check_values()
        model = unwrap(self)
        _agreed("number of states", [regime._size().length for regime in model.regimes])
        _agreed("state and observation angles", list(map(declared_angles, model.regimes)))

    def check_values(self, inputs: PyTree | None = None, first_step: int = 0) -> None:
        """Refuse what is wrong with the chain or with any regime."""
        model = unwrap(self)
        check_chain(model.initial_probs, model.transition_matrix, inputs, first_step)
        for number, regime in enumerate(model.regimes):
            with naming(f"In regime {number}"):
                if not isinstance(regime, LinearGaussian | NonlinearGaussian):
                    raise InputError(
                        "A regime must be a dx.LinearGaussian or a dx.NonlinearGaussian, not a "
                        f"{type(regime).__name__}."
                    )
                check_proper(regime)
                regime.check_values(inputs, first_step)

    @property
    def num_regimes(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        """K."""
        return len(self.regimes)

    @property
    def state_angles(self) -> Angles:
        """The positions of the angles in the state."""
        return declared_angles(self.regimes[0])[0]

    @property
    def observation_angles(self) -> Angles:
        """The positions of the angles in the observation."""
        return declared_angles(self.regimes[0])[1]

    def is_linear(self) -> bool:
        """Whether every regime of the unwrapped model is a `LinearGaussian`."""
        return all(isinstance(regime, LinearGaussian) for regime in self.regimes)

    def reads_inputs(self) -> bool:
        """Whether anything in the model may depend on `u`."""
        return callable(self.transition_matrix) or any(map(reads_inputs, self.regimes))

    def in_each_regime(self, function: Callable[..., PyTree], *stacked: PyTree) -> Any:
        """`function(regime's model, *regime's rows of stacked)`, stacked over the regimes."""
        found = []
        for number, regime in enumerate(self.regimes):
            with naming(f"In regime {number}"):
                found.append(function(regime, *jax.tree.map(itemgetter(number), stacked)))
        return _stack(found)

    def gaussians(self, of: Callable[[Any], MultivariateNormal]) -> MultivariateNormal:
        """`of(regime's model)`, with parameters that lead with K."""
        found = [of(regime) for regime in self.regimes]
        moments = [(mean, as_matrix(cov)) for mean, cov in map(MultivariateNormal.moments, found)]
        _agreed("number of sensors", [len(mean) for mean, _ in moments])
        means, covs = _stack(moments)
        return MultivariateNormal(means, covs, found[0].angles)

    def priors(self, dtype: Any) -> Prior:
        """The distribution of the first state, in arrays that lead with K."""
        first = self.gaussians(lambda regime: regime.initial())
        return Prior(jnp.asarray(first.loc, dtype), jnp.asarray(first.cov, dtype), ())
