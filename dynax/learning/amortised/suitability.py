"""Saying why a model's states cannot be drawn in a way that gradients can follow."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from dynax.core.distributions.circular import VonMises
from dynax.core.distributions.gaussian import MultivariateNormal
from dynax.core.precision import Precision, cast
from dynax.inference.particle.cloud import flatten
from dynax.inference.particle.drawing import has_density
from dynax.learning.amortised.locating import refusal
from dynax.learning.amortised.moves import Move, as_move, is_gaussian
from dynax.models.base import StateSpaceModel
from dynax.models.conditionals import declared_angles
from dynax.numerics.jumps import may_jump

_DRAWS, _MOST_ESCAPING = 1024, 0.03
"""By chance, about 2 draws escape. Thirty do so less than once in a billion models."""

_ANGLES = "its state has angles, and the network's Gaussians do not wrap round"

_REACH = 5.0
"""How many standard deviations out a distribution must still have a density."""


def _is_circular(node: Any) -> bool:
    is_wrapped = isinstance(node, MultivariateNormal) and bool(node.angles)
    is_numpyros = type(getattr(node, "support", None)).__name__ == "_Circular"
    return isinstance(node, VonMises) or is_wrapped or is_numpyros


def _escaping_share(move: Move, noises: Float[Array, "draws k"]) -> Float[Array, ""]:
    """The largest share of the draws that a Metropolis step along an axis takes past them all.

    Such a step keeps the distribution, so next to none go, if `log_prob` is that of the draws.
    """
    density, signs = jax.vmap(lambda noise: move.take(noise)[1]), np.resize([1, -1], len(noises))
    before = density(noises)

    def along(axis: Array) -> Array:
        moved = noises + jnp.outer(signs.astype(axis.dtype), axis)
        beyond = (moved < noises.min(0, keepdims=True)) | (moved > noises.max(0, keepdims=True))
        return jnp.where(beyond.any(1), jnp.exp(jnp.minimum(density(moved) - before, 0)), 0).mean()

    return lax.map(along, jnp.eye(noises.shape[1], dtype=noises.dtype)).max()


def _faults(distribution: Any, dtype: Any) -> tuple[Bool[Array, " n"], Array, Array, Array]:
    """Which entries are whole or constant; and whether it is lost, has bounds, or leaks."""
    keys = jax.random.split(jax.random.key(0), _DRAWS)
    values = jax.vmap(lambda key: distribution.sample(key))(keys)
    move = as_move(distribution, dtype)
    draws = flatten(values, dtype)
    # Large floats are all whole.
    whole = (draws == jnp.round(draws)) & (jnp.abs(draws) < 0.5 / jnp.finfo(dtype).eps)
    whole = whole.all(axis=0) | (draws == draws[:1]).all(axis=0)
    far = _REACH * jnp.eye(len(move.root), dtype=dtype)
    ends = jax.vmap(move.take)(jnp.vstack([far, -far]))[1]
    # If the middle has no density either, a parameter is to blame, and the fit will name it.
    bounded = jnp.isneginf(ends).any() | jnp.isnan(ends).any() & jnp.isfinite(
        move.take(0 * far[0])[1]
    )
    assert move.noise_of is not None
    lost = jnp.isfinite(draws).all() & ~jnp.isfinite(move.root).all()
    return (
        whole,
        lost,
        bounded,
        _escaping_share(move, jax.vmap(move.noise_of)(values)) > _MOST_ESCAPING,
    )


def _check_continuous(name: str, distribution: Any) -> None:
    draw = jax.eval_shape(lambda key: distribution.sample(key), jax.random.key(0))
    if not all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(draw)):
        raise refusal(f"{name} draws discrete states, which cannot be reparameterised")
    if not has_density(lambda _: distribution, None):
        raise refusal(f"the bound needs a log_prob, which the distribution of {name} lacks")
    if any(map(_is_circular, jax.tree.leaves(distribution, _is_circular))):
        raise refusal(_ANGLES)


def _inspect(model: StateSpaceModel, u: PyTree | None, dtype: Any) -> dict[str, tuple]:
    """Refuse what shows in the model's code, and look for `_faults` in what is not Gaussian."""
    model, u = cast((model.at(0), u), dtype)
    if declared_angles(model)[0]:
        raise refusal(_ANGLES)
    _check_continuous("initial", first := model.initial())
    x = cast(first.sample(jax.random.key(0)), dtype)
    _check_continuous("transition", later := model.transition(x, u))
    for name in ("transition", "emission"):
        if may_jump(lambda x, name=name: eqx.filter(getattr(model, name)(x, u), eqx.is_array), x):
            raise refusal(
                f"its {name} compares or rounds the state, so it may jump where no gradient can "
                "see. If it is continuous, write it with jnp.maximum, jnp.abs or jax.nn.relu"
            )
    sources = {"initial": first, "transition": later}
    return {name: _faults(d, dtype) for name, d in sources.items() if not is_gaussian(d)}


def check_suitable(model: StateSpaceModel, u: PyTree | None, precision: Precision) -> None:
    """Refuse a model whose bound would be wrong, or have a biased gradient. `u` is any input."""
    faults = precision.run(_inspect, model, u, precision.dtype)
    for name, (whole, lost, bounded, leaks) in faults.items():
        if entries := np.flatnonzero(np.asarray(whole)).tolist():
            raise refusal(
                f"entries {entries} of the states from {name} are discrete or constant, and so "
                "cannot be reparameterised"
            )
        if lost:
            raise refusal(f"the distribution of {name} needs a finite mean and variance")
        if bounded:
            raise refusal(
                f"the distribution of {name} has bounds, but no NumPyro `support` to say where. "
                "Make the state its logarithm or logit"
            )
        if leaks:
            raise refusal(
                f"the log_prob of {name} gives a density to states that its sample never draws, "
                "so the bound would be too high. If it has bounds, make the state its logarithm "
                "or logit"
            )
