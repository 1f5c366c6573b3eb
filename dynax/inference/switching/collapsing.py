"""Filters that keep a switching model's posterior small by merging Gaussians.

Exactly, each step multiplies the number of components by K. These filters differ only in
which Gaussian each regime starts its next step from (Bar-Shalom, Li and Kirubarajan 2001):

    GPB(1)   the collapse of all regimes                              K steps
    IMM      the collapse of all, weighted by how they lead into it   K steps
    GPB(2)   each regime's in turn (Kim 1994)                         K^2 steps
"""

import abc
from typing import Any, Literal, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from dynax.core.angles import Angles
from dynax.core.checks import check_count
from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.results import Forecast, Moments
from dynax.inference.advice import mismatch
from dynax.inference.checked import CheckedMethod, setting_at
from dynax.inference.discrete.mixtures import RegimeForecast
from dynax.inference.evidence import Evidence
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.nonlinear.linearising import Linearising
from dynax.inference.gaussian.nonlinear.steps import triangular
from dynax.inference.looping import Setting, run_steps
from dynax.inference.switching import mixtures
from dynax.inference.switching.mixtures import collapse, conditionals, each, normalised
from dynax.inference.switching.results import SwitchingMoments, SwitchingPosterior
from dynax.inference.switching.smoothing.backward import run_backward
from dynax.inference.switching.smoothing.kim import Kim
from dynax.inference.switching.smoothing.two_filter import PlainTwoFilter, TwoFilter
from dynax.inference.switching.state import PerRegime, SwitchingState
from dynax.inference.switching.steps import RegimeSteps, Step, first_beliefs
from dynax.models.base import StateSpaceModel
from dynax.models.conditionals import declared_angles
from dynax.models.switching.base import SwitchingModel
from dynax.numerics.algebra import indices
from dynax.numerics.derivatives import pin
from dynax.numerics.semirings import safe_log

Smoother = Literal["two-filter", "kim"]


class Collapsing(CheckedMethod):
    """A filter that holds P Gaussians for each of the K regimes."""

    regime_filter: eqx.AbstractVar[Linearising | None]
    smoother: eqx.AbstractVar[Smoother]

    def __check_init__(self) -> None:
        if self.smoother not in get_args(Smoother):
            raise InputError(
                f"smoother must be one of {get_args(Smoother)}, not {self.smoother!r}."
            )
        if not isinstance(self.regime_filter, Linearising | None):
            raise InputError(
                "The filter within each regime must be dx.EKF() or dx.UKF(), or be left out for "
                f"linear regimes, but is {self.regime_filter!r}."
            )

    @property
    def _keeps_pairs(self) -> bool:
        """Whether a regime has one Gaussian for each regime before it, or one in all."""
        return False

    @abc.abstractmethod
    def _moved(
        self, steps: RegimeSteps, log_joint: Float[Array, "K K"], last: PerRegime
    ) -> tuple[Float[Array, "K P"], Belief]:
        """The predicted components. `log_joint` is that of this regime and the last."""

    def _setting(self, model: StateSpaceModel, step: Array, u: PyTree, dtype: Any) -> Setting:
        setting = setting_at(model, step, u, dtype)
        if not isinstance(setting.model, SwitchingModel):
            needs = "a dx.SwitchingLinearGaussian or a dx.Switching"
            raise mismatch(type(self).__name__, needs, setting.model)
        return setting

    def sample_posterior(self, model: StateSpaceModel, data: Data, key: Any, count: int) -> Any:
        """Refused: collapsing keeps no joint distribution over the steps."""
        raise InputError(
            f"{type(self).__name__} draws no paths. Use dx.RBPF(particles), or for nonlinear "
            "regimes dx.ParticleFilter(particles)."
        )

    def _steps(
        self, name: str, model: StateSpaceModel, state: SwitchingState, u: PyTree | None
    ) -> RegimeSteps:
        dtype, step = state.means.dtype, state.step + (name == "transition")
        return RegimeSteps(self.regime_filter, self._setting(model, step, u, dtype), name, dtype)

    def _init(self, model: StateSpaceModel, like: Array) -> SwitchingState:
        now: Any = self._setting(model, jnp.int32(0), None, like.dtype).model
        copies = now.num_regimes if self._keeps_pairs else 1
        first = now.first_probs(like.dtype) / copies, first_beliefs(now, like.dtype)
        probs, beliefs = jax.tree.map(lambda x: jnp.stack([x] * copies, axis=1), first)
        angles = declared_angles(now)[0]
        return SwitchingState.of(safe_log(probs), beliefs, jnp.int32(0), angles)

    def _predict(
        self, model: StateSpaceModel, state: SwitchingState, u: PyTree | None
    ) -> SwitchingState:
        steps, last = self._steps("transition", model, state, u), state.per_regime()
        log_joint = steps.log_moves() + last.log_probs[None]
        log_weights, beliefs = self._moved(steps, log_joint, last)
        return SwitchingState.of(log_weights, beliefs, state.step + 1, state.angles)

    def _update(
        self, model: StateSpaceModel, state: SwitchingState, y: Array, u: PyTree | None
    ) -> tuple[SwitchingState, Float[Array, ""]]:
        y, prior = y.astype(state.means.dtype), state.log_weights
        beliefs, densities = self._steps("emission", model, state, u).map(
            lambda step, row: each(lambda one: step.update(one, y), row), state.beliefs
        )
        log_joint = jnp.where(prior == -jnp.inf, prior, prior + densities)
        log_weights, log_density = normalised(log_joint.ravel())
        sound = jnp.all(lax.is_finite(beliefs.mean)) & jnp.all(lax.is_finite(beliefs.spread.root))
        state = SwitchingState.of(
            log_weights.reshape(prior.shape), beliefs, state.step, state.angles
        )
        return state, jnp.where(sound, log_density, jnp.nan)

    def _observe(self, model: StateSpaceModel, state: SwitchingState, u: PyTree | None) -> Moments:
        return mixtures.mixed_moments(*self._sightings(model, state, u))

    def _sightings(
        self, model: StateSpaceModel, state: SwitchingState, u: PyTree | None
    ) -> tuple[Float[Array, " K*P"], Belief, Angles]:
        """The observation's mixture: its weights, its components and its angles."""
        steps = self._steps("emission", model, state, u)
        seen = steps.map(lambda step, row: each(step.observe, row), state.beliefs)
        angles = declared_angles(steps.setting.model)[1]
        return jnp.exp(state.log_weights).ravel(), mixtures.flattened(seen), angles

    def _run(
        self, model: StateSpaceModel, data: Data, first: SwitchingState, keep: Any
    ) -> tuple[Any, Evidence]:
        def advance(predicted: SwitchingState, y: Array, now: Setting, then: Setting) -> tuple:
            state, log_density = self._update(now.model, predicted, y, now.u)
            return self._predict(then.model, state, then.u), log_density, keep(state)

        return run_steps(advance, model, data, first)[1:]

    def filter(self, model: StateSpaceModel, data: Data) -> tuple[SwitchingPosterior, Evidence]:
        """Each regime and state given the observations up to its step."""
        found, evidence = self._run(
            model, data, self.first_state(model, data), SwitchingState.summary
        )
        return SwitchingPosterior.of(found, evidence), evidence

    def smooth_from(
        self, model: StateSpaceModel, data: Data, state: SwitchingState
    ) -> tuple[SwitchingPosterior, Evidence]:
        """Each regime and state given all the observations."""
        filtered, evidence = self._run(model, data, state, SwitchingState.per_regime)
        given, angles = (self.regime_filter, model, data, filtered), state.angles
        if self.smoother == "kim":
            found = run_backward(Kim(angles), *given)
        else:
            values = jax.tree.map(lax.stop_gradient, run_backward(TwoFilter(angles), *given))
            found = pin(values, run_backward(PlainTwoFilter(angles), *given))
        evidence = _failing_with(found, evidence)
        return SwitchingPosterior.of(found, evidence), evidence

    def _ahead(self, model: StateSpaceModel, state: SwitchingState, u: PyTree | None) -> Forecast:
        """One step of a forecast, as a mixture. Its `states` have `probs`."""
        weights, seen, angles = self._sightings(model, state, u)
        whole = mixtures.mixed_moments(weights, seen, angles)
        parts = mixtures.marginals(whole.mean, seen, angles)
        return RegimeForecast(whole.mean, whole.cov, state.summary(), weights, parts)  # pyright: ignore[reportArgumentType]


