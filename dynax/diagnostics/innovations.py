"""A filter's one-step prediction errors."""

from operator import itemgetter
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PRNGKeyArray

from dynax.api import tasks
from dynax.api.batching import as_series
from dynax.api.running import run_task
from dynax.core.arrays import AnyArray
from dynax.core.data import Data
from dynax.core.frames.labels import Labels, on_sensors
from dynax.core.sequences import Sequences
from dynax.diagnostics.chi_squared import ChiSquared, sum_of_squares
from dynax.inference.method import Method
from dynax.inference.randomised import with_key
from dynax.inference.residuals import Residuals
from dynax.models.base import StateSpaceModel
from dynax.numerics.sharding import indexable


class Innovations(eqx.Module):
    """Each observation less its prediction from the steps before."""

    errors: AnyArray
    """(T, m), NaN where `y` is missing."""
    cov: AnyArray
    """(T, m, m), of all the sensors; infinite where a diffuse state is still undetermined."""
    standardised: AnyArray
    """(T, m) independent standard normals; NaN where `y` is missing or fixes a diffuse state."""

    @property
    def nis(self) -> ChiSquared:
        """The normalised innovation squared."""
        return sum_of_squares(self.standardised)


def _task(
    method: Method | None, model: StateSpaceModel, data: Data, _: None, covariances: bool
) -> tasks.Outcome:
    method, model = tasks.choose(method, model, len(data.y))
    return method.innovations(model, data, covariances)


def _labelled(found: Residuals, labels: Labels | None) -> Innovations:
    error, cov, standardised = found
    return Innovations(on_sensors(error, labels), cov, on_sensors(standardised, labels))


def each_series(
    model: StateSpaceModel, y: Any, inputs: Any, method: Method | None, covariances: bool
) -> list[Innovations]:
    """The innovations of one series or of many, with `cov` only if `covariances`."""
    data = as_series(y, inputs, None, model=model)
    found = run_task(_task, method, model, data, None, covariances)[0]
    if not isinstance(data, Sequences):
        return [_labelled(found, Labels.of(y, inputs))]
    groups, places = indexable(found), data.places.table.tolist()
    return [
        _labelled(jax.tree.map(itemgetter((row, slice(length))), groups[group]), labels)
        for (group, row, length), labels in zip(
            places, data.labels or [None] * len(places), strict=True
        )
    ]


def innovations(
    model: StateSpaceModel,
    y: Any,
    *,
    inputs: Any = None,
    method: Method | None = None,
    key: PRNGKeyArray | None = None,
) -> Any:
    """The `Innovations` of `y`, or for `Sequences` a list with those of each series."""
    found = each_series(model, y, inputs, with_key(method, key), covariances=True)
    return found if isinstance(y, Sequences) else found[0]
