"""The verbs that only a model with finitely many states has."""

from typing import Any

from jax.sharding import Mesh

from dynax.api import tasks
from dynax.api.batching import as_series
from dynax.api.running import run_task
from dynax.core.arrays import is_pandas
from dynax.core.data import Data
from dynax.core.frames.labels import Labels, on_states
from dynax.core.many_results import by_series
from dynax.inference.method import Method
from dynax.models.base import StateSpaceModel


def _labelled(path: Any, labels: Labels | None) -> Any:
    """A path as a Series, or that of several chains as a DataFrame."""
    if labels is None:
        return path
    table = on_states(path.reshape(len(path), -1), labels)
    return table.iloc[:, 0].rename("regime") if is_pandas(table) and path.ndim == 1 else table


def viterbi(
    model: StateSpaceModel,
    y: Any,
    *,
    inputs: Any = None,
    method: Method | None = None,
    mesh: Mesh | None = None,
) -> Any:
    """The most probable path of regimes: T whole numbers, for each series if there are many.

    Under a trace, where nothing can be raised, a bad model or impossible data give -1.
    """
    data = as_series(y, inputs, mesh, model=model)
    path = run_task(tasks.decode, method, model, data, mesh, "viterbi")[0]
    if isinstance(data, Data):
        return _labelled(path, Labels.of(y) if is_pandas(y) else None)
    paths = by_series(path, data.places)
    return paths if data.labels is None else list(map(_labelled, paths, data.labels, strict=False))


def pair_posteriors(
    model: StateSpaceModel,
    y: Any,
    *,
    inputs: Any = None,
    method: Method | None = None,
    mesh: Mesh | None = None,
) -> Any:
    """Tables (T - 1, K, K): entry (t, i, j) is the probability of regime i at t and j at t + 1."""
    data = as_series(y, inputs, mesh, model=model)
    tables = run_task(tasks.decode, method, model, data, mesh, "pair_posteriors")[0]
    if isinstance(data, Data):
        return tables[1:]
    each = by_series(tables, data.places)
    return [own[1:] for own in each] if isinstance(each, list) else each[:, 1:]
