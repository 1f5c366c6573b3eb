"""The backward pass that the smoothers share. They differ only in what they carry."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from dynax.core.angles import Angles
from dynax.core.data import Data
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.nonlinear.linearising import Linearising
from dynax.inference.gaussian.nonlinear.lines import Line
from dynax.inference.gaussian.nonlinear.steps import Sighting
from dynax.inference.looping import over_time, with_next
from dynax.inference.switching.mixtures import (
    conditionals,
    each,
    flattened,
    mixed_moments,
    normalised,
)
from dynax.inference.switching.results import SwitchingMoments
from dynax.inference.switching.state import PerRegime
from dynax.inference.switching.steps import RegimeSteps, Step
from dynax.models.base import StateSpaceModel
from dynax.numerics.algebra import indices
from dynax.numerics.scan import fused_scan


class Passage(NamedTuple):
    """From one regime's filtered state, the next regime's transition and observation."""

    filtered: Belief
    transition: Line
    sighting: Sighting
    """About the predicted mean, which is the transition's value."""


class Pair(NamedTuple):
    """What all the data say of a state, given its regime and the next."""

    smoothed: Belief
    log_evidence: Float[Array, ""]
    """The log-density of the later data, up to a term that depends on the next regime alone."""
    onward: PyTree = None


class Smoother(eqx.Module):
    """A rule for the memo in which one regime's later data are summed up."""

    angles: Angles = eqx.field(static=True)

    @abc.abstractmethod
    def last(self, filtered: Belief) -> Any:
        """The memo where there are no later data."""

    @abc.abstractmethod
    def pair(self, passage: Passage, later: Any) -> Pair:
        """One step back from the next regime's memo."""

    @abc.abstractmethod
    def merge(self, weights: Float[Array, " K"], filtered: Belief, pairs: Pair) -> Any:
        """A regime's memo, from its pairs with each next regime."""


def _passages(moving: RegimeSteps, seeing: RegimeSteps, filtered: Belief, y: Array) -> Passage:
    """A table with a row for each next regime, and a column for each of `filtered`."""

    def move(step: Step) -> tuple[Belief, Line, Belief]:
        return each(lambda one: (one, step.line(one), step.predict(one)), filtered)

    starts, lines, predicted = moving.map(move)
    sightings = seeing.map(lambda step, row: each(lambda one: step.sight(one, y), row), predicted)
    return Passage(starts, lines, sightings)


def run_backward(
    smoother: Smoother,
    method: Linearising | None,
    model: StateSpaceModel,
    data: Data,
    filtered: PerRegime,
) -> SwitchingMoments:
    """The smoothed probabilities and moments, from each step's filtered ones."""
    (setting, varying), length, angles = over_time(model, data), len(data.y), smoother.angles

    def at_end(now: PerRegime) -> tuple[tuple, SwitchingMoments]:
        probs = jnp.exp(now.log_probs)
        moments = mixed_moments(probs, now.beliefs, angles)
        carry = now.log_probs, each(smoother.last, now.beliefs)
        return carry, SwitchingMoments(moments.mean, moments.cov, probs)

    def step(carry: tuple, row: Any) -> tuple[tuple, SwitchingMoments]:
        (log_later, memos), (is_last, now, (y, then)) = carry, row
        moving, seeing = (
            RegimeSteps(method, setting(then), name, y.dtype) for name in ("transition", "emission")
        )
        passages = _passages(moving, seeing, now.beliefs, y)
        pairs = each(
            lambda row, memo: each(lambda one: smoother.pair(one, memo), row), passages, memos
        )
        prior = moving.log_moves() + now.log_probs[None]
        backwards = normalised(jnp.where(prior == -jnp.inf, prior, prior + pairs.log_evidence))[0]
        log_joint = normalised((backwards + log_later[:, None]).T.ravel())[0].reshape(prior.shape)
        pairs = jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), pairs)
        weights, log_probs = conditionals(log_joint)
        moments = mixed_moments(jnp.exp(log_joint).ravel(), flattened(pairs.smoothed), angles)
        carry = log_probs, each(smoother.merge, weights, now.beliefs, pairs)
        found = carry, SwitchingMoments(moments.mean, moments.cov, jnp.exp(log_probs))
        return jax.tree.map(lambda *both: lax.select(is_last, *both), at_end(now), found)

    following = with_next((data.y, varying), 0, length)[1]
    rows = indices(length) + 1 >= data.end, filtered, following
    last = at_end(jax.tree.map(lambda leaf: leaf[-1], filtered))[0]
    return fused_scan(step, last, rows, reverse=True)[1]
