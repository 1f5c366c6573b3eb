"""Choosing between equal implementations, by platform and by batching."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, PyTree

from dynax.numerics.derivatives import differentiated_as
from dynax.numerics.fusion import call_as_kernel
from dynax.numerics.lanes import batch_first, batch_last, lanewise

BatchRule = Callable[..., PyTree]
"""`rule(function, size, batched, *args)` is `vmap(function)(*args)`.

`batched` says which leaves of `args` lead with the batch, of `size` members.
"""


def one_at_a_time[Output](
    function: Callable[..., Output], size: int, batched: PyTree, *args: PyTree
) -> Output:
    """The `BatchRule` that loops over the members."""

    def member(rows: PyTree) -> Output:
        return function(
            *jax.tree.map(lambda varies, x, row: row if varies else x, batched, args, rows)
        )

    return lax.map(member, jax.tree.map(lambda varies, x: x if varies else None, batched, args))


def side_by_side[Output](
    function: Callable[..., Output], size: int, batched: PyTree, *args: PyTree
) -> Output:
    """The `BatchRule` of `jax.vmap`."""
    return jax.vmap(function, jax.tree.map(lambda varies: 0 if varies else None, batched))(*args)


def _with_batches[Output](
    single: Callable[..., Output], many: Callable[..., Output]
) -> Callable[..., Output]:
    """`single`, which `vmap` turns into one call of `many`, however deeply it is nested."""

    def of_batch(size: int, batched: PyTree, *args: PyTree) -> Output:
        function = custom_vmap(lambda *args: many(size, batched, *args))

        @function.def_vmap
        def _(count: int, outer: list[PyTree], *args: PyTree) -> tuple[Output, PyTree]:
            def joined(by_outer: bool, by_inner: bool, x: Array) -> Array:
                if not (by_outer or by_inner):
                    return x
                x = x if by_outer else x[None]
                x = x if by_inner else x[:, None]
                return jnp.broadcast_to(x, (count, size, *x.shape[2:])).reshape(
                    count * size, *x.shape[2:]
                )

            either = jax.tree.map(lambda a, b: a or b, tuple(outer), batched)
            output = of_batch(
                count * size, either, *jax.tree.map(joined, tuple(outer), batched, args)
            )
            return _all_batched(
                jax.tree.map(lambda x: x.reshape(count, size, *x.shape[1:]), output)
            )

        return function(*args)

    function = custom_vmap(single)
    function.def_vmap(
        lambda size, batched, *args: _all_batched(of_batch(size, tuple(batched), *args))
    )
    return function


def _all_batched[Output](output: Output) -> tuple[Output, PyTree]:
    return output, jax.tree.map(lambda _: True, output)


def by_platform[Output](
    plain: Callable[..., Output],
    on_cpu: Callable[..., Output],
    plain_batch: BatchRule = side_by_side,
    cpu_batch: BatchRule = one_at_a_time,
) -> Callable[..., Output]:
    """One function from two equal ones, which must close over no traced values.

    The CPU runs `on_cpu`. Accelerators and autodiff use `plain`.
    """
    portable, tuned = jax.jit(plain), jax.jit(on_cpu)

    def single(*args: PyTree) -> Output:
        return lax.platform_dependent(*args, cpu=tuned, default=portable)

    def many(size: int, batched: PyTree, *args: PyTree) -> Output:
        if size == 0:
            return side_by_side(portable, size, batched, *args)
        return lax.platform_dependent(
            *args,
            cpu=functools.partial(cpu_batch, tuned, size, batched),
            default=functools.partial(plain_batch, portable, size, batched),
        )

    return differentiated_as(portable, _with_batches(single, many))


def fused[Output](function: Callable[..., Output]) -> Callable[..., Output]:
    """`function`, compiled to one kernel where it runs on the CPU and qualifies."""
    return by_platform(function, lambda *args: call_as_kernel(function, args))


def in_lanes_if_batched[Output](function: Callable[..., Output]) -> Callable[..., Output]:
    """A function of small matrices, for which `vmap` puts the batch last."""

    def rule(_: Any, size: int, batched: PyTree, *args: PyTree) -> Output:
        return batch_first(lanewise(function, size, *batch_last(batched, args)), size)

    return by_platform(function, lambda *args: call_as_kernel(function, args), rule, rule)
