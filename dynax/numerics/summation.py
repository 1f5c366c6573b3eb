"""Running sums whose error does not grow with their length (Kahan 1965)."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree


class RunningSum(NamedTuple):
    """A sum of pytrees, and the rounding that the sum has lost so far."""

    value: PyTree[Array]
    lost: PyTree[Array]

    @classmethod
    def zeros_like(cls, term: PyTree[Array]) -> Self:
        """The empty sum of terms shaped like `term`."""
        zeros = jax.tree.map(jnp.zeros_like, term)
        return cls(zeros, zeros)

    def add(self, term: PyTree[Array]) -> RunningSum:
        """The sum with one more term."""
        owed = jax.tree.map(lambda new, lost: new + lost, term, self.lost)
        value = jax.tree.map(lambda old, new: old + new, self.value, owed)
        lost = jax.tree.map(lambda o, new, old: o - (new - old), owed, value, self.value)
        return RunningSum(value, lost)
