"""Residuals for models with regimes, whose predictions are mixtures and not Gaussian."""

from typing import Any

from jaxtyping import PRNGKeyArray

from dynax.api import tasks
from dynax.api.batching import as_series
from dynax.api.running import run_task
from dynax.core.checks import check_key
from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.frames.labels import Labels, on_sensors
from dynax.core.many_results import by_series
from dynax.core.sequences import Sequences
from dynax.inference.discrete import residuals
from dynax.models.base import StateSpaceModel
from dynax.models.discrete.base import DiscreteModel


def _task(
    _: None, model: StateSpaceModel, data: Data, key: PRNGKeyArray | None, ordinary: bool
) -> tasks.Outcome:
    model = tasks.unwrapped(model, len(data.y))
    if not isinstance(model, DiscreteModel):
        raise InputError(
            "pseudo_residuals needs a model with finitely many states, such as a dx.HMM, not a "
            f"{type(model).__name__}. Use dx.innovations."
        )
    return residuals.pseudo_residuals(model, data, key, ordinary)


def pseudo_residuals(
    model: StateSpaceModel,
    y: Any,
    *,
    kind: str = "forecast",
    inputs: Any = None,
    key: PRNGKeyArray | None = None,
) -> Any:
    """Each observation's place in its predictive distribution, as a standard normal quantile.

    The result is (T, m), or a list of such for `Sequences`, with NaN where `y` is missing. Each
    sensor is also given those before it at its own step.

    Args:
        model: Any model with finitely many states.
        y: The data.
        kind: "forecast" predicts from the earlier steps, which makes the residuals of a right
            model independent. "ordinary" predicts from all other steps, which finds outliers.
        inputs: As in `filter`.
        key: A count covers an interval of places. With a key it gets a random one, which is
            exactly normal; without, the middle.
    """
    if kind not in ("forecast", "ordinary"):
        raise InputError(f'kind must be "forecast" or "ordinary", not {kind!r}.')
    data, key = as_series(y, inputs, None, model=model), key if key is None else check_key(key)
    found = run_task(_task, None, model, data, None, kind == "ordinary", key=key)[0]
    if not isinstance(data, Sequences):
        return on_sensors(found, Labels.of(y, inputs))
    labels = data.labels or [None] * len(data)
    return list(map(on_sensors, by_series(found, data.places), labels, strict=False))
