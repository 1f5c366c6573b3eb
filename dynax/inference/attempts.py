"""Trying a cheap pass first, and a careful one only if the first cannot vouch for itself."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

from dynax.inference.evidence import Evidence
from dynax.numerics.chunking import for_whole_batch
from dynax.numerics.derivatives import held_still, is_perturbed, perturbed_jvp
from dynax.numerics.programs import Program

Pass = Callable[[], tuple[Any, Evidence]]


def _is_sure(found: tuple[Any, Evidence]) -> Bool[Array, ""]:
    return for_whole_batch(lax.is_finite(found[1].log_likelihood))


@jax.custom_jvp
def _guarded(quick: Program) -> Program:
    """`quick`, which passes on no derivative unless it is sure of its answer."""
    return quick


@functools.partial(_guarded.defjvp, symbolic_zeros=True)
def _guarded_jvp(primals: Sequence[Program], tangents: Sequence[PyTree]) -> tuple[Program, PyTree]:
    sure = _is_sure(held_still(primals[0])())
    slopes = jax.tree.map(lambda x: jnp.where(sure, x, 0) if is_perturbed(x) else x, tangents[0])
    return _guarded(primals[0]), slopes


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _either(_: bool, quick: Program, careful: Program) -> tuple[Any, Evidence]:
    found = quick()
    return lax.cond(_is_sure(found), lambda: found, lambda: careful())


@functools.partial(_either.defjvp, symbolic_zeros=True)
def _either_jvp(is_long: bool, primals: Sequence[Program], tangents: Sequence[PyTree]) -> Any:
    def carefully() -> Any:
        return perturbed_jvp(lambda careful: careful(), primals[1:], tangents[1:])

    if not is_long:
        return carefully()
    # Only the branch that is taken may meet the tangents, as the other's slopes may be NaN.
    # The guard does the same for the tangents of a second derivative, and is free in a first.
    moving = jax.tree.map(is_perturbed, tangents[0])
    varied, held = eqx.partition(_guarded(primals[0]), moving)
    found, slopes = jax.linearize(lambda varied: eqx.combine(varied, held)(), varied)
    return lax.cond(
        _is_sure(found), lambda: (found, slopes(eqx.filter(tangents[0], moving))), carefully
    )


def either(quick: Pass, careful: Pass, is_long: bool) -> tuple[Any, Evidence]:
    """What `quick` finds if its log-likelihood is finite, and else what `careful` does.

    Derivatives take seconds to compile, so they try `quick` only in a pass that `is_long`.
    """
    return _either(is_long, Program.of(quick), Program.of(careful))
