"""Drawing a layer's first parameters, and reading those that must stay positive."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from dynax.core.arrays import as_array
from dynax.core.errors import InputError

LARGEST = 1e9
"""Rates, frequencies and S4D's steps stop here, so that their products stay within float32."""

STEP_RANGE = (1e-3, 1e-1)


def capped_exp(log_value: Array) -> Array:
    """A positive value of at most `LARGEST`, from its logarithm."""
    return jnp.exp(jnp.minimum(log_value, math.log(LARGEST)))


def draw_weights(key: PRNGKeyArray, inputs: int, outputs: int) -> Float[Array, "inputs outputs"]:
    """Uniform weights, smaller the more inputs they sum over."""
    bound = inputs**-0.5
    return jax.random.uniform(key, (inputs, outputs), minval=-bound, maxval=bound)


def draw_log_steps(key: PRNGKeyArray, count: int, step_range: Any) -> Float[Array, " count"]:
    """Logarithms of step sizes, spread evenly over the time scales of `step_range`."""
    ends = as_array(step_range, "step_range")
    if ends.shape != (2,) or not 0 < ends[0] <= ends[1] < math.inf:
        raise InputError(
            f"step_range must be (low, high) with 0 < low <= high, not {step_range!r}."
        )
    low, high = map(math.log, ends)
    return jax.random.uniform(key, (count,), minval=low, maxval=high)


class Affine(eqx.Module):
    """`x @ weight + bias` for each step of a sequence."""

    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    def __init__(self, inputs: int, outputs: int, *, key: PRNGKeyArray) -> None:
        both = draw_weights(key, inputs + 1, outputs)
        self.weight, self.bias = both[:-1], both[-1]

    def __call__(self, x: Float[Array, "T inputs"]) -> Float[Array, "T outputs"]:
        """The map."""
        return x @ self.weight + self.bias[None]
