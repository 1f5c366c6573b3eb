"""One iteration of each sampler: random-walk Metropolis moves, under different densities."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from dynax.core.checks import check_count
from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.inference.particle.conditional import blank_path, conditional_sweep, path_log_density
from dynax.learning.positions import with_log_prior
from dynax.models.base import StateSpaceModel
from dynax.numerics.algebra import indices

Positions = Float[np.ndarray, "chains draws p"]


class Target(Protocol):
    """A wrapped model with its data, which may be many series."""

    @property
    def model(self) -> StateSpaceModel:
        """The model, at the values from which chains start."""
        ...

    @property
    def paths(self) -> bool:
        """Whether each draw's path is wanted."""
        ...

    def estimate(self, model: StateSpaceModel, key: PRNGKeyArray) -> tuple[Array, PyTree]:
        """The log-likelihood and, if paths are wanted, one from the same run."""
        ...

    def over_series(
        self, function: Callable[..., Any], model: StateSpaceModel, key: Any, own: PyTree
    ) -> tuple[Array, PyTree]:
        """`function(unwrapped, data, key, own)` of each series: a term to sum, and anything."""
        ...


class Point(NamedTuple):
    """Where a chain is, and all that is accepted or rejected with it."""

    position: Float[Array, " p"]
    log_density: Float[Array, ""]
    """It is -inf until the chain has started."""
    log_likelihood: Float[Array, ""]
    path: PyTree


class Moves(NamedTuple):
    """Each jump is taken if the log of its density ratio is above its threshold."""

    jumps: Float[Any, "*batch moves p"]
    thresholds: Float[Any, "*batch moves"]


class Iteration(NamedTuple):
    """What an iteration leaves."""

    point: Point
    log_ratios: Float[Array, " moves"]
    undefined: Bool[Array, " moves"]
    """Which moves were to a likelihood of NaN."""
    renewed: PyTree
    """The steps at which a conditional sweep changed the path."""


def _finite(log_density: Array, like: Array) -> Array:
    log_density = log_density.astype(like.dtype)
    return jnp.where(jnp.isfinite(log_density), log_density, -jnp.inf)


def _metropolis(
    model: StateSpaceModel, likelihood: Callable[[Any], tuple], point: Point, moves: Moves
) -> Iteration:
    """The point after the moves. Its density is never computed again: it may be an estimate."""

    def move(point: Point, move: Moves) -> tuple[Point, tuple[Array, Array]]:
        position = point.position + move.jumps
        log_prior = _finite(with_log_prior(model, position)[1], position)
        # The model need not make sense where its prior is zero, so it is not run there.
        allowed = jnp.where(log_prior > -jnp.inf, position, point.position)
        found, path = likelihood(with_log_prior(model, allowed)[0])
        log_likelihood = _finite(found, position)
        offer = Point(position, log_prior + log_likelihood, log_likelihood, path)
        log_ratio = offer.log_density - point.log_density
        taken = log_ratio > move.thresholds
        point = jax.tree.map(lambda new, old: jnp.where(taken, new, old), offer, point)
        return point, (log_ratio, jnp.isnan(found))

    point, outcomes = lax.scan(move, point, moves)
    return Iteration(point, *outcomes, None)


class Sampler(eqx.Module):
    """A way to move a chain."""

    @abc.abstractmethod
    def moves(self, parameters: int) -> int:
        """How many Metropolis moves an iteration has."""

    @abc.abstractmethod
    def deviations(self, positions: Positions, every: int) -> Positions:
        """A vector for `every` so many draws, with the covariance of what those moves sample."""

    @abc.abstractmethod
    def blank_path(self, target: Target) -> PyTree:
        """Zeros in the form of the path that a chain carries."""

    @abc.abstractmethod
    def iterate(self, target: Target, point: Point, moves: Moves, key: PRNGKeyArray) -> Iteration:
        """One iteration of one chain."""


