"""Making a short compiled call cost little more than its arithmetic.

The CPU runtime hands all but the very smallest programs to another thread, and their operations
to yet others, and waking a thread takes longer than a short filter. So a small program runs as
one kernel, which also compiles faster, and in the caller's thread. This is a matter of speed
only, and changes no setting.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from dynax.numerics.fusion import call_as_kernel
from dynax.numerics.programs import operations

_MOST_ENTRIES = 2**13
"""Work on an array with more entries is worth a thread."""


def in_this_thread(x: Array) -> Array:
    """`x`, through a callback that is never made, and that XLA then removes.

    A program with a host callback could deadlock in another thread, so it is not handed over.
    The price is that JAX's disk cache does not keep it.
    """
    if not isinstance(x, jax.core.Tracer):
        return x
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return lax.select(jnp.bool_(False), jax.pure_callback(lambda: None, shape), x)


def _is_small(array: Any) -> bool:
    """Not a key, nor empty, either of which XLA would rewrite out of a kernel's arguments."""
    return isinstance(getattr(array, "dtype", None), np.dtype) and 0 < array.size <= _MOST_ENTRIES


def as_short_call[Output](function: Callable[[PyTree], Output], arguments: PyTree) -> Output:
    """`function(arguments)`, for the outermost `jit` alone."""
    if jax.default_backend() != "cpu" or jax.device_count() > 1:
        return function(arguments)
    jitted = jax.jit(function)
    program = jitted.trace(arguments).jaxpr
    inner = (var.aval for equation in operations(program) for var in equation.outvars)
    is_short = all(map(_is_small, (*program.in_avals, *program.out_avals)))
    if is_short and all(getattr(aval, "size", 0) <= _MOST_ENTRIES for aval in inner):
        output = call_as_kernel(jitted, (arguments,))
    else:
        output = jitted(arguments)
    leaves, structure = jax.tree.flatten(output)
    if leaves and all(map(_is_small, leaves)) and not jax.config.jax_compilation_cache_dir:
        leaves[0] = in_this_thread(leaves[0])
    return structure.unflatten(leaves)
