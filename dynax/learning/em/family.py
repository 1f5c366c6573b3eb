"""What a kind of model provides, to be fitted by EM."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
from jaxtyping import Array, Float, PyTree

from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.inference.method import Method

Term = Callable[[Any, Data, PyTree], PyTree]
"""Some sums over one series, from an unwrapped model, the series and its statistics."""

Total = Callable[[Term, Any], PyTree]
"""The sum of a `Term` over all the series, under a wrapped model. It can be differentiated."""


def refusal(reason: str) -> InputError:
    """The error for a model that EM cannot maximise."""
    return InputError(f"EM cannot fit this model: {reason}. Leave out method= to use L-BFGS.")


class Family(abc.ABC):
    """The two steps of EM, in traced code. An instance is static, so it must be hashable."""

    rereads: ClassVar[bool] = False
    """Whether the M-step reads the series again. Statistics may then have a row for each step,
    and are not pooled: `maximise` gets a `Total` in their place."""

    exact: ClassVar[bool] = True
    """Whether the E-step is exact. If it is a search of its own, no probe can judge a maximum."""

    tolerance: ClassVar[float] = 1e-8
    """That of a fit that names none."""

    takes_parametric: ClassVar[bool] = False
    """Whether `of` also takes a `Parametric` that builds the family's kind of model."""

    @classmethod
    @abc.abstractmethod
    def of(cls, model: Any, inference: Method | None) -> Self:
        """The steps for a concrete, wrapped model. Raises a `refusal` if there are none."""

    @abc.abstractmethod
    def expect(self, model: Any, data: Data) -> tuple[PyTree, Float[Array, ""]]:
        """The statistics of one series under an unwrapped model, and its log-likelihood."""

    def pool(self, statistics: PyTree) -> PyTree:
        """The statistics of many series, from a stack of them. All zeros stands for no series."""
        return jax.tree.map(lambda leaf: leaf.sum(axis=0), statistics)

    @abc.abstractmethod
    def maximise(self, model: Any, statistics: PyTree) -> Any:
        """The wrapped `model` at the values that its `statistics` favour."""
