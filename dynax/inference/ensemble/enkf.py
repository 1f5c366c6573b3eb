"""The ensemble Kalman filter (Evensen 1994), as a method."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from dynax.core.angles import wrap
from dynax.core.arrays import is_traced
from dynax.core.checks import check_count, check_key, covariance_slack
from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.precision import cast
from dynax.core.results import Moments, Variances
from dynax.inference.checked import CheckedMethod, setting_at
from dynax.inference.ensemble.adjustment import Readings, Told, adjust
from dynax.inference.ensemble.ensemble import Ensemble, covariance, split
from dynax.inference.ensemble.localisation import Localisation
from dynax.inference.ensemble.smoothing import carried_back
from dynax.inference.evidence import Evidence
from dynax.inference.looping import Setting, run_steps
from dynax.inference.randomised import Randomised, with_key
from dynax.inference.residuals import Residuals
from dynax.models.base import StateSpaceModel
from dynax.models.conditionals import Conditional, check_next_state, check_sensors, declared_angles
from dynax.numerics.algebra import as_matrix, diagonal, indices
from dynax.numerics.roots import checked_covariance


class EnKF(CheckedMethod, Randomised):
    """The ensemble Kalman filter, which holds the state as a sample of `members` vectors.

    The model's transition need only be sampled; its emission needs moments. Before each
    update, `inflation` multiplies the members' departures from their mean. With fewer members
    than states, give a `Localisation`; results then hold variances, not covariances.
    """

    continuous_only = True

    members: int = eqx.field(static=True)
    inflation: Any
    localisation: Localisation | None
    key: PRNGKeyArray | None

    def __init__(
        self,
        members: int,
        *,
        inflation: Any = 1.0,
        localisation: Localisation | None = None,
        key: PRNGKeyArray | None = None,
    ) -> None:
        if check_count(members, "members") < 2:
            raise InputError("members must be at least 2: one has no spread.")
        if not is_traced(inflation) and (jnp.ndim(inflation) or not 1 <= inflation < jnp.inf):
            raise InputError(f"inflation must be a factor of at least 1, not {inflation!r}.")
        if not isinstance(localisation, Localisation | None):
            raise InputError(f"localisation must be a dx.Localisation, not {localisation!r}.")
        self.members, self.localisation = int(members), localisation
        self.inflation = inflation if is_traced(inflation) else float(inflation)
        self.key = None if key is None else check_key(key)

    def _keys(self, step: Array) -> PRNGKeyArray:
        return jax.random.split(self.key_for(step), self.members)

    def _init(self, model: StateSpaceModel, like: Array) -> Ensemble:
        step = jnp.int32(0)
        model = setting_at(model, step, None, like.dtype).model
        draws = jax.vmap(lambda key: jnp.ravel(model.initial().sample(key)))(self._keys(step))
        return Ensemble(*split(draws.astype(like.dtype), declared_angles(model)[0]), step)

    def _predict(self, model: StateSpaceModel, state: Ensemble, u: PyTree | None) -> Ensemble:
        step, dtype = state.step + 1, state.mean.dtype
        model, u = setting_at(model, step, u, dtype)
        transition = Conditional(model, "transition", u)
        move = jax.vmap(lambda x, key: jnp.ravel(transition.distribution(x).sample(key)))
        draws = move(state.members, self._keys(step)).astype(dtype)
        check_next_state(draws[0], state.mean)
        return Ensemble(*split(draws, transition.angles), step)

    def _inflated(self, state: Ensemble, y: Array) -> Ensemble:
        """Inflation answers for the update's sampling error, so a gap goes without."""
        factor = jnp.where(jnp.all(jnp.isnan(y)), 1, self.inflation).astype(state.mean.dtype)
        return Ensemble(state.mean, factor * state.departures, state.step)

    def _predictions(
        self, model: StateSpaceModel, state: Ensemble, u: PyTree | None
    ) -> tuple[Float[Array, " m"], Float[Array, "N m"], Array]:
        """The mean and departures of the members' observations, and the average noise."""
        model, u = setting_at(model, state.step, u, state.mean.dtype)
        emission = Conditional(model, "emission", u)
        means, noises = jax.vmap(emission)(state.members)
        noise = noises.mean(axis=0)
        valid = checked_covariance(lax.stop_gradient(noise), covariance_slack(jnp.float32))
        return *split(means, emission.angles), jnp.where(jnp.isnan(valid), jnp.nan, noise)

    def _adjusted(
        self, model: StateSpaceModel, state: Ensemble, y: Array, u: PyTree | None
    ) -> tuple[Ensemble, Told]:
        state, angles, near = self._inflated(state, y), declared_angles(model), None
        expected, departures, noise = self._predictions(model, state, u)
        check_sensors(model, expected, y)
        if self.localisation is not None:
            self.localisation.check_sizes(len(state.mean), len(y))
            near = cast(self.localisation.of_sensors, y.dtype)
        present = ~jnp.isnan(y)
        residual = wrap(jnp.where(present, y - expected, 0), angles[1])
        moved, told = adjust(
            state.departures, Readings.of(departures, residual, noise, present), near
        )
        shift, departures = split(moved, ())
        return Ensemble(wrap(state.mean + shift, angles[0]), departures, state.step), told

    def _update(
        self, model: StateSpaceModel, state: Ensemble, y: Array, u: PyTree | None
    ) -> tuple[Ensemble, Float[Array, ""]]:
        state, told = self._adjusted(model, state, y.astype(state.mean.dtype), u)
        sound = jnp.all(lax.is_finite(state.mean))
        return state, jnp.where(sound, told.log_density.sum(), jnp.nan)

    def _observe(self, model: StateSpaceModel, state: Ensemble, u: PyTree | None) -> Moments:
        expected, departures, noise = self._predictions(model, state, u)
        cov = covariance(departures)
        if isinstance(cov, Variances):
            return Moments(
                expected, Variances(cov.values + (diagonal(noise) if noise.ndim == 2 else noise))
            )
        return Moments(expected, cov + as_matrix(noise))

    def innovations(
        self, model: StateSpaceModel, data: Data, covariances: bool
    ) -> tuple[Residuals, Evidence]:
        """Each step's innovation, standardised as the update's own sensors saw it."""

        def record(model: StateSpaceModel, state: Ensemble, y: Array, u: PyTree) -> Residuals:
            found = self.innovation(model, self._inflated(state, y), y, u)
            standardised = self._adjusted(model, state, y, u)[1].standardised
            standardised = jnp.where(jnp.isnan(y), jnp.nan, standardised)
            return Residuals(found.mean, found.cov if covariances else None, standardised)

        return self._scan(model, data, record)[1:]

    def _paths(
        self, model: StateSpaceModel, data: Data, first: Ensemble
    ) -> tuple[Float[Array, "T N n"], Evidence]:
        """The smoothed members."""
        angles, dtype = declared_angles(model)[0], data.y.dtype
        near = self.localisation and cast(self.localisation.of_states, dtype)

        def advance(state: Ensemble, y: Array, now: Setting, then: Setting) -> tuple:
            filtered, log_density = self._update(now.model, state, y, now.u)
            kept = self._inflated(state, y), filtered
            return self._predict(then.model, filtered, then.u), log_density, kept

        def back(later: tuple[Array, Array], given: tuple) -> tuple[tuple[Array, Array], Array]:
            (departures, correction), (t, (forecast, filtered)) = later, given
            moves = carried_back(filtered.departures, departures, correction, near)
            smoothed = filtered.members + jnp.where(t + 1 < data.end, moves, 0)
            return (forecast.departures, wrap(smoothed - forecast.members, angles)), smoothed

        last, kept, evidence = run_steps(advance, model, data, first)
        end = last.departures, jnp.zeros_like(last.departures)
        return lax.scan(back, end, (indices(len(data.y)), kept), reverse=True)[1], evidence

    def smooth_from(
        self, model: StateSpaceModel, data: Data, state: Ensemble
    ) -> tuple[Moments, Evidence]:
        """Each state given all the observations. Every step's members are held meanwhile."""
        paths, evidence = self._paths(model, data, state)
        means, departures = jax.vmap(lambda x: split(x, declared_angles(model)[0]))(paths)
        return Moments(means, jax.vmap(covariance)(departures)), evidence

    def sample_posterior(
        self, model: StateSpaceModel, data: Data, key: PRNGKeyArray, count: int
    ) -> tuple[Float[Array, "count T n"], Evidence]:
        """The smoothed paths of the first `count` members, drawn from `key`."""
        if count > self.members:
            raise InputError(f"num_samples is {count}, but there are only {self.members} members.")
        keyed = with_key(self, key)
        paths, evidence = keyed._paths(model, data, keyed.first_state(model, data))
        return wrap(jnp.swapaxes(paths[:, :count], 0, 1), declared_angles(model)[0]), evidence
