"""The Rao-Blackwellised particle filter, as a method."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from dynax.core.arrays import AnyArray
from dynax.core.checks import check_count, check_key
from dynax.core.data import Data
from dynax.core.results import Forecast, Moments
from dynax.inference.advice import mismatch
from dynax.inference.checked import CheckedMethod, setting_at
from dynax.inference.evidence import NOISELESS, Evidence
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.filtering import Series
from dynax.inference.gaussian.kalman import check_sensor_count
from dynax.inference.gaussian.smoothing import sample_paths
from dynax.inference.looping import Advance, Setting
from dynax.inference.particle import passes
from dynax.inference.particle.smoothing import distinct_size
from dynax.inference.randomised import Randomised, with_key
from dynax.inference.switching.collapsing import IMM
from dynax.inference.switching.mixtures import conditionals, mixed_moments
from dynax.inference.switching.particles import hypotheses
from dynax.inference.switching.particles.backward import History, trace_back
from dynax.inference.switching.particles.hypotheses import Survivors, effective_size
from dynax.inference.switching.results import SwitchingMoments, SwitchingPosterior
from dynax.inference.switching.state import SwitchingState
from dynax.inference.switching.steps import first_beliefs
from dynax.inference.switching.whole_series import Equations, forecast_from, state_of
from dynax.models.base import StateSpaceModel
from dynax.models.equations import EMISSION, TRANSITION
from dynax.models.switching.base import RegimeState
from dynax.models.switching.linear import SwitchingLinearGaussian
from dynax.numerics.algebra import indices
from dynax.numerics.derivatives import held_still, without_derivatives
from dynax.numerics.noise import Noise


class RBPFPosterior(SwitchingPosterior):
    """A `SwitchingPosterior`, the exponential of whose `log_likelihood` is unbiased."""

    labelled_fields: ClassVar[tuple[str, ...]] = ("mean", "probs", "ess")

    ess: AnyArray
    """The effective number of particles behind each step's estimate."""


def _as_linear(model: StateSpaceModel, u: PyTree | None = None) -> SwitchingLinearGaussian:
    if not isinstance(model, SwitchingLinearGaussian):
        raise mismatch("RBPF", "a dx.SwitchingLinearGaussian", model)
    model.check_inputs_are_read(u)
    return model


def _by_regime(state: SwitchingState, slack: float) -> SwitchingState:
    """One Gaussian for each regime, which is all that the moments of predictions depend on."""
    shares, log_probs = conditionals(state.log_weights)
    moments = jax.vmap(lambda own, beliefs: mixed_moments(own, beliefs, ()))(shares, state.beliefs)
    return state_of(log_probs, moments, state.step, slack)


def _posterior(kept: tuple[SwitchingMoments, Array], found: Evidence) -> RBPFPosterior:
    own, ess = kept
    return RBPFPosterior(own.mean, own.cov, found.log_likelihood, own.probs, ess)


