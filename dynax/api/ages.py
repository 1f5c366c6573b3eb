"""Giving a semi-Markov model as many ages as the data turn out to need."""

from collections.abc import Callable
from typing import Any, TypeVar

from dynax.core.arrays import is_traced
from dynax.core.data import Data
from dynax.core.errors import TruncationError
from dynax.core.sequences import Sequences
from dynax.models.discrete.base import with_fields
from dynax.models.discrete.hsmm import HSMM
from dynax.numerics.double import is_tracing

Found = TypeVar("Found")

_FIRST = 64
_GROWTH = 4
"""Each number of ages is compiled apart, so few are tried."""


def with_enough_ages(
    attempt: Callable[[Any], Found], model: Any, data: Data | Sequences, ahead: int = 0
) -> Found:
    """`attempt(model)`. A `max_dwell` that was left out is raised until it is not refused."""
    is_open = isinstance(model, HSMM) and model.max_dwell is None and model.is_truncated
    if not is_open or is_tracing() or is_traced((model, data)):
        return attempt(model)
    steps, ages = (
        ahead + (len(data.y) if isinstance(data, Data) else int(max(data.lengths))),
        _FIRST,
    )
    while ages <= steps or model.is_stationary:
        try:
            return attempt(with_fields(model, max_dwell=ages))
        except TruncationError:
            ages *= _GROWTH
    return attempt(with_fields(model, max_dwell=steps + 1))
