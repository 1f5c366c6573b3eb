"""Quantiles of a finite mixture, from its components' distribution functions.

The search halves the floating-point numbers themselves, in the order of their bits. It
needs no bracket and no tolerance, and where the distribution function has a step it ends
on that very number, so counts come out whole.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from dynax.core.distributions.entries import circular_entries, entry_cdf
from dynax.core.distributions.stacks import draw_like
from dynax.numerics.derivatives import with_derivatives_of

Entries = Float[Array, " m"]


def _cdf(weights: Float[Array, " c"], components: Any, x: Entries) -> Entries:
    def of_component(component: Any) -> Entries:
        found = jnp.ravel(entry_cdf(component, x.reshape(draw_like(component).shape)))
        # The `cdf` of a direction starts again with each turn.
        return jnp.where(circular_entries(component) & (abs(x) >= math.pi), x > 0, found)

    terms = jax.vmap(of_component)(components)
    return jnp.sum(weights[:, None] * terms, axis=0).astype(x.dtype)


def _search(weights: Float[Array, " c"], components: Any, levels: Entries) -> Entries:
    """The smallest number at which each entry's distribution function reaches its level."""
    floats = jnp.finfo(levels.dtype)
    whole = jnp.dtype(f"int{floats.bits}")

    def number(rank: Int[Array, " m"]) -> Entries:
        size = lax.bitcast_convert_type(jnp.abs(rank), levels.dtype)
        return jnp.where(size < floats.tiny, 0, jnp.where(rank < 0, -size, size))

    def halve(_: Any, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        below, above = ends
        middle = (below >> 1) + (above >> 1) + (below & above & 1)
        found = _cdf(weights, components, number(middle))
        # Many a `cdf` is NaN outside its support.
        reached = jnp.where(jnp.isnan(found), middle > 0, found >= levels)
        return jnp.where(reached, below, middle), jnp.where(reached, middle, above)

    infinity = lax.bitcast_convert_type(jnp.full_like(levels, jnp.inf), whole)
    x = number(lax.fori_loop(0, floats.bits, halve, (-infinity, infinity))[1])
    return jnp.where(jnp.isnan(_cdf(weights, components, x)), jnp.nan, x)


def _newton_step(weights: Float[Array, " c"], components: Any, levels: Entries) -> Entries:
    """The same number, with the derivatives of a root. At a step they are 0."""
    held = lax.stop_gradient((weights, components))
    x = _search(*held, lax.stop_gradient(levels))
    density = jax.jvp(lambda x: _cdf(*held, x), (x,), (jnp.ones_like(x),))[1]
    miss = _cdf(weights, components, x) - levels
    return x - jnp.where(density > 0, miss / jnp.where(density > 0, density, 1), 0)


_quantile = with_derivatives_of(_newton_step, _search)


def mixture_quantiles(
    weights: Float[Array, "*steps c"], components: Any, levels: Entries
) -> Float[Array, "*steps m"]:
    """Each entry's quantile. The components' parameters lead with the axes of `weights`."""
    steps = weights.shape[:-1]
    flat = jax.tree.map(
        lambda x: x.reshape(math.prod(steps), *x.shape[len(steps) :]), (weights, components)
    )
    return jax.vmap(_quantile, (0, 0, None))(*flat, levels).reshape(*steps, len(levels))
