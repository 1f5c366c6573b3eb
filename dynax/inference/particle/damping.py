"""Keeping the derivatives of Gaussian draws from growing without bound.

A pathwise derivative is multiplied at each step by the slope of the transition. It grows
with time in a random walk, and exponentially under chaos. Holding the draws still avoids
that, but is noisy where the transition is narrow. Both ways are right, and so is any blend.
The ratio of the cloud's variance before a move to that after it is about what a filter
remembers of an error. Draws pass on its square, for a margin, and weights carry the rest.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dynax.core.masking import held_unless
from dynax.inference.particle.cloud import Particles, flatten
from dynax.inference.particle.drawing import Source, log_density
from dynax.numerics.derivatives import pin

_STIFFEST = 50.0
"""Weights carry less where a transition is this many times narrower than the cloud, and
nothing where it is singular."""


def _held_share(source: Source, cloud: Particles, drawn: Array) -> Float[Array, ""]:
    weights = jax.nn.softmax(cloud.log_weights)[:, None]

    def mean(points: Array) -> Array:
        return jnp.sum(jnp.where(weights > 0, weights * points, 0), axis=0)

    def variance(values: Array) -> Array:
        points = flatten(values, weights.dtype)
        return mean((points - mean(points)[None]) ** 2)

    def slope(x: Array, value: Array) -> Array:
        return jax.grad(log_density, 1)(lax.stop_gradient(source(x)), value)

    before, after = variance(cloud.values), variance(drawn)
    stiffness = jnp.sqrt(jnp.max(after * variance(jax.vmap(slope)(cloud.values, drawn))))
    share = jnp.minimum(1 - jnp.min(before / after) ** 2, (_STIFFEST / stiffness) ** 2)
    return jnp.where(share > 0, share, 0)


def damped(
    source: Source, cloud: Particles, drawn: Array, terms: Float[Array, " N"]
) -> tuple[Array, Float[Array, " N"]]:
    """Pathwise draws from `cloud` and their log-weight `terms`, with the blend's derivatives."""
    still = lax.stop_gradient(drawn)
    held = _held_share(source, lax.stop_gradient(cloud), still)
    density = jax.vmap(lambda x, value: log_density(held_unless(held > 0, source(x)), value))
    scores = jnp.where(held > 0, density(cloud.values, still), 0).astype(terms.dtype)
    return pin((drawn, terms), ((1 - held) * drawn, (1 - held) * terms + held * scores))
