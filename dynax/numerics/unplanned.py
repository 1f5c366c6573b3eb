"""A plain loop, in the form that the drivers take."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from dynax.numerics.recursion import Recursion


class Unplanned(Recursion):
    """A recursion with nothing to plan: all its work is `step(carry, row, earlier)`."""

    has_plan: ClassVar[bool] = False
    step: Callable[..., tuple[Any, Any]]

    def plan(self, slow: None, inputs: Any, earlier: Any) -> tuple[None, Array]:
        """A token, as a tape needs something to hold."""
        return slow, jnp.bool_(True)

    def apply(self, plan: Array, fast: Any, inputs: Any, earlier: Any) -> tuple[Any, Any]:
        """The step."""
        return self.step(fast, inputs, earlier)

    def gauge(self, slow: None) -> tuple[Array, Array]:
        """Numbers that never move."""
        return jnp.zeros((1, 1), jnp.float32), jnp.zeros((1, 1), jnp.float32)
