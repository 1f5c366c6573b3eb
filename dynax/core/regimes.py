"""What the verbs return for a model with finitely many states."""

from typing import ClassVar

from dynax.core.arrays import AnyArray
from dynax.core.results import Stepwise


class Regimes(Stepwise):
    """The probability of each regime at each step: `probs` is (T, K)."""

    labelled_fields: ClassVar[tuple[str, ...]] = ("probs",)

    probs: AnyArray


class RegimePosterior(Regimes):
    """The regimes' probabilities given the data, and the data's `log_likelihood`."""

    log_likelihood: AnyArray
