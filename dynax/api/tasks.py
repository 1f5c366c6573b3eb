"""What each verb computes for one series, in traced code."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import PRNGKeyArray

from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.results import Moments, Posterior
from dynax.core.time_variation import check_length
from dynax.inference import simulation
from dynax.inference.advice import methods_for, mismatch
from dynax.inference.evidence import IMPOSSIBLE, Evidence
from dynax.inference.gaussian.kalman import Kalman
from dynax.inference.method import Method
from dynax.inference.resumed import ResumedPasses
from dynax.models.base import StateSpaceModel
from dynax.models.conditionals import declared_angles
from dynax.models.discrete.base import DiscreteModel
from dynax.models.linear_gaussian import LinearGaussian
from dynax.models.switching.base import SwitchingModel

Outcome = tuple[Any, Evidence | None]
"""What `task(method, model, data, key, *options)` returns."""


def check_is_model(model: Any) -> None:
    """Refuse anything else."""
    if not isinstance(model, StateSpaceModel):
        hint = "Pass fit.model." if hasattr(model, "converged") else "The model comes before y."
        hint = "Call it to make one." if callable(model) else hint
        raise InputError(
            f"model must be a dx.StateSpaceModel, not a {type(model).__name__}. {hint}"
        )


def unwrapped(model: StateSpaceModel, length: int | None) -> StateSpaceModel:
    """The model as methods take it, checked to cover `length` steps."""
    check_is_model(model)
    model = paramax.unwrap(model)
    if length is not None:
        check_length(model, length)
    return model


def choose(
    method: Method | None, model: StateSpaceModel, length: int | None
) -> tuple[Method, StateSpaceModel]:
    """The method to use, and the unwrapped model."""
    model = unwrapped(model, length)
    if method is None and isinstance(model, LinearGaussian):
        return Kalman(), model
    if method is None and isinstance(model, DiscreteModel):
        from dynax.inference.discrete.method import ForwardBackward  # Only these models load it.

        return ForwardBackward(), model
    if method is None:
        raise InputError(
            f"No method is exact for a {type(model).__name__}, so choose one as method= (in fit, "
            f"inference=): {methods_for(model)}."
        )
    if not isinstance(method, Method):
        raise InputError(f"method must be a method object, such as dx.Kalman(), not {method!r}.")
    if method.continuous_only and isinstance(model, DiscreteModel | SwitchingModel):
        raise mismatch(method.name_in_errors, "a model whose states are all continuous", model)
    return method, model


def check_likelihood(method: Method | None) -> None:
    """Refuse a method whose lower bound would pass for the log-likelihood."""
    if getattr(method, "is_bound", False):
        raise InputError(
            f"{type(method).__name__} gives only a lower bound on the log-likelihood, which is "
            "dx.smooth(...).lower_bound. For the log-likelihood, use another method."
        )


def is_kalman(method: Method | None, model: StateSpaceModel) -> bool:
    """Whether the method is the Kalman filter, whose covariances do not depend on the values."""
    return isinstance(choose(method, model, None)[0], Kalman)


def evidence(method: Method | None, model: StateSpaceModel, data: Data) -> Evidence:
    """The log-likelihood, and where it fails."""
    method, model = choose(method, model, len(data.y))
    return method.evidence(model, data)


def log_likelihood(method: Method | None, model: StateSpaceModel, data: Data, _: None) -> Outcome:
    """Nothing but the evidence."""
    method, model = choose(method, model, len(data.y))
    found = method.evidence(model, data)
    if method.finds_impossible:
        impossible = jnp.isneginf(found.log_likelihood)
        found = found._replace(sound_steps=jnp.where(impossible, IMPOSSIBLE, found.sound_steps))
    return None, found


def posterior(
    method: Method | None, model: StateSpaceModel, data: Data, _: None, verb: str
) -> Outcome:
    """The result of the method's `filter` or `smooth`. Bare moments become a `Posterior`."""
    method, model = choose(method, model, len(data.y))
    result, found = getattr(method, verb)(model, data)
    if not hasattr(result, "lower_bound") and not hasattr(result, "log_likelihood"):
        result = Posterior(result.mean, result.cov, found.log_likelihood)
    if isinstance(result, Moments):
        result = result.replaced(angles=declared_angles(model)[0])
    return result, found


def forecast(
    method: Method | None, model: StateSpaceModel, data: Data, _: None, steps: int
) -> Outcome:
    """The `Forecast`."""
    method, model = choose(method, model, len(data.y) + steps)
    (ahead, found), (of_states, of_y) = method.forecast(model, data, steps), declared_angles(model)
    return ahead.replaced(angles=of_y, states=ahead.states.replaced(angles=of_states)), found


def sample(
    method: Method | None, model: StateSpaceModel, data: Data, key: PRNGKeyArray, count: int
) -> Outcome:
    """Draws of the state path."""
    method, model = choose(method, model, len(data.y))
    return method.sample_posterior(model, data, key, count)


def decode(
    method: Method | None, model: StateSpaceModel, data: Data, _: None, verb: str
) -> Outcome:
    """The result of the method's `viterbi` or `pair_posteriors`."""
    from dynax.inference.discrete.method import ForwardBackward

    exact = unwrapped(model, None)
    passes: Any = method.passes if isinstance(method, ResumedPasses) else method
    if not isinstance(exact, DiscreteModel) or not isinstance(passes, ForwardBackward | None):
        raise InputError(
            f"{verb} needs a model with finitely many states, such as a dx.HMM, and the method "
            "dx.ForwardBackward(). Otherwise use the .probs or .mean of dx.smooth."
        )
    method, model = choose(passes, exact, len(data.y))
    return getattr(method, verb)(model, data)


def simulate(_: None, model: StateSpaceModel, data: Data, key: PRNGKeyArray, start: Any) -> Outcome:
    """States and observations, as many and of the same type as the rows of `data.y`."""
    steps, dtype = len(data.y), np.dtype(data.y.dtype)
    model = unwrapped(model, steps)
    if isinstance(model, DiscreteModel) and not model.draws_regimes:
        from dynax.inference.discrete.simulation import simulate as simulate_regimes

        return simulate_regimes(model, data, start, key), None
    return simulation.simulate(model, steps, data.inputs, start, key, dtype), None
