"""How a batch of passes over time runs, whichever `jax.vmap` it comes from.

A batch runs as one recursion on `Lanes`, so what its members share is computed once:
series with one model and the same gaps have one covariance recursion between them. The
CPU takes the lanes in blocks that fit its cache. Where members have large plans of their
own, lanes gain nothing, and the CPU takes them one at a time.

A driver's arguments are each pass with its first carry, and then the `Steps`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from dynax.numerics.algebra import indices
from dynax.numerics.dispatch import BatchRule, by_platform, one_at_a_time, side_by_side
from dynax.numerics.lanes import (
    Lanes,
    batch_first,
    batch_last,
    is_lanes,
    lanewise,
    widened,
    with_lanes_of,
    with_stable_lanes,
)
from dynax.numerics.recursion import Recursion, Steps, apply_step, full_step, plan_step
from dynax.numerics.windows import blank_rows, row_shapes, window, with_window

WIDTH = 64
"""The lanes in a block. LLVM unrolls narrower loops instead of vectorising them."""

SHARED_WIDTH = 256
"""Wider where the plan is shared, as each block makes it again."""

_CPU_PLAN, _ACCELERATOR_PLAN = 80, 1000
"""The most entries in a member's own plan and slow carry with which it still takes a lane."""

Driver = Callable[..., PyTree]

_full_step = jax.jit(full_step)


class _InLanes(Recursion):
    """A batch of recursions as one, which settles when all its members have."""

    window_bytes: ClassVar[int] = 2**21
    """Operations on lanes are long enough to do without one kernel, so fill the cache instead."""

    members: Recursion
    width: int = eqx.field(static=True)

    def plan(self, slow: Any, inputs: Any, earlier: Any) -> tuple[Any, Any]:
        after, plan = lanewise(plan_step, self.width, self.members, slow, inputs, earlier)
        return with_lanes_of(slow, after, self.width), plan

    def apply(self, plan: Any, fast: Any, inputs: Any, earlier: Any) -> tuple[Any, Any]:
        after, output = lanewise(apply_step, self.width, self.members, plan, fast, inputs, earlier)
        return with_lanes_of(fast, after, self.width), output

    def gauge(self, slow: Any) -> tuple[Array, Array]:
        values, scale = lanewise(type(self.members).gauge, self.width, self.members, slow)
        if is_lanes(values) or is_lanes(scale):
            return widened(values, self.width), widened(scale, self.width)
        return values, scale


class Members(NamedTuple):
    """Lets a driver work on the carries of one recursion, or of a batch in lanes, alike."""

    recursion: Any
    width: int | None

    @classmethod
    def of(cls, recursion: Recursion) -> Members:
        """Those for which `recursion` stands."""
        if isinstance(recursion, _InLanes):
            return cls(recursion.members, recursion.width)
        return cls(recursion, None)

    def each(self, function: Callable[..., PyTree], *args: PyTree) -> PyTree:
        """`function(*args)` for every member, with lanes throughout."""
        if (width := self.width) is None:
            return function(*args)
        found = lanewise(function, width, *args)
        return jax.tree.map(lambda x: Lanes(widened(x, width)), found, is_leaf=is_lanes)

    def all(self, test: Callable[..., Array], *args: PyTree) -> Array:
        """Whether `test(*args)` holds for every member."""
        return jnp.all(*jax.tree.leaves(self.each(test, *args)))

    def as_one(self, convert: Callable[[Any], Recursion]) -> Recursion:
        """The recursion that stands for each member, converted."""
        if self.width is None:
            return convert(self.recursion)
        return _InLanes(lanewise(convert, self.width, self.recursion), self.width)


def _joined(width: int, batched: PyTree, args: PyTree) -> list[PyTree]:
    """A driver's arguments for the members as one."""
    *passes, (inputs, repeats) = batch_last(batched, args)
    earlier, joined = (None, None), []
    for members, first in zip(passes[::2], passes[1::2], strict=True):
        recursion = _InLanes(members, width)
        step = functools.partial(
            _full_step.eval_shape, recursion, inputs=row_shapes(inputs), earlier=earlier
        )
        first = with_stable_lanes(lambda carry, step=step: step(carry)[0], first, width)
        earlier = step(first)[1]
        joined += [recursion, first]
    return [*joined, Steps(inputs, jnp.all(repeats.values, -1) if is_lanes(repeats) else repeats)]


