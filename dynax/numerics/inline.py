"""Running a short compiled call in the caller's thread.

The CPU runtime hands all but the very smallest programs to another thread, and waking that
thread and being woken by it take longer than a filter step. It makes an exception for a
program with a host callback, which could deadlock there. This is a matter of speed only, and
changes no setting; the price is that JAX's disk cache does not keep such a program.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


def in_this_thread(x: Array) -> Array:
    """`x`, through a callback that is never made, and that XLA then removes."""
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return lax.select(jnp.bool_(False), jax.pure_callback(lambda: None, shape), x)
