"""The steps of the filter, whose state has a Gaussian for each of K regimes and N particles.

A prediction follows each particle into each regime, and an update weighs all these
hypotheses. Drawing N of them then does two things at once: it resamples the particles by
their predictive densities, and samples their regimes from the optimal proposal.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from dynax.core.system import Affine
from dynax.inference.gaussian import belief
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.filtering import Series
from dynax.inference.particle import steps
from dynax.inference.particle.cloud import Particles, select
from dynax.inference.particle.resampling import resample
from dynax.inference.switching.mixtures import each, flattened
from dynax.inference.switching.state import SwitchingState
from dynax.numerics.algebra import indices, take
from dynax.numerics.members import over_members
from dynax.numerics.noise import Noise
from dynax.numerics.semirings import safe_log

_THINNING = 3
"""A stream of a step's noise, past those of the bootstrap filter."""


class Survivors(NamedTuple):
    """N equally weighted particles."""

    beliefs: Belief
    regimes: Int[Array, " N"]
    parents: Int[Array, " N"]
    """Their places among the survivors of the step before."""
    log_weights: Float[Array, " N"]
    """All equal, but with the derivatives of the weights by which they were drawn."""


def effective_size(state: SwitchingState) -> Float[Array, ""]:
    """The effective number of hypotheses."""
    return lax.stop_gradient(1 / jnp.sum(jnp.exp(2 * state.log_weights)))


def _cloud(state: SwitchingState, values: Any) -> Particles:
    """The hypotheses in one line, sorted by their latest regime, then by the one before it."""
    log_weights = state.log_weights.ravel()
    places = indices(len(log_weights))
    return Particles(values, log_weights, places, effective_size(state), state.step)


def start(probs: Float[Array, " K"], beliefs: Belief, count: int) -> SwitchingState:
    """The first step's hypotheses, in which all particles are alike."""
    first = safe_log(probs) - math.log(count), beliefs
    log_weights, copies = jax.tree.map(lambda x: jnp.repeat(x[:, None], count, 1), first)
    return SwitchingState.of(log_weights, copies, jnp.int32(0), ())


def survivors(state: SwitchingState, noise: Noise) -> Survivors:
    """N of the hypotheses, by systematic resampling.

    Like histories lie side by side in the line, so each group keeps its share almost exactly.
    """
    (regimes, count), cloud = state.log_weights.shape, _cloud(state, flattened(state.beliefs))
    weights = lax.stop_gradient(cloud.weights)
    # Every Kth point of a systematic sample, from a random first one, is a systematic sample.
    drawn = resample("systematic", weights, noise.stream(steps.RESAMPLING)).reshape(count, regimes)
    first = noise.stream(_THINNING).uniform((), weights.dtype) * regimes
    chosen = take(drawn, first.astype(jnp.int32), axis=1)
    copies = steps.copied(cloud, chosen)
    return Survivors(copies.values, chosen // count, chosen % count, copies.log_weights)


def _swapped(table: PyTree) -> Any:
    return jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), table)


@functools.cache
def _predict_all(slack: float) -> Callable[[Affine, Belief], Belief]:
    """For each particle, a row with its belief in each regime."""
    return over_members(lambda moves, own: each(lambda to: belief.predict(own, to, slack), moves))


@functools.cache
def _update_all(slack: float) -> Callable[[tuple[Affine, Array], Belief], tuple[Belief, Array]]:
    def of_particle(seen: tuple[Affine, Array], row: Belief) -> tuple[Belief, Array]:
        def within(emission: Affine, own: Belief) -> tuple[Belief, Array]:
            series = Series.of(seen[1][None], emission.offset)
            return belief.update(own, *emission[:2], series.y[0], series.present[0], slack)[:2]

        return each(within, seen[0], row)

    return over_members(of_particle)


def predicted(
    alive: Survivors, moves: Float[Array, "K K"], transitions: Affine, step: Array, slack: float
) -> SwitchingState:
    """Each survivor in each regime at `step`."""
    beliefs = _swapped(_predict_all(slack)(transitions, alive.beliefs))
    log_weights = alive.log_weights[None] + select(safe_log(moves), alive.regimes).T
    return SwitchingState.of(log_weights, beliefs, step, ())


def updated(
    state: SwitchingState, emissions: Affine, y: Float[Array, " m"], slack: float
) -> tuple[SwitchingState, Float[Array, ""]]:
    """The hypotheses once `y` is seen, and the estimate of its log-density."""
    beliefs, terms = _swapped(_update_all(slack)((emissions, y), _swapped(state.beliefs)))
    cloud, log_density = steps.reweighted(_cloud(state, flattened(beliefs).mean), terms.ravel())
    log_weights = cloud.log_weights.reshape(terms.shape)
    return SwitchingState.of(log_weights, beliefs, state.step, ()), log_density
