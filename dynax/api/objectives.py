"""Turning a model and its data into the objectives that a search minimises.

Call these within the scope of the precision.
"""

from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from dynax.api.batching import Batching, total_log_likelihood
from dynax.api.starting import own_starts
from dynax.api.tasks import evidence
from dynax.core.arrays import AnyArray
from dynax.core.data import Data
from dynax.core.packing import Group
from dynax.core.precision import on_host
from dynax.inference.method import Method
from dynax.learning.chunks import Chunks
from dynax.learning.layout import Layout
from dynax.learning.minibatches import Minibatches, Sample
from dynax.learning.objective import Objective, Problem
from dynax.models.base import StateSpaceModel

Settings = tuple[Batching, Method | None]


def _of_series(settings: Settings, model: StateSpaceModel, data: Data) -> Float[Array, ""]:
    batching, method = settings
    return evidence(method, batching.model_for(model, len(data.y)), data).log_likelihood


def _of_sample(settings: Settings, model: StateSpaceModel, sample: Sample) -> Float[Array, ""]:
    return sample.weight * total_log_likelihood(*settings, model, sample.groups)


def _counted(model: Any, y: AnyArray) -> Bool[AnyArray, "*series T m"]:
    """The values that the likelihood counts. A model with lags only conditions on some."""
    return model.scored(y) if hasattr(model, "scored") else y == y


def _observations(model: StateSpaceModel, group: Group) -> Int[np.ndarray, " series"]:
    """How many values count in each real row."""
    return on_host(_counted(model, group.data.y).sum(axis=(1, 2)))[group.real_rows]


def _objective(
    problem: Problem, observations: Any, dtype: np.dtype, chunks: Chunks, **data: Any
) -> Objective:
    observations = np.atleast_1d(observations)
    series, layout = np.arange(len(observations)), Layout.of(problem.model)
    return Objective(problem.on_device(), layout, dtype, chunks, observations, series, **data)


def for_one_series(
    model: StateSpaceModel, method: Method | None, data: Data, starts: int
) -> Objective:
    """The loss of one series."""
    problem = Problem(_of_series, (Batching(None, len(data.y), 0), method), model, data)
    observations = np.count_nonzero(_counted(model, np.asarray(data.y)))
    return _objective(problem, observations, data.y.dtype, Chunks.for_rows(starts))


def for_all_series(
    model: StateSpaceModel,
    settings: Settings,
    groups: tuple[Group, ...],
    starts: int,
    batch_size: int | None,
) -> Objective:
    """The loss of many series together, held on the devices or sent in minibatches."""
    batching, sample, minibatches = settings[0], None, None
    if batch_size is None:
        sample = Sample(tuple(map(batching.placed, groups)))
    else:
        groups = on_host(groups)
        minibatches = Minibatches(groups, batch_size, batching.placed)
    return _objective(
        Problem(_of_sample, settings, model, sample),
        sum(_observations(model, group).sum() for group in groups),
        groups[0].data.y.dtype,
        Chunks.for_rows(starts),
        minibatches=minibatches,
    )


def for_each_series(
    model: StateSpaceModel, settings: Settings, group: Group, starts: int
) -> Objective:
    """A loss for each series of a group, which stays on the host and goes in chunks."""
    group = on_host(group)
    data, observations = group.data, _observations(model, group)
    if (bad := group.has_bad_inputs).any():
        # A bad input may never reach the likelihood, and must fail its series all the same.
        data = data._replace(y=np.where(bad[:, None, None], np.inf, data.y))
    chunks = Chunks.for_rows(len(observations) * starts, settings[0].mesh)
    problem = Problem(_of_series, settings, model, None)
    own = {"own_data": data, "own_starts": own_starts(model, data)}
    return _objective(problem, observations, data.y.dtype, chunks, **own)
