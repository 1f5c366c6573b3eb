"""Structured variational inference, as a method."""

from typing import Any, ClassVar

from jaxtyping import PRNGKeyArray, PyTree

from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.inference.advice import mismatch
from dynax.inference.evidence import Evidence
from dynax.inference.factorial import mean_field
from dynax.inference.method import Method
from dynax.inference.switching.variational import passes as switching
from dynax.inference.variational.ascent import Ascent
from dynax.models.base import StateSpaceModel
from dynax.models.discrete.factorial import FactorialHMM
from dynax.models.switching.linear import SwitchingLinearGaussian

_FACTORISATIONS: dict[type, Any] = {
    SwitchingLinearGaussian: switching,
    FactorialHMM: mean_field,
}
"""For each kind of model, the module that has its passes."""


def _passes_of(model: StateSpaceModel) -> Any:
    for kind, passes in _FACTORISATIONS.items():
        if isinstance(model, kind):
            return passes
    kinds = " or a ".join(f"dx.{kind.__name__}" for kind in _FACTORISATIONS)
    raise mismatch("Variational", f"a {kinds}", model)


def _cannot_filter() -> InputError:
    return InputError(
        "Variational sweeps over a whole series, so it cannot filter, resume or run online. Use "
        "dx.smooth, or another method=."
    )


class Variational(Ascent, Method):
    """Approximates the posterior by independent chains, and bounds the log-likelihood from below.

    Results have a `lower_bound` in place of a `log_likelihood`.

    Args:
        annealing: How many sweeps are annealed.
        temperature: That of the first sweep. It falls geometrically to 1.
        max_sweeps: The most sweeps after those.
        tolerance: The gain in the bound that is not worth another sweep.
    """

    is_bound: ClassVar[bool] = True

    def init(self, model: StateSpaceModel) -> Any:
        """Refused: there are no steps to take one by one."""
        raise _cannot_filter()

    def predict(self, model: StateSpaceModel, state: Any, u: PyTree | None = None) -> Any:
        """Refused, like `init`."""
        raise _cannot_filter()

    def update(self, model: StateSpaceModel, state: Any, y: Any, u: PyTree | None = None) -> Any:
        """Refused, like `init`."""
        raise _cannot_filter()

    def evidence(self, model: StateSpaceModel, data: Data) -> Evidence:
        """The bound, for a fit to raise."""
        return _passes_of(model).evidence(self, model, data)

    def smooth(self, model: StateSpaceModel, data: Data) -> tuple[Any, Evidence]:
        """Each step under the approximation."""
        return _passes_of(model).smooth(self, model, data)

    def forecast(self, model: StateSpaceModel, data: Data, steps: int) -> tuple[Any, Evidence]:
        """The `steps` observations after the data, from the approximation at their last step."""
        return _passes_of(model).forecast(self, model, data, steps)

    def sample_posterior(
        self, model: StateSpaceModel, data: Data, key: PRNGKeyArray, count: int
    ) -> tuple[PyTree, Evidence]:
        """Draws from the approximation."""
        return _passes_of(model).sample_posterior(self, model, data, key, count)
