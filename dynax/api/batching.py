"""Running a task on every series of a `Sequences`, on one device or across a mesh.

Each group of series is one `vmap` of the task, so every model and method is batched
with no code of its own.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from dynax.api import tasks
from dynax.core.arrays import AnyArray, is_traced
from dynax.core.data import Data, as_data
from dynax.core.errors import InputError, naming_series
from dynax.core.packing import Group
from dynax.core.precision import Precision, call_compiled, to_host
from dynax.core.sequences import Sequences
from dynax.core.time_variation import per_step_shapes, with_length
from dynax.inference.evidence import Evidence
from dynax.inference.failures import COLLAPSED, explain_failure, warn_of_collapse
from dynax.inference.method import Method
from dynax.inference.randomised import for_series
from dynax.models.base import StateSpaceModel
from dynax.models.parametric import Parametric, named_inputs
from dynax.numerics.double import is_tracing
from dynax.numerics.pieces import in_pieces, rows_per_piece
from dynax.numerics.sharding import declare_mesh, map_rows, shard_rows

Task = Callable[..., tasks.Outcome]


def as_sequences(series: Any, inputs: Any) -> Sequences:
    """Many series with their inputs, which may come inside the `Sequences` or beside it."""
    if not isinstance(series, Sequences):
        return Sequences(series, inputs)
    if inputs is None:
        return series
    if series.groups[0].data.inputs is not None:
        raise InputError("inputs were given twice: here, and to dx.Sequences.")
    return Sequences([series[number] for number in range(len(series))], inputs)


def as_series(
    y: Any, inputs: Any, mesh: Mesh | None, ahead: int = 0, model: StateSpaceModel | None = None
) -> Data | Sequences:
    """A verb's data, as one series or as many. With a mesh, a (B, T, m) array is many.

    A `model` that keeps time lets an uneven pandas index through.
    """
    if model is not None:
        tasks.check_is_model(model)
    inputs = named_inputs(model, inputs)
    if not isinstance(y, Sequences):
        if mesh is None:
            return as_data(y, inputs, ahead, model)
        if getattr(y, "ndim", None) != 3:
            raise InputError("mesh spreads many series over devices, so y must be dx.Sequences.")
    many = as_sequences(y, inputs)
    many.check_inputs()
    return many


class Batching(NamedTuple):
    """What is static about a run over many series."""

    mesh: Mesh | None
    entries: int | None
    """How many entries `per_step` quantities must have, if the model may have any."""
    ahead: int

    @classmethod
    def of(
        cls, model: StateSpaceModel, many: Sequences, mesh: Mesh | None, ahead: int = 0
    ) -> Batching:
        """Check the mesh, any pandas indexes, and that inputs reach `ahead` steps past the data."""
        if not isinstance(mesh, Mesh | None):
            raise InputError(f"mesh must be a jax.sharding.Mesh, not a {type(mesh).__name__}.")
        if many.groups[0].data.inputs is not None and many.ahead != ahead:
            raise InputError(
                f"inputs have {many.ahead} rows more than their series, but need {ahead} more."
            )
        many.check_spacing(model)
        # Left out where it can be, or each new longest series would compile again.
        varies = isinstance(model, Parametric) or any(per_step_shapes(model))
        return cls(mesh, int(many.lengths.max()) + ahead if varies else None, ahead)

    def placed(self, group: Group) -> Group:
        """The group on the mesh's devices, padded so that they have equally many rows."""
        if self.mesh is None:
            return group
        count = len(group.series)
        return shard_rows(group.with_rows(count + -count % self.mesh.size), self.mesh)

    def model_for(self, model: StateSpaceModel, length: int) -> StateSpaceModel:
        """The unwrapped model, for series padded to `length`."""
        return with_length(tasks.unwrapped(model, self.entries), length + self.ahead)


def _on_group(
    task: Task,
    batching: Batching,
    method: Method | None,
    model: StateSpaceModel,
    group: Group,
    key: PRNGKeyArray | None,
    *options: Any,
) -> tasks.Outcome:
    def on_series(shared: tuple, row: Group) -> tasks.Outcome:
        method, model, key, options = shared
        own_key = None if key is None else jax.random.fold_in(key, row.series)
        return task(for_series(method, row.series), model, row.data, own_key, *options)

    model = batching.model_for(model, group.data.y.shape[1])
    return map_rows(on_series, batching.mesh, (method, model, key, options), group)


