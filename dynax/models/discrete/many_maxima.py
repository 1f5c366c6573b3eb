"""What a model with interchangeable states provides, to be fitted without a start from the user.

Its likelihood has many maxima, and each comes once for every way of numbering the states.
So a fit searches from several starts that are drawn from the data, and numbers the states of
the best by a rule.
"""

from typing import Any, ClassVar

import numpy as np

from dynax.core.data import Data


class ManyMaxima:
    """A mixin. `series` are on the host, without padding, and NaN in them is missing."""

    default_restarts: ClassVar[int] = 6
    """The restarts of a fit that names none. So few searches share one compilation."""

    @property
    def has_guesses(self) -> bool:
        """Whether the starts are yet to be drawn. If not, a fit takes the model as it is."""
        return True

    def sized(self, series: list[Data]) -> "ManyMaxima":
        """What draws the starts, once all that they must share is settled from all the data."""
        return self

    def drawn(self, series: list[Data], random: np.random.Generator | None) -> Any:
        """A wrapped model to start from: a random one, or the likeliest to succeed.

        Draws differ only in their learned numbers.
        """
        raise NotImplementedError

    def draws(self, series: list[Data], count: int, random: np.random.Generator) -> list[Any]:
        """The first start and `count` more. A model may override this in place of `drawn`."""
        return [self.drawn(series, None), *(self.drawn(series, random) for _ in range(count))]

    def in_order(self, fitted: Any, series: list[Data]) -> Any:
        """A wrapped model with its states renumbered. Only its learned numbers may change."""
        return fitted
