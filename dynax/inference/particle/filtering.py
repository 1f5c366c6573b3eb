"""A particle filter's options, and the steps that they make."""

from typing import Any, ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from dynax.core.data import Data
from dynax.core.distributions.entries import circular_entries
from dynax.core.errors import InputError
from dynax.core.precision import cast
from dynax.core.results import Moments
from dynax.inference.checked import CheckedMethod, setting_at
from dynax.inference.looping import Setting
from dynax.inference.particle import proposals, steps
from dynax.inference.particle.cloud import (
    Parents,
    Particles,
    flatten,
    unwound,
    weighted_moments,
)
from dynax.inference.particle.drawing import is_continuous, sample
from dynax.inference.particle.proposals import Guide
from dynax.inference.randomised import Randomised
from dynax.inference.stepper import check_inputs_are_read
from dynax.models.base import StateSpaceModel
from dynax.models.conditionals import declared_angles, moments
from dynax.numerics.algebra import as_matrix
from dynax.numerics.derivatives import pin
from dynax.numerics.noise import Noise

Update = tuple[Particles, Float[Array, ""]]


class ParticleSteps(CheckedMethod, Randomised):
    """`init`, `predict`, `update` and `observe` for `ParticleFilter`.

    A prediction is always the bootstrap filter's. A filter that looks at `y` before it moves
    keeps the `parents` as well, and its update starts again from them.
    """

    particles: int = eqx.field(static=True)
    proposal: Guide | Literal["optimal"] | None
    auxiliary: Guide | bool
    resampling: str = eqx.field(static=True)
    threshold: float = eqx.field(static=True)
    key: PRNGKeyArray | None

    resamples: ClassVar[bool] = True
    """Tells a fit to take fresh draws at each step."""

    @property
    def _looks_ahead(self) -> bool:
        return self.proposal is not None or self.auxiliary is not False

    def _noise(self, step: Array | int) -> Noise:
        return Noise.of(self.key_for(0), step)

    def _start(self, model: StateSpaceModel, dtype: Any, continuous: bool) -> Particles:
        return steps.start(model, self.particles, self._noise(0), dtype, continuous)

    def _with_parents(self, cloud: Particles, parents: Particles, pending: bool) -> Particles:
        if not self._looks_ahead:
            return cloud
        return cloud.replace(
            parents=Parents(parents.values, parents.log_weights, jnp.bool_(pending))
        )

    def _init(self, model: StateSpaceModel, like: Array) -> Particles:
        model = setting_at(model, jnp.int32(0), None, like.dtype).model
        cloud = self._start(model, like.dtype, continuous=False)
        return self._with_parents(cloud, cloud, True)

    def first_state(self, model: StateSpaceModel, data: Data) -> Particles:
        """The particles with which a pass over `data` begins."""
        dtype, u = data.y.dtype, jax.tree.map(lambda rows: rows[0], data.inputs)
        check_inputs_are_read(model, u, dtype)
        model, u = setting_at(model, jnp.int32(0), u, dtype)
        one = jax.eval_shape(lambda: cast(model.initial().sample(jax.random.key(0)), dtype))
        cloud = self._start(model, dtype, is_continuous(model, one, u))
        return self._with_parents(cloud, cloud, True)

    def _predicted(self, then: Setting, cloud: Particles) -> Particles:
        noise = self._noise(cloud.step + 1)
        chosen = steps.resampled(cloud, self.resampling, self.threshold, noise)
        moved = steps.moved(then.model, chosen, then.u, noise).replace(step=cloud.step + 1)
        return self._with_parents(moved, cloud, True)

    def _predict(self, model: StateSpaceModel, state: Particles, u: PyTree | None) -> Particles:
        setting = setting_at(model, state.step + 1, u, state.log_weights.dtype)
        return self._predicted(setting, state)

    def _from_parents(self, now: Setting, cloud: Particles, y: Array) -> Update:
        """The update of a filter that looks ahead, in which the prediction has no part."""
        (model, u), noise = now, self._noise(cloud.step)
        values, log_weights, _ = cloud.parents  # pyright: ignore[reportGeneralTypeIssues]
        fresh = Particles.even(values, cloud.step, y.dtype, cloud.angles)
        ess = lax.stop_gradient(1 / jnp.sum(jnp.exp(2 * log_weights)))
        parents, optimal = (
            fresh.replace(log_weights=log_weights, ess=ess),
            self.proposal == "optimal",
        )

        def first() -> Update:
            if optimal:
                return proposals.optimally_moved(
                    model, lambda _: model.initial(), fresh, y, u, noise
                )
            return steps.weighed(model, parents, y, u)

        def later() -> Update:
            chances = None
            if self.auxiliary is not False:
                chances = proposals.log_chances(self.auxiliary, model, parents, y, u)
            chosen = steps.resampled(parents, self.resampling, self.threshold, noise, chances)
            if optimal:
                given = lambda x: model.transition(x, u), chosen, y, u, noise
                return proposals.optimally_moved(model, *given)
            if self.proposal is None:
                return steps.weighed(model, steps.moved(model, chosen, u, noise), y, u)
            return proposals.guided(self.proposal, model, chosen, y, u, noise)  # pyright: ignore

        updated, log_density = lax.cond(cloud.step == 0, first, later)
        return self._with_parents(updated, parents, False), log_density

    def _updated(self, now: Setting, cloud: Particles, y: Array) -> Update:
        """The first update of a step."""
        if self._looks_ahead:
            cloud, log_density = self._from_parents(now, cloud, y)
        else:
            cloud, log_density = steps.weighed(now.model, cloud, y, now.u)
        # A gap has density 1, without the rounding of a sum of weights.
        certain = jnp.isnan(y).all() & jnp.isfinite(log_density)
        return cloud, pin(jnp.where(certain, 0, log_density), log_density)

    def _update(
        self, model: StateSpaceModel, state: Particles, y: Array, u: PyTree | None
    ) -> Update:
        y = y.astype(state.log_weights.dtype)
        now = setting_at(model, state.step, u, y.dtype)
        if state.parents is None:
            return self._updated(now, state, y)
        return lax.cond(
            state.parents.pending,
            lambda: self._updated(now, state, y),
            lambda: steps.weighed(now.model, state, y, now.u),
        )

    def _sensed(self, now: Setting, cloud: Particles) -> tuple[Moments, Float[Array, "N m"]]:
        """The moments of the observation, and a draw of it from each particle."""
        (model, u), weights = now, cloud.weights
        one = model.emission(jax.tree.map(lambda x: x[0], cloud.values), u)
        directions = np.flatnonzero(circular_entries(one)).tolist()
        dtype, angles = weights.dtype, tuple(sorted({*declared_angles(model)[1], *directions}))
        noise = self._noise(cloud.step).stream(steps.SENSING)
        drawn = flatten(sample(lambda x: model.emission(x, u), cloud.values, noise, dtype), dtype)
        drawn = unwound(drawn, weights, angles)
        rough = weighted_moments(drawn, weights)
        try:
            each = jax.vmap(lambda x: moments(model.emission(x, u), "emission", dtype))
            means, noises = each(cloud.values)
        except InputError:  # The emission has no moments of its own.
            return rough, drawn
        between = weighted_moments(unwound(means, weights, angles), weights)
        within = jnp.tensordot(weights, noises, 1, precision="highest")
        exact = Moments(between.mean, between.cov + as_matrix(within))
        return jax.tree.map(lambda a, b: jnp.where(jnp.isnan(a), b, a), exact, rough), drawn

    def _observe(self, model: StateSpaceModel, state: Particles, u: PyTree | None) -> Moments:
        return self._sensed(setting_at(model, state.step, u, state.log_weights.dtype), state)[0]
