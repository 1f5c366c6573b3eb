"""Going on from a stored state, with any method."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.precision import cast
from dynax.core.results import Forecast, Moments
from dynax.core.time_variation import at_step
from dynax.inference.evidence import Evidence
from dynax.inference.method import Method
from dynax.inference.residuals import Residuals
from dynax.models.base import StateSpaceModel
from dynax.numerics.windows import row


def check_state(method: Method, model: StateSpaceModel, state: Any) -> None:
    """Refuse a state that `method` could not have reached under `model`. For traced code."""

    def shapes(tree: Any) -> tuple[str, list[tuple[int, ...]]]:
        return type(tree).__name__, [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]

    given, needed = shapes(state), shapes(method.init(model))
    if given != needed:
        raise InputError(
            "state is a {} with arrays of shapes {}, but this model and method need a {} with "
            "{}. Resume with the method, and the size and kind of start, that made it.".format(
                *given, *needed
            )
        )


def prediction_from(method: Method, model: StateSpaceModel, state: Any, data: Data) -> Any:
    """The prediction for the data's first row, from the filtered `state` one step before."""
    check_state(method, model, state)
    state = jax.tree.map(jnp.asarray, cast(state, data.y.dtype))
    return method.predict(at_step(model, 0), state, row(data.inputs, jnp.int32(0)))


class Resumed(Method):
    """The steps of `method`, whose passes go on from `state`. Make one with `resume`."""

    method: Method
    state: Any

    @property
    def finds_impossible(self) -> bool:
        """That of `method`."""
        return self.method.finds_impossible

    def init(self, model: StateSpaceModel) -> Any:
        """There is no first step: the next thing to do with `state` is to `predict`."""
        raise self._lacks("init")

    def predict(self, model: StateSpaceModel, state: Any, u: PyTree | None = None) -> Any:
        """That of `method`."""
        return self.method.predict(model, state, u)

    def update(
        self, model: StateSpaceModel, state: Any, y: Any, u: PyTree | None = None
    ) -> tuple[Any, Float[Array, ""]]:
        """That of `method`."""
        return self.method.update(model, state, y, u)

    def observe(self, model: StateSpaceModel, state: Any, u: PyTree | None = None) -> Moments:
        """That of `method`."""
        return self.method.observe(model, state, u)

    def innovation(
        self, model: StateSpaceModel, state: Any, y: Float[Array, " m"], u: PyTree | None = None
    ) -> Moments:
        """That of `method`."""
        return self.method.innovation(model, state, y, u)

    def smooth_from(
        self, model: StateSpaceModel, data: Data, state: Any
    ) -> tuple[Moments, Evidence]:
        """That of `method`."""
        return self.method.smooth_from(model, data, state)

    def first_state(self, model: StateSpaceModel, data: Data) -> Any:
        """The prediction from the stored state."""
        return prediction_from(self.method, model, self.state, data)


@functools.cache
def _with_stored_start(cls: type[Method]) -> type[Method]:
    class Started(cls):
        stored: Any = None

        def first_state(self, model: StateSpaceModel, data: Data) -> Any:
            return prediction_from(self, model, self.stored, data)

    return Started


class ResumedPasses(Resumed):
    """`Resumed` with the method's own passes and results, all of which start at `first_state`."""

    @property
    def passes(self) -> Method:
        """`method`, with its `first_state` replaced."""
        started = object.__new__(_with_stored_start(type(self.method)))
        for field in dataclasses.fields(self.method):
            object.__setattr__(started, field.name, getattr(self.method, field.name))
        object.__setattr__(started, "stored", self.state)
        return started

    def evidence(self, model: StateSpaceModel, data: Data) -> Evidence:
        """That of `method`."""
        return self.passes.evidence(model, data)

    def filter(self, model: StateSpaceModel, data: Data) -> tuple[Moments, Evidence]:
        """That of `method`."""
        return self.passes.filter(model, data)

    def innovations(
        self, model: StateSpaceModel, data: Data, covariances: bool
    ) -> tuple[Residuals, Evidence]:
        """That of `method`."""
        return self.passes.innovations(model, data, covariances)

    def predict_next(self, model: StateSpaceModel, data: Data) -> tuple[Any, Evidence]:
        """That of `method`."""
        return self.passes.predict_next(model, data)

    def forecast(self, model: StateSpaceModel, data: Data, steps: int) -> tuple[Forecast, Evidence]:
        """That of `method`."""
        return self.passes.forecast(model, data, steps)

    def sample_posterior(
        self, model: StateSpaceModel, data: Data, key: PRNGKeyArray, count: int
    ) -> tuple[Float[Array, "count T n"], Evidence]:
        """That of `method`."""
        return self.passes.sample_posterior(model, data, key, count)
