"""`vmap` with the batch on the last axis of every intermediate array.

`jax.vmap` moves the batch to the front, which leaves innermost loops of a few entries,
and turns a pivot's index into a gather. With the batch last, each small-matrix
operation is one vector operation across the members, or lanes, and an index is a select.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array, PyTree, Shaped

from dynax.numerics.algebra import LIBRARY_REDUCTION, SMALL
from dynax.numerics.fusion import ELEMENTWISE
from dynax.numerics.programs import bind, evaluate

_SHORT = 3 * SMALL
"""An axis up to this long is reduced or indexed entry by entry."""

_REDUCTIONS = {
    "reduce_sum": (lax.reduce_sum, lax.add),
    "reduce_max": (lax.reduce_max, lax.max),
    "reduce_min": (lax.reduce_min, lax.min),
    "reduce_and": (lax.reduce_and, lax.bitwise_and),
    "reduce_or": (lax.reduce_or, lax.bitwise_or),
}


class Lanes(NamedTuple):
    """An array that differs between the members of a batch; other arrays are shared."""

    values: Shaped[Array, "... width"]


def is_lanes(node: Any) -> bool:
    """Whether `node` differs between the members."""
    return isinstance(node, Lanes)


def widened(x: Any, width: int) -> Shaped[Array, "... width"]:
    """Each member's copy of `x`, whether or not they share it."""
    if is_lanes(x):
        return x.values
    return lax.broadcast_in_dim(x, (*jnp.shape(x), width), tuple(range(jnp.ndim(x))))


def batch_last(batched: PyTree, tree: PyTree) -> PyTree:
    """`tree`, with `Lanes` for the leaves that `batched` marks as leading with the batch."""
    return jax.tree.map(
        lambda varies, x: Lanes(jnp.moveaxis(x, 0, -1)) if varies else x, batched, tree
    )


def batch_first(tree: PyTree, width: int) -> PyTree:
    """`tree` as `vmap` would return it."""
    return jax.tree.map(
        lambda x: jnp.moveaxis(x.values, -1, 0) if is_lanes(x) else lax.broadcast(x, (width,)),
        tree,
        is_leaf=is_lanes,
    )


def member_shapes(tree: PyTree) -> PyTree:
    """The shapes that one member sees."""

    def shape(x: Any) -> jax.ShapeDtypeStruct:
        if is_lanes(x):
            return jax.ShapeDtypeStruct(x.values.shape[:-1], x.values.dtype)
        return jax.ShapeDtypeStruct(x.shape, x.dtype)

    return jax.tree.map(shape, tree, is_leaf=is_lanes)


def _spread(x: Any, shape: tuple[int, ...], dimensions: Sequence[int], width: int) -> Array:
    if not is_lanes(x):
        return lax.broadcast_in_dim(x, (*shape, width), dimensions)
    # Without the barrier, XLA would compute the values again for every copy.
    repeated = math.prod(shape) * width > x.values.size
    values = lax.optimization_barrier(x.values) if repeated else x.values
    return lax.broadcast_in_dim(values, (*shape, width), (*dimensions, len(shape)))


def _in_full(x: Any, shape: tuple[int, ...], width: int) -> Array:
    rank = x.values.ndim - 1 if is_lanes(x) else jnp.ndim(x)
    return _spread(x, shape, tuple(range(rank)), width)


