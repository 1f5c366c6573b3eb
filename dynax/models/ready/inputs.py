"""Reading regressors and time steps from the inputs."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from dynax.core.errors import InputError
from dynax.models.ready.arguments import as_parameter, known_value


class Columns(eqx.Module):
    """Some numbers of each step's input: all of an array's row, or a dict's entries by name."""

    user: str = eqx.field(static=True)
    """Who needs them, for errors."""
    count: int = eqx.field(static=True)
    names: tuple[str, ...] | None = eqx.field(static=True, default=None)

    def __call__(self, u: PyTree) -> Float[Array, " count"]:
        """The numbers in one step's input."""
        if self.names is not None:
            return jnp.concatenate([self._entry(u, name) for name in self.names])
        if not hasattr(u, "shape"):
            raise InputError(f"{self.user} needs inputs as one array. Name the entries of a dict.")
        return self._flat(u, self.count, "inputs")

    def _entry(self, u: PyTree, name: str) -> Float[Array, " 1"]:
        if not isinstance(u, Mapping):
            raise InputError(
                f"{self.user} reads {name!r} by name, so inputs must be a dict. For a "
                "DataFrame, pass inputs=dict(frame)."
            )
        if name not in u:
            raise InputError(f"{self.user} needs inputs[{name!r}], but there are only {list(u)}.")
        return self._flat(u[name], 1, f"inputs[{name!r}]")

    def _flat(self, row: Array, count: int, name: str) -> Float[Array, " count"]:
        if row.size != count:
            raise InputError(f"{self.user} needs {count} per step, but {name} has {row.size}.")
        return row.ravel().astype(jnp.result_type(float, row))


def as_time_step(dt: Any) -> Any:
    """A number, or the `Columns` that hold the time since the step before."""
    if isinstance(dt, str):
        return Columns("dt", 1, None if dt == "inputs" else (dt,))
    if np.ndim(dt):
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


def check_time_steps(dt: Any, inputs: PyTree, first_step: int) -> None:
    """Refuse time that runs backwards. No time passes before step 0."""
    if isinstance(dt, Columns):
        gaps = np.ravel(inputs if dt.names is None else inputs[dt.names[0]])
        steps = first_step + np.flatnonzero(gaps < 0)
        if steps.any():
            raise InputError(f"dt is negative at step {steps[steps > 0][0]}. Sort the times.")
