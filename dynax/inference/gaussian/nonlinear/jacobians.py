"""The Jacobian of a conditional's mean, for functions that JAX differentiates only in part."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dynax.inference.gaussian.belief import Belief
from dynax.models.conditionals import Conditional, MeanAndNoise
from dynax.numerics.algebra import diagonal, epsilon
from dynax.numerics.derivatives import pin
from dynax.numerics.programs import Program, operations


def _traced_mean(conditional: Conditional, centre: Array) -> Program:
    return Program.of(lambda x: conditional(x)[0], centre)


def _is_reverse_only(mean: Program) -> bool:
    """As a diffrax solve is. Such a function has no second derivative in any mode."""
    return any(each.primitive.name == "custom_vjp_call" for each in operations(mean.jaxpr))


def _differences(mean: Program, about: Belief) -> Float[Array, "m n"]:
    """Central differences, over steps that balance rounding against curvature."""
    centre, sd = lax.stop_gradient((about.mean, lax.sqrt(diagonal(about.finite))))
    size = jnp.abs(centre) + sd
    share = jnp.maximum(sd / jnp.where(size == 0, 1, size), epsilon(sd) ** 0.25)
    lengths = size * (epsilon(sd) * share**2) ** (1 / 3)
    points = about.mean[None] + jnp.concatenate([jnp.diag(lengths), -jnp.diag(lengths)])
    ahead, behind = jnp.split(jax.vmap(lambda x: mean(x))(points), 2)
    return (ahead - behind).T / jnp.where(lengths == 0, 1, 2 * lengths)[None]


def _held(mean: Program, centre: Array) -> Float[Array, "m n"]:
    mode: Any = jax.jacrev if _is_reverse_only(mean) else jax.jacfwd
    still = lax.stop_gradient(mean)
    return mode(lambda x: still(x))(lax.stop_gradient(centre))


def expansion(conditional: Conditional, about: Belief) -> tuple[Float[Array, "m n"], MeanAndNoise]:
    """The Jacobian at the belief's mean, which can itself be differentiated, and the moments."""
    mean = _traced_mean(conditional, about.mean)
    if _is_reverse_only(mean):
        return pin(_held(mean, about.mean), _differences(mean, about)), conditional(about.mean)

    def with_moments(x: Array) -> tuple[Array, MeanAndNoise]:
        found = conditional(x)
        return found[0], found

    return jax.jacfwd(with_moments, has_aux=True)(about.mean)


def jacobian_if_any(conditional: Conditional, about: Belief, held: bool) -> Float[Array, "m n"]:
    """The Jacobian, or 0 where there is none. If `held`, it is a constant to autodiff."""
    mean = _traced_mean(conditional, about.mean)
    try:
        found = _held(mean, about.mean) if held else expansion(conditional, about)[0]
    except NotImplementedError, ValueError:  # A call out to NumPy, say.
        return jnp.zeros((len(mean(about.mean)), len(about.mean)), about.mean.dtype)
    return jnp.where(lax.is_finite(found), found, 0)