def _reduced(name: str, x: Array, axes: tuple[int, ...]) -> Array:
    """A reduction that stays clear of XLA's library, and so can be fused."""
    reduce, combine = _REDUCTIONS[name]
    if x.size < LIBRARY_REDUCTION or any(x.shape[axis] > _SHORT for axis in axes):
        return reduce(x, axes)
    if 0 not in axes and (rows := (LIBRARY_REDUCTION - 1) // (x.size // len(x))):
        # Several plain reductions are faster than a sum of slices.
        return jnp.concatenate([reduce(x[i : i + rows], axes) for i in range(0, len(x), rows)])
    for axis in axes:
        x = functools.reduce(
            combine, [lax.slice_in_dim(x, i, i + 1, axis=axis) for i in range(x.shape[axis])]
        )
    return lax.squeeze(x, axes)


def _indexed(equation: JaxprEqn, operands: list[Any], width: int) -> Array | None:
    """`dynamic_slice` or `dynamic_update_slice`, where at most one short axis has lanes."""
    writes = equation.primitive.name == "dynamic_update_slice"
    x, starts = widened(operands[0], width), operands[1 + writes :]
    sizes = member_shapes(operands[1]).shape if writes else equation.params["slice_sizes"]
    varying = [axis for axis, start in enumerate(starts) if is_lanes(start)]
    if not varying:
        starts = [*starts, jnp.zeros_like(starts[0])]
        if writes:
            return lax.dynamic_update_slice(
                x, widened(operands[1], width), starts, allow_negative_indices=False
            )
        return lax.dynamic_slice(x, starts, (*sizes, width), allow_negative_indices=False)
    axis, shape = varying[0], x.shape[:-1]
    if shape[axis] > _SHORT or tuple(sizes) != (*shape[:axis], 1, *shape[axis + 1 :]):
        return None
    index = _in_full(Lanes(jnp.clip(starts[axis].values, 0, shape[axis] - 1)), shape, width)
    here = index == lax.broadcasted_iota(index.dtype, x.shape, axis)
    if writes:
        return lax.select(here, _in_full(operands[1], shape, width), x)
    chosen = lax.select(here, x, jnp.zeros_like(x))
    return _reduced("reduce_or" if x.dtype == bool else "reduce_sum", chosen, (axis,)).reshape(
        *sizes, width
    )


def _count_unstacked(inside: Sequence[Any], outside: Sequence[Any]) -> int:
    """Counted by rank, as a scan's parameters that tell this differ between JAX versions."""
    return sum(a.ndim == b.aval.ndim for a, b in zip(inside, outside, strict=True))


def _scan(equation: JaxprEqn, operands: list[Any], width: int) -> list[Any] | None:
    body = equation.params["jaxpr"]
    if (len(body.in_avals), len(body.out_avals)) != (len(operands), len(equation.outvars)):
        return None
    carried = _count_unstacked(body.out_avals, equation.outvars)
    whole = _count_unstacked(body.in_avals, equation.invars)
    constants, carry, rows = (
        operands[: whole - carried],
        operands[whole - carried : whole],
        operands[whole:],
    )

    def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = _evaluate(body, [*constants, *carry, *row], width)
        return outputs[:carried], outputs[carried:]

    first = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), rows)
    carry = with_stable_lanes(lambda carry: jax.eval_shape(step, carry, first)[0], carry, width)

    def stable_step(before: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        after, outputs = step(before, row)
        return with_lanes_of(before, after, width), outputs

    order = {name: equation.params[name] for name in ("length", "reverse")}
    carry, outputs = lax.scan(stable_step, carry, rows, **order)
    return [*carry, *outputs]


def _branches(equation: JaxprEqn, operands: list[Any], width: int) -> list[Any]:
    """A `cond` on which the members may disagree: all branches run, so take no derivatives."""
    index, *given = operands
    found = (_evaluate(branch, given, width) for branch in equation.params["branches"])
    return [lanewise(lax.select_n, width, index, *cases) for cases in zip(*found, strict=True)]


def _tuned(equation: JaxprEqn, operands: list[Any], width: int) -> Array | None:
    """One operation on lanes, or None if there is no better way than `vmap`."""
    name, params = equation.primitive.name, equation.params
    shape: tuple[int, ...] = getattr(equation.outvars[0].aval, "shape", ())
    if name in ELEMENTWISE:
        return equation.primitive.bind(*(_in_full(x, shape, width) for x in operands), **params)
    if name in _REDUCTIONS:
        return _reduced(name, operands[0].values, params["axes"])
    if name in ("dynamic_slice", "dynamic_update_slice"):
        return _indexed(equation, operands, width)
    if name == "broadcast_in_dim":
        return _spread(operands[0], shape, params["broadcast_dimensions"], width)
    if name == "concatenate":
        return lax.concatenate([widened(x, width) for x in operands], params["dimension"])
    if name == "transpose":
        return lax.transpose(operands[0].values, (*params["permutation"], len(shape)))
    if name == "bitcast_convert_type" and operands[0].values.ndim > len(shape) + 1:
        # It joins the entries along the last axis, and `vmap` would leave the batch there.
        return equation.primitive.bind(jnp.swapaxes(operands[0].values, -1, -2), **params)
    if name == "pad" and not is_lanes(operands[1]):
        return lax.pad(operands[0].values, operands[1], (*params["padding_config"], (0, 0, 0)))
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return operands[0].values.reshape(*shape, width)
    return None


def _apply(equation: JaxprEqn, operands: list[Any], width: int) -> list[Any]:
    if not any(map(is_lanes, operands)):
        return bind(equation, operands)
    if equation.primitive.name == "cond" and is_lanes(operands[0]):
        return _branches(equation, operands, width)
    is_scan = equation.primitive.name == "scan"
    if is_scan and (outputs := _scan(equation, operands, width)) is not None:
        return outputs
    if (output := _tuned(equation, operands, width)) is not None:
        return [Lanes(output)]
    axes = [-1 if is_lanes(x) else None for x in operands]
    values = [x.values if is_lanes(x) else x for x in operands]
    return list(map(Lanes, jax.vmap(functools.partial(bind, equation), (axes,), -1)(values)))


def _evaluate(program: Any, arguments: Sequence[Any], width: int) -> list[Any]:
    return evaluate(program, arguments, functools.partial(_apply, width=width))


def lanewise(function: Callable[..., PyTree], width: int, *args: PyTree) -> PyTree:
    """`function` of each member; outputs that depend on no `Lanes` stay shared."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*member_shapes(args))
    outputs = _evaluate(program, jax.tree.leaves(args, is_leaf=is_lanes), width)
    return jax.tree.structure(shapes).unflatten(outputs)


def with_lanes_of(model: PyTree, tree: PyTree, width: int) -> PyTree:
    """`tree`, with lanes wherever `model` has them too."""
    return jax.tree.map(
        lambda like, x: Lanes(widened(x, width)) if is_lanes(like) else x,
        model,
        tree,
        is_leaf=is_lanes,
    )


def with_stable_lanes(step: Callable[[PyTree], PyTree], carry: PyTree, width: int) -> PyTree:
    """A loop's first `carry`, with lanes wherever any later `step` would give it them."""
    while True:
        wider = with_lanes_of(step(carry), carry, width)
        if jax.tree.structure(wider) == jax.tree.structure(carry):
            return carry
        carry = wider
