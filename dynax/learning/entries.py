"""The entries of a model's wrapped arrays on their natural scale, as one vector.

Everything here is NumPy's work, and compiles nothing.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import paramax
from jaxtyping import Bool, Float, Int, PyTree

from dynax.core.parameters.backend import sigmoid
from dynax.core.parameters.base import ArrayParameter, Kind
from dynax.core.parameters.bounded import Interval, Positive, Simplex
from dynax.core.parameters.covariance import Covariance
from dynax.core.parameters.stable import Autoregression
from dynax.learning.boundaries import Marks, halfway_to_bounds
from dynax.learning.chart import Vectors
from dynax.learning.layout import named_arrays, named_parameters, with_vector
from dynax.models.ready.sums import Sum

Values = Float[np.ndarray, "*batch entries"]

_STEP = 1e-4
"""The relative step for differences of a wrapper's map, whose error is then about 1e-9."""


class Entry(NamedTuple):
    """One number of a wrapped array."""

    label: str
    place: int
    """Where it is in the vector of all entries."""
    fixed: bool


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.ravel() for array in arrays])


def _starts(model: PyTree) -> Int[np.ndarray, " arrays+1"]:
    return np.cumsum([0, *(math.prod(p.fixed.shape) for p in named_arrays(model).values())])


def as_written(model: PyTree, named: dict[str, Any]) -> dict[str, Any]:
    """Something about each parameter, in the order of a sum's parts, which JAX would sort."""
    ranks = {part: rank for rank, part in enumerate(model.parts if isinstance(model, Sum) else ())}
    return dict(sorted(named.items(), key=lambda x: ranks.get(x[0].split(".")[0], len(ranks))))


def natural_values(model: PyTree) -> dict[str, Any]:
    """The value of each wrapper, by name."""
    return as_written(model, {name: p.value for name, p in named_parameters(model).items()})


def _distinct(name: str, parameter: ArrayParameter, start: int) -> Iterator[Entry]:
    fixed = parameter.fixed.array
    for place, index in enumerate(np.ndindex(fixed.shape), start):
        if not isinstance(parameter, Covariance) or index[-2] >= index[-1]:
            yield Entry(name + (str(list(index)) if index else ""), place, bool(fixed[index]))


def distinct_entries(model: PyTree) -> dict[str, Iterator[Entry]]:
    """The entries of each wrapped array, but those above the diagonal of a covariance."""
    arrays = zip(named_arrays(model).items(), _starts(model).tolist(), strict=False)
    return as_written(model, {name: _distinct(name, p, start) for (name, p), start in arrays})


def learned_entries(model: PyTree) -> list[Entry]:
    """The distinct entries that are not fixed."""
    return [
        entry for array in distinct_entries(model).values() for entry in array if not entry.fixed
    ]


def is_fixed(model: PyTree) -> Bool[np.ndarray, " entries"]:
    """Which entries are not learned."""
    return _joined([parameter.fixed.array for parameter in named_arrays(model).values()])


def values_at(model: PyTree, x: Float[np.ndarray, "*batch p"]) -> Values:
    """All entries, at the raw numbers `x`."""
    arrays = named_arrays(with_vector(model, x)).values()
    return np.concatenate([np.reshape(p.value, (*x.shape[:-1], -1)) for p in arrays], axis=-1)


def by_name(model: PyTree, values: np.ndarray, export: Callable[[Any], Any]) -> dict[str, Any]:
    """Something about each entry, arranged like the values of the parameters."""
    pieces = np.split(values, _starts(model)[1:-1], axis=-1)
    arrays = {
        id(parameter): export(piece.reshape(values.shape[:-1] + parameter.fixed.shape))
        for parameter, piece in zip(named_arrays(model).values(), pieces, strict=True)
    }
    replaced = jax.tree.map(
        lambda node: arrays.get(id(node), node),
        named_parameters(model),
        is_leaf=lambda node: isinstance(node, ArrayParameter),
    )
    names = as_written(model, named_parameters(model))
    return {name: paramax.unwrap(replaced[name]) for name in names}


def _after_each(model: PyTree, x: Vectors, change: Vectors) -> Float[np.ndarray, "k p entries"]:
    return values_at(model, x[:, None] + change[..., None] * np.eye(x.shape[1]))


def jacobian(
    model: PyTree, kinds: Int[np.ndarray, " p"], x: Vectors, scales: Vectors
) -> Float[np.ndarray, "k p entries"]:
    """The derivative of each entry in each raw number, which matters on about its scale."""
    step = np.where(kinds == Kind.LINEAR, np.maximum(_STEP * scales, _STEP**2 * np.abs(x)), _STEP)
    step = np.where(step > 0, step, _STEP)
    return (_after_each(model, x, step) - _after_each(model, x, -step)) / (2 * step[..., None])


def moved_by(
    model: PyTree, kinds: Int[np.ndarray, " p"], x: Vectors, numbers: Marks
) -> Bool[np.ndarray, "k entries"]:
    """The entries that depend on any of some raw `numbers`."""
    if not numbers.any():
        return np.zeros((len(x), _starts(model)[-1]), bool)
    # Far out, a logit or a logarithm moves its value by less than rounding.
    x = np.where(numbers & np.isin(kinds, (Kind.LOG, Kind.LOGIT)), np.clip(x, -20, 20), x)
    change = np.where(kinds == Kind.LOGIT, halfway_to_bounds(x, kinds), 0.5)
    change = np.where(kinds == Kind.LINEAR, np.abs(x) + 1, change)
    before = values_at(model, x)[:, None]
    shift = np.abs(_after_each(model, x, change * numbers) - before)
    # Probabilities share what one at 0 leaves, and are none the less certain for that.
    shares = [np.full(p.fixed.shape, isinstance(p, Simplex)) for p in named_arrays(model).values()]
    slight = np.where(_joined(shares), np.minimum(before, 1 - before) / 10, 1e-13 * np.abs(before))
    return ~(shift <= slight).all(axis=1)


def _range(parameter: ArrayParameter) -> tuple[np.ndarray, ...]:
    """The ends of the range of each entry, where they do not depend on other entries."""
    shape, lower, upper = parameter.fixed.shape, -np.inf, np.inf
    match parameter:
        case Positive():
            lower = 0.0
        case Interval():
            lower, upper = parameter.lower, parameter.upper
        case Simplex():
            lower, upper = 0.0, 1.0
        case Covariance():
            lower = np.where(np.eye(shape[-1]), 0, -np.inf)
        case Autoregression():
            upper = np.where(np.arange(shape[0]) == shape[0] - 1, 1, np.inf)
            lower = -upper
    return np.broadcast_to(lower, shape), np.broadcast_to(upper, shape)


def shifted(model: PyTree, values: Values, shift: Values) -> Values:
    """`values + shift` to first order, going by logarithms or logits so as to stay in range."""
    ranges = map(_range, named_arrays(model).values())
    lower, upper = (_joined(list(ends)) for ends in zip(*ranges, strict=True))
    with np.errstate(all="ignore"):
        below, above = values - lower, upper - values
        logit = np.log(below / above) + shift / below + shift / above
        ends = [values, lower + (upper - lower) * sigmoid(logit), values * np.exp(shift / values)]
    return np.select([shift == 0, np.isfinite(upper), np.isfinite(lower)], ends, values + shift)
