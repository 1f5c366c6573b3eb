"""One online step, a prediction and an update, with any method."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from dynax.core.precision import cast
from dynax.core.time_variation import at_step
from dynax.inference.method import Method
from dynax.models.base import StateSpaceModel
from dynax.models.linear_gaussian import LinearGaussian


def check_inputs_are_read(model: StateSpaceModel, u: PyTree | None, dtype: Any) -> None:
    """Refuse, as the verbs do, an input that a linear model would ignore. For traced code."""
    if u is not None and isinstance(model, LinearGaussian):
        rows = jax.tree.map(lambda leaf: leaf[None], u)
        jax.eval_shape(lambda: at_step(model, 0).system(rows, dtype))


class Position(NamedTuple):
    """The filtered `state` at step `t`. The fields that every step reads back come first."""

    log_density: Float[Array, ""]
    settled: Bool[Array, ""]
    """Whether the stepper may try to `coast` from here."""
    mean: Float[Array, " n"]
    t: Int[Array, ""]
    state: Any
    memo: Any
    """What the stepper keeps in order to `coast`, or None if it never does."""

    def next(self, log_density: Array, state: Any, settled: Array, memo: Any) -> Position:
        """The position at the next step."""
        return Position(log_density, settled, state.mean, self.t + 1, state, memo)

    def vouched(self, y: Array, u: PyTree | None) -> Position:
        """With a NaN log-density if the step met or made a number that it should not keep."""
        values = jax.tree.leaves((self.mean, jnp.where(jnp.isnan(y), 0, y), u))
        sound = jnp.all(jnp.concatenate([jnp.isfinite(leaf).ravel() for leaf in values]))
        return self._replace(log_density=jnp.where(sound, self.log_density, jnp.nan))


class Stepper(eqx.Module):
    """A method and an unwrapped model."""

    method: Method
    model: StateSpaceModel

    def first_memo(self, state: Any) -> PyTree:
        """The memo that knows nothing."""
        return None

    def advance(self, before: Position, y: Float[Array, " m"], u: PyTree | None) -> Position:
        """The position one step later, once `y` is seen."""
        model = at_step(cast(self.model, y.dtype), before.t + 1)
        predicted = self.method.predict(model, before.state, u)
        state, log_density = self.method.update(model, predicted, y, u)
        return before.next(log_density, state, before.settled, before.memo)
