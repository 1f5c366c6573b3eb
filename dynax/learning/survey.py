"""Probing the loss along each coordinate, as far as it takes to feel it bend.

A gradient alone says nothing without units: it is small at a maximum, on a plateau and
in large units alike. A probe that changes the log-likelihood by about 1 has no units.
Its length is the coordinate's natural scale, which preconditions the search; and on a
plateau or a saddle it reaches the better point that the gradient could not see.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from dynax.core.parameters.base import Kind
from dynax.learning.chart import Chart, Vectors
from dynax.learning.chunks import Rows, put, take
from dynax.learning.layout import Layout, group_numbers
from dynax.learning.objective import Objective, Points
from dynax.learning.probes import Probes

_MOST_PROBES = 256
"""Past this many coordinates, the largest arrays get one probe each, along their gradient."""

_ROUNDS = 10

LONGEST_PROBES = np.array(
    [{Kind.UNUSED: 0, Kind.LINEAR: np.inf, Kind.LOG: 16}.get(kind, 1) for kind in Kind]
)
"""The longest probe of each kind. The coordinates of angles and logits are periodic."""


class Survey(NamedTuple):
    """What the probes found around each of a batch of points."""

    chart: Chart
    scales: Vectors
    """The step in each coordinate over which the loss bends by 1: about a standard error."""
    promise: Float[np.ndarray, " k"]
    """The gain to be expected from moving each coordinate alone to its best value."""
    best: Points
    """The best point seen."""
    on_plateau: Bool[np.ndarray, " k"]
    """Whether the loss fell ever faster along some probe."""


def probe_numbers(layout: Layout) -> Int[np.ndarray, " p"]:
    """The probe that moves each coordinate. One that can sit on a plateau has its own."""
    may_share = (layout.kinds == Kind.LINEAR) | (layout.kinds == Kind.ANGLE)
    return group_numbers(layout.owners, may_share, _MOST_PROBES)


def _first_steps(kinds: Int[np.ndarray, " p"], z: Vectors, gradient: Vectors) -> Vectors:
    """Lengths that are short beside the distance to a boundary, in any units."""
    linear = np.where(z != 0, np.abs(z) / 10, np.where(gradient != 0, 1 / np.abs(gradient), 1))
    return np.select(
        [kinds == Kind.LOG, kinds == Kind.LOGIT, kinds == Kind.ANGLE],
        [np.tanh(z) / 5, np.sin(2 * z) / 10, 0.1],
        linear,
    )


def _gradient_noise(objective: Objective, rows: Rows, here: Points) -> Vectors:
    """A bound on the rounding in the gradient, from nudging the last digits of the point.

    Only linear coordinates need one: no other can be probed so far that rounding counts.
    """
    linear = objective.layout.kinds == Kind.LINEAR
    if not linear.any():
        return np.zeros_like(here.x)
    digit = np.finfo(objective.dtype).eps * (np.abs(here.x) + 300 * ~linear)
    nudged = np.concatenate([here.x + count * digit for count in (1, -1, 2, -2)])
    gradients = objective.evaluate(np.tile(rows, 4), nudged).gradient.reshape(4, *digit.shape)
    # A nudge past the edge of where the loss is finite comes back with no gradient.
    changes = np.where(gradients != 0, np.abs(gradients - here.gradient), 0)
    return 50 * changes.max(axis=0) * linear


def _keep_best(best: Points, index: Rows, points: Points) -> None:
    """Put the lowest of `points` for each index into `best`, if it is lower still."""
    order = np.argsort(points.loss, kind="stable")
    winners = order[np.unique(index[order], return_index=True)[1]]
    winners = winners[points.loss[winners] < best.loss[index[winners]]]
    put(best, index[winners], take(points, winners))


def take_survey(objective: Objective, rows: Rows, here: Points) -> Survey:
    """Probe downhill from `here` along every coordinate of every row, all at once."""
    kinds, numbers = objective.layout.kinds, probe_numbers(objective.layout)
    members = numbers == np.arange(numbers.max() + 1)[:, None]

    def norms(vectors: Vectors) -> Float[np.ndarray, "k probes"]:
        return np.sqrt(vectors**2 @ members.T)

    chart = Chart.around(here, objective.layout)
    z = chart.coordinates(here.x)
    gradient = chart.gradient(z, here.gradient)
    probes = Probes.start(
        slope=-norms(gradient),
        slope_noise=norms(_gradient_noise(objective, rows, here)),
        noise=objective.noise(rows, here.loss)[:, None],
        length=norms(_first_steps(kinds, z, gradient)),
    )
    downhill = np.where(probes.slope[:, numbers] < 0, gradient / probes.slope[:, numbers], 1)
    downhill /= norms(downhill)[:, numbers]
    longest = np.sqrt(np.bincount(numbers, LONGEST_PROBES[kinds] ** 2))

    def visit(index: Rows, offsets: Vectors) -> tuple[Points, Vectors]:
        local, there = chart.of(index), z[index] + offsets
        points = objective.evaluate(rows[index], local.raw(there))
        return points, local.gradient(there, points.gradient)

    best = take(here, np.arange(len(rows)))
    index, probe = np.nonzero(np.broadcast_to(longest > 0, probes.length.shape))
    for _ in range(_ROUNDS):
        current, direction = take(probes, (index, probe)), downhill[index] * members[probe]
        points, end_gradient = visit(index, current.length[:, None] * direction)
        end_slope = np.sum(end_gradient * direction, axis=1)
        following, again = current.after(here.loss[index] - points.loss, end_slope)
        gained = following.best_gain > current.best_gain
        _keep_best(best, index[gained], take(points, gained))
        np.minimum(following.length, longest[probe], out=following.length)
        put(probes, (index, probe), following)
        again &= following.length != current.length
        index, probe = index[again], probe[again]
        if not len(index):
            break

    gained = probes.best_length > 0
    if len(several := np.flatnonzero(gained.sum(axis=1) > 1)):
        offsets = probes.best_length[:, numbers] * downhill
        _keep_best(best, several, visit(several, offsets[several])[0])
    scales = np.minimum(probes.scale, longest)
    promise = np.sum((probes.slope * scales) ** 2, axis=1) / 2
    return Survey(chart, scales[:, numbers], promise, best, (gained & probes.concave).any(axis=1))
