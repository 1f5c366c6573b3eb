"""Reading regressors and time steps from the inputs."""

import math
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from dynax.core.arrays import AnyArray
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
        row = jnp.concatenate([entry.ravel() for entry in self._entries(u, 0)])
        return row.astype(jnp.result_type(float, row))

    def table(self, inputs: PyTree) -> Float[np.ndarray, "T count"]:
        """The numbers of all steps, from concrete inputs."""
        return np.hstack(
            [np.reshape(x, (len(x), -1)) for x in self._entries(inputs, 1)], dtype=float
        )

    def _entries(self, u: PyTree, leading: int) -> list[AnyArray]:
        if u is None:
            raise InputError(f"{self.user} is read from the inputs, so inputs are needed.")
        if self.names is not None:
            return [self._sized(self._entry(u, x), leading, f"inputs[{x!r}]") for x in self.names]
        if not hasattr(u, "shape"):
            raise InputError(f"{self.user} needs inputs as one array. Name the entries of a dict.")
        return [self._sized(u, leading, "inputs")]

    def _entry(self, u: PyTree, name: str) -> AnyArray:
        if not isinstance(u, Mapping):
            raise InputError(
                f"{self.user} reads {name!r} by name, so inputs must be a dict. For a "
                "DataFrame, pass inputs=dict(frame)."
            )
        if name not in u:
            raise InputError(f"{self.user} needs inputs[{name!r}], but there are only {list(u)}.")
        return u[name]

    def _sized(self, entry: AnyArray, leading: int, name: str) -> AnyArray:
        size, count = math.prod(entry.shape[leading:]), 1 if self.names else self.count
        if size != count:
            raise InputError(f"{self.user} needs {count} per step, but {name} has {size}.")
        return entry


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
