"""Arrays in a file, with what it takes to make the same kind of array again."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dynax.core.errors import InputError
from dynax.core.precision import to_host

_HOLDERS = {"jax": jax.Array, "numpy": np.ndarray, "numpy_scalar": np.generic, "python": float}


def is_array(value: Any) -> bool:
    """Whether `value` is an array, or a float, which JSON holds only if it is finite."""
    return isinstance(value, tuple(_HOLDERS.values()))


def pack_array(value: Any, arrays: list[np.ndarray]) -> dict[str, Any]:
    """The description of `value`, whose numbers are added to `arrays`."""
    holder = next(name for name, cls in _HOLDERS.items() if isinstance(value, cls))
    node = {"type": "array", "number": len(arrays), "holder": holder}
    if holder == "jax" and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        node["key"], value = str(jax.random.key_impl(value)), jax.random.key_data(value)
    if np.ma.is_masked(value):
        raise InputError("A masked array cannot be saved. Use NaN for what is missing.")
    array = np.asarray(to_host(value))
    if array.dtype == jnp.bfloat16:
        # NumPy's format has no such type, and float32 holds each of its values.
        node["bfloat16"], array = True, array.astype(np.float32)
    if array.dtype.kind not in "biufc":
        raise InputError(f"An array of dtype {array.dtype} cannot be saved: it must hold numbers.")
    arrays.append(array)
    return node


def unpack_array(node: dict[str, Any], arrays: list[np.ndarray]) -> Any:
    """The array that `node` describes."""
    array, holder = arrays[node["number"]], node["holder"]
    if node.get("bfloat16"):
        array = array.astype(jnp.bfloat16)
    if "key" in node:
        return jax.random.wrap_key_data(array, impl=node["key"])
    if holder == "jax":
        # With its x64 flag off JAX would round a 64-bit array, which NumPy keeps whole.
        fits = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
        return jax.device_put(array) if fits else array
    return array.item() if holder == "python" else array[()] if holder == "numpy_scalar" else array
