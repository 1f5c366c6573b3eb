"""Going on from a stored state: in the verbs, and over a stretch of an online filter's data."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from dynax.api import tasks
from dynax.core.arrays import resized
from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.precision import cast
from dynax.core.time_variation import PerStep, at_step, is_per_step
from dynax.inference.discrete.method import ForwardBackward
from dynax.inference.discrete.odds import Odds
from dynax.inference.ensemble.enkf import EnKF
from dynax.inference.evidence import Evidence
from dynax.inference.gaussian.kalman import Kalman
from dynax.inference.gaussian.nonlinear.filters import EKF, UKF, GaussHermite
from dynax.inference.gaussian.resuming import ResumedKalman
from dynax.inference.method import Method
from dynax.inference.particle.method import ParticleFilter
from dynax.inference.resumed import Resumed, ResumedPasses
from dynax.inference.stepper import check_inputs_are_read
from dynax.inference.switching.collapsing import GPB, IMM
from dynax.inference.switching.particles.method import RBPF
from dynax.models.base import StateSpaceModel

_RESUMED: dict[type, type[Resumed]] = {
    Kalman: ResumedKalman,
    **dict.fromkeys((EKF, UKF, GaussHermite, EnKF, ParticleFilter), ResumedPasses),
    **dict.fromkeys((ForwardBackward, GPB, IMM, RBPF), ResumedPasses),
}
"""Any other method is resumed by its steps, as its own passes might ignore a stored state."""


def resume(state: Any, method: Method | None = None) -> Method:
    """A `method=` for data whose first row comes one step after the filtered `state`.

    `method` is the one that made the state, by default the exact one. With a `state` of None,
    as `Online` has before any data, the model starts afresh. Inputs and `per_step` quantities
    cover the new rows only, and their first entries drive the transition out of `state`.
    """
    if method is None:
        method = ForwardBackward() if isinstance(state, Odds) else Kalman()
    if not isinstance(method, Method) or isinstance(method, Resumed):
        raise InputError(f"method must be a method object, such as dx.Kalman(), not {method!r}.")
    if state is None:
        return method
    return _RESUMED.get(type(method), Resumed)(method, state)


def stretch(model: StateSpaceModel, first: int, count: int) -> StateSpaceModel:
    """The model with `count` of its `per_step` entries, from step `first`; the last pads them."""

    def cut(node: Any) -> Any:
        if not is_per_step(node):
            return node
        return PerStep(resized(node.values[first : first + count], count))

    return jax.tree.map(cut, model, is_leaf=is_per_step)


def last_state(method: Method, model: StateSpaceModel, data: Data, _: None) -> tasks.Outcome:
    """The task that gives the filtered state at the data's last row."""
    last, model = len(data.y) - 1, cast(model, data.y.dtype)
    u: PyTree = jax.tree.map(lambda rows: rows[last], cast(data.inputs, data.y.dtype))
    check_inputs_are_read(model, u, data.y.dtype)
    if last:
        predicted, before = method.predict_next(model, data._replace(y=data.y[:last]))
    else:
        predicted, before = (
            method.first_state(model, data),
            Evidence(jnp.zeros((), data.y.dtype), 0),
        )
    state, log_density = method.update(at_step(model, last), predicted, data.y[last], u)
    so_far = before.log_likelihood
    total = jnp.where(jnp.isfinite(so_far), so_far + log_density, so_far)
    return (state, log_density), Evidence(total, before.sound_steps)
