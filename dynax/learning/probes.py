"""Finding how far to go along a line for the loss to bend by about 1."""

from typing import NamedTuple

import numpy as np

from dynax.learning.line_search import Flags, Numbers

_LEEWAY = 50.0
"""The factor by which a probe's bend may differ from 1."""


class Probes(NamedTuple):
    """Searches for that length, each downhill from a point with a known slope."""

    slope: Numbers
    slope_noise: Numbers
    """A slope below this may be only rounding."""
    noise: Numbers
    """So may a gain below this."""
    length: Numbers
    """The length to try next."""
    too_short: Numbers
    too_long: Numbers
    concave: Flags
    miss: Numbers
    """The log of the factor by which the nearest try so far has missed."""
    scale: Numbers
    """The length over which the loss bends by 1, or 0 while it has not been felt to change."""
    best_length: Numbers
    best_gain: Numbers

    @classmethod
    def start(cls, slope: Numbers, slope_noise: Numbers, noise: Numbers, length: Numbers) -> Probes:
        """Probes that try `length` first."""
        zero, inf = np.zeros_like(length), np.full_like(length, np.inf)
        fields = slope, slope_noise, noise + zero, length, zero, inf, zero != 0, inf, zero
        return cls(*map(np.copy, (*fields, zero, noise + zero)))

    def _next_length(self, bend: Numbers, was_long: Flags) -> Numbers:
        """Where a quadratic would bend by 1, or else the middle of what is left."""
        guess = self.length * np.clip(bend**-0.5, 1e-3, np.where(was_long, 0.3, 1e4))
        between = (guess > self.too_short * 1.5) & (guess < self.too_long / 1.5)
        return np.where(between, guess, np.sqrt(self.too_short * self.too_long))

    def after(self, gain: Numbers, end_slope: Numbers) -> tuple[Probes, Flags]:
        """The probes after a try that lowered the loss by `gain`, and which need another."""
        linear, bend = -self.slope * self.length, (end_slope - self.slope) * self.length
        felt = np.maximum(np.abs(bend), 2 * (np.abs(gain - linear) - self.noise))
        # On a steep slope, a bend of 1 would be lost in the rounding of the gradient.
        excess = felt / np.maximum(1, linear / 10)
        # Where the loss does not depend on a coordinate, a long probe finds only rounding.
        real = np.maximum(np.abs(self.slope), np.abs(end_slope)) > self.slope_noise
        concave = self.concave | (real & np.isfinite(gain) & (bend < -linear / 100))
        # Past a concave stretch there is a lower point, which a rise in the loss has overshot.
        long = (excess > _LEEWAY) | (concave & (gain < -self.noise))
        short = ~long & ((excess < 1 / _LEEWAY) | ~real)
        miss = np.where(real, np.abs(np.log(excess)), np.inf)
        better = real & (gain > self.best_gain)
        probes = self._replace(
            too_short=np.where(short, self.length, self.too_short),
            too_long=np.where(long, self.length, self.too_long),
            concave=concave,
            miss=np.minimum(miss, self.miss),
            scale=np.where(miss < self.miss, self.length / np.sqrt(felt), self.scale),
            best_length=np.where(better, self.length, self.best_length),
            best_gain=np.where(better, gain, self.best_gain),
        )
        again = (long | short) & (probes.too_long > 1.2 * probes.too_short)
        return probes._replace(length=probes._next_length(excess, long)), again
