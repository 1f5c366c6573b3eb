"""Computing in float64 inside a trace for which JAX's x64 flag is off.

A scoped `jax.enable_x64` covers tracing alone. JAX transposes, batches and lowers the
traced code later, outside the scope, and its rules then mix in float32 constants. This
primitive hides the float64 code, and enters the scope again for each transformation.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.extend.core import Primitive, get_opaque_trace_state
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from dynax import _widened

Flat = Callable[..., Sequence[Array]]

with jax.core.eval_context():  # This module may first be loaded inside a trace.
    _UNTRACED = get_opaque_trace_state()

_double = Primitive("in_float64")
_double.multiple_results = True


def is_tracing() -> bool:
    """Whether the caller runs under `jit`, `vmap`, `grad` or any other transformation."""
    return get_opaque_trace_state() != _UNTRACED


def _apply(*args: Array, function: Flat, widened: bool) -> Sequence[Array]:
    with jax.enable_x64(True), _widened(widened):
        return function(*args)


def _shapes(*avals: Any, function: Flat, widened: bool) -> list[Any]:
    args = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    with jax.enable_x64(True), _widened(widened):
        return [jax.core.ShapedArray(x.shape, x.dtype) for x in jax.eval_shape(function, *args)]


def _lower(context: Any, *args: Any, function: Flat, widened: bool) -> Any:
    with jax.enable_x64(True), _widened(widened):
        return mlir.lower_fun(function, multiple_results=True)(context, *args)


def _batch(
    _: Any, args: Sequence[Array], axes: Sequence[Any], *, function: Flat, widened: bool
) -> Any:
    if all(axis is None for axis in axes):
        outputs = _double.bind(*args, function=function, widened=widened)
        return outputs, [None] * len(outputs)
    outputs = _double.bind(*args, function=jax.vmap(function, in_axes=tuple(axes)), widened=widened)
    return outputs, [0] * len(outputs)


def _with(function: Flat, args: Sequence[Any], places: Sequence[int]) -> Flat:
    """`function` of the arguments at `places` alone, giving only its floating outputs."""

    def partial(*values: Array) -> list[Array]:
        given = dict(zip(places, values, strict=True))
        outputs = function(*(given.get(i, arg) for i, arg in enumerate(args)))
        return [x for x in outputs if jnp.issubdtype(x.dtype, jnp.floating)]

    return partial


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, function: Flat, widened: bool
) -> Any:
    count, moving = len(primals), [i for i, t in enumerate(tangents) if type(t) is not ad.Zero]

    def slopes(*args: Array) -> Sequence[Array]:
        at = tuple(args[i] for i in moving)
        return jax.jvp(_with(function, args[:count], moving), at, args[count:])[1]

    outputs = _double.bind(*primals, function=function, widened=widened)
    found = iter(
        _double.bind(*primals, *(tangents[i] for i in moving), function=slopes, widened=widened)
    )
    return outputs, [
        next(found)
        if jnp.issubdtype(x.dtype, jnp.floating)
        else ad.Zero(jax.typeof(x).to_tangent_aval())
        for x in outputs
    ]


def _transpose(cotangents: Sequence[Any], *args: Any, function: Flat, widened: bool) -> list[Any]:
    linear = [i for i, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    live = [i for i, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero]
    values = [
        jnp.zeros(a.aval.shape, a.aval.dtype) if i in linear else a for i, a in enumerate(args)
    ]

    def pull_back(*given: Array) -> Sequence[Array]:
        mapped = _with(function, given[: len(args)], linear)
        chosen = jax.vjp(
            lambda *x: [y for i, y in enumerate(mapped(*x)) if i in live],
            *(given[i] for i in linear),
        )
        return chosen[1](list(given[len(args) :]))

    found = iter(
        _double.bind(*values, *(cotangents[i] for i in live), function=pull_back, widened=widened)
    )
    return [next(found) if i in linear else None for i in range(len(args))]


_double.def_impl(_apply)
_double.def_abstract_eval(_shapes)
mlir.register_lowering(_double, _lower)
batching.fancy_primitive_batchers[_double] = _batch
ad.primitive_jvps[_double] = _jvp
ad.primitive_transposes[_double] = _transpose


def in_float64[Output](compute: Callable[[], Output], widened: bool = False) -> Output:
    """`compute()`, run with the x64 flag on, and its results rounded to 32 bits if it was off.

    `widened` says that its numbers were given in float32, whose `epsilon` then holds for them.
    """
    with jax.enable_x64(True), _widened(widened):
        traced, shapes = jax.make_jaxpr(compute, return_shape=True)()
    constants, structure = traced.consts, jax.tree.structure(shapes)
    places = [i for i, value in enumerate(constants) if isinstance(value, jax.core.Tracer)]
    concrete = [None if i in places else value for i, value in enumerate(constants)]
    narrow = [jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in jax.tree.leaves(shapes)]
    program = traced.jaxpr

    def function(*values: Array) -> list[Array]:
        given = dict(zip(places, values, strict=True))
        outputs = jax.core.eval_jaxpr(program, [given.get(i, c) for i, c in enumerate(concrete)])
        return [jnp.asarray(x, dtype) for x, dtype in zip(outputs, narrow, strict=True)]

    return structure.unflatten(
        _double.bind(*(constants[i] for i in places), function=function, widened=widened)
    )
