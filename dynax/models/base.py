"""What every model is: a hidden Markov chain, and what is seen of it."""

import abc
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
import paramax
from jaxtyping import Array, Int, PyTree
from wadler_lindig import TextDoc

from dynax.core.arrays import is_traced
from dynax.core.errors import InputError
from dynax.core.parameters import Parameter
from dynax.core.time_variation import at_step

_MOST_SHOWN = 36


def shown(module: Any, width: int = 80) -> str:
    """A module as Equinox prints it, but with the numbers of its small arrays."""

    def text(leaf: Any) -> Any:
        if not eqx.is_inexact_array(leaf) or leaf.size > _MOST_SHOWN or is_traced(leaf):
            return leaf
        return TextDoc(" ".join(np.array2string(np.asarray(leaf), separator=", ").split()))

    texts = jax.tree.map(text, module, is_leaf=lambda node: isinstance(node, Parameter))
    return eqx.tree_pformat(texts, width=width)


def as_distribution(returned: Any, source: str) -> Any:
    """What a model's function `source` returned, unless that is numbers or nothing."""
    if returned is None or eqx.is_array_like(returned):
        raise InputError(
            f"{source} must return a distribution, such as dx.Normal(mean, sd), not "
            f"{'None' if returned is None else 'numbers'}."
        )
    return returned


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

    def __repr__(self) -> str:
        return shown(self)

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
