"""Levels, trends, cycles and observation noise (Harvey 1989, chapter 2)."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from dynax.core.parameters import interval
from dynax.core.system import Prior
from dynax.models.ready.arguments import (
    as_damping,
    as_parameter,
    as_variance,
    check_period,
    is_held_at,
    known_value,
)
from dynax.models.ready.clues import Clues, Spectrum
from dynax.models.ready.part import Block, Part, flat_prior, left_out, per_entry, stateless_block
from dynax.models.ready.sums import Sum

_SHORTEST_CYCLE, _LONGEST_CYCLE = 2, 200

_BROAD_DAMPING = 0.7
"""A heavily damped cycle has a broad spectrum, which feels a peak from far away."""


def _settled_variance(variance: Any, damping: Any) -> Any:
    return variance / ((1 - damping) * (1 + damping))


class Level(Part):
    """A random walk."""

    variance: Any

    def block(self, sensors: int) -> Block:
        """One state, seen directly."""
        return Block(flat_prior(1), np.eye(1), jnp.reshape(self.variance, 1), np.eye(1))

    def guesses(self, clues: Clues) -> dict[str, Any]:
        """The size of the data's changes."""
        return {"variance": clues.variance}

    def spectra(self, clues: Clues, guesses: dict[str, Any]) -> list[Spectrum]:
        """A peak at frequency 0."""
        return [clues.resonance(np.inf)]


def level(variance: Any = None, *, name: str = "level") -> Sum:
    """A random walk: `level[t] = level[t-1] + N(0, variance)`. With 0, an unknown constant."""
    part = Level(as_variance(variance, "variance", 1.0), to_guess=left_out(variance=variance))
    return Sum.of({name: part})


class Trend(Part):
    """A level that moves by a slope."""

    level_variance: Any
    slope_variance: Any
    damping: Any
    """None if the slope wanders."""

    def block(self, sensors: int) -> Block:
        """The level, then the slope."""
        Q, H = jnp.array([self.level_variance, self.slope_variance]), np.eye(1, 2)
        if self.damping is None:
            return Block(flat_prior(2), np.array([[1.0, 1.0], [0.0, 1.0]]), Q, H)
        cov = jnp.array([0, _settled_variance(self.slope_variance, self.damping)])
        return Block(Prior(np.zeros(2), cov, (0,)), jnp.array([[1, 1], [0, self.damping]]), Q, H)

    def named_states(self) -> dict[str, Sequence[int]]:
        """The slope. The level is the contribution."""
        return {"slope": [1]}

    def guesses(self, clues: Clues) -> dict[str, Any]:
        """A slope that changes far more slowly than the level."""
        variance = clues.variance
        return {"level_variance": variance, "slope_variance": variance / 100}

    def spectra(self, clues: Clues, guesses: dict[str, Any]) -> list[Spectrum]:
        """A random walk's, and its sum's."""
        return [clues.resonance(np.inf), clues.resonance(np.inf) ** 2]


def trend(
    level_variance: Any = None,
    slope_variance: Any = None,
    *,
    damping: Any = 1.0,
    name: str = "trend",
) -> Sum:
    """A local linear trend. `level_variance=0` makes it smooth, and both 0 a straight line.

    level[t] = level[t-1] + slope[t-1] + N(0, level_variance)
    slope[t] = damping slope[t-1] + N(0, slope_variance)
    """
    damping = as_damping(interval(0.9, 0, 1) if damping is None else damping)
    part = Trend(
        as_variance(level_variance, "level_variance", 1.0),
        as_variance(slope_variance, "slope_variance", 0.01),
        None if is_held_at(damping, 1) else damping,
        to_guess=left_out(level_variance=level_variance, slope_variance=slope_variance),
    )
    return Sum.of({name: part})


class Cycle(Part):
    """A point that turns about the origin, shrinks and is shaken."""

    period: Any
    damping: Any
    variance: Any
    wanders: bool = eqx.field(static=True)

    def block(self, sensors: int) -> Block:
        """The point's two coordinates, of which the first is seen."""
        cos, sin = jnp.cos(2 * np.pi / self.period), jnp.sin(2 * np.pi / self.period)
        F, Q = self.damping * jnp.array([[cos, sin], [-sin, cos]]), jnp.full(2, self.variance)
        if self.wanders:
            return Block(flat_prior(2), F, Q, np.eye(1, 2))
        return Block(Prior(np.zeros(2), _settled_variance(Q, self.damping), ()), F, Q, np.eye(1, 2))

    def guesses(self, clues: Clues) -> dict[str, Any]:
        """The likelihood has a peak at many periods, so look over them all."""
        guesses = {"variance": clues.variance / 4}
        if "period" in self.to_guess:
            period, damping = clues.likeliest_cycle(_SHORTEST_CYCLE, _LONGEST_CYCLE)
            return guesses | {"period": period, "damping": damping}
        return guesses | {"damping": _BROAD_DAMPING}

    def spectra(self, clues: Clues, guesses: dict[str, Any]) -> list[Spectrum]:
        """Its own peak, once that is placed."""
        if "period" in self.to_guess and not guesses:
            return []
        period, damping = (guesses.get(name, getattr(self, name)) for name in ("period", "damping"))
        return [clues.resonance(float(period), float(damping))]


def cycle(
    period: Any = None, *, damping: Any = None, variance: Any = None, name: str = "cycle"
) -> Sum:
    """A damped oscillation of about `period` steps, driven by noise of this `variance`.

    By default the period is learned between 2 and 200 steps. For another range, pass
    `dx.interval(start, shortest, longest)`. A `damping` held at 1 starts diffuse.
    """
    to_guess = left_out(period=period, damping=damping, variance=variance)
    period = interval(12.0, _SHORTEST_CYCLE, _LONGEST_CYCLE) if period is None else period
    period = as_parameter(period, "period", [()])
    if (known := known_value(period)) is not None:
        check_period(float(known))
    damping = as_damping(interval(_BROAD_DAMPING, 0, 1) if damping is None else damping)
    variance = as_variance(variance, "variance", 1.0)
    part = Cycle(period, damping, variance, is_held_at(damping, 1), to_guess=to_guess)
    return Sum.of({name: part})


class Noise(Part):
    """White noise on the observations."""

    variance: Any

    def block(self, sensors: int) -> Block:
        """No states."""
        return stateless_block(sensors, R=per_entry(self.variance, sensors))

    def sensors(self) -> int | None:
        """Any number, if they share one variance."""
        return self.variance.shape[0] if self.variance.shape else None

    def guesses(self, clues: Clues) -> dict[str, Any]:
        """The size of the data's changes."""
        return {"variance": clues.variance}


def noise(variance: Any = None, *, name: str = "noise") -> Sum:
    """Observation noise: one `variance` for all series, one for each, or a covariance."""
    shape = () if variance is None else as_parameter(variance, "variance", None).shape
    checked = as_variance(variance, "variance", 1.0, max(shape, default=1))
    return Sum.of({name: Noise(checked, to_guess=left_out(variance=variance))})
