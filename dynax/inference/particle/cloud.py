"""A weighted sample of states, and what follows from it."""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from dynax.core.angles import Angles, angle_mask, wrap
from dynax.core.precision import Precision
from dynax.core.results import Moments
from dynax.inference.particle.quantiles import weighted_quantiles
from dynax.numerics.algebra import dot, indices


class Parents(NamedTuple):
    """The last step's particles, for a filter that moves them once it has seen `y`."""

    values: PyTree
    log_weights: Float[Array, " N"]
    pending: Bool[Array, ""]
    """Whether this step's first update is yet to come."""


def flatten(values: PyTree, dtype: Any) -> Float[Array, "N n"]:
    """Each particle as one vector: the entries of its leaves, in JAX's order."""
    leaves = [leaf.reshape(len(leaf), -1).astype(dtype) for leaf in jax.tree.leaves(values)]
    return jnp.concatenate(leaves, axis=1)


def select(values: PyTree, chosen: Int[Array, "..."]) -> PyTree:
    """The particles at these positions."""
    return jax.tree.map(lambda leaf: leaf.at[chosen].get(mode="promise_in_bounds"), values)


def unwound(points: Float[Array, "N n"], weights: Array, angles: Angles) -> Float[Array, "N n"]:
    """The points, with their angles taken within half a turn of the mean direction."""
    if not angles:
        return points
    direction = jnp.arctan2(dot(weights, jnp.sin(points)), dot(weights, jnp.cos(points)))
    centre = jnp.where(angle_mask(angles, points.shape[1]), lax.stop_gradient(direction), 0)[None]
    return centre + wrap(points - centre, angles)


def weighted_moments(points: Float[Array, "N n"], weights: Float[Array, " N"]) -> Moments:
    """The mean and covariance. Points of no weight may hold anything."""
    alive = weights[:, None] != 0
    mean = jnp.sum(jnp.where(alive, points, 0) * weights[:, None], axis=0)
    departures = jnp.where(alive, points - mean[None], 0)
    # A second pass takes out the rounding of the first, which counts far from the origin.
    shift = jnp.sum(departures * weights[:, None], axis=0)
    departures -= shift[None]
    cov = jnp.matmul(departures.T, departures * weights[:, None], precision="highest")
    return Moments(mean + shift, cov)


class Particles(eqx.Module):
    """The state of a particle filter. Every leaf of `values` leads with the N particles."""

    values: PyTree
    log_weights: Float[Array, " N"]
    """Their exponentials sum to 1."""
    ancestors: Int[Array, " N"]
    """Each particle's position at the step before."""
    ess: Float[Array, ""]
    """The effective sample size, from 1 to N."""
    step: Int[Array, ""]
    angles: Angles = eqx.field(static=True, default=())
    parents: Parents | None = None

    @classmethod
    def even(cls, values: PyTree, step: Int[Array, ""], dtype: Any, angles: Angles) -> Particles:
        """Equally weighted particles."""
        count = len(jax.tree.leaves(values)[0])
        log_weights, ess = jnp.full(count, -math.log(count), dtype), jnp.asarray(count, dtype)
        return cls(values, log_weights, indices(count), ess, step, angles)

    def replace(self, **fields: Any) -> Particles:
        """The state with some fields changed."""
        return dataclasses.replace(self, **fields)

    @property
    def weights(self) -> Float[Array, " N"]:
        """The weights, which sum to 1."""
        return self.log_weights.__array_namespace__().exp(self.log_weights)

    @property
    def mean(self) -> Float[Array, " n"]:
        """The mean of the flattened state."""
        return _moments(self).mean

    @property
    def cov(self) -> Float[Array, "n n"]:
        """The covariance of the flattened state."""
        return _moments(self).cov

    def quantiles(self, levels: tuple[float, ...]) -> Float[Array, "levels n"]:
        """The quantiles of the flattened state. For traced code."""
        return weighted_quantiles(self.points(), self.weights, levels, _traced_moments(self))

    def points(self) -> Float[Array, "N n"]:
        """The flattened particles, of which plain moments make sense."""
        flat = flatten(self.values, self.log_weights.dtype)
        return unwound(flat, self.weights, self.angles)


def _traced_moments(cloud: Particles) -> Moments:
    return weighted_moments(cloud.points(), cloud.weights)


def _moments(cloud: Particles) -> Moments:
    return Precision.of(cloud.log_weights).run(_traced_moments, cloud)
