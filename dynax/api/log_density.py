"""The posterior of a model's wrapped parameters, as a function that samplers take."""

import dataclasses
import math
from typing import Any

import jax
from jaxtyping import Array, Float

from dynax.api import objectives, tasks
from dynax.api.batching import Batching, as_series
from dynax.api.running import run_once
from dynax.api.starting import precision_of, started
from dynax.core.arrays import AnyArray, as_array, is_traced
from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.precision import Precision
from dynax.inference.method import Method
from dynax.learning.chunks import on_device
from dynax.learning.entries import natural_values
from dynax.learning.layout import with_vectors
from dynax.learning.objective import Problem
from dynax.learning.ownership import own_copy
from dynax.learning.positions import position_of, raw_at, with_log_prior
from dynax.models.base import StateSpaceModel


def _evaluate(problem: Problem, like: Array, position: Float[Array, " p"]) -> Float[Array, ""]:
    model, log_prior = with_log_prior(problem.model, position.astype(like.dtype))
    total = problem.log_likelihood(problem.settings, model, problem.data) + log_prior
    return total.astype(like.dtype)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LogDensity:
    """A function of one unconstrained vector, for `jit`, `grad` and `vmap`. See `log_density`."""

    position: Float[AnyArray, " p"]
    """The values from which `fit` would start, and a chain can."""
    _problem: Problem
    _precision: Precision

    def _checked(self, position: Any, most_axes: float = math.inf) -> AnyArray:
        position = as_array(position, "position")
        if position.shape[-1:] != self.position.shape or position.ndim > most_axes:
            raise InputError(
                f"position has shape {position.shape}, but one position has shape "
                f"{self.position.shape}. To evaluate the density at many, use jax.vmap."
            )
        return position

    def __call__(self, position: Float[AnyArray, " p"]) -> AnyArray:
        """The log-likelihood, plus the log-priors, plus the log-Jacobian of the wrappers."""
        like = self._precision.dtype.type(0)
        return self._precision.run(_evaluate, self._problem, like, self._checked(position, 1))

    def model(self, position: Float[AnyArray, "*draws p"]) -> Any:
        """The wrapped model at a position. With many, all its arrays lead with the draws."""
        model, position = self._problem.model, self._checked(position)
        model = with_vectors(model, raw_at(model, position))
        return on_device(model) if isinstance(position, jax.Array) else model

    def params(self, position: Float[AnyArray, "*draws p"]) -> dict[str, Any]:
        """The natural values at a position or at many, named as in `Fit.params`."""
        return natural_values(self.model(position))

    def __repr__(self) -> str:
        return f"LogDensity(params={list(self.params(self.position))})"


def log_density(
    model: StateSpaceModel,
    y: Any,
    *,
    inputs: Any = None,
    inference: Method | None = None,
) -> LogDensity:
    """The log-posterior of the wrapped parameters, up to a constant, without constraints.

    The states are integrated out. A parameter with no prior has a flat one on its natural
    scale. The arguments are `fit`'s.

        target = dx.log_density(model, y)
        nuts = blackjax.window_adaptation(blackjax.nuts, target)
        (state, tuning), _ = nuts.run(key, target.position)
    """
    tasks.check_is_model(model)
    tasks.check_likelihood(inference)
    data = as_series(y, inputs, None, model=model)
    if is_traced((model, data)):
        raise InputError("Call log_density outside jit, vmap and grad. They work on its result.")
    model, precision = started(model, data), precision_of(data)
    with precision.scope():
        if isinstance(data, Data):
            objective = objectives.for_one_series(model, inference, data, 1)
        else:
            settings = Batching.of(model, data, None), inference
            objective = objectives.for_all_series(model, settings, data.groups, 1, None)
        problem = own_copy(objective.problem)
    target = LogDensity(position_of(problem.model).astype(precision.dtype), problem, precision)
    if not math.isfinite(target(target.position)):
        # This raises the reason, unless that lies with a prior or the data are impossible.
        found = run_once(tasks.log_likelihood, inference, model, data, None)[1]
        raise InputError(
            f"The model's values have no density, so no chain can start there. Their "
            f"log-likelihood is {found:.6g}; if that is finite, a prior rules them out."
        )
    return target
