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
from dynax.learning.chart import Chart, Vectors, longest_steps
from dynax.learning.lanes import Rows, put, take
from dynax.learning.layout import Layout
from dynax.learning.objective import Objective, Points

_MOST_PROBES = 256
"""Past this many coordinates, the largest arrays get one probe each, along their gradient."""

_ROUNDS = 10
_AIM, _LEEWAY = 1.0, 50.0
"""A probe aims at this bend in the loss, and may miss it by this factor."""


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
    size = len(layout.kinds)
    groupable = np.isin(layout.kinds, (Kind.LINEAR, Kind.ANGLE))
    counts = np.bincount(layout.owners, groupable)
    order = np.argsort(counts, kind="stable")
    grouped = groupable & np.isin(layout.owners, order[np.cumsum(counts[order]) > _MOST_PROBES])
    labels = np.where(grouped, size + layout.owners, np.arange(size))
    return np.unique(labels, return_inverse=True)[1]


def _first_steps(kinds: Int[np.ndarray, " p"], z: Vectors, gradient: Vectors) -> Vectors:
    """Lengths that are short beside the distance to a boundary, in any units."""
    linear = np.where(z != 0, np.abs(z) / 10, np.where(gradient != 0, 1 / np.abs(gradient), 1))
    return np.select(
        [kinds == Kind.LOG, kinds == Kind.LOGIT, kinds == Kind.ANGLE],
        [np.tanh(z) / 5, np.sin(2 * z) / 10, 0.1],
        linear,
    )


class _Probes(NamedTuple):
    """One entry for each probe of each row."""

    length: np.ndarray
    too_short: np.ndarray
    too_long: np.ndarray
    concave: np.ndarray
    miss: np.ndarray
    """The log of the factor by which the nearest try so far missed its aim."""
    scale: np.ndarray
    best_length: np.ndarray
    best_gain: np.ndarray

    @classmethod
    def start(cls, length: np.ndarray) -> "_Probes":
        zero, inf = np.zeros_like(length), np.full_like(length, np.inf)
        return cls(*map(np.copy, (length, zero, inf, zero != 0, inf, length, zero, zero)))

    def after(
        self, slope: np.ndarray, end_slope: np.ndarray, gain: np.ndarray, noise: np.ndarray
    ) -> tuple["_Probes", Bool[np.ndarray, " k"]]:
        """The probes after a try at `length`, and which of them need another."""
        length = self.length
        linear, bend = -slope * length, (end_slope - slope) * length
        felt = np.maximum(np.abs(bend), 2 * (np.abs(gain - linear) - noise))
        # On a steep slope, a bend of 1 would be lost in the rounding of the gradient.
        excess = felt / np.maximum(_AIM, linear / 10)
        miss = np.abs(np.log(excess))
        concave = self.concave | (np.isfinite(gain) & (bend < -linear / 100))
        # Past a concave stretch there is a lower point, which a rise in the loss has overshot.
        long = (excess > _LEEWAY) | (concave & (gain < -noise))
        short = ~long & (excess < 1 / _LEEWAY)
        too_short = np.where(short, length, self.too_short)
        too_long = np.where(long, length, self.too_long)
        guess = length * np.clip(excess**-0.5, 1e-3, np.where(long, 0.3, 1e4))
        between = (guess > too_short * 1.5) & (guess < too_long / 1.5)
        probes = _Probes(
            length=np.where(between, guess, np.sqrt(too_short * too_long)),
            too_short=too_short,
            too_long=too_long,
            concave=concave,
            miss=np.minimum(miss, self.miss),
            scale=np.where(miss < self.miss, length / np.sqrt(felt), self.scale),
            best_length=np.where(gain > self.best_gain, length, self.best_length),
            best_gain=np.maximum(gain, self.best_gain),
        )
        return probes, (long | short) & (too_long > 1.2 * too_short)


def take_survey(objective: Objective, rows: Rows, here: Points) -> Survey:
    """Probe downhill from `here` along every coordinate of every row, all at once."""
    kinds, numbers = objective.layout.kinds, probe_numbers(objective.layout)
    members = numbers == np.arange(numbers.max() + 1)[:, None]
    shape = (len(rows), len(members))

    def norms(vectors: Vectors) -> Float[np.ndarray, "k probes"]:
        return np.sqrt(np.stack([np.sum(vectors[:, m] ** 2, axis=1) for m in members], axis=1))

    chart = Chart.around(here, kinds)
    z = chart.coordinates(here.x)
    gradient = chart.gradient(z, here.gradient)
    slopes, noise = -norms(gradient), objective.noise(rows, here.loss)
    downhill = np.where(slopes[:, numbers] < 0, gradient / slopes[:, numbers], 1)
    downhill /= norms(downhill)[:, numbers]
    longest = norms(2 * longest_steps(kinds)[None])[0]

    def visit(index: Rows, offsets: Vectors) -> tuple[Points, Vectors]:
        local, there = chart.of(index), z[index] + offsets
        points = objective.evaluate(rows[index], local.raw(there))
        return points, local.gradient(there, points.gradient)

    best = take(here, np.arange(len(rows)))

    def keep_best(index: Rows, points: Points) -> None:
        order = np.argsort(points.loss, kind="stable")
        winners = order[np.unique(index[order], return_index=True)[1]]
        winners = winners[points.loss[winners] < best.loss[index[winners]]]
        put(best, index[winners], take(points, winners))

    probes = _Probes.start(norms(_first_steps(kinds, z, gradient)))
    index, probe = np.indices(shape).reshape(2, -1)
    for _ in range(_ROUNDS):
        current, direction = take(probes, (index, probe)), downhill[index] * members[probe]
        points, end_gradient = visit(index, current.length[:, None] * direction)
        keep_best(index, points)
        end_slope, gain = np.sum(end_gradient * direction, axis=1), here.loss[index] - points.loss
        following, again = current.after(slopes[index, probe], end_slope, gain, noise[index])
        np.minimum(following.length, longest[probe], out=following.length)
        put(probes, (index, probe), following)
        again &= following.length != current.length
        index, probe = index[again], probe[again]
        if not len(index):
            break

    gained = probes.best_gain > noise[:, None]
    if len(several := np.flatnonzero(gained.sum(axis=1) > 1)):
        offsets = (probes.best_length * gained)[:, numbers] * downhill
        keep_best(several, visit(several, offsets[several])[0])
    scales = np.minimum(probes.scale, longest)
    promise = np.sum((slopes * scales) ** 2, axis=1) / 2
    return Survey(chart, scales[:, numbers], promise, best, (gained & probes.concave).any(axis=1))