def _own_entries(size: int, batched: PyTree, args: PyTree) -> int:
    """How many numbers in the first pass's plan and slow carry differ between members."""
    if not args[0].has_plan:  # Its carry is the measure of its work.
        sizes = jax.tree.map(lambda varies, x: x.size // (size if varies else 1), batched, args)
        return sum(jax.tree.leaves(sizes[1]))

    def plan(*args: PyTree) -> PyTree:
        recursion, first, *_, steps = batch_last(batched, args)
        inputs = jax.tree.map(lambda x: x[0], steps.inputs)
        return lanewise(plan_step, size, recursion, first.slow, inputs, None)

    leaves = jax.tree.leaves(jax.eval_shape(plan, *args), is_leaf=is_lanes)
    return sum(math.prod(x.values.shape[:-1]) for x in leaves if is_lanes(x))


def _in_blocks(driver: Driver, width: int, size: int, batched: PyTree, args: PyTree) -> PyTree:
    """Run `width` members at a time. The last block overlaps the one before it."""

    def on_batched(function: Callable[[Array], Array]) -> PyTree:
        return jax.tree.map(lambda varies, x: function(x) if varies else x, batched, args)

    if size <= width:
        padded = on_batched(
            lambda x: jnp.pad(x, [(0, width - size)] + [(0, 0)] * (x.ndim - 1), "edge")
        )
        outputs = batch_first(driver(*_joined(width, batched, padded)), width)
        return jax.tree.map(lambda x: x[:size], outputs)

    @jax.jit
    def block(origin: Array) -> tuple[PyTree, PyTree]:
        outputs = driver(*_joined(width, batched, on_batched(lambda x: window(x, origin, width))))
        own, shared = eqx.partition(outputs, is_lanes, is_leaf=is_lanes)
        return batch_first(own, width), shared

    def visit(outputs: tuple[PyTree, PyTree], origin: Array) -> tuple[tuple[PyTree, PyTree], None]:
        own, shared = block(origin)
        return (with_window(outputs[0], origin, own), shared), None

    origins = jnp.minimum(width * indices(math.ceil(size / width)), size - width)
    own, shared = block.eval_shape(origins[0])
    blank = blank_rows(row_shapes(own), size), jax.tree.map(jnp.zeros_like, shared)
    own, shared = lax.scan(visit, blank, origins)[0]
    return eqx.combine(own, batch_first(shared, size))


def _on_cpu(driver: Driver, size: int, batched: PyTree, *args: PyTree) -> PyTree:
    entries = _own_entries(size, batched, args)
    if entries == 0:
        return _in_blocks(driver, min(size, SHARED_WIDTH), size, batched, args)
    if entries <= _CPU_PLAN and size >= WIDTH // 2:
        return _in_blocks(driver, WIDTH, size, batched, args)
    return one_at_a_time(driver, size, batched, *args)


def _on_accelerator(driver: Driver, size: int, batched: PyTree, *args: PyTree) -> PyTree:
    if _own_entries(size, batched, args) <= _ACCELERATOR_PLAN:
        return _in_blocks(driver, size, size, batched, args)
    return side_by_side(driver, size, batched, *args)


def _sharing_masks(
    rule: BatchRule, driver: Driver, size: int, batched: PyTree, *args: PyTree
) -> PyTree:
    """`rule`, with a run-time test for equal masks where those alone keep the plans apart."""
    *passes, steps = args
    is_mask = jax.tree.map(lambda varies, x: varies and x.dtype == bool, batched[-1], steps)
    if not any(jax.tree.leaves(is_mask.inputs)):
        return rule(driver, size, batched, *args)
    fewer = (
        *batched[:-1],
        jax.tree.map(lambda varies, mask: varies and not mask, batched[-1], is_mask),
    )
    common = jax.tree.map(lambda mask, x: x[0] if mask else x, is_mask, steps)
    if not any(jax.tree.leaves(fewer)) or _own_entries(size, fewer, (*passes, common)):
        return rule(driver, size, batched, *args)
    agree = jax.tree.map(lambda mask, x: jnp.all(x == x[:1]) if mask else True, is_mask, steps)
    return lax.cond(
        functools.reduce(jnp.logical_and, jax.tree.leaves(agree)),
        lambda: rule(driver, size, fewer, *passes, common),
        lambda: rule(driver, size, batched, *args),
    )


def batchable(plain: Driver, on_cpu: Driver) -> Driver:
    """One driver from two equal ones, for any platform and any batch."""
    rules = (functools.partial(_sharing_masks, rule) for rule in (_on_accelerator, _on_cpu))
    return by_platform(plain, on_cpu, *rules)