class RBPF(CheckedMethod, Randomised):
    """The Rao-Blackwellised particle filter, for a `SwitchingLinearGaussian`.

    Each of the `particles` is a history of regimes, with its own Kalman filter. Its draws
    come from `key`, unless the verb is given one.
    """

    particles: int = eqx.field(static=True)
    key: PRNGKeyArray | None

    resamples: ClassVar[bool] = True
    """Tells a fit to take fresh draws at each step."""

    def __init__(self, particles: int, *, key: PRNGKeyArray | None = None) -> None:
        self.particles = check_count(particles, "particles")
        self.key = None if key is None else check_key(key)

    def _init(self, model: StateSpaceModel, like: Array) -> SwitchingState:
        model = _as_linear(setting_at(model, jnp.int32(0), None, like.dtype).model)
        first = model.first_probs(like.dtype), first_beliefs(model, like.dtype)
        return hypotheses.start(*first, self.particles)

    def _survivors(self, state: SwitchingState) -> Survivors:
        return hypotheses.survivors(state, Noise.of(self.key_for(0), state.step + 1))

    def _predicted(self, then: Setting, alive: Survivors, step: Array) -> SwitchingState:
        model, dtype = _as_linear(*then), alive.log_weights.dtype
        moves = model.transition_probs(then.u, dtype), model.one_step(TRANSITION, then.u, dtype)
        return hypotheses.predicted(alive, *moves, step, model.slack(dtype))

    def _predict(
        self, model: StateSpaceModel, state: SwitchingState, u: PyTree | None
    ) -> SwitchingState:
        then = setting_at(model, state.step + 1, u, state.means.dtype)
        return self._predicted(then, self._survivors(state), state.step + 1)

    def _update(
        self, model: StateSpaceModel, state: SwitchingState, y: Array, u: PyTree | None
    ) -> tuple[SwitchingState, Float[Array, ""]]:
        dtype = state.means.dtype
        now = setting_at(model, state.step, u, dtype)
        model = _as_linear(*now)
        emissions = model.one_step(EMISSION, now.u, dtype)
        check_sensor_count(y, emissions.matrix)
        return hypotheses.updated(state, emissions, y.astype(dtype), model.slack(dtype))

    def _observe(self, model: StateSpaceModel, state: SwitchingState, u: PyTree | None) -> Moments:
        slack = _as_linear(model.at(0)).slack(state.means.dtype)
        return IMM()._observe(model, _by_regime(state, slack), u)

    def _advance(self, record: Callable[[SwitchingState, Survivors], Any]) -> Advance:
        def advance(predicted: SwitchingState, y: Array, now: Setting, then: Setting) -> tuple:
            state, log_density = self._update(now.model, predicted, y, now.u)
            alive = self._survivors(state)
            kept = effective_size(state), record(state, alive)
            return self._predicted(then, alive, state.step + 1), log_density, kept

        return advance

    def evidence(self, model: StateSpaceModel, data: Data) -> Evidence:
        """The log of an unbiased estimate of the likelihood, in memory for one step's particles."""
        first = self.first_state(model, data)
        return passes.evidence(self._advance(lambda *_: None), model, data, first)

    def filter(self, model: StateSpaceModel, data: Data) -> tuple[RBPFPosterior, Evidence]:
        """Each regime and state given the observations up to its step."""

        def record(state: SwitchingState, _: Survivors) -> tuple[SwitchingMoments, Array]:
            shares = jnp.sum(jnp.exp(lax.stop_gradient(state.log_weights)), axis=0)
            return state.summary(), 1 / jnp.sum(shares * shares)

        _, kept, found = passes.run(
            self._advance(record), model, data, self.first_state(model, data)
        )
        return _posterior(kept, found), found

    def predict_next(self, model: StateSpaceModel, data: Data) -> tuple[SwitchingState, Evidence]:
        """The hypotheses one step past the data, whose inputs reach that far."""
        first = self.first_state(model, data)
        state, _, found = passes.run(self._advance(lambda *_: None), model, data, first)
        return state, found

    def forecast(self, model: StateSpaceModel, data: Data, steps: int) -> tuple[Forecast, Evidence]:
        """The `steps` observations after the data. They add no Monte Carlo error of their own."""
        state, found = self.predict_next(model, data)
        merged = _by_regime(state, _as_linear(model).slack(data.y.dtype))
        return forecast_from(model, data, steps, merged, found)

    def _traced_back(
        self, model: Any, data: Data, first: SwitchingState, ends: Array, record: Callable[..., Any]
    ) -> tuple[Any, History, Evidence]:
        advance = self._advance(lambda _, alive: History.of(alive))
        _, history, found = passes.run(advance, model, data, first)
        model, data, history = held_still((model, data, history))
        return trace_back(model, data, history, self.key_for(1), ends, record), history, found

    def smooth_from(
        self, model: StateSpaceModel, data: Data, state: SwitchingState
    ) -> tuple[RBPFPosterior, Evidence]:
        """Each regime and state given all the observations, over as many paths as particles."""
        even = jnp.full(self.particles, 1 / self.particles, data.y.dtype)

        def record(
            places: Array, regimes: Array, beliefs: Belief
        ) -> tuple[SwitchingMoments, Array]:
            own = mixed_moments(even, beliefs, ())
            probs = jax.nn.one_hot(regimes, len(state.log_weights), dtype=even.dtype).mean(axis=0)
            ess = distinct_size(places, even, self.particles)
            return SwitchingMoments(own.mean, own.cov, probs), ess

        kept, _, found = self._traced_back(model, data, state, indices(self.particles), record)
        noiseless = jnp.isfinite(found.log_likelihood) & jnp.any(jnp.isnan(kept[0].mean))
        found = Evidence(
            jnp.where(noiseless, jnp.nan, found.log_likelihood),
            jnp.where(noiseless, NOISELESS, found.sound_steps),
        )
        return _posterior(without_derivatives(kept, found.log_likelihood), found), found

    def sample_posterior(
        self, model: StateSpaceModel, data: Data, key: PRNGKeyArray, count: int
    ) -> tuple[PyTree, Evidence]:
        """Paths of regimes through one filter's particles, and of the state given each."""
        keyed, model = with_key(self, key), _as_linear(model)
        ends = jax.random.randint(keyed.key_for(2), (count,), 0, self.particles, jnp.int32)
        first = keyed.first_state(model, data)
        (places, paths), history, found = keyed._traced_back(
            model, data, first, ends, lambda places, regimes, _: (places, regimes)
        )
        equations, slack = Equations.of(model, data), model.slack(data.y.dtype)

        def states(path: Int[Array, " T"], parent: Array, key: PRNGKeyArray) -> Float[Array, "T n"]:
            # In a resumed run, each particle has a start of its own.
            start = {"m0": first.means[path[0], parent], "P0": first.covs[path[0], parent]}
            system = dataclasses.replace(equations.along(path).system(slack), **start)
            return sample_paths(system, Series.of(data.y, system.d, data.length), key, 1)[0][0]

        given = paths.T, history.parents[0, places[0]], jax.random.split(keyed.key_for(3), count)
        x = lax.map(lambda own: states(*own), given)
        return RegimeState(
            paths.T, jnp.where(jnp.isfinite(found.log_likelihood), x, jnp.nan)
        ), found
