"""Rough facts about a series, from which a fit's default starts are guessed.

Each scales with the data, so the same search runs in any units.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, PyTree

Spectrum = Float[np.ndarray, " frequencies"]

_PERIODS_TRIED, _DAMPINGS_TRIED = 48, (0.8, 0.95)
_WHITTLE_ROUNDS = 30


def typical_square(values: Float[np.ndarray, " k"], fallback: float = 1.0) -> float:
    """The mean square of the values that are not missing, unless that is 0."""
    values = values[np.isfinite(values)]
    return float(np.mean(values**2)) if values.any() else fallback


def typical_value(values: Float[np.ndarray, " k"]) -> float:
    """The mean of the values that are not missing, or 0."""
    values = values[np.isfinite(values)]
    return float(values.mean()) if values.size else 0.0


class Clues(NamedTuple):
    """A series, in which NaN is missing, and its inputs."""

    y: Float[np.ndarray, "T m"]
    inputs: PyTree | None
    others: tuple[Any, ...] = ()
    """The model's other parts."""

    def variances(self) -> Float[np.ndarray, " m"]:
        """For each series, half the mean square of its changes: its variance, if it is noise."""
        observed = [column[np.isfinite(column)] for column in self.y.T]
        return np.array([typical_square(np.diff(x), typical_square(x)) / 2 for x in observed])

    def variance(self) -> float:
        """One such variance for all the series."""
        return float(np.exp(np.log(self.variances()).mean()))

    def resonance(self, period: float, damping: float = 1.0) -> Spectrum:
        """The spectrum of a cycle at the Fourier frequencies, as sharp as the length can show."""
        angles = 2 * np.pi * np.fft.rfftfreq(len(self.y))[1:]
        damping, centre = min(damping, 1 - 1 / len(self.y)), 2 * np.pi / period
        halves = (np.sin((angles + side * centre) / 2) for side in (-1, 1))
        return np.sum([1 / ((1 - damping) ** 2 + 4 * damping * x**2) for x in halves], axis=0)

    def likeliest_cycle(self, shortest: float, longest: float) -> tuple[float, float]:
        """The period and damping that best add to the other parts, by Whittle's likelihood."""
        longest = min(longest, max(len(self.y), 2 * shortest))
        periods = np.geomspace(shortest, longest, _PERIODS_TRIED + 2)[1:-1]
        cycles = [(period, damping) for damping in _DAMPINGS_TRIED for period in periods]
        column, steps = self.y[:, 0], np.arange(len(self.y))
        seen = np.isfinite(column)
        if seen.sum() < 3 or not np.ptp(column[seen]):
            return cycles[len(periods) // 2]
        # A trend leaks into every frequency of the series, but not of its changes.
        filled = np.interp(steps, steps[seen], column[seen])
        power = np.abs(np.fft.rfft(np.diff(filled, prepend=filled[0]))[1:]) ** 2
        gain = np.sin(np.pi * np.fft.rfftfreq(len(steps))[1:]) ** 2
        candidates = np.array([self.resonance(*cycle) for cycle in cycles])
        shapes = [shape for part in self.others for shape in part.spectra(self)]
        background = np.array([np.ones_like(gain), *shapes])
        return cycles[np.argmin(_whittle_losses(power, gain * candidates, gain * background))]


def _whittle_losses(
    power: Spectrum,
    candidates: Float[np.ndarray, "c frequencies"],
    background: Float[np.ndarray, "b frequencies"],
) -> Float[np.ndarray, " c"]:
    """How badly a periodogram fits the best mix of each candidate with the background.

    The weights take the multiplicative steps of Févotte, Bertin and Durrieu (2009).
    """
    power, candidates, background = (
        x / x.mean(axis=-1, keepdims=True) for x in (power, candidates, background)
    )
    own = np.ones((len(candidates), 1))
    shared = np.full((len(candidates), len(background)), 1 / len(background))
    for _ in range(_WHITTLE_ROUNDS):
        inverse = 1 / (own * candidates + shared @ background)
        excess = power * inverse**2
        own *= (np.vecdot(excess, candidates) / np.vecdot(inverse, candidates))[:, None]
        shared *= (excess @ background.T) / (inverse @ background.T)
    mixed = own * candidates + shared @ background
    return np.sum(np.log(mixed) + power / mixed, axis=1)
