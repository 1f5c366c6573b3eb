"""The steps of the bootstrap filter: start, resample, move and weigh.

Resampling has no derivative. Each copy instead keeps the derivative of its ancestor's
log-weight, which makes gradients consistent for the score (Scibior and Wood 2021).
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from dynax.core.masking import masked_log_prob
from dynax.inference.particle.cloud import Particles, flatten, select
from dynax.inference.particle.damping import damped
from dynax.inference.particle.drawing import conformed, draw, gaussian_shape, is_continuous
from dynax.inference.particle.resampling import Indices, resample
from dynax.models.base import StateSpaceModel
from dynax.models.conditionals import declared_angles
from dynax.numerics.algebra import indices
from dynax.numerics.derivatives import batched_like, pin
from dynax.numerics.noise import Noise
from dynax.numerics.windows import row_shapes

LogWeights = Float[Array, " N"]

MOVING, RESAMPLING, SENSING = range(3)
"""The streams of a step's noise."""


def start(
    model: StateSpaceModel, count: int, noise: Noise, dtype: Any, continuous: bool = False
) -> Particles:
    """Draws of the first state. They may be pathwise if the model is `continuous`."""
    given = indices(count), noise.stream(MOVING), dtype, continuous
    values, scores = draw(lambda model, _: model.initial(), model, *given)
    cloud = Particles.even(values, jnp.int32(0), dtype, declared_angles(model)[0])
    return cloud.replace(log_weights=cloud.log_weights + scores)


def copied(
    cloud: Particles, ancestors: Indices, log_chances: LogWeights | None = None
) -> Particles:
    """Copies of the `ancestors`, chosen by their weights or else with these chances."""
    count, inherited = len(ancestors), select(cloud.log_weights, ancestors)
    even = jnp.full_like(inherited, -math.log(count))
    if log_chances is None:
        log_weights = pin(batched_like(even, (cloud.log_weights, ancestors)), inherited)
    else:
        log_weights = even + inherited - select(log_chances, ancestors)
    return cloud.replace(
        values=select(cloud.values, ancestors),
        log_weights=log_weights,
        ancestors=ancestors,
        ess=jnp.full_like(cloud.ess, count),
    )


def resampled(
    cloud: Particles,
    scheme: str,
    threshold: float,
    noise: Noise,
    log_chances: LogWeights | None = None,
) -> Particles:
    """The particles, resampled if their effective share of N is below `threshold`."""
    count = len(cloud.log_weights)

    def renewed() -> Particles:
        chances = lax.stop_gradient(cloud.log_weights if log_chances is None else log_chances)
        ancestors = resample(scheme, jnp.exp(chances), noise.stream(RESAMPLING))
        return copied(cloud, ancestors, log_chances)

    def kept() -> Particles:
        return cloud.replace(ancestors=indices(count))

    if threshold in (0, 1):
        return renewed() if threshold else kept()
    ess = cloud.ess if log_chances is None else 1 / jnp.sum(jnp.exp(2 * log_chances))
    return lax.cond(ess < threshold * count, renewed, kept)


def moved(model: StateSpaceModel, cloud: Particles, u: PyTree | None, noise: Noise) -> Particles:
    """The particles, each drawn anew from its transition. The caller counts the step."""

    def transition(x: PyTree) -> Any:
        return model.transition(x, u)

    one = row_shapes(cloud.values)
    continuous = is_continuous(model, one, u)
    given = cloud.values, noise.stream(MOVING), cloud.log_weights.dtype, continuous
    values, scores = draw(lambda model, x: model.transition(x, u), model, *given)
    values = conformed(values, cloud.values, "transition")
    if continuous and gaussian_shape(transition, one) is not None:
        values, scores = damped(transition, cloud, values, scores)
    return cloud.replace(values=values, log_weights=cloud.log_weights + scores)


def emission_term(
    model: StateSpaceModel, x: PyTree, y: Float[Array, " m"], u: PyTree | None
) -> Float[Array, ""]:
    """The log-density that one state gives the observed entries of `y`."""
    return masked_log_prob(model.emission(x, u), y, declared_angles(model)[1]).astype(y.dtype)


def emission_terms(
    model: StateSpaceModel, values: PyTree, y: Float[Array, " m"], u: PyTree | None
) -> LogWeights:
    """The `emission_term` of each particle."""
    density = jax.vmap(lambda x: emission_term(model, x, y, u))
    terms = density(values)
    if gaussian_shape(lambda x: model.emission(x, u), row_shapes(values)) is not None:
        return terms
    # An impossible particle's gradient would be zero times infinity, so another stands in.
    stand_ins = jnp.where(terms > -jnp.inf, indices(len(terms)), jnp.argmax(terms))
    return pin(terms, density(select(values, stand_ins)))


def reweighted(cloud: Particles, terms: LogWeights) -> tuple[Particles, Float[Array, ""]]:
    """The particles with `terms` added to their log-weights, and the log of the weights' sum."""
    broken = jnp.isnan(flatten(cloud.values, terms.dtype)).any(axis=1)
    terms = jnp.where(cloud.log_weights == -jnp.inf, 0, jnp.where(broken, jnp.nan, terms))
    log_weights = cloud.log_weights + terms
    largest = lax.stop_gradient(jnp.max(log_weights))
    largest = jnp.where(largest == -jnp.inf, 0, largest)
    weights = jnp.exp(log_weights - largest)
    total, squares = jnp.sum(weights), jnp.sum(weights * weights)
    ess = lax.stop_gradient(jnp.where(total == 0, 0, total * total / squares))
    log_total = jnp.log(total)
    updated = cloud.replace(log_weights=log_weights - largest - log_total, ess=ess)
    return updated, largest + log_total


def weighed(
    model: StateSpaceModel, cloud: Particles, y: Float[Array, " m"], u: PyTree | None
) -> tuple[Particles, Float[Array, ""]]:
    """The particles once `y` is seen, and the estimate of its log-density."""
    return reweighted(cloud, emission_terms(model, cloud.values, y, u))
