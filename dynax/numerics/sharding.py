"""Spreading rows of work over the devices of a mesh, on one host or many."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

_ROWS = PartitionSpec("rows")


def _in_a_line(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices.ravel(), ("rows",))


def shard_rows(tree: PyTree, mesh: Mesh) -> PyTree:
    """`tree` with its rows dealt out to the devices, whose number must divide theirs.

    Every host passes the same arrays, and sends its own devices their rows alone.
    """
    sharding = NamedSharding(_in_a_line(mesh), _ROWS)

    def place(leaf: Any) -> Array:
        if isinstance(leaf, jax.core.Tracer):
            return leaf  # pyright: ignore[reportReturnType]
        if isinstance(leaf, jax.Array) and (
            jax.process_count() == 1 or not leaf.is_fully_addressable
        ):
            return jax.device_put(leaf, sharding)
        return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)

    return jax.tree.map(place, tree)


def map_rows(
    function: Callable[[Any, Any], PyTree], mesh: Mesh | None, shared: PyTree, rows: PyTree
) -> PyTree:
    """`function(shared, row)` for each row, each device taking its own rows.

    Nothing passes between devices, but for the sum of a gradient in `shared`.
    """
    arrays, static = eqx.partition(shared, eqx.is_array)

    def batch(arrays: PyTree, rows: PyTree) -> PyTree:
        return jax.vmap(lambda row: function(eqx.combine(arrays, static), row))(rows)

    if mesh is None:
        return batch(arrays, rows)
    specs = {"in_specs": (PartitionSpec(), _ROWS), "out_specs": _ROWS}
    return jax.shard_map(batch, mesh=_in_a_line(mesh), check_vma=False, **specs)(arrays, rows)
