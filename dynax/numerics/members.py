"""One function of small matrices, applied to very many members that wait on no other."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from dynax.numerics.algebra import sweep
from dynax.numerics.batches import WIDTH
from dynax.numerics.dispatch import by_platform
from dynax.numerics.fusion import call_as_kernel
from dynax.numerics.lanes import Lanes, batch_first, lanewise


def over_members(function: Callable[[Any, Any], PyTree]) -> Callable[[Any, Any], Any]:
    """`vmap(function, (None, 0))`. The CPU runs it as one kernel, on blocks of lanes.

    `function(shared, member)` must close over no traced values.
    """

    def in_blocks(shared: PyTree, members: PyTree) -> PyTree:
        count = len(jax.tree.leaves(members)[0])
        blocks = max(count // WIDTH, 1)
        width = -(-count // blocks)

        def blocked(x: Array) -> Array:
            x = jnp.pad(x, [(0, blocks * width - count)] + [(0, 0)] * (x.ndim - 1))
            return x.reshape(blocks, width, *x.shape[1:])

        def run(_: None, block: PyTree) -> tuple[None, PyTree]:
            lanes = jax.tree.map(lambda x: Lanes(jnp.moveaxis(x, 0, -1)), block)
            return None, batch_first(lanewise(function, width, shared, lanes), width)

        found = sweep(run, None, jax.tree.map(blocked, members))[1]
        return jax.tree.map(lambda x: x.reshape(blocks * width, *x.shape[2:])[:count], found)

    return by_platform(
        jax.vmap(function, (None, 0)), lambda *given: call_as_kernel(in_blocks, given)
    )
