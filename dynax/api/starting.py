"""Where a fit or a chain starts: at values chosen from the data, if nobody gave any."""

import math

import jax
import numpy as np
from jaxtyping import Float

from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.precision import Precision, on_host
from dynax.core.sequences import Sequences
from dynax.learning.layout import priors, vector_of
from dynax.models.base import StateSpaceModel
from dynax.models.discrete.many_maxima import ManyMaxima
from dynax.models.parametric import Parametric


def precision_of(data: Data | Sequences) -> Precision:
    """That of the observations."""
    return Precision.of(data.y if isinstance(data, Data) else data.groups[0].data.y)


def check_prior_densities(model: StateSpaceModel, precision: Precision) -> None:
    """Refuse a start that a prior rules out."""
    for name, parameter in priors(model).items():
        if not math.isfinite(precision.run(type(parameter).log_prior, parameter)):
            raise InputError(f"{name} starts at a value to which its prior gives no density.")


def each_series(data: Data | Sequences) -> list[Data]:
    """The series on the host, without padding."""
    if isinstance(data, Data):
        return [on_host(data)]
    many: Sequences = on_host(data)
    return [many.data(number) for number in range(len(many))]


def started(model: StateSpaceModel, data: Data | Sequences) -> StateSpaceModel:
    """The model from which to fit these data. Of many series, the longest speaks for all."""
    if isinstance(model, ManyMaxima) and model.has_guesses:
        return model.first_start(each_series(data))
    if not isinstance(model, Parametric) or not model.has_guesses:
        return model
    longest = data if isinstance(data, Data) else data.data(int(np.argmax(data.lengths)))
    return model.guessed(on_host(longest))


def own_starts(model: StateSpaceModel, batch: Data) -> Float[np.ndarray, "series p"] | None:
    """A starting vector for each row of a batch on the host, unless they share the model's."""
    if not isinstance(model, Parametric) or not model.has_guesses:
        return None

    def series(row: int) -> Data:
        steps = slice(None if batch.length is None else batch.length[row])
        return jax.tree.map(lambda x: x[row, steps], Data(batch.y, batch.inputs))

    return np.asarray(vector_of(model, model.guessed([*map(series, range(len(batch.y)))])))
