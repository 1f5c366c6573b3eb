"""Regression on the inputs, with coefficients that are fixed or drift."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, PyTree

from dynax.core.errors import InputError
from dynax.models.columns import Columns, as_columns
from dynax.models.ready.arguments import as_parameter, as_variance, is_held_at
from dynax.models.ready.clues import Clues, typical_square
from dynax.models.ready.part import Block, Part, flat_prior, left_out, per_entry, stateless_block
from dynax.models.ready.sums import Sum


def _row(regressors: Columns, u: PyTree) -> Float[Array, "1 k"]:
    return regressors(u)[None]


def _effect(regressors: Columns, coefficients: Float[Array, " k"], u: PyTree) -> Float[Array, " 1"]:
    return jnp.sum(regressors(u) * coefficients, keepdims=True)


class StateRegression(Part):
    """Coefficients that are states, and so come with their uncertainty."""

    variance: Any
    regressors: Columns

    def block(self, sensors: int) -> Block:
        """A random walk for each coefficient."""
        size = self.regressors.count
        Q = per_entry(self.variance, size)
        return Block(flat_prior(size), np.eye(size), Q, Partial(_row, self.regressors))

    def named_states(self) -> dict[str, Sequence[int]]:
        """Each coefficient, by its regressor's name or column."""
        names = self.regressors.names or map(str, range(self.regressors.count))
        return {name: [place] for place, name in enumerate(names)}

    def guesses(self, clues: Clues) -> dict[str, Any]:
        """Effects that change far more slowly than the data, in each regressor's units."""
        squares = np.array([typical_square(x) for x in self.regressors.table(clues.inputs).T])
        return {"variance": clues.variance / 100 / squares}


class ParameterRegression(Part):
    """Coefficients that are parameters."""

    coefficients: Any
    regressors: Columns

    def block(self, sensors: int) -> Block:
        """No states."""
        return stateless_block(sensors, d=Partial(_effect, self.regressors, self.coefficients))


def regression(
    regressors: int | str | Iterable[str],
    *,
    variance: Any = 0.0,
    coefficients: Any = None,
    name: str = "regression",
) -> Sum:
    """The sum of the inputs times their coefficients, which are states with a flat start.

    Args:
        regressors: The number of columns in an array of inputs, or names in a dict.
        variance: Of each step's change in the coefficients: 0 for none, None to learn
            one for each.
        coefficients: Makes them parameters instead of states: known numbers, or
            `dx.free(...)` to maximise the likelihood over them.
        name: What `fit.params` and `components` call this part.
    """
    columns = as_columns(regressors, name)
    count = columns.count
    drift = as_variance(variance, "variance", np.full(count, 0.01), count)
    if coefficients is None:
        return Sum.of({name: StateRegression(drift, columns, to_guess=left_out(variance=variance))})
    if not is_held_at(drift, 0):
        raise InputError("Coefficients that drift are states. Pass variance= or coefficients=.")
    coefficients = as_parameter(coefficients, "coefficients", [(count,)] + [()] * (count == 1))
    return Sum.of({name: ParameterRegression(coefficients, columns)})
