"""Seasonal patterns, by season or by harmonic (Durbin and Koopman 2012, section 3.2)."""

import abc
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from dynax.core.errors import InputError
from dynax.models.ready.arguments import as_variance, check_period, whole_numbers
from dynax.models.ready.clues import Clues, Spectrum
from dynax.models.ready.part import Block, Part, flat_prior, left_out
from dynax.models.ready.sums import Sum


class Seasonal(Part):
    """A repeating pattern that slowly changes."""

    variance: Any

    @abc.abstractmethod
    def periods(self) -> Sequence[float]:
        """Those of the sinusoids that make the pattern."""

    def guesses(self, clues: Clues) -> dict[str, Any]:
        """A pattern that changes far more slowly than the data."""
        return {"variance": clues.variance / 100}

    def spectra(self, clues: Clues, guesses: dict[str, Any]) -> list[Spectrum]:
        """A line for each sinusoid."""
        return [clues.resonance(period) for period in self.periods()]


class DummySeasonal(Seasonal):
    """Effects that sum to noise over any whole period."""

    period: int = eqx.field(static=True)

    def block(self, sensors: int) -> Block:
        """The latest `period - 1` effects, newest first."""
        size = self.period - 1
        F, newest = np.eye(size, k=-1), np.eye(1, size)
        F[0] = -1
        return Block(flat_prior(size), F, self.variance * newest[0], newest)

    def periods(self) -> Sequence[float]:
        """All harmonics."""
        return [self.period / harmonic for harmonic in range(1, self.period // 2 + 1)]


def _rotation(turns: float) -> Float[np.ndarray, "k k"]:
    """A rotation by this share of a circle. Half a turn only flips a sign."""
    if turns == 0.5:
        return -np.eye(1)
    # As a sine, the cosine of a quarter turn is exactly 0, which a diffuse start relies on.
    cos, sin = np.sin(2 * np.pi * (0.25 - turns)), np.sin(2 * np.pi * turns)
    return np.array([[cos, sin], [-sin, cos]])


class TrigonometricSeasonal(Seasonal):
    """A sum of sinusoids whose amplitudes and phases wander."""

    period: float = eqx.field(static=True)
    harmonics: tuple[int, ...] = eqx.field(static=True)

    def block(self, sensors: int) -> Block:
        """A rotating pair for each harmonic, of which the first is seen."""
        rotations = [_rotation(harmonic / self.period) for harmonic in self.harmonics]
        H = np.hstack([np.eye(1, len(rotation)) for rotation in rotations])
        F = np.zeros((H.size, H.size))
        for first, rotation in zip(np.flatnonzero(H), rotations, strict=True):
            own = slice(first, first + len(rotation))
            F[own, own] = rotation
        return Block(flat_prior(H.size), F, jnp.full(H.size, self.variance), H)

    def periods(self) -> Sequence[float]:
        """The chosen harmonics."""
        return [self.period / harmonic for harmonic in self.harmonics]


def _as_harmonics(harmonics: Any, period: float) -> tuple[int, ...]:
    meaning = "how many harmonics to keep, or a list of different ones such as [1, 2, 4]"
    chosen = whole_numbers(np.atleast_1d(harmonics).tolist(), "harmonics", meaning, least=1)
    if len(set(chosen)) < len(chosen):
        raise InputError(f"harmonics must be {meaning}, not {harmonics!r}.")
    if max(chosen) > period / 2:
        raise InputError(
            f"A period of {period:g} has no harmonic above {int(period / 2)}, but harmonics "
            f"reaches {max(chosen)}. A faster one would look the same as a slower one."
        )
    return chosen if np.ndim(harmonics) else tuple(range(1, chosen[0] + 1))


def seasonal(
    period: float, harmonics: Any = None, *, variance: Any = None, name: str = "seasonal"
) -> Sum:
    """A pattern that repeats every `period` steps, averages zero and slowly changes.

    Args:
        period: In steps. With `harmonics` it need not be whole.
        harmonics: How many sinusoids make the pattern, or a list of which. By default
            each season has an effect of its own.
        variance: Of each step's change. 0 freezes the pattern.
        name: What `fit.params` and `components` call this part.
    """
    check_period(period)
    to_guess = left_out(variance=variance)
    variance = as_variance(variance, "variance", 0.01)
    if harmonics is not None:
        chosen = _as_harmonics(harmonics, period)
        part = TrigonometricSeasonal(variance, float(period), chosen, to_guess=to_guess)
        return Sum.of({name: part})
    if period != int(period):
        raise InputError(f"A period of {period:g} has no whole seasons. Pass harmonics=, say 3.")
    return Sum.of({name: DummySeasonal(variance, int(period), to_guess=to_guess)})
