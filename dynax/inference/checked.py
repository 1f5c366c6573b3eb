"""Methods whose steps take data as the verbs do."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Float, Int, PyTree

from dynax.core.arrays import as_array, is_traced
from dynax.core.data import Data, as_input_tree
from dynax.core.errors import InputError
from dynax.core.precision import Precision, cast
from dynax.core.results import Moments
from dynax.core.time_variation import at_step, is_per_step, per_step_shapes
from dynax.inference.evidence import Evidence
from dynax.inference.failures import explain_failure
from dynax.inference.looping import Setting
from dynax.inference.method import Method
from dynax.models.base import StateSpaceModel


def check_entry(model: StateSpaceModel, step: int) -> None:
    """Refuse a step past the last entry of a `per_step` quantity."""
    for name, shape in per_step_shapes(model):
        if step >= shape[0]:
            raise InputError(f"{name} has no per_step entry for step {step}.")


def setting_at(model: StateSpaceModel, step: Int[Array, ""], u: PyTree, dtype: Any) -> Setting:
    """The setting of one step, in which entries past the last are NaN."""

    def entry(node: Any) -> Any:
        if not is_per_step(node):
            return node
        return jnp.where(step < len(node.values), at_step(node, step), jnp.nan)

    model = jax.tree.map(entry, paramax.unwrap(model), is_leaf=is_per_step)
    return cast(Setting(model, u), dtype)


class CheckedMethod(Method):
    """A method that compiles each step, computes in the state's precision and explains failures.

    Subclasses define the steps for traced code, with a state that counts its `step`.
    """

    @abc.abstractmethod
    def _init(self, model: StateSpaceModel, like: Array) -> Any: ...

    @abc.abstractmethod
    def _predict(self, model: StateSpaceModel, state: Any, u: PyTree | None) -> Any: ...

    @abc.abstractmethod
    def _update(
        self, model: StateSpaceModel, state: Any, y: Array, u: PyTree | None
    ) -> tuple[Any, Float[Array, ""]]: ...

    @abc.abstractmethod
    def _observe(self, model: StateSpaceModel, state: Any, u: PyTree | None) -> Moments: ...

    def first_state(self, model: StateSpaceModel, data: Data) -> Any:
        """The first state, in the precision of the data."""
        return self._init(model, jnp.zeros((), data.y.dtype))

    def init(self, model: StateSpaceModel) -> Any:
        """The state at the first step, before its observation, in the model's precision."""
        precision = Precision.of(model)
        return precision.run(type(self)._init, self, model, precision.dtype.type(0))

    def predict(self, model: StateSpaceModel, state: Any, u: PyTree | None = None) -> Any:
        """The state one step later, where the input is `u`."""
        if any(map(is_per_step, jax.tree.leaves(model, is_per_step))) and not is_traced(state.step):
            check_entry(model, int(state.step) + 1)
        given = self, model, state, as_input_tree(u)
        return Precision.of(state.mean).run(type(self)._predict, *given)

    def update(
        self, model: StateSpaceModel, state: Any, y: Any, u: PyTree | None = None
    ) -> tuple[Any, Float[Array, ""]]:
        """The state once `y` is seen, and the log-density of `y` given all before it."""
        y, u = as_array(y, "y"), as_input_tree(u)
        if y.ndim > 1:
            raise InputError(f"y has shape {y.shape}, but update takes one step's (m,).")
        y = y.reshape(-1)
        given = self, model, state, y, u
        updated, log_density = Precision.of(state.mean).run(type(self)._update, *given)
        if not is_traced(log_density) and not abs(log_density) < float("inf"):
            seen = jax.tree.map(lambda leaf: leaf[None], Data(y, u))
            explain_failure(model, seen, Evidence(log_density, jnp.int32(0)), int(state.step))
        return updated, log_density

    def observe(self, model: StateSpaceModel, state: Any, u: PyTree | None = None) -> Moments:
        """The moments of the observation at the state's step."""
        given = self, model, state, as_input_tree(u)
        return Precision.of(state.mean).run(type(self)._observe, *given)
