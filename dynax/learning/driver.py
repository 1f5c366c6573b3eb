"""Running the searches of a fit: every start of every series, a group at a time."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray, Shaped

from dynax.learning.chunks import take
from dynax.learning.collapse import mark_collapses, without_collapses
from dynax.learning.em.loop import Iteration, search_by_em
from dynax.learning.lbfgs import search_by_lbfgs
from dynax.learning.memory import memory_size
from dynax.learning.noisy import search_with_noise
from dynax.learning.objective import Objective
from dynax.learning.optimizers import search_by_optimizer
from dynax.learning.progress import Watcher, watching
from dynax.learning.record import Record, Status
from dynax.learning.restarts import best_starts, draw_starts, generator
from dynax.learning.stochastic import search_by_minibatches
from dynax.learning.survey import probe_numbers

_GROUP_NUMBERS = 2**18
"""About how many numbers the searches of one group hold, which bounds a fit's memory."""


class Options(NamedTuple):
    """The checked options of a fit."""

    optimizer: Any
    max_iterations: int
    tolerance: float
    restarts: int
    key: PRNGKeyArray | None
    progress: bool | None
    em: Iteration | None = None
    noisy: bool = False
    """Whether the likelihood is an estimate that no fixed key makes smooth."""
    trains_network: bool = False


class Outcome(NamedTuple):
    """The best search of each series."""

    x: Float[np.ndarray, "series p"]
    log_likelihood: Float[np.ndarray, " series"]
    log_prior: Float[np.ndarray, " series"]
    status: Shaped[np.ndarray, " series"]
    iterations: Int[np.ndarray, " series"]
    observations: Int[np.ndarray, " series"]
    maxima: Float[np.ndarray, "series starts"]
    histories: Float[np.ndarray, " entries"]
    """The history of each series, end to end."""

    def in_order(self, order: Int[np.ndarray, " series"]) -> Outcome:
        """The outcome with its series rearranged."""
        histories = np.split(self.histories, np.cumsum(self.iterations + 1)[:-1])
        rearranged = take(self._replace(histories=None), order)
        return rearranged._replace(histories=np.concatenate([histories[i] for i in order]))


def conclude(objective: Objective, record: Record, starts: int, tolerance: float) -> Outcome:
    """The outcome of finished searches, of which each series has `starts` in a row."""
    loss = record.points.loss
    # Of searches that reached the same maximum, one that converged is the one to report.
    margin = tolerance + objective.noise(np.arange(len(loss)), loss)
    margin = np.where(record.status == Status.CONVERGED, margin, 0)
    sound = without_collapses(loss.reshape(-1, starts), record.status.reshape(-1, starts))
    rows = best_starts(sound, margin.reshape(-1, starts))
    rows += starts * np.arange(len(rows))
    x, parts = record.points.x[rows], np.stack([-loss[rows], np.zeros(len(rows))], axis=1)
    unknown = np.isinf(loss[rows]) | objective.layout.has_priors
    if unknown.any():
        parts[unknown] = objective.parts(rows[unknown], x[unknown])[:, :2]
    histories = record.histories()
    return Outcome(
        x=x,
        log_likelihood=parts[:, 0],
        log_prior=parts[:, 1],
        status=record.status[rows],
        iterations=record.iterations[rows],
        observations=objective.observations[objective.series[rows]],
        maxima=-sound,
        histories=np.concatenate([histories[row] for row in rows]),
    )


def _search_rows(
    objective: Objective, x: Float[np.ndarray, "rows p"], options: Options, watch: Watcher
) -> Record:
    limit = options.max_iterations
    if options.em is not None:
        return search_by_em(objective, options.em, x, limit, options.tolerance, watch)
    record = Record(objective, objective.evaluate(np.arange(len(x)), x), limit, watch)
    minibatches, samples = objective.minibatches, None
    if minibatches is not None and options.key is not None:
        samples = minibatches.endless(generator(options.key))
    if options.optimizer is None:
        search_by_lbfgs(objective, record, options.tolerance)
    elif options.noisy:
        search_with_noise(
            objective, record, limit, options.optimizer, samples, options.trains_network
        )
    elif minibatches is not None and samples is not None:
        search_by_minibatches(
            objective, record, options.tolerance, options.optimizer, samples, minibatches.per_epoch
        )
    elif record.running.any():
        search_by_optimizer(objective, record, options.tolerance, options.optimizer)
    return record


def _search_group(
    objective: Objective, starts: Float[np.ndarray, "s p"], options: Options, watch: Watcher
) -> Outcome:
    x = np.tile(starts, (len(objective.series), 1))
    objective = objective._replace(series=np.repeat(objective.series, len(starts)))
    if objective.own_starts is not None:
        x += objective.own_starts[objective.series] - starts[0]
    if objective.drawn_starts is not None:
        drawn = objective.drawn_starts[objective.series, np.arange(len(x)) % len(starts)]
        x = np.where(np.isfinite(drawn), drawn, x)
    record = _search_rows(objective, x.copy(), options, watch)
    mark_collapses(objective, record, x, climbs=options.optimizer is None)
    watch(record)
    return conclude(objective, record, len(starts), options.tolerance)


def _groups(objective: Objective, starts: int) -> Iterator[Objective]:
    """The objective for as many of its series at a time as fit in bounded memory."""
    size = len(objective.layout.start)
    remembered = memory_size(size) * (2 * size + memory_size(size))
    per_series = starts * (remembered + size * probe_numbers(objective.layout).max())
    group = max(_GROUP_NUMBERS // per_series, objective.chunks.width // starts, 1)
    for series in np.split(objective.series, range(group, len(objective.series), group)):
        yield objective._replace(series=series)


def search(objectives: Sequence[Objective], options: Options) -> Outcome:
    """Fit each series of each objective. All are of one model."""
    starts = draw_starts(objectives[0].layout, options.restarts, options.key)
    count = len(starts) * sum(len(objective.series) for objective in objectives)
    # Searches try points at which the loss overflows, and read the infs and NaNs they get.
    with watching(count, options.progress) as watch, np.errstate(all="ignore"):
        outcomes = [
            _search_group(group, starts, options, watch)
            for objective in objectives
            for group in _groups(objective, len(starts))
        ]
    return jax.tree.map(lambda *groups: np.concatenate(groups), *outcomes)
