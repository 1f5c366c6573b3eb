"""Moves that look at the observation, and guesses of which particles it will favour."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from dynax.core.angles import wrap
from dynax.core.distributions import MultivariateNormal
from dynax.core.errors import InputError
from dynax.core.masking import gaussian_log_density
from dynax.inference.particle import steps
from dynax.inference.particle.cloud import Particles
from dynax.inference.particle.damping import damped
from dynax.inference.particle.drawing import (
    Source,
    conformed,
    gaussian_shape,
    has_density,
    is_continuous,
    log_density,
    sample,
    spread,
)
from dynax.inference.particle.steps import LogWeights
from dynax.models.base import StateSpaceModel
from dynax.models.conditionals import Conditional, check_sensors, moments
from dynax.models.linear_gaussian import LinearGaussian
from dynax.numerics.algebra import as_matrix, dot, sandwich
from dynax.numerics.derivatives import pin
from dynax.numerics.noise import Noise
from dynax.numerics.roots import decorrelate
from dynax.numerics.windows import row_shapes

Guide = Callable[[StateSpaceModel, PyTree, Float[Array, " m"], PyTree | None], Any]
"""A user's function of the model, the last state, and this step's `y` and `u`."""

_UNGUESSED = 0.1
"""The share of resampling that ignores the guesses, so that a wrong one does bounded harm."""


class Local(NamedTuple):
    """One particle's next state and its observation, with the emission taken to be linear."""

    mean: Float[Array, " n"]
    Q: Array
    H: Float[Array, "m n"]
    R: Array
    residual: Float[Array, " m"]
    present: Array

    @classmethod
    def of(cls, model: StateSpaceModel, prior: Any, y: Array, u: PyTree | None) -> Local:
        """About the mean of `prior`, the distribution of the next state."""
        emission, (mean, Q) = (
            Conditional(model, "emission", u),
            moments(prior, "transition", y.dtype),
        )
        (expected, R), H = emission(mean), jax.jacfwd(lambda x: emission(x)[0])(mean)
        check_sensors(model, expected, y)
        present = ~jnp.isnan(y)
        return cls(
            mean, Q, H, R, wrap(jnp.where(present, y - expected, 0), emission.angles), present
        )

    def _log_density(self, mean: Array, cov: Array) -> Float[Array, ""]:
        return gaussian_log_density(MultivariateNormal(mean, cov), self.residual, self.present)

    def _innovation_cov(self) -> Float[Array, "m m"]:
        return sandwich(self.H, as_matrix(self.Q)) + as_matrix(self.R)

    def predictive(self) -> Float[Array, ""]:
        """The log-density of the observation given the last state."""
        return self._log_density(jnp.zeros_like(self.residual), self._innovation_cov())

    def likelihood(self, step: Float[Array, " n"]) -> Float[Array, ""]:
        """The log-density of the observation, if the state is `step` from its mean."""
        return self._log_density(dot(self.H, step), self.R)

    def step(self, normals: Float[Array, " n+m"]) -> Float[Array, " n"]:
        """A draw given the observation: a blind one, corrected by the gain times what it misses."""
        blind = spread(self.Q, normals[: len(self.mean)])
        missed = self.residual - dot(self.H, blind) - spread(self.R, normals[len(self.mean) :])
        separate, variances = decorrelate(self._innovation_cov(), self.present)
        scaled = dot(separate, missed) / jnp.where(self.present, variances, 1)
        pull = dot(dot(jnp.where(self.present, scaled, 0), separate), self.H)
        return blind + dot(as_matrix(self.Q), pull)


def optimally_moved(
    model: StateSpaceModel, prior: Source, cloud: Particles, y: Array, u: PyTree, noise: Noise
) -> tuple[Particles, Float[Array, ""]]:
    """Each particle drawn given `y`, and weighted for whatever the emission has of curvature."""
    one, count = row_shapes(cloud.values), len(cloud.log_weights)
    if gaussian_shape(prior, one) is None:
        raise InputError(
            "proposal='optimal' needs initial and transition to return a dx.Normal or a "
            "dx.MultivariateNormal. Leave it out, or pass a function."
        )
    continuous, exact = is_continuous(model, one, u), isinstance(model, LinearGaussian)

    def move(x: Array, normals: Array) -> tuple[Array, Array]:
        blind = prior(x)
        local = Local.of(model, blind, y, u)
        step = local.step(normals)
        term = local.predictive() - (0 if exact else local.likelihood(step))
        # Only a prior that wraps its own draws has a density for wrapped ones.
        return wrap(local.mean + step, getattr(blind, "angles", ())).reshape(x.shape), term

    normals = noise.stream(steps.MOVING).normal((count, one.size + len(y)), y.dtype)
    values, terms = jax.vmap(move)(cloud.values, normals)
    if not continuous:
        values = lax.stop_gradient(values)
        scores = jax.vmap(lambda x, value: log_density(prior(x), value))(cloud.values, values)
        terms = pin(terms, scores.astype(y.dtype))
    elif not exact:
        values, terms = damped(prior, cloud, values, terms)
    if not exact:
        terms += steps.emission_terms(model, values, y, u)
    return steps.reweighted(cloud.replace(values=values), terms)


def guided(
    proposal: Guide, model: StateSpaceModel, cloud: Particles, y: Array, u: PyTree, noise: Noise
) -> tuple[Particles, Float[Array, ""]]:
    """Each particle drawn from the user's proposal, or from its transition if `y` has a gap."""
    if not has_density(lambda x: model.transition(x, u), row_shapes(cloud.values)):
        raise InputError("A proposal= needs the transition's log_prob. Define it, or use none.")
    whole, filled = ~jnp.isnan(y).any(), jnp.where(jnp.isnan(y), 1, y)

    def source(x: PyTree) -> Any:
        return proposal(model, x, filled, u)

    def by_proposal() -> tuple[PyTree, LogWeights]:
        drawn = lax.stop_gradient(sample(source, cloud.values, noise.stream(steps.MOVING), y.dtype))
        values = conformed(drawn, cloud.values, "proposal")
        used = jax.vmap(lambda x, value: log_density(source(x), value))(cloud.values, drawn)
        true = jax.vmap(lambda x, value: log_density(model.transition(x, u), value))
        ratios = true(cloud.values, values) - lax.stop_gradient(used)
        return values, cloud.log_weights + ratios.astype(y.dtype)

    def by_transition() -> tuple[PyTree, LogWeights]:
        blind = steps.moved(model, cloud, u, noise)
        return blind.values, blind.log_weights

    values, log_weights = lax.cond(whole, by_proposal, by_transition)
    return steps.weighed(model, cloud.replace(values=values, log_weights=log_weights), y, u)


def log_chances(
    guess: Guide | bool, model: StateSpaceModel, cloud: Particles, y: Array, u: PyTree | None
) -> LogWeights:
    """Chances of being resampled that favour the particles likely to explain `y`."""

    def of_particle(x: PyTree) -> Array:
        if isinstance(guess, bool):
            return Local.of(model, model.transition(x, u), y, u).predictive()
        return jnp.where(jnp.isnan(y).any(), 0, jnp.sum(guess(model, x, y, u))).astype(y.dtype)

    tilted = jax.nn.log_softmax(cloud.log_weights + jax.vmap(of_particle)(cloud.values))
    mixed = jnp.logaddexp(tilted + jnp.log1p(-_UNGUESSED), cloud.log_weights + jnp.log(_UNGUESSED))
    return lax.stop_gradient(jnp.where(jnp.isnan(tilted).any(), cloud.log_weights, mixed))
