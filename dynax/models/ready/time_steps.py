"""The time since the step before: a number, or a column of the inputs."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from dynax.core.errors import InputError
from dynax.core.time_variation import is_per_step
from dynax.models.columns import Columns
from dynax.models.ready.arguments import as_parameter, known_value


def as_time_step(dt: Any) -> Any:
    """A number, or the `Columns` that hold the time since the step before."""
    if isinstance(dt, str):
        return Columns("dt", 1, None if dt == "inputs" else (dt,))
    if np.ndim(dt) or is_per_step(dt):
        raise InputError('dt must be one number. For irregular times, pass dt="inputs".')
    dt = as_parameter(dt, "dt", [()])
    if (known := known_value(dt)) is not None and known < 0:
        raise InputError(f"dt must not be negative, but is {known}.")
    return dt


class _OfTimeStep(eqx.Module):
    function: Any
    dt: Columns

    def __call__(self, u: PyTree) -> Array:
        dt = self.dt(u)[0]
        return self.function(jnp.where(dt < 0, jnp.nan, dt))


def over_time_step(function: Any, dt: Any) -> Any:
    """`function(dt)`: an array, or a function of `u` if that is where `dt` comes from."""
    return _OfTimeStep(function, dt) if isinstance(dt, Columns) else function(dt)


def typical_time_step(dt: Any, inputs: PyTree) -> float:
    """The median of the gaps that are not 0."""
    gaps = dt.table(inputs)[1:] if isinstance(dt, Columns) else np.asarray(dt)
    gaps = gaps[(gaps > 0) & np.isfinite(gaps)]
    return float(np.median(gaps)) if gaps.size else 1.0


def check_time_steps(dt: Any, inputs: PyTree, first_step: int) -> None:
    """Refuse time that runs backwards. No time passes before step 0."""
    if isinstance(dt, Columns):
        steps = first_step + np.flatnonzero(dt.table(inputs) < 0)
        if steps.any():
            raise InputError(f"dt is negative at step {steps[steps > 0][0]}. Sort the times.")
