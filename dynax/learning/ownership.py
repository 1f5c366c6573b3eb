"""Keeping a model and its data for later, out of reach of the user's changes to them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding


def _copy(leaf: Any) -> Any:
    # A JAX array may share memory with the NumPy array that it was made from.
    if isinstance(leaf, jax.Array) and isinstance(leaf.sharding, NamedSharding):
        return jax.device_put(leaf, leaf.sharding, may_alias=False)
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf
    return np.array(leaf) if isinstance(leaf, jax.Array | np.ndarray) else leaf


def own_copy[Tree](tree: Tree) -> Tree:
    """`tree` with copies of its arrays: on the host, unless they are spread over a mesh."""
    return jax.tree.map(_copy, tree)
