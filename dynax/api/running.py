"""Running a task on a verb's data, with as many expanded states as they turn out to need."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from dynax.api.batching import Batching, Task, run_many
from dynax.core.arrays import AnyArray, is_traced
from dynax.core.data import Data
from dynax.core.errors import TruncationError
from dynax.core.precision import Precision
from dynax.core.sequences import Sequences
from dynax.inference.failures import explain_failure
from dynax.inference.method import Method
from dynax.models.base import StateSpaceModel
from dynax.models.discrete.base import DiscreteModel
from dynax.numerics.double import is_tracing


def run_once(
    task: Task,
    method: Method | None,
    model: StateSpaceModel,
    data: Data | Sequences,
    mesh: Mesh | None,
    *options: Any,
    key: PRNGKeyArray | None = None,
    ahead: int = 0,
) -> tuple[Any, AnyArray]:
    """The task's result, by group if there are many series, and the log-likelihood."""
    if isinstance(data, Sequences):
        batching = Batching.of(model, data, mesh, ahead)
        return run_many(task, batching, method, model, data, data.groups, key, *options)
    first, *others = (
        method.forms_to_try() if isinstance(method, Method) and not is_tracing() else [method]
    )
    run = Precision.of(data.y).run
    result, found = run(task, first, model, data, key, *options)
    for other in others:
        if found is not None and not math.isfinite(found.log_likelihood):
            result, found = run(task, other, model, data, key, *options)
    if found is None:
        return result, None
    explain_failure(model, data, found)
    return result, found.log_likelihood


def truncations(model: Any, data: Data | Sequences, ahead: int = 0) -> Iterator[Any]:
    """Those of the model, unless a trace hides whether they are refused."""
    is_truncated = isinstance(model, DiscreteModel) and model.is_truncated
    if not is_truncated or is_tracing() or is_traced((model, data)):
        return iter(())
    steps = len(data.y) if isinstance(data, Data) else int(max(data.lengths))
    return model.truncations(steps + ahead)


def with_enough_states[Found](
    attempt: Callable[[Any], Found], model: Any, data: Data | Sequences, ahead: int = 0
) -> Found:
    """`attempt` on the first of the `truncations` that is not refused, or else on the model."""
    for trial in truncations(model, data, ahead):
        with contextlib.suppress(TruncationError):
            return attempt(trial)
    return attempt(model)


def run_task(
    task: Task,
    method: Method | None,
    model: StateSpaceModel,
    data: Data | Sequences,
    *rest: Any,
    key: PRNGKeyArray | None = None,
    ahead: int = 0,
) -> tuple[Any, AnyArray]:
    """`run_once`, `with_enough_states`."""

    def attempt(model: StateSpaceModel) -> tuple[Any, AnyArray]:
        return run_once(task, method, model, data, *rest, key=key, ahead=ahead)

    return with_enough_states(attempt, model, data, ahead)