class Marginal(Sampler):
    """Metropolis-Hastings on a likelihood, or an unbiased estimate, with the states summed out."""

    def moves(self, parameters: int) -> int:
        """One, as each takes a run of the filter."""
        return 1

    def deviations(self, positions: Positions, every: int) -> Positions:
        """Those from each chain's own mean."""
        return positions[:, ::every] - positions[:, ::every].mean(axis=1, keepdims=True)

    def blank_path(self, target: Target) -> PyTree:
        """None, unless paths are wanted."""
        if not target.paths:
            return None
        shapes = jax.eval_shape(lambda: target.estimate(target.model, jax.random.key(0))[1])
        return jax.tree.map(jnp.zeros_like, shapes)

    def iterate(self, target: Target, point: Point, moves: Moves, key: PRNGKeyArray) -> Iteration:
        """A move to new parameters and a new run of the filter."""
        return _metropolis(target.model, lambda model: target.estimate(model, key), point, moves)


class ParticleGibbs(Sampler):
    """Draws in turn the path given the parameters, and the parameters given the path.

    It is exact with as few as 2 `particles`, and some tens are enough however long the series.
    `initial` and `transition` need a `log_prob`.
    """

    particles: int = eqx.field(static=True)

    def __init__(self, particles: int) -> None:
        self.particles = check_count(particles, "particles")
        if self.particles < 2:
            raise InputError("particles must be at least 2, as one of them follows the last path.")

    def moves(self, parameters: int) -> int:
        """Enough for a random walk to forget where it began. They cost little beside a sweep."""
        return 6 * parameters

    def deviations(self, positions: Positions, every: int) -> Positions:
        """Successive positions are two draws given one path."""
        return (positions[:, 1::every] - positions[:, :-1:every]) / np.sqrt(2)

    def blank_path(self, target: Target) -> PyTree:
        """That of every series."""

        def blank(model: StateSpaceModel, data: Data, *_: None) -> tuple[float, PyTree]:
            return 0.0, blank_path(model, data)

        return target.over_series(blank, target.model, None, None)[1]

    def iterate(self, target: Target, point: Point, moves: Moves, key: PRNGKeyArray) -> Iteration:
        """A conditional sweep, and then moves under the density of its path."""
        model, log_prior = with_log_prior(target.model, point.position)
        started = point.log_density > -jnp.inf

        def sweep(model: StateSpaceModel, data: Data, key: PRNGKeyArray, path: PyTree) -> tuple:
            path, renewed = conditional_sweep(model, data, path, started, self.particles, key)
            return path_log_density(model, data, path), (path, renewed)

        def density(model: StateSpaceModel, data: Data, _: None, path: PyTree) -> tuple:
            return path_log_density(model, data, path), None

        joint, swept = target.over_series(sweep, model, key, point.path)
        paths, renewed = (tuple(part) for part in zip(*swept, strict=True))
        like = point.position
        point = Point(like, _finite(joint + log_prior, like), _finite(joint, like), None)
        done = _metropolis(
            target.model,
            lambda model: (target.over_series(density, model, None, paths)[0], None),
            point,
            moves,
        )
        return done._replace(point=done.point._replace(path=paths), renewed=renewed)


def unstarted(sampler: Sampler, target: Target, position: Float[Array, " p"]) -> Point:
    """A point from which any move with a density is taken."""
    nothing = jnp.full((), -jnp.inf, position.dtype)
    return Point(position, nothing, nothing, sampler.blank_path(target))


def advance(
    sampler: Sampler,
    target: Target,
    count: Int[Array, ""],
    point: Point,
    moves: Moves,
    seeds: UInt32[Array, "iterations 2"],
) -> tuple[Point, Iteration]:
    """The first `count` iterations of those given, so that any number shares one compilation."""

    @jax.jit
    def iterate(point: Point, moves: Moves, seed: Array) -> Iteration:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        return sampler.iterate(target, point, moves, key)

    def step(point: Point, row: tuple) -> tuple[Point, Iteration]:
        number, *given = row
        blank = jax.tree.map(jnp.zeros_like, iterate.eval_shape(point, *given))
        done = lax.cond(
            number < count, lambda: iterate(point, *given), lambda: blank._replace(point=point)
        )
        kept = done if target.paths else done._replace(point=done.point._replace(path=None))
        return done.point, kept

    return lax.scan(step, point, (indices(len(seeds)), moves, seeds))
