"""Running sums and maxima of long vectors. On the CPU, a plain loop beats XLA's tree of blocks."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from dynax.numerics.dispatch import by_platform
from dynax.numerics.fusion import call_as_kernel


def _in_a_loop(combine: Callable[[Array, Array], Array]) -> Callable[[Array], Array]:
    def step(so_far: Array, new: Array) -> tuple[Array, Array]:
        so_far = combine(so_far, new)
        return so_far, so_far

    def loop(x: Array) -> Array:
        return lax.scan(step, jnp.zeros((), x.dtype), x)[1]

    return lambda x: call_as_kernel(loop, (x,))


_sum = by_platform(jnp.cumsum, _in_a_loop(lax.add))
_max = by_platform(lambda x: lax.cummax(x), _in_a_loop(lax.max))


def running_sum(x: Float[Array, " k"]) -> Float[Array, " k"]:
    """`cumsum`. In float32 a loop would round away the terms, so the tree stays."""
    return _sum(x) if x.dtype == jnp.float64 else jnp.cumsum(x)


def running_max(x: Int[Array, " k"]) -> Int[Array, " k"]:
    """`cummax`, of numbers that are not negative."""
    return _max(x)
