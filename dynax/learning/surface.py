"""The slope and curvature of a loss whose gradient is only estimated.

Small differences would measure the noise. So gradients are taken at points about a standard
error apart, each with fresh draws, and a plane is fitted through them. The standard errors
are not known beforehand: each round's curvature sets the spread of the next round's points.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from dynax.core.parameters.base import Kind
from dynax.learning.objective import Objective

_SPREAD = 0.7
"""The standard deviation of the points, in standard errors."""

_ROUGH, _FINE = 8, 40
"""The points for each unknown of the plane, while the spread is sought and once it is found."""

_MOST_ROUNDS, _WIDENING = 8, 3.0
_FIRST_DRAW = 2**31
"""The draws here are numbered past those of any search."""


class Surface(NamedTuple):
    """A quadratic loss."""

    root: Float[np.ndarray, "p p"]
    """Rows of one standard error each, whose outer products sum to the inverse Hessian."""
    slope: Float[np.ndarray, " p"]
    """The derivative along each row, which is also how many of it away the minimum is."""

    @property
    def is_near_minimum(self) -> bool:
        """Whether the minimum is within half a standard error, on average over directions."""
        return bool(np.mean(self.slope**2) < 0.25)


def measure_surface(
    objective: Objective, row: int, x: Float[np.ndarray, " p"], budget: float = np.inf
) -> Surface | None:
    """The loss around `x`, unless `budget` gradients fail to show that it curves up."""
    if (_ROUGH + _FINE) * (len(x) + 1) > budget:
        return None
    random, size, spent, per_unknown = np.random.default_rng(0), len(x), 0, _ROUGH
    has_units = (objective.layout.kinds == Kind.LINEAR) & (x != 0)
    root = np.diag(0.1 * np.where(has_units, np.abs(x), 1))
    for _ in range(_MOST_ROUNDS):
        count = per_unknown * (size + 1)
        if spent + count > budget:
            return None
        half = _SPREAD * random.standard_normal((count // 2, size))
        offsets, draws = np.vstack([half, -half]), _FIRST_DRAW + spent + np.arange(count)
        points = [
            objective.redrawn(int(draw)).evaluate(np.array([row]), (x + offset @ root)[None])
            for draw, offset in zip(draws, offsets, strict=True)
        ]
        spent += count
        losses = np.concatenate([point.loss for point in points])
        if not np.isfinite(losses).all():
            root, per_unknown = root / _WIDENING, _ROUGH
            continue
        slopes = np.vstack([point.gradient for point in points]) @ root.T
        hessian = np.linalg.lstsq(offsets, slopes)[0]
        bends, axes = np.linalg.eigh((hessian + hessian.T) / 2)
        error = np.std(slopes - offsets @ hessian, axis=0).max() / (_SPREAD * np.sqrt(count))
        settled = (bends > 1 / _WIDENING).all() and (bends < _WIDENING).all()
        turn = axes.T / np.sqrt(np.maximum(bends, max(_WIDENING**-2, min(error, 1))))[:, None]
        root = turn @ root
        if settled and per_unknown == _FINE and bends.min() > 3 * error:
            # The search has stopped where the gradients vanish, bias and all. The losses check it.
            return Surface(root, turn @ np.linalg.lstsq(offsets, losses - losses.mean())[0])
        per_unknown = _FINE if settled else _ROUGH
    return None
