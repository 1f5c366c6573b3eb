"""A line search for a batch of rows, each of which takes one trial step per call.

A step that is too long is cut by cubic interpolation, and one that ends on a steep slope
is stretched. Where rounding hides the change in the loss, the slope decides alone (Hager
and Zhang 2005), which lets float32 converge as far as its gradients allow.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

Numbers = Float[np.ndarray, " k"]
Flags = Bool[np.ndarray, " k"]

_MOST_TRIALS = 12
_STRETCH = 3.0
_STEEP = 10.0
"""A step is stretched if as much again would gain this, however its slope has changed."""


class Verdict(NamedTuple):
    """Whether a trial is the best of its search so far, and whether the search is over."""

    improves: Flags
    over: Flags


class LineSearch(NamedTuple):
    """Searches along lines on which the loss starts with a negative `slope`."""

    slope: Numbers
    step: Numbers
    """The step to try next."""
    limit: Numbers
    """No step is stretched past this."""
    best_step: Numbers
    """0 until a trial is good enough."""
    best_gain: Numbers
    trials: Int[np.ndarray, " k"]

    @classmethod
    def start(cls, slope: Numbers, reach: Numbers) -> LineSearch:
        """Searches that try a step of 1 first, or `reach` if the slope holds only that far."""
        zero = np.zeros(len(slope))
        step, limit = np.minimum(reach, 1), 1.5 * _STRETCH * reach
        return cls(slope, step, limit, zero, zero - np.inf, zero.astype(int))

    def _shorter(self, gain: Numbers, end_slope: Numbers) -> Numbers:
        """The minimum of the cubic through both ends, kept away from them."""
        mean = self.slope + end_slope + 3 * gain / self.step
        root = np.sqrt(mean**2 - self.slope * end_slope)
        share = 1 - (end_slope + root - mean) / (end_slope - self.slope + 2 * root)
        return self.step * np.clip(np.where(np.isfinite(share), share, 0.2), 0.03, 0.6)

    def after(
        self, gain: Numbers, end_slope: Numbers, noise: Numbers
    ) -> tuple[LineSearch, Verdict]:
        """The searches after a trial of `step`, which lowered the loss by `gain`."""
        sufficient = gain > np.maximum(-1e-4 * self.slope * self.step, noise)
        within_noise = (gain >= -noise) & (end_slope < -0.8 * self.slope)
        improves = (sufficient | within_noise) & (gain > self.best_gain - noise)
        steep = (end_slope < 0.9 * self.slope) | (end_slope * self.step < -_STEEP)
        steep &= _STRETCH * self.step < self.limit
        was_cut = (self.best_step == 0) & (self.trials > 0)
        over = np.where(improves, ~steep | was_cut, self.best_step > 0)
        search = LineSearch(
            slope=self.slope,
            step=np.where(improves, _STRETCH * self.step, self._shorter(gain, end_slope)),
            limit=self.limit,
            best_step=np.where(improves, self.step, self.best_step),
            best_gain=np.where(improves, gain, self.best_gain),
            trials=self.trials + 1,
        )
        return search, Verdict(improves, over | (search.trials >= _MOST_TRIALS))
