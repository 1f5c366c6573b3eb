"""What a term of a sum of models provides."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from dynax.core.system import Prior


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


class Part(eqx.Module):
    """A few states, independent of all others, and what they add to the observations."""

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
