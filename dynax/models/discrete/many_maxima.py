"""What a model with interchangeable states provides, to be fitted without a start from the user.

Its likelihood has many maxima, and each comes once for every way of numbering the states.
So a fit searches from several starts that are drawn from the data, and numbers the states of
the best by a rule.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from dynax.core.data import Data, as_rows
from dynax.core.precision import on_host
from dynax.models.parametric import named_inputs

Random = np.random.Generator | None
"""The source of a random start, or None for the start that is likeliest to succeed."""


def one_by_one(
    drawn: Callable[[list[Data], Random], Any], series: list[Data], count: int, random: Random
) -> list[Any]:
    """The `draws` of a model whose starts are each `drawn` on their own."""
    return [drawn(series, None), *(drawn(series, random) for _ in range(count))]


class ManyMaxima(abc.ABC):
    """A mixin. `series` are on the host, without padding, and NaN in them is missing."""

    default_restarts: ClassVar[int] = 6
    """The restarts of a fit that names none. So few searches share one compilation."""

    @property
    def has_guesses(self) -> bool:
        """Whether the starts are yet to be drawn. If not, a fit takes the model as it is."""
        return True

    def sized(self, series: list[Data]) -> ManyMaxima:
        """What draws the starts, once all that they must share is settled from all the data."""
        return self

    @abc.abstractmethod
    def draws(self, series: list[Data], count: int, random: np.random.Generator) -> list[Any]:
        """Wrapped models to start from: the likeliest to succeed, and `count` more.

        They differ only in their learned numbers.
        """

    def first_start(self, series: list[Data]) -> Any:
        """The first of the `draws`, or the model itself if it has its values."""
        with np.errstate(all="ignore"):
            return self.draws(series, 0, np.random.default_rng(0))[0] if self.has_guesses else self

    def started_from(self, y: Any, inputs: Any = None) -> Any:
        """The wrapped model from which a fit to this series starts first."""
        return self.first_start([on_host(as_rows(y, named_inputs(self, inputs)))])

    def in_order(self, fitted: Any, series: list[Data]) -> Any:
        """A wrapped model with its states renumbered. Only its learned numbers may change."""
        return fitted
