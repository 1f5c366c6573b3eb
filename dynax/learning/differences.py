"""The Hessian of a loss, from central differences of its exact gradient.

The gradient is already compiled, and a second derivative of the filter takes several times
as long to compile as a whole fit. Five points on each line cancel the error of order
step**2 (Richardson's extrapolation), and have a fourth difference that shows what is left.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from dynax.core.parameters.backend import sigmoid
from dynax.core.parameters.base import Kind
from dynax.learning.chunks import Rows
from dynax.learning.objective import Objective

Vectors = Float[np.ndarray, "*batch q"]
Matrices = Float[np.ndarray, "k q q"]

_NODES = np.array([-2.0, -1.0, 1.0, 2.0])
_FIRST = np.array([1, -8, 8, -1]) / 12
_SECOND = np.array([-1, 16, 16, -1]) / 12
_FOURTH = np.array([1, -4, -4, 1]) / 8
"""Weights of the nodes. The fourth difference is scaled to have the rounding of the first."""


class Offsets(NamedTuple):
    """Coordinates around `origin` that are linear in a variance, or in a bounded number.

    They agree with the raw numbers to first order, and reach no bound within 1 of 0.
    A Hessian in them is that of the natural scale, even where the gradient is not quite 0.
    """

    origin: Vectors
    bounded: Bool[np.ndarray, " q"]
    share: Vectors
    """How much of the way to its upper bound each number has gone."""

    @classmethod
    def around(cls, x: Vectors, kinds: Int[np.ndarray, " q"]) -> Offsets:
        """The coordinates that are 0 at the raw numbers `x`."""
        is_logit = kinds == Kind.LOGIT
        return cls(x, is_logit | (kinds == Kind.LOG), np.where(is_logit, sigmoid(x), 0))

    def raw(self, offset: Vectors) -> Vectors:
        """The raw numbers at `offset`."""
        bent = np.log1p((1 - self.share) * offset) - np.log1p(-self.share * offset)
        return self.origin + np.where(self.bounded, bent, offset)

    def of(self, x: Vectors) -> Vectors:
        """The offset of the raw numbers `x`."""
        growth = np.expm1(x - self.origin)
        return np.where(self.bounded, growth / (1 + self.share * growth), x - self.origin)

    def gradient(self, offset: Vectors, raw_gradient: Vectors) -> Vectors:
        """The gradient in these coordinates."""
        room = (1 + (1 - self.share) * offset) * (1 - self.share * offset)
        return raw_gradient / np.where(self.bounded, room, 1)


class Derivatives(NamedTuple):
    """A loss's derivatives along each row of `steps`, whose length is the unit."""

    steps: Matrices
    gradient: Vectors
    hessian: Matrices
    error: Matrices
    """The size of the Hessian's error."""
    drift: Matrices
    """Entry (j, i) is how fast the curvature along step j changes along step i."""
    finite: Bool[np.ndarray, "k q"]
    """Whether the loss is finite all along each step. If not, its derivatives mean nothing."""


def _beyond_rounding(steps: Matrices, x: Vectors, dtype: np.dtype) -> Matrices:
    """`steps`, lengthened where the last digits of `x` would blur them."""
    digits = np.finfo(dtype).eps * np.abs(x)[..., None]
    return steps * np.maximum(1, 4 * np.sum(digits * np.abs(np.linalg.inv(steps)), 1))[..., None]


def differentiate(
    objective: Objective,
    rows: Rows,
    x: Float[np.ndarray, "k p"],
    moving: Int[np.ndarray, " q"],
    steps: Matrices,
) -> Derivatives:
    """The derivatives of each row's loss at `x`, along `steps` in the `moving` offsets."""
    x = x.astype(objective.dtype).astype(np.float64)
    steps = _beyond_rounding(steps, x[:, moving], objective.dtype)
    offsets = Offsets.around(x[:, None, moving], objective.layout.kinds[moving])
    nodes = np.tile(x[:, None], (len(_NODES), 1, len(moving), 1))
    nodes[..., moving] = offsets.raw(_NODES[:, None, None, None] * steps).astype(objective.dtype)
    owners = np.broadcast_to(rows[:, None], nodes.shape[:-1])
    points = objective.evaluate(
        np.concatenate([rows, owners.ravel()]), np.concatenate([x, nodes.reshape(-1, x.shape[1])])
    )
    finite = points.loss[len(x) :].reshape(owners.shape).max(axis=0) < np.inf
    centre, gradients = np.split(points.gradient[:, moving], [len(x)])

    # The nodes are where rounding put them, which in float32 is not quite where they were sent.
    reached = offsets.of(nodes[..., moving])
    places = reached @ np.linalg.inv(steps)
    changes = offsets.gradient(reached, gradients.reshape(reached.shape)) - centre[:, None]
    changes = np.where(finite[..., None], changes @ steps.mT, 0)
    hessian = np.linalg.solve(np.tensordot(_FIRST, places, 1), np.tensordot(_FIRST, changes, 1))
    rest = changes - places @ hessian
    error = np.where(finite[..., None], np.abs(np.tensordot(_FOURTH, rest, 1)), np.inf)
    # Each mixed derivative is measured twice.
    hessian = np.where(error < error.mT, hessian, hessian.mT)
    return Derivatives(
        steps=steps,
        gradient=(steps @ centre[..., None])[..., 0],
        hessian=(hessian + hessian.mT) / 2,
        error=np.nan_to_num(np.minimum(error, error.mT), posinf=0),
        drift=np.tensordot(_SECOND, rest, 1),
        finite=finite,
    )
