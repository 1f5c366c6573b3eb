"""The EM loop, for any `Family`.

Iterations go in compiled runs of a few at a time. Small steps prove nothing: EM crawls
along ridges, towards boundaries and on plateaus. So a search is at rest only once a whole
stretch of its iterations has gained nothing, and even then the probes that judge every
other search must agree that it is at a maximum.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from dynax.core.parameters.base import Kind
from dynax.learning.chart import Vectors
from dynax.learning.chunks import Rows, take
from dynax.learning.em.extrapolation import Extrapolation
from dynax.learning.em.family import Family
from dynax.learning.layout import log_prior, vector_of, with_vector
from dynax.learning.objective import Objective, Points, Problem
from dynax.learning.progress import Watcher
from dynax.learning.record import Record, Status
from dynax.learning.survey import probe_numbers, take_survey
from dynax.numerics.algebra import put

_RUN = 8
"""The iterations in one compiled call."""

_PLAIN = 3 * _RUN
"""The iterations before the first extrapolation. They choose the maximum, and are seldom slow."""

_MOST_PROBES = 300
"""Past this many, probes cost more than the search, which is then judged by its own steps."""

_ESCAPING = 0.01
"""The growth in a run, on the log scale, of a small probability that will come to matter."""


class Iteration(NamedTuple):
    """A family's steps. `expect` takes the family, and then what a `Problem`'s likelihood does."""

    family: Family
    expect: Callable[[Family, Any, Any, Any], tuple[PyTree, Float[Array, ""]]]
    accelerate: bool


def _iterate(
    iteration: Iteration, problem: Problem, count: Int[Array, ""], own_data: PyTree, x: Array
) -> Float[Array, "run 1+p"]:
    """For each of `count` iterations, the loss before it and the vector after it."""
    family, data = iteration.family, problem.data if own_data is None else own_data

    def step(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        model = with_vector(problem.model, state[0])
        statistics, log_likelihood = iteration.expect(family, problem.settings, model, data)
        after = vector_of(family.maximise(model, statistics)).astype(x.dtype)
        loss = jnp.asarray(-log_likelihood - log_prior(model), x.dtype)
        return after, put(state[1], index, jnp.concatenate([loss[None], after]))

    return lax.fori_loop(0, count, step, (x, jnp.zeros((_RUN, 1 + len(x)), x.dtype)))[1]


class _Search:
    """EM for every row of an objective."""

    def __init__(
        self,
        objective: Objective,
        iteration: Iteration,
        starts: Vectors,
        limit: int,
        watch: Watcher,
    ) -> None:
        self.objective, self.iteration, self.limit = objective, iteration, limit
        count = len(starts)
        loss, path = self._run(np.arange(count), starts, 1)
        first = Points(starts.copy(), loss[:, 0].copy(), np.zeros_like(starts))
        self.record = Record(objective, first, limit, watch)
        # A run starts where EM has led, or takes a jump from there, which it may take back.
        self.x, self.jump = path[:, -1], np.zeros_like(starts)
        self.extrapolation = Extrapolation(count, objective.layout.kinds, objective.dtype)
        self.mark, self.marked_at = loss[:, 0], np.zeros(count, int)
        self.escaping = np.zeros(count, bool)
        many = np.any(objective.layout.kinds == Kind.LOGIT) and (
            probe_numbers(objective.layout).max() >= _MOST_PROBES
        )
        self.probes = iteration.family.exact and not many

    def _run(self, rows: Rows, x: Vectors, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The losses at `x` and `count - 1` iterates, and those vectors with one more."""
        objective, sent = self.objective, x.astype(self.objective.dtype)
        table = objective.chunks.narrowed(len(rows)).map(
            _iterate,
            (self.iteration._replace(accelerate=False), objective.problem, np.int32(count)),
            len(rows),
            lambda i: (objective.data_of(rows[i]), sent[i]),
        )[:, :count]
        path = np.concatenate([sent[:, None], table[..., 1:]], axis=1, dtype=np.float64)
        sound = np.isfinite(table[..., 0]) & np.isfinite(path[:, :-1]).all(axis=2)
        return np.where(sound, table[..., 0], np.inf).astype(np.float64), path

    def _note(self, rows: Rows, loss: np.ndarray, path: np.ndarray) -> None:
        """Count the sound iterations of a run, as far as each row's limit, and keep the best."""
        record, places = self.record, np.arange(loss.shape[1])
        counts = np.isfinite(loss) & (places < self.limit - record.iterations[rows, None])
        loss = np.where(counts, loss, np.inf)
        so_far = np.minimum(np.minimum.accumulate(loss, axis=1), record.points.loss[rows, None])
        best = np.arange(len(rows)), places[-1] - loss[:, ::-1].argmin(axis=1)
        record.keep_best(rows, Points(path[best], loss[best], np.zeros_like(path[:, 0])))
        record.count(rows.repeat(counts.sum(axis=1)), so_far[counts])

    def _advance(self, rows: Rows, negligible: np.ndarray) -> Bool[np.ndarray, " k"]:
        """Take one run, and say where EM's own iterations did nothing but harm."""
        record, extrapolation = self.record, self.extrapolation
        before, jumped = record.points.loss[rows], self.jump[rows].any(axis=1)
        count = min(_RUN, self.limit - record.iterations[rows].min())
        loss, path = self._run(rows, self.x[rows] + self.jump[rows], count)
        self._note(rows, loss, path)
        sound = np.isfinite(path[:, -1]).all(axis=1) & (loss[:, -1] <= before + negligible)
        kept = sound | ~jumped
        inward = np.abs(path[:, -2]) - np.abs(path[:, -1])
        logits = self.objective.layout.kinds == Kind.LOGIT
        self.escaping[rows[kept]] = (inward[kept][:, logits] > _ESCAPING / _RUN).any(axis=1)
        self.x[rows[kept]], self.jump[rows] = path[kept, -1], 0
        if self.iteration.accelerate:
            extrapolation.judge(rows[jumped], sound[jumped])
            extrapolation.remember(rows[sound], path[sound, 0], path[sound, -1])
            ready = rows[sound & (record.iterations[rows] >= _PLAIN) & record.running[rows]]
            if len(ready):
                self.jump[ready] = extrapolation.guess(ready)
        return ~sound & ~jumped & (before - record.points.loss[rows] <= negligible)

    def _at_rest(self, rows: Rows, negligible: np.ndarray) -> Bool[np.ndarray, " k"]:
        """Whether nothing has been gained of late. A search that has been slow waits longer."""
        self._set_mark(rows[self.mark[rows] - self.record.points.loss[rows] > negligible])
        since = self.marked_at[rows]
        return self.record.iterations[rows] - since >= np.maximum(2 * _RUN, since // 4)

    def _set_mark(self, rows: Rows) -> None:
        self.mark[rows] = self.record.points.loss[rows]
        self.marked_at[rows] = self.record.iterations[rows]

    def _probe(self, rows: Rows, negligible: np.ndarray) -> None:
        """End the searches that are at a maximum, and aim the others where the probes point."""
        here = self.objective.evaluate(rows, self.record.points.x[rows])
        survey = take_survey(self.objective, rows, here)
        unbeaten = here.loss - survey.best.loss <= negligible
        self.record.stop(rows[unbeaten & (survey.promise <= negligible)], Status.CONVERGED)
        z = survey.chart.coordinates(here.x)
        newton = survey.chart.raw(z - survey.scales**2 * survey.chart.gradient(z, here.gradient))
        self.jump[rows] = np.where(unbeaten[:, None], newton, survey.best.x) - self.x[rows]
        self.extrapolation.forget(rows[~unbeaten])
        self._set_mark(rows)

    def _rest(self, rows: Rows) -> None:
        """End the searches that cannot be probed, but those that are leaving a plateau."""
        escaping = self.escaping[rows] & self.iteration.family.exact
        self.record.stop(rows[~escaping & np.isfinite(self.x[rows]).all(axis=1)], Status.CONVERGED)

    def finish(self, tolerance: float) -> Record:
        """Carry every search to its end."""
        record = self.record
        while len(rows := np.flatnonzero(record.running)):
            negligible = tolerance + self.objective.noise(rows, record.points.loss[rows])
            failed = self._advance(rows, negligible)
            idle = failed | self._at_rest(rows, negligible)
            if not self.probes:
                self._rest(rows[idle & ~(failed & self.iteration.family.exact)])
            elif idle.any():
                self._probe(*take((rows, negligible), idle))
            failed = rows[failed & (record.status[rows] != Status.CONVERGED)]
            record.stop(failed, Status.DECREASED)
            record.stop(failed[~np.isfinite(self.x[failed]).all(axis=1)], Status.NON_FINITE)
        return record


def search_by_em(
    objective: Objective,
    iteration: Iteration,
    starts: Vectors,
    max_iterations: int,
    tolerance: float,
    watch: Watcher,
) -> Record:
    """The finished searches from `starts`, one for each row of the objective."""
    return _Search(objective, iteration, starts, max_iterations, watch).finish(tolerance)
