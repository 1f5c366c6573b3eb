"""EM for a factorial model, with an exact or a variational E-step (Ghahramani and Jordan 1997).

Plain probabilities, means and covariances have closed forms. Parameters with bounds or priors,
a stationary start and those of a parametric model take a step of `ascent`.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float

from dynax.core.data import Data
from dynax.core.parameters.bounded import Positive
from dynax.core.parameters.covariance import Covariance
from dynax.core.parameters.free import Free
from dynax.core.parameters.moving import from_counts, is_plain, takes_counts, with_raw
from dynax.core.precision import cast
from dynax.core.whitening import Whitener
from dynax.inference.discrete.method import ForwardBackward
from dynax.inference.factorial import statistics as e_steps
from dynax.inference.method import Method
from dynax.inference.variational.method import Variational
from dynax.learning.em.ascent import ascend
from dynax.learning.em.discrete import expected_log
from dynax.learning.em.family import Family, refusal
from dynax.learning.em.linear_gaussian import raw_noise
from dynax.learning.em.regression import HELD, Regression, best_noise
from dynax.learning.em.statistics import Statistics
from dynax.learning.layout import named_arrays
from dynax.models.discrete.factorial import FactorialHMM
from dynax.models.discrete.members import with_field
from dynax.models.starts import Start


class Sums(NamedTuple):
    """The uses of each chain's probabilities, and the statistics of the regression."""

    first: Float[Array, "M K"]
    moves: Float[Array, "M K K"]
    regression: Statistics


def _plain(model: Any, sums: Sums) -> FactorialHMM:
    return cast(paramax.unwrap(model), sums.first.dtype)


def _height(before: FactorialHMM, sums: Sums, model: FactorialHMM) -> Float[Array, ""]:
    """The expected log-density of the states and the data, from the `sums` under `before`."""
    noise, count = before.noise(), sums.regression.steps
    steps = Regression.of(sums.regression, noise)
    change = (model.means - before.means).reshape(-1, model.sensors).T
    scatter = best_noise(sums.regression, noise, steps, change)
    after = Whitener.of(model.noise(), jnp.ones(model.sensors, bool))
    chains = expected_log(sums.first, model.firsts()) + expected_log(sums.moves, model.matrices())
    return chains + count * (after.log_peak - jnp.sum(after.precision() * scatter) / 2)


def _closed_forms(model: FactorialHMM, sums: Sums) -> dict[str, Any]:
    """The fields that have one, at their new values."""
    found, noise, means, cov = {}, _plain(model, sums).noise(), model.means, model.cov
    if takes_counts(model.initial_probs):
        found["initial_probs"] = from_counts(model.initial_probs, sums.first)
    if takes_counts(model.transition_matrix) and not isinstance(model.initial_probs, Start):
        found["transition_matrix"] = from_counts(model.transition_matrix, sums.moves)
    steps, change = Regression.of(sums.regression, noise), jnp.zeros_like(sums.regression.rz)
    if is_plain(means, Free):
        fixed = means.fixed.array.reshape(-1, model.sensors).T
        labels = np.where(fixed, HELD, np.cumsum(~fixed).reshape(fixed.shape) - 1)
        change = steps.change(labels, noise)
        found["means"] = with_raw(means, means.raw + change.T.reshape(means.shape))
    is_whole = is_plain(cov, Covariance) and not cov.fixed.array.any()
    if is_whole or (is_plain(cov, Positive) and noise.ndim == 1):
        best = best_noise(sums.regression, noise, steps, change)
        found["cov"] = with_raw(cov, raw_noise(cov, best))
    return found


@dataclasses.dataclass(frozen=True)
class FactorialFamily(Family):
    """The steps for a `FactorialHMM`, or for a `Parametric` that builds one."""

    takes_parametric: ClassVar[bool] = True

    method: Any

    @classmethod
    def of(cls, model: Any, inference: Method | None) -> Self:
        """Any constraints and priors will do."""
        if not isinstance(inference, ForwardBackward | Variational | None):
            name = type(inference).__name__
            raise refusal(f"its E-step is dx.ForwardBackward() or dx.Variational(), not a {name}")
        return cls(inference or ForwardBackward())

    def expect(self, model: FactorialHMM, data: Data) -> tuple[Sums, Float[Array, ""]]:
        """The sums of one series, and its log-likelihood or the bound on it."""
        uses, value = (e_steps.exact if self.exact else e_steps.variational)(
            self.method, model, data
        )
        return Sums(uses.first, uses.moves, Statistics.of(uses.regression, [], uses.seen)), value

    def pool(self, statistics: Sums) -> Sums:
        """Sums about the means of all the series."""
        first, moves, regression = statistics
        return Sums(first.sum(axis=0), moves.sum(axis=0), regression.pooled())

    def maximise(self, model: Any, statistics: Sums) -> Any:
        """The closed forms, and then a step for all that is left."""
        before = _plain(model, statistics)
        closed = _closed_forms(model, statistics) if isinstance(model, FactorialHMM) else {}
        for name, parameter in closed.items():
            model = with_field(model, name, parameter)
        left = set(named_arrays(model)) - set(closed)
        return ascend(lambda own: _height(before, statistics, _plain(own, statistics)), model, left)


class VariationalFactorialFamily(FactorialFamily):
    """The same, raising the bound."""

    exact: ClassVar[bool] = False