def _failing_with(smoothed: SwitchingMoments, evidence: Evidence) -> Evidence:
    """The filter's evidence, failing at the step where the pass back did if it did."""
    steps = indices(len(smoothed.cov))
    last = jnp.max(jnp.where(jnp.all(lax.is_finite(smoothed.cov), axis=(1, 2)), -1, steps))
    failed = (last >= 0) & lax.is_finite(evidence.log_likelihood)
    return Evidence(
        jnp.where(failed, jnp.nan, evidence.log_likelihood),
        jnp.where(failed, last, evidence.sound_steps),
    )


def _as_table(log_probs: Float[Array, " K"], beliefs: Belief) -> tuple[Array, Belief]:
    return jax.tree.map(lambda leaf: leaf[:, None], (log_probs, beliefs))


class IMM(Collapsing):
    """The interacting multiple model filter (Blom and Bar-Shalom 1988).

    Nonlinear regimes need a `regime_filter`: `EKF()` or `UKF()`.
    """

    regime_filter: Linearising | None = None
    smoother: Smoother = eqx.field(default="two-filter", static=True, kw_only=True)

    def _moved(
        self, steps: RegimeSteps, log_joint: Float[Array, "K K"], last: PerRegime
    ) -> tuple[Float[Array, "K P"], Belief]:
        def predict(step: Step, weights: Float[Array, " K"]) -> Belief:
            return step.predict(collapse(weights, last.beliefs, steps.angles))

        mixing, log_probs = conditionals(log_joint)
        return _as_table(log_probs, steps.map(predict, mixing))


class GPB(Collapsing):
    """The generalised pseudo-Bayesian filter of `order` 1 or 2. The second is Kim's filter.

    Nonlinear regimes need a `regime_filter`: `EKF()` or `UKF()`.
    """

    order: int = eqx.field(default=2, static=True)
    regime_filter: Linearising | None = None
    smoother: Smoother = eqx.field(default="two-filter", static=True, kw_only=True)

    def __check_init__(self) -> None:
        if check_count(self.order, "order") > 2:
            raise InputError(f"order must be 1 or 2, not {self.order}. For more, use dx.RBPF(n).")

    @property
    def _keeps_pairs(self) -> bool:
        return self.order == 2

    def _moved(
        self, steps: RegimeSteps, log_joint: Float[Array, "K K"], last: PerRegime
    ) -> tuple[Float[Array, "K P"], Belief]:
        if self._keeps_pairs:
            return log_joint, steps.map(lambda step: each(step.predict, last.beliefs))
        merged = triangular(collapse(jnp.exp(last.log_probs), last.beliefs, steps.angles))
        return _as_table(normalised(log_joint)[1], steps.map(lambda step: step.predict(merged)))
