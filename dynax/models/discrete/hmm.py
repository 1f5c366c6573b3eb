"""The hidden Markov model."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Float, Int, PyTree

from dynax.core.distributions.base import Distribution
from dynax.core.distributions.stacks import is_whole_parameter, stack_size
from dynax.core.errors import InputError
from dynax.core.moves import Matrix
from dynax.core.per_state import as_emissions, check_emissions, check_states, log_probs, of_state
from dynax.models.columns import input_names
from dynax.models.discrete.base import DiscreteModel, Past
from dynax.models.discrete.chain import (
    as_initial_probs,
    check_chain,
    count_regimes,
    first_regime_probs,
    matrix_at,
)
from dynax.models.quantities import as_quantity, at_input, step_shape


def is_function(emissions: Any) -> bool:
    """Whether `emissions` is a function of the input. NumPyro's distributions are callable too."""
    return callable(emissions) and not hasattr(emissions, "log_prob")


def _with_functions_mapped(change: Callable[[Any], Any], emissions: Any) -> Any:
    """A distribution in which `change` is applied to each parameter that is a function of `u`.

    A user's distribution may hold functions of other things, so there only those with a shape
    count, as `with_covariates` has.
    """
    is_ours = isinstance(emissions, Distribution)

    def is_part(node: Any) -> bool:
        whole = is_whole_parameter(node) or hasattr(node, "log_prob") or callable(node)
        return whole and node is not emissions

    def changed(node: Any) -> Any:
        if is_function(node):
            return change(node) if is_ours or hasattr(node, "shape") else node
        is_nested = node is not emissions and hasattr(node, "log_prob")
        return _with_functions_mapped(change, node) if is_nested else node

    return (
        emissions
        if is_whole_parameter(emissions)
        else jax.tree.map(changed, emissions, is_leaf=is_part)
    )


def _with_known_shapes(emissions: Any) -> Any:
    """With a scalar in place of each function whose shape is known only once there are inputs."""
    return _with_functions_mapped(lambda f: f if step_shape(f) else 0.0, emissions)


class HMM(DiscreteModel):
    """A chain of K states, each with its own distribution of what is seen.

        x[0] ~ initial_probs
        x[t] ~ transition_matrix[x[t-1]]
        y[t] ~ emissions, with each parameter at x[t]

    `emissions` is a distribution whose parameters lead with K; the states share a scalar.
    `initial_probs` may be `stationary()`. `transition_matrix` and the parameters of
    `emissions` may be `per_step(...)`, `with_covariates(...)` or any function of the input
    `u`. So may `emissions` be a function as a whole.
    """

    initial_probs: Any
    transition_matrix: Any
    emissions: Any

    def __init__(self, *, initial_probs: Any, transition_matrix: Any, emissions: Any) -> None:
        self.initial_probs = as_initial_probs(initial_probs)
        self.transition_matrix = as_quantity(transition_matrix, "transition_matrix")
        if isinstance(emissions, type):
            raise InputError(
                f"emissions must have values, but is the family {emissions.__name__}. To take them "
                "from the data, fit dx.hmm(states, family)."
            )
        if is_function(emissions):
            self.emissions = as_quantity(emissions, "emissions")
        elif hasattr(emissions, "log_prob"):
            held = _with_functions_mapped(lambda f: as_quantity(f, "emissions"), emissions)
            self.emissions = as_emissions(held)
        else:
            raise InputError(
                "emissions must be one distribution whose parameters lead with the states, such "
                f"as dx.Normal([0.0, 5.0], 1.0), not a {type(emissions).__name__}."
            )

    def __check_init__(self) -> None:
        count = self.size
        if not is_function(self.emissions):
            check_states(_with_known_shapes(self.emissions), count)
        self.check_values()

    @property
    def size(self) -> int:
        """The number of states."""
        count = count_regimes(self.initial_probs, self.transition_matrix)
        if count is None and not is_function(self.emissions):
            count = stack_size(_with_known_shapes(self.emissions))
        if count is None:
            raise InputError("The number of states is unknown: give initial_probs as a vector.")
        return count

    def check_values(self, inputs: PyTree | None = None, first_step: int = 0) -> None:
        """Refuse invalid probabilities, and invalid parameters of the emissions."""
        check_chain(self.initial_probs, self.transition_matrix, inputs, first_step)
        if not is_function(self.emissions):
            check_emissions(self.emissions)

    def input_names(self) -> tuple[str, ...]:
        """The inputs that are read by name."""
        return input_names(self)

    def first_probs(self, u: PyTree | None) -> Float[Array, " K"]:
        """The distribution of the first state."""
        return first_regime_probs(self.initial_probs, self.transition_matrix, u, self.size)

    def moves(self, u: PyTree | None) -> Matrix:
        """The transition matrix into this step."""
        return Matrix(matrix_at(self.transition_matrix, u, self.size))

    def emissions_at(self, u: PyTree | None) -> Any:
        """This step's distributions."""
        emissions = self.emissions
        if is_function(emissions):
            emissions = at_input(emissions, "emissions", u)
        emissions = _with_functions_mapped(
            lambda f: at_input(f, "A parameter of emissions", u), emissions
        )
        check_states(emissions, self.size)
        return emissions

    def emitted(self, state: Int[Array, ""], u: PyTree | None, past: Past | None) -> Any:
        """One state's distribution."""
        return of_state(self.emissions_at(u), state)

    def log_emissions(
        self, y: Float[Array, " m"], u: PyTree | None, past: Past | None
    ) -> Float[Array, " K"]:
        """The log-density of `y` in each state."""
        return log_probs(self.emissions_at(u), y, self.size)
