"""Rough facts about a series, from which a fit's default starts are guessed.

Each scales with the data, so the same search runs in any units.
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from jaxtyping import Float, PyTree

Spectrum = Float[np.ndarray, " frequencies"]

LARGEST = 1e150
"""Larger values overflow when squared. They fail their own series' fit, and not its guesses."""

_PERIODS_TRIED, _DAMPINGS_TRIED = 48, (0.8, 0.95)
_WHITTLE_ROUNDS = 30


def typical_square(values: Float[np.ndarray, " k"], fallback: float = 1.0) -> float:
    """The mean square of the values that are not missing, unless that is 0 or overflows."""
    values = values[np.isfinite(values)]
    square = float(values @ values) / max(len(values), 1)
    return square if 0 < square < np.inf else fallback


def typical_value(values: Float[np.ndarray, " k"]) -> float:
    """The mean of the values that are not missing, or 0."""
    values = values[np.isfinite(values)]
    return float(np.sum(values / max(len(values), 1)))


@dataclasses.dataclass
class Clues:
    """A series, in which NaN is missing, and its inputs."""

    y: Float[np.ndarray, "T m"]
    inputs: PyTree | None
    parts: dict[str, Any]
    found: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    """The guesses of the parts that have had their turn."""

    @functools.cached_property
    def variance(self) -> float:
        """Half the mean square of the changes, as for noise. Of many series, the geometric mean."""
        observed = [column[np.isfinite(column)] for column in self.y.T]
        squares = [typical_square(x[1:] - x[:-1], 0) or typical_square(x) for x in observed]
        return math.exp(sum(map(math.log, squares)) / len(squares)) / 2

    def resonance(self, period: Any, damping: Any = 1.0) -> Spectrum:
        """The spectrum of a cycle at the Fourier frequencies, as sharp as the length can show."""
        angles = 2 * np.pi * np.fft.rfftfreq(len(self.y))[1:]
        damping, centre = np.minimum(damping, 1 - 1 / len(self.y)), 2 * np.pi / period
        halves = (np.sin((angles + side * centre) / 2) for side in (-1, 1))
        below, above = (1 / ((1 - damping) ** 2 + 4 * damping * x**2) for x in halves)
        return below + above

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
        candidates = self.resonance(*np.transpose(cycles)[..., None])
        shapes = [part.spectra(self, self.found.get(name, {})) for name, part in self.parts.items()]
        background = np.array(sum(shapes, [np.ones_like(gain)]))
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
