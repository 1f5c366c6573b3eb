"""What a term of a sum of models provides."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from dynax.core.parameters import Parameter, covariance, free, interval, positive
from dynax.core.parameters.base import ArrayParameter
from dynax.core.parameters.bounded import Interval
from dynax.core.system import Prior
from dynax.models.ready.clues import Clues, Spectrum


class Block(NamedTuple):
    """A part's share of a `LinearGaussian`, in full shapes: arrays, or functions of `u`."""

    prior: Prior
    F: Any
    Q: Any
    H: Any
    R: Any = None
    b: Any = None
    d: Any = None

    @property
    def size(self) -> int:
        """The number of states."""
        return len(self.prior.mean)


def per_entry(value: Any, size: int) -> Array:
    """A scalar repeated `size` times. A vector or a matrix stays as it is."""
    return jnp.asarray(value) if jnp.ndim(value) else jnp.full(size, value)


def flat_prior(size: int) -> Prior:
    """The start of states that wander."""
    return Prior(jnp.zeros(size), jnp.zeros(size), tuple(range(size)))


def stateless_block(sensors: int, *, R: Any = None, d: Any = None) -> Block:
    """The block of a part that only adds noise or an offset to the observations."""
    return Block(flat_prior(0), jnp.zeros((0, 0)), jnp.zeros(0), jnp.zeros((sensors, 0)), R, d=d)


def left_out(**arguments: Any) -> tuple[str, ...]:
    """The names of the arguments that are None."""
    return tuple(name for name, value in arguments.items() if value is None)


def _wrapped_like(default: ArrayParameter, value: Any) -> Parameter:
    """`value` under the constraints of a default start."""
    if isinstance(default, Interval):
        return interval(value, default.lower, default.upper)
    wrap = {"free": free, "positive": positive, "covariance": covariance}[default.maker]
    return wrap(value, fixed=np.broadcast_to(default.fixed.array, np.shape(value)))


class Part(eqx.Module):
    """A few states, independent of all others, and what they add to the observations."""

    to_guess: tuple[str, ...] = eqx.field(static=True, default=(), kw_only=True)
    """The parameters for which neither the user nor a fit has given a start."""

    @abc.abstractmethod
    def block(self, sensors: int) -> Block:
        """The part's matrices. Its parameters have been unwrapped."""

    def sensors(self) -> int | None:
        """The number of observed series, or None if any number will do."""
        return 1

    def named_states(self) -> dict[str, Sequence[int]]:
        """The states worth reading on their own, as places within the part."""
        return {}

    def check_inputs(self, inputs: PyTree, first_step: int) -> None:
        """Raise an `InputError` for concrete inputs that make no sense to this part."""

    def guesses(self, clues: Clues) -> dict[str, Any]:
        """A start for each parameter that may be in `to_guess`."""
        return {}

    def spectra(self, clues: Clues, guesses: dict[str, Any]) -> list[Spectrum]:
        """The rough shapes of what the part adds to the spectrum, for a cycle to look past."""
        return []

    def started_at(self, guesses: dict[str, Any]) -> Self:
        """The part with its guesses in place, or with stacks of them."""
        wrapped = {name: _wrapped_like(getattr(self, name), x) for name, x in guesses.items()}
        return dataclasses.replace(self, to_guess=(), **wrapped)
