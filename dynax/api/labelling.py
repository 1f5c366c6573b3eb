"""Giving a verb's result the labels of the pandas data that it came from."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from dynax.core.arrays import is_pandas, is_traced
from dynax.core.data import Data
from dynax.core.errors import InputError, naming_series
from dynax.core.frames.labels import Labels, on_sensors, on_states
from dynax.core.frames.spacing import check_spacing, labels_ahead
from dynax.core.results import Forecast
from dynax.core.sequences import Sequences
from dynax.models.base import StateSpaceModel


def _labelled(result: Forecast, of_y: Callable[..., Any], of_states: Callable[..., Any]) -> Any:
    return eqx.tree_at(lambda r: r.states, result.labelled(of_y), result.states.labelled(of_states))


def labelled_forecast(
    result: Forecast,
    model: StateSpaceModel,
    data: Data | Sequences,
    labels: Labels | None,
    steps: int,
) -> Forecast:
    """The forecast under the stamps of its steps. `Sequences` have labels of their own."""
    if isinstance(data, Data):
        if labels is None:
            return result
        ahead = labels_ahead(labels, model, data.inputs, steps)
        return _labelled(result, lambda x: on_sensors(x, ahead), lambda x: on_states(x, ahead))
    if data.labels is None or is_traced(result):
        return result
    each = []
    for number, own in enumerate(data.labels):
        with naming_series(number):
            each.append(labels_ahead(own, model, data.data(number).inputs, steps))
    return _labelled(
        result,
        lambda x: list(map(on_sensors, x, each, strict=False)),
        lambda x: list(map(on_states, x, each, strict=False)),
    )


def check_input_spacing(inputs: Any, model: StateSpaceModel, data: Any) -> None:
    """Check the index of pandas inputs where there is no `y` to have one."""
    stamped = next(filter(is_pandas, jax.tree.leaves(inputs)), None)
    try:
        check_spacing(Labels.of(stamped), model, data.inputs)
    except InputError as error:
        raise InputError(f"y would have the index of the inputs. {error}") from None
