"""Giving a tuned function the derivatives of a plain one."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, PyTree


def is_perturbed(tangent: Any) -> bool:
    """Whether a tangent given to a `custom_jvp` rule can be other than zero."""
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def perturbed_jvp[Output](
    function: Callable[..., Output], primals: Sequence[PyTree], tangents: Sequence[PyTree]
) -> tuple[Output, Output]:
    """`jax.jvp`, holding still the leaves whose tangents are symbolic zeros."""
    leaves, structure = jax.tree.flatten(tuple(primals))
    slopes = structure.flatten_up_to(tuple(tangents))
    moving = [i for i, slope in enumerate(slopes) if is_perturbed(slope)]

    def of_moving(*values: jax.Array) -> Output:
        moved = dict(zip(moving, values, strict=True))
        merged = [moved.get(i, leaf) for i, leaf in enumerate(leaves)]
        return function(*structure.unflatten(merged))

    return jax.jvp(of_moving, [leaves[i] for i in moving], [slopes[i] for i in moving])


def with_derivatives_of[Output](
    plain: Callable[..., Output], tuned: Callable[..., Output]
) -> Callable[..., Output]:
    """A function with the values of `tuned` and, to any order, `plain`'s derivatives.

    The two must be equal in exact arithmetic, and close over no traced values.
    """

    @jax.custom_jvp
    def function(*args: PyTree) -> Output:
        return tuned(*args)

    def rule(primals: Sequence[PyTree], tangents: Sequence[PyTree]) -> tuple[Output, Output]:
        return function(*primals), perturbed_jvp(plain, primals, tangents)[1]

    function.defjvp(rule, symbolic_zeros=True)
    return function


@jax.custom_jvp
def pin(value: PyTree, expression: PyTree) -> PyTree:
    """`value`, with the derivatives of `expression`, a less accurate formula for it."""
    return value


@pin.defjvp
def _pin_jvp(primals: Sequence[PyTree], tangents: Sequence[PyTree]) -> tuple[PyTree, PyTree]:
    return pin(*primals), tangents[1]


@custom_vmap
def _batch_leading(outputs: PyTree, args: PyTree) -> PyTree:
    return outputs


@_batch_leading.def_vmap
def _(size: int, batched: list[PyTree], outputs: PyTree, args: PyTree) -> tuple[PyTree, PyTree]:
    outputs = jax.tree.map(
        lambda varies, x: x if varies else lax.broadcast(x, (size,)), batched[0], outputs
    )
    return _batch_leading(outputs, args), jax.tree.map(lambda _: True, outputs)


def batched_like(value: PyTree, sources: PyTree) -> PyTree:
    """`value`, which under `vmap` has a batch axis if any of the `sources` has.

    A constant needs this before it is pinned, or only its derivatives would have the axis.
    """
    return _batch_leading(value, lax.stop_gradient(sources))


def differentiated_as[Output](
    plain: Callable[..., Output], tuned: Callable[..., Output]
) -> Callable[..., Output]:
    """`tuned`, whose place `plain` takes wherever derivatives are wanted.

    `vmap` assumes, and does not check, that a function and its rule put the batch on the same
    axis of each output. So both put it first.
    """

    @jax.custom_jvp
    def function(*args: PyTree) -> Output:
        return _batch_leading(tuned(*args), args)

    def rule(primals: Sequence[PyTree], tangents: Sequence[PyTree]) -> tuple[Output, Output]:
        outputs, slopes = perturbed_jvp(plain, primals, tangents)
        return pin(_batch_leading(*lax.stop_gradient((outputs, primals))), outputs), slopes

    function.defjvp(rule, symbolic_zeros=True)
    return function


def without_derivatives(values: PyTree, anchor: Array) -> PyTree:
    """`values`, whose derivatives are NaN, and not a plausible zero, wherever `anchor` has any."""
    return jax.tree.map(lambda x: pin(x, jnp.broadcast_to(jnp.nan * anchor, x.shape)), values)


def held_still(tree: PyTree) -> PyTree:
    """`stop_gradient`, for a tree that may also hold functions and other objects."""
    return jax.tree.map(lambda x: lax.stop_gradient(x) if eqx.is_array(x) else x, tree)


@jax.custom_jvp
def differentiable_once(value: Array) -> Array:
    """`value`, with NaN for its second derivatives."""
    return value


differentiable_once.defjvps(lambda slope, _, x: without_derivatives(jnp.ones_like(x), x) * slope)
