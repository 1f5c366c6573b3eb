"""Giving a verb's result the labels of the pandas data that it came from."""

from typing import Any

import equinox as eqx
import jax

from dynax.core.arrays import is_pandas, is_traced
from dynax.core.data import Data
from dynax.core.errors import InputError, naming_series
from dynax.core.frames.labels import Labels, on_sensors, on_states, with_mean
from dynax.core.frames.spacing import check_spacing, labels_ahead
from dynax.core.results import Forecast
from dynax.core.sequences import Sequences
from dynax.models.base import StateSpaceModel


def _with_means(result: Forecast, of_y: Any, of_states: Any) -> Forecast:
    return eqx.tree_at(
        lambda r: r.states, with_mean(result, of_y), with_mean(result.states, of_states)
    )


def labelled_forecast(
    result: Forecast, model: StateSpaceModel, data: Data | Sequences, labels: Labels | None
) -> Forecast:
    """The forecast under the stamps of its steps. `Sequences` have labels of their own."""
    if isinstance(data, Data):
        if labels is None:
            return result
        ahead = labels_ahead(labels, model, data.inputs, len(result.mean))
        return _with_means(
            result, on_sensors(result.mean, ahead), on_states(result.states.mean, ahead)
        )
    if data.labels is None or is_traced(result):
        return result
    each = []
    for number, own in enumerate(data.labels):
        with naming_series(number):
            each.append(labels_ahead(own, model, data.data(number).inputs, result.mean.shape[1]))
    of_y, of_states = map(on_sensors, result.mean, each), map(on_states, result.states.mean, each)
    return _with_means(result, list(of_y), list(of_states))


def check_input_spacing(inputs: Any, model: StateSpaceModel, data: Any) -> None:
    """Check the index of pandas inputs where there is no `y` to have one."""
    stamped = next(filter(is_pandas, jax.tree.leaves(inputs)), None)
    try:
        check_spacing(Labels.of(stamped), model, data.inputs)
    except InputError as error:
        raise InputError(f"y would have the index of the inputs. {error}") from None
