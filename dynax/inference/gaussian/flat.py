"""The flat sources of a diffuse start.

Any loading on a flat source, however small, decides a sensor's whole update. So here,
unlike elsewhere, rounding has to be told from a true loading. Every test compares
numbers of the same units.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dynax.core.precision import cast
from dynax.core.system import System
from dynax.numerics.algebra import (
    diagonal,
    dot,
    dot_without_residue,
    epsilon,
    indices,
    outer,
    total,
)
from dynax.numerics.derivatives import pin
from dynax.numerics.double import in_float64
from dynax.numerics.roots import Reflection, reflect


def needs_float64(diffuse: tuple[int, ...]) -> bool:
    """Whether a start with these diffuse states can be beyond float32.

    States that the first steps barely tell apart, such as a trend and a slow cycle, are first
    estimated to within 1e6 times the noise. Later data cancel that estimate, but not its rounding.
    """
    return len(diffuse) >= 2


def widened_if_diffuse[Output](run: Callable[..., Output]) -> Callable[..., Output]:
    """`run(system, ...)`, in float64 arithmetic if its start `needs_float64`."""

    def widened(system: System, *rest: Any) -> Output:
        dtype = system.m0.dtype
        if dtype == jnp.float64 or not needs_float64(system.diffuse):
            return run(system, *rest)
        return in_float64(lambda: cast(run(*cast((system, *rest), float)), dtype), widened=True)

    return widened


def flat_tolerance(x: Array) -> float:
    """Looser than rounding, as errors in flat rows are never damped."""
    return epsilon(x) ** (3 / 4)


def flat_product(a: Array, b: Array) -> Array:
    """A product with flat rows, in which cancelled terms are exact zeros."""
    return dot_without_residue(a, b, flat_tolerance(a))


def carry_flat(flat: Float[Array, "q n"], F: Float[Array, "n n"]) -> Float[Array, "q n"]:
    """The flat rows of `F x`.

    A quarter or half turn made by `cos` and `sin` has 1e-16 where it means zero. Such an
    entry is negligible beside the other way round the same pair of states.
    """
    loops, stays = lax.abs(F * F.T), lax.abs(diagonal(F))
    on_diagonal = indices(len(F))[:, None] == indices(len(F))[None]
    others = jnp.where(on_diagonal, jnp.max(loops, axis=0, keepdims=True), outer(stays, stays))
    rounded = (loops > 0) & (loops < flat_tolerance(F) ** 2 * others)
    return flat_product(flat, pin(jnp.where(rounded, 0, F), F).T)


def fix_flat_source(flat: Float[Array, "q v"], h: Float[Array, " n"]) -> Reflection:
    """Take out of `flat` the one source, if any, that the sensor `h` loads on."""
    states = flat[:, : len(h)]
    loads = flat_product(states, h)
    reach = dot(lax.sqrt(total(states * states)), lax.abs(h))
    loads = jnp.where(jnp.max(lax.abs(loads)) <= flat_tolerance(flat) * reach, 0, loads)
    fixed = reflect(flat, loads, jnp.int32(0), flat_tolerance(flat))
    gone = (fixed.variance > 0) & (indices(len(flat)) == fixed.vacant)
    return fixed._replace(others=jnp.where(gone[:, None], 0, fixed.others))


def without_faint_starts(
    H: Float[Array, "T m n"], diffuse: tuple[int, ...]
) -> Float[Array, "T m n"]:
    """`H`, less the loadings on a diffuse state before it first loads in earnest.

    The tail of a bump, at 1e-20 of its peak, fixes its coefficient to within 1e20. A
    backward pass would have to cancel that estimate, and would lose far more than the tail
    ever told.
    """
    sizes = lax.stop_gradient(jnp.max(lax.abs(H), axis=1, keepdims=True))
    earnest = sizes >= epsilon(H) ** (2 / 3) * jnp.max(sizes, axis=0, keepdims=True)
    early = indices(len(H))[:, None, None] < jnp.argmax(earnest, axis=0, keepdims=True)
    is_diffuse = jnp.array([[[i in diffuse for i in range(H.shape[2])]]])
    return pin(jnp.where(is_diffuse & early, 0, H), H)