def _sum_over_series(group: Group, found: Evidence) -> Float[Array, ""]:
    return jnp.sum(jnp.where(group.series >= 0, found.log_likelihood, 0))


def total_log_likelihood(
    batching: Batching, method: Method | None, model: StateSpaceModel, groups: Sequence[Group]
) -> Float[Array, ""]:
    """The log-likelihood of groups that have been `placed`, for use in traced code."""
    found = [_on_group(tasks.log_likelihood, batching, method, model, g, None)[1] for g in groups]
    return jnp.sum(jnp.stack(list(map(_sum_over_series, groups, found, strict=False))))  # pyright: ignore


def _with_total(
    task: Task, batching: Batching, method: Any, model: Any, group: Group, *rest: Any
) -> tuple:
    result, found = _on_group(task, batching, method, model, group, *rest)
    return result, found, None if found is None else _sum_over_series(group, found)


def _are_alike(data: Data) -> bool:
    """Whether the series differ only in their observed values."""
    missing = np.isnan(np.asarray(data.y))
    same_length = data.length is None or np.ptp(np.asarray(data.length)) == 0
    return bool(data.inputs is None and same_length and (missing == missing[:1]).all())


def _on_piece(
    alike: bool, task: Task, batching: Batching, method: Any, model: Any, *rest: Any
) -> tasks.Outcome:
    """`_on_group`, with one row of covariances where they are the same for all."""
    result, found = _on_group(task, batching, method, model, *rest)
    if alike and tasks.is_kalman(method, model):
        result = eqx.tree_at(lambda post: post.cov, result, result.cov[:1])
    return result, found


def _run_group(
    task: Task, batching: Batching, method: Any, model: Any, group: Group, *rest: Any
) -> tuple:
    """The group's result, its evidence and its total, as the user gets them."""
    precision, size = Precision.of(group.data.y), rows_per_piece(group.data.y.shape[1])
    streams = precision.on_host and batching.mesh is None and not is_tracing()
    if not streams or len(group.series) < 2 * size:
        with precision.scope():
            placed = batching.placed(group)
        outcome = precision.run(_with_total, task, batching, method, model, placed, *rest)
        hidden = batching.mesh is not None and precision.on_host and is_tracing()
        return declare_mesh(outcome, batching.mesh) if hidden else outcome
    alike = task is tasks.posterior and _are_alike(group.data)
    run = functools.partial(call_compiled, _on_piece, alike, task, batching, method, model)
    with precision.scope():
        result, found = in_pieces(lambda piece: run(piece, *rest), group, size)
    return result, found, None if found is None else found.log_likelihood[group.real_rows].sum()


def _explain_first_failure(
    model: StateSpaceModel, many: Sequences, group: Group, found: Evidence
) -> None:
    rows, failed = group.real_rows, ~np.isfinite(np.asarray(found.log_likelihood))
    for row in rows[failed[rows]]:
        number = int(group.series[row])
        with naming_series(number):
            explain_failure(model, many.data(number), jax.tree.map(itemgetter(row), found))


def _warn_of_first_collapse(group: Group, found: Evidence) -> None:
    rows = group.real_rows
    for row in rows[np.asarray(found.sound_steps)[rows] <= COLLAPSED][:1]:
        own = jax.tree.map(itemgetter(row), found)
        warn_of_collapse(own, series=f" of series {int(group.series[row])}")


def run_many(
    task: Task,
    batching: Batching,
    method: Method | None,
    model: StateSpaceModel,
    many: Sequences,
    groups: Iterable[Group],
    *rest: Any,
) -> tuple[tuple[PyTree, ...], AnyArray]:
    """The results of some `groups` of the series of `many`, and their log-likelihood."""
    results, totals = [], []
    for group in groups:
        result, found, total = _run_group(task, batching, method, model, group, *rest)
        if found is not None and not is_traced(total) and not math.isfinite(total):
            _explain_first_failure(model, many, group, jax.tree.map(to_host, found))
        elif found is not None and method is not None and not is_traced(total):
            _warn_of_first_collapse(group, jax.tree.map(to_host, found))
        results.append(result)
        totals.append(total)
    return tuple(results), None if totals[0] is None else sum(totals[1:], totals[0])
