"""What every model is: a hidden Markov chain, and what is seen of it."""

import abc
from typing import Any, Self

import equinox as eqx
import paramax
from jaxtyping import Array, Int, PyTree

from dynax.core.time_variation import at_step


class StateSpaceModel(eqx.Module):
    """A model as three distributions. Its fields are its parameters.

    A distribution is any object with `sample(key)` and `log_prob(value)`. `u` is one
    step's row of the inputs, or None. The verbs unwrap parameters and select each
    `per_step` entry before they call these methods.
    """

    @abc.abstractmethod
    def initial(self) -> Any:
        """The distribution of the state at the first observation."""

    @abc.abstractmethod
    def transition(self, x: PyTree, u: PyTree | None) -> Any:
        """The distribution of this step's state, given the last step's state `x`."""

    @abc.abstractmethod
    def emission(self, x: PyTree, u: PyTree | None) -> Any:
        """The distribution of this step's observation, given this step's state `x`."""

    def at(self, step: Int[Array, ""] | int) -> Self:
        """The model with its parameters unwrapped, and each `per_step` entry at `step`."""
        return at_step(paramax.unwrap(self), step)

    def as_reported(self, x: PyTree) -> PyTree:
        """What results show of a state `x` that `initial` or `transition` drew."""
        return x

    def check_values(self, inputs: PyTree | None = None, first_step: int = 0) -> None:
        """Raise an `InputError` for a concrete value that no method could use.

        Called to explain a failure, with the inputs of the steps from `first_step` on.
        """
