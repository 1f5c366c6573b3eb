"""The particle filter, as a method."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray, PyTree

from dynax.core.checks import check_count, check_key
from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.precision import cast
from dynax.inference.evidence import Evidence
from dynax.inference.looping import Advance, Setting, first_setting
from dynax.inference.particle import passes
from dynax.inference.particle.cloud import Particles, select
from dynax.inference.particle.drawing import has_density
from dynax.inference.particle.filtering import ParticleSteps
from dynax.inference.particle.proposals import Guide
from dynax.inference.particle.resampling import SCHEMES
from dynax.inference.particle.results import ParticleForecast, ParticlePosterior, SampleMoments
from dynax.inference.particle.smoothing import History, Trail, distinct_size, trace_back
from dynax.inference.randomised import with_key
from dynax.models.base import StateSpaceModel
from dynax.numerics.algebra import indices
from dynax.numerics.windows import row_shapes

_LEVELS = 0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.975, 0.995


def _check(name: str, value: Any, valid: bool, wanted: str) -> Any:
    if not valid:
        raise InputError(f"{name} must be {wanted}, not {value!r}.")
    return value


class ParticleFilter(ParticleSteps):
    """A filter for any model, which holds the state as a weighted sample of `particles`.

    Args:
        particles: How many. Errors shrink as one over its square root.
        proposal: How they move. None is the model's transition, which need only be sampled.
            "optimal" conditions a Gaussian transition on `y`. A function
            `proposal(model, x, y, u)` returns the distribution of the next state.
        auxiliary: Whether to resample with an eye to the coming `y`. A function
            `auxiliary(model, x, y, u)` returns a guess of its log-density.
        resampling: "systematic", "stratified", "multinomial" or "residual".
        threshold: Resample when the effective sample size is below this share of the particles.
        smoother: "backward" sampling, tracing "ancestors", or the steps of a fixed lag. None is
            backward sampling if the transition has a `log_prob`, and else tracing.
        quantiles: The levels that results keep. () saves the time that they take.
        keep_particles: Whether results hold every step's `particles` and `weights`.
        key: The source of its draws, unless the verb is given one.
    """

    smoother: str | int | None = eqx.field(static=True)
    quantiles: tuple[float, ...] = eqx.field(static=True)
    keep_particles: bool = eqx.field(static=True)

    def __init__(
        self,
        particles: int,
        *,
        proposal: Guide | Literal["optimal"] | None = None,
        auxiliary: Guide | bool = False,
        resampling: str = "systematic",
        threshold: float = 0.5,
        smoother: Literal["backward", "ancestors"] | int | None = None,
        quantiles: Sequence[float] = _LEVELS,
        keep_particles: bool = False,
        key: PRNGKeyArray | None = None,
    ) -> None:
        self.particles = check_count(particles, "particles")
        valid = callable(proposal) or proposal is None or str(proposal) == "optimal"
        wanted = "None, 'optimal' or a function of (model, x, y, u)"
        self.proposal = _check("proposal", proposal, valid, wanted)
        valid = callable(auxiliary) or isinstance(auxiliary, bool)
        wanted = "True, False or a function of (model, x, y, u)"
        self.auxiliary = _check("auxiliary", auxiliary, valid, wanted)
        wanted = f"one of {', '.join(SCHEMES)}"
        self.resampling = _check("resampling", resampling, str(resampling) in SCHEMES, wanted)
        valid = isinstance(threshold, int | float | np.number) and 0 <= threshold <= 1
        self.threshold = float(_check("threshold", threshold, valid, "a share from 0 to 1"))
        if isinstance(smoother, str | None):
            valid = smoother in ("backward", "ancestors", None)
            self.smoother = _check("smoother", smoother, valid, "'backward', 'ancestors' or a lag")
        else:
            self.smoother = check_count(smoother, "The lag given as smoother")
        self.quantiles = tuple(map(float, np.ravel(quantiles)))
        valid = all(0 < level < 1 for level in self.quantiles)
        _check("quantiles", quantiles, valid, "levels between 0 and 1")
        self.keep_particles = bool(keep_particles)
        self.key = None if key is None else check_key(key)

    def _advance(self, record: Callable[[Particles], Any]) -> Advance:
        def advance(predicted: Particles, y: Array, now: Setting, then: Setting) -> tuple:
            cloud, log_density = self._updated(now, predicted, y)
            return self._predicted(then, cloud), log_density, (cloud.ess, record(cloud))

        return advance

    def first_state(self, model: StateSpaceModel, data: Data) -> Particles:
        """The first particles, in the precision of the data."""
        return super().first_state(cast(model, data.y.dtype), data)

    def _summary(self, model: StateSpaceModel, cloud: Particles) -> tuple:
        """One step of a `ParticlePosterior`."""
        cloud = cloud.replace(values=jax.vmap(lambda x: model.as_reported(x))(cloud.values))
        kept = (cloud.values, cloud.weights) if self.keep_particles else (None, None)
        return SampleMoments.of(cloud.points(), cloud.weights, self.quantiles), cloud.ess, *kept

    def _posterior(self, summaries: tuple, found: Evidence) -> tuple[ParticlePosterior, Evidence]:
        own, *rest = summaries
        fields = own.mean, own.cov, found.log_likelihood, own.quantiles, own.levels
        return ParticlePosterior(*fields, *rest), found

    def evidence(self, model: StateSpaceModel, data: Data) -> Evidence:
        """The log of an unbiased estimate of the likelihood, in memory for one step's particles."""
        first = self.first_state(model, data)
        return passes.evidence(self._advance(lambda _: None), model, data, first)

    def filter(self, model: StateSpaceModel, data: Data) -> tuple[ParticlePosterior, Evidence]:
        """Each state given the observations up to its step."""
        first, advance = self.first_state(model, data), self._advance(partial(self._summary, model))
        return self._posterior(*passes.run(advance, model, data, first)[1:])

    def predict_next(self, model: StateSpaceModel, data: Data) -> tuple[Particles, Evidence]:
        """The particles one step past the data, whose inputs reach that far."""
        first = self.first_state(model, data)
        state, _, found = passes.run(self._advance(lambda _: None), model, data, first)
        return state, found

    def _ahead(
        self, model: StateSpaceModel, state: Particles, u: PyTree | None
    ) -> ParticleForecast:
        """One step of a forecast, with the quantiles of simulated observations."""
        (seen, drawn), levels = self._sensed(Setting(model, u), state), self.quantiles
        quantiles = SampleMoments.of(drawn, state.weights, levels).quantiles
        states = self._summary(model, state)[0]
        return ParticleForecast(seen.mean, seen.cov, states, quantiles, levels)

    def _paths(
        self, model: StateSpaceModel, data: Data, first: Particles, count: int | None
    ) -> tuple[PyTree, Array, Evidence]:
        """Equally weighted paths, with leaves (T, count, ...), and the particles they take."""
        model_0, u = first_setting(model, data)
        dense = has_density(lambda x: model_0.transition(x, u), row_shapes(first.values))
        if self.smoother == "backward" and not dense:
            raise InputError(
                "smoother='backward' needs the transition's log_prob. Use 'ancestors'."
            )
        advance = self._advance(lambda c: History(c.values, c.log_weights, c.ancestors))
        _, history, found = passes.run(advance, model, data, first)
        backward = dense and self.smoother != "ancestors"
        chosen = trace_back(model, data, history, self.key_for(0), count, backward)

        def spoilt(leaf: Array) -> Array:
            failed = ~jnp.isfinite(found.log_likelihood)
            return jnp.where(failed, jnp.nan, leaf) if eqx.is_inexact_array(leaf) else leaf

        return jax.tree.map(spoilt, jax.vmap(select)(history.values, chosen)), chosen, found

    def _summary_of_line(
        self, model: Any, cloud: Particles, values: PyTree, places: Array
    ) -> tuple:
        """The summary of earlier `values` under the weights of `cloud`."""
        ess = distinct_size(places, cloud.weights, self.particles)
        return self._summary(model, cloud.replace(values=values, ess=ess))

    def _lagged(self, model: StateSpaceModel, data: Data, first: Particles, lag: int) -> tuple:
        """Each state given the observations up to `lag` steps later."""
        filtering = self._advance(lambda cloud: cloud)

        def advance(carry: tuple, *given: Any) -> tuple:
            predicted, log_density, (ess, cloud) = filtering(carry[0], *given)
            trail = carry[2].extended(cloud.values, cloud.ancestors)
            oldest = self._summary_of_line(model, cloud, *jax.tree.map(lambda x: x[:, 0], trail))
            return (predicted, cloud, trail), log_density, (ess, oldest)

        carry = first, first, Trail.blank(first.values, lag)
        (_, last, trail), early, found = passes.run(advance, model, data, carry)
        late = jax.vmap(lambda line: self._summary_of_line(model, last, *line), 1)(trail)
        due, steps = indices(len(data.y)) + lag, len(data.y)
        rows = jnp.where(due < data.end, due, steps + jnp.minimum(due - data.end + 1, lag))
        return jax.tree.map(lambda *both: jnp.concatenate(both)[rows], early, late), found

    def smooth_from(
        self, model: StateSpaceModel, data: Data, state: Particles
    ) -> tuple[ParticlePosterior, Evidence]:
        """Each state given all the observations, or those up to a fixed lag later."""
        if isinstance(self.smoother, int):
            lag = min(self.smoother, len(data.y))
            return self._posterior(*self._lagged(model, data, state, lag))
        paths, chosen, found = self._paths(model, data, state, None)
        even = Particles.even(state.values, state.step, data.y.dtype, state.angles)
        summaries = lax.map(lambda row: self._summary_of_line(model, even, *row), (paths, chosen))
        return self._posterior(summaries, found)

    def sample_posterior(
        self, model: StateSpaceModel, data: Data, key: PRNGKeyArray, count: int
    ) -> tuple[PyTree, Evidence]:
        """Paths through the particles of one filter: (count, T, n), or a pytree of such arrays."""
        if isinstance(self.smoother, int):
            raise InputError(
                "A fixed lag gives no whole paths. Leave out smoother= to sample them."
            )
        keyed = with_key(self, key)
        paths, _, found = keyed._paths(model, data, keyed.first_state(model, data), count)
        paths = jax.vmap(jax.vmap(lambda x: model.as_reported(x)), out_axes=1)(paths)
        return paths.reshape(count, len(data.y), -1) if eqx.is_array(paths) else paths, found
