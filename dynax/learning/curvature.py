"""The principal directions of a loss at its minimum, and which of them curve for certain.

A small curvature may be real, as between two nearly collinear regressors. It may be
rounding. Or it may come from standing just off the floor of a curved valley that is flat
along its length. So a doubtful Hessian is measured again, along its own principal
directions and a Newton step nearer the minimum. Only a real curvature stays the same.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from dynax.core.parameters.base import Kind
from dynax.learning.chunks import Rows, put, take
from dynax.learning.differences import Derivatives, Matrices, Offsets, Vectors, differentiate
from dynax.learning.objective import Objective

_LATER_ROUNDS = (1.0, 0.6, 1.0)
"""Factors on the steps. They differ, or an error of order step**4 would repeat and look real."""

_CERTAIN, _ACCURATE = 10.0, 100.0
"""How many times its error a curvature must be to count, and to be measured no more."""

_WELL_CONDITIONED = 0.01
"""An eigenvalue below this, of a Hessian with a unit diagonal, is always measured twice."""

_LONGEST = 50.0
"""The most by which a step along a weak direction exceeds one along a coordinate."""

_FARTHEST = 0.1
"""The longest step in an angle, and the share of the way to a bound that a step may go."""


class Curvature(NamedTuple):
    """Directions in the offsets from `x`, in which the Hessian is diagonal."""

    x: Float[np.ndarray, "k p"]
    directions: Matrices
    slope: Vectors
    bend: Vectors
    error: Vectors
    """The size of the error in `bend`."""

    @property
    def certain(self) -> Bool[np.ndarray, "k q"]:
        """Whether the loss rises on both sides, along each direction."""
        return self.bend > _CERTAIN * self.error

    @property
    def doubtful_rows(self) -> Rows:
        """The rows that are worth measuring again."""
        accurate = (self.bend > _ACCURATE * self.error) & (self.bend > _WELL_CONDITIONED)
        return np.flatnonzero(~accurate.all(axis=1))

    @property
    def newton_step(self) -> Vectors:
        """How many of each direction lead to the minimum."""
        return np.where(self.certain, -self.slope / self.bend, 0)


def _diagonal(matrices: Matrices) -> Vectors:
    return matrices.diagonal(axis1=1, axis2=2)


def _principal(x: Vectors, found: Derivatives, doubt: Vectors) -> tuple[Curvature, Matrices]:
    """The curvature, and its directions in the steps. `doubt` adds to the diagonal's error."""
    error: Matrices = found.error + doubt[..., None] * np.eye(doubt.shape[1])
    # A doubtful direction must stay small, or its eigenvector would mix with sound ones.
    size = abs(_diagonal(found.hessian)).clip(10 * _ACCURATE * _diagonal(error))
    size = np.where(size > 0, size, 1) ** 0.5
    bend, vectors = np.linalg.eigh(found.hessian / size[:, None] / size[..., None])
    mixes: Matrices = vectors.mT / size[:, None]
    error = np.einsum("kij,kij->ki", abs(mixes) @ error, abs(mixes))
    error += doubt.shape[1] * np.finfo(np.float64).eps
    slope = (mixes @ found.gradient[..., None])[..., 0]
    return Curvature(x, mixes @ found.steps, slope, bend, error), mixes


def _judge(x: Vectors, found: Derivatives, doubt: Vectors) -> Curvature:
    """The curvature, allowing for how it would change on the way to the minimum."""
    rough, mixes = _principal(x, found, doubt)
    change: Matrices = found.drift * (rough.newton_step[:, None] @ mixes)
    drift = abs(change).sum(axis=2)
    return _principal(x, found, doubt + drift)[0]


def measure_curvature(
    objective: Objective,
    rows: Rows,
    x: Float[np.ndarray, "k p"],
    moving: Int[np.ndarray, " q"],
    scales: Vectors,
) -> Curvature:
    """The curvature in the `moving` numbers, whose standard errors alone are about `scales`."""
    kinds = objective.layout.kinds[moving]
    # The share of a standard error that balances rounding against an error of order step**4.
    unit = float(np.finfo(objective.dtype).eps) ** 0.2

    def shortened(steps: Matrices, index: Rows) -> Matrices:
        reach = abs(steps * (kinds != Kind.LINEAR)).max(axis=2) / _FARTHEST
        length = abs(steps / scales[index, None]).max(axis=2) / (_LONGEST * unit)
        excess = np.maximum(reach, length).clip(1)
        return steps / excess[..., None]

    def measure(index: Rows, x: Vectors, steps: Matrices, last: Curvature | None) -> Curvature:
        found = differentiate(objective, rows[index], x, moving, steps)
        # A step that left the model's domain is in such doubt that the next is a tenth as long.
        doubt = np.where(found.finite, 0, 100 * unit**2)
        if last is not None:
            inverse = np.linalg.inv(last.directions)
            lengths = _diagonal(found.steps @ inverse)
            doubt += abs(_diagonal(found.hessian) - last.bend * lengths**2)
        return _judge(x, found, doubt)

    index = np.arange(len(rows))
    axes = unit * scales[..., None] * np.eye(len(moving))
    curvature = measure(index, x, shortened(axes, index), None)._replace(x=x.copy())
    for factor in _LATER_ROUNDS:
        if not len(index := curvature.doubtful_rows):
            break
        last = take(curvature, index)
        way = shortened(last.newton_step[:, None] @ last.directions, index)[:, 0]
        last.x[:, moving] = Offsets.around(last.x[:, moving], kinds).raw(way)
        lengths = unit / abs(last.bend).clip(last.error) ** 0.5
        steps = factor * shortened(lengths[..., None] * last.directions, index)
        put(curvature, index, measure(index, last.x, steps, last))
    return curvature
