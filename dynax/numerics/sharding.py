"""Spreading rows of work over the devices of a mesh, on one host or many."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.core import Tracer
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from dynax.numerics.batches import WIDTH

_FEWEST_TO_BATCH = 8
"""Fewer rows than this go one at a time, through the code compiled for a single row."""

_ACCELERATOR_ROWS = 4096


def rows_per_call(count: int, mesh: Mesh | None) -> int:
    """How many of `count` rows one call should take, from so few choices that most share one."""
    devices = 1 if mesh is None else mesh.size
    if count < _FEWEST_TO_BATCH * devices:
        return devices
    # A CPU wants one block of lanes, and an accelerator all the rows at once.
    platform = jax.default_backend() if mesh is None else mesh.devices.flat[0].platform
    widest = WIDTH if platform == "cpu" else _ACCELERATOR_ROWS
    return devices * min(widest, max(WIDTH, 2 ** math.ceil(math.log2(count / devices))))


def rows_worth_singly() -> int:
    """The most rows that are quicker one at a time than padded to fill a wide call."""
    return WIDTH // 16 if jax.default_backend() == "cpu" else 0


def _as_used(mesh: Mesh, traced: PyTree = None) -> Mesh:
    """The mesh with automatic axes, unless `jax.set_mesh` or traced arrays hold it explicit.

    Outside `jax.set_mesh`, JAX cannot differentiate a result on explicit axes.
    """
    held = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(traced)]
    if any(other.explicit_axes for other in [jax.sharding.get_abstract_mesh(), *held]):
        return mesh
    return Mesh(mesh.devices, mesh.axis_names)


def _by_rows(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def _typed_by_rows(tree: PyTree, mesh: Mesh) -> PyTree:
    """`tree` as `shard_map` wants it on explicit axes, which are part of an array's type."""
    if not mesh.explicit_axes:
        return tree
    return jax.sharding.reshard(tree, NamedSharding(mesh, PartitionSpec(mesh.explicit_axes)))


def indexable(tree: PyTree) -> PyTree:
    """`tree`, with arrays gathered if they lie along explicit axes, where JAX picks no rows."""

    def gather(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or not any(jax.typeof(leaf).sharding.spec):
            return leaf
        typed = jax.typeof(leaf) if isinstance(leaf, Tracer) else leaf
        mesh = typed.sharding.mesh  # pyright: ignore[reportAttributeAccessIssue]
        return jax.sharding.reshard(leaf, NamedSharding(mesh, PartitionSpec()))

    return jax.tree.map(gather, tree)


def shard_rows(tree: PyTree, mesh: Mesh) -> PyTree:
    """`tree` with its rows dealt out to the devices, whose number must divide theirs.

    Every host passes the same arrays, and sends its own devices their rows alone.
    """
    sharding = _by_rows(_as_used(mesh))

    def place(leaf: Any) -> Array:
        if isinstance(leaf, Tracer):
            return leaf  # pyright: ignore[reportReturnType]
        if isinstance(leaf, jax.Array) and (
            jax.process_count() == 1 or not leaf.is_fully_addressable
        ):
            return jax.device_put(leaf, sharding)
        return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)

    return jax.tree.map(place, tree)


def declare_mesh(tree: PyTree, mesh: Any) -> PyTree:
    """Traced sums and rows, marked as lying on the mesh.

    A user's `jit` cannot see the mesh of float64 code that `double` hides from it.
    """
    mesh = _as_used(mesh)
    if mesh.explicit_axes:
        return tree
    whole = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(
        lambda x: jax.lax.with_sharding_constraint(x, _by_rows(mesh) if x.ndim else whole), tree
    )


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
    mesh = _as_used(mesh, rows)
    spec = _by_rows(mesh).spec
    mapped = jax.shard_map(
        batch, mesh=mesh, in_specs=(PartitionSpec(), spec), out_specs=spec, check_vma=False
    )
    return mapped(arrays, _typed_by_rows(rows, mesh))
