"""What lets one formula serve NumPy and JAX.

Concrete values are transformed by NumPy, which keeps float64 and compiles nothing.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PyTree

from dynax.core.arrays import AnyArray


def namespace(*arrays: PyTree) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, and otherwise `numpy`."""
    return jnp if any(isinstance(x, jax.Array) for x in jax.tree.leaves(arrays)) else np


def constant(x: AnyArray) -> AnyArray:
    """`x`, with no gradient."""
    return lax.stop_gradient(x) if isinstance(x, jax.Array) else x


def matmul(a: AnyArray, b: AnyArray) -> AnyArray:
    """`a @ b`, in full precision on every platform."""
    return a @ b if namespace(a, b) is np else jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def repeat(step: Callable[[Any, Any], Any], count: int, carry: Any) -> Any:
    """Apply `step(index, carry)` for each index below `count`; JAX compiles it once."""
    if namespace(carry) is jnp:
        return lax.fori_loop(0, count, step, carry)
    for index in range(count):
        carry = step(index, carry)
    return carry


def sigmoid(x: AnyArray) -> AnyArray:
    """The logistic function, with full relative accuracy near 0."""
    return jax.nn.sigmoid(x) if isinstance(x, jax.Array) else np.exp(-np.logaddexp(0, -x))


def square_root(x: AnyArray) -> AnyArray:
    """The root of the positive part of `x`, with a finite derivative at 0."""
    xp = namespace(x)
    return xp.where(x <= 0, 0, xp.sqrt(xp.where(x <= 0, 1, x)))


def ratio(a: AnyArray, b: AnyArray) -> AnyArray:
    """`a / b`, or 0 where `b` is 0."""
    xp = namespace(a, b)
    return xp.where(b == 0, 0, a / xp.where(b == 0, 1, b))
