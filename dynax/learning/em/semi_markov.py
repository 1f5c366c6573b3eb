"""EM for a hidden semi-Markov model.

Once the ages are summed out, the order of the visits and their emissions have the updates of
an `HMM`. The dwell times need only how often a visit of each age went on or ended, in which
the censored last visit counts as having gone on.
"""

from typing import Any, Self

import jax
import paramax
from jaxtyping import Array, Float

from dynax.core.data import Data
from dynax.core.modules import with_fields
from dynax.core.moves import Matrix
from dynax.core.precision import cast
from dynax.inference.method import Method
from dynax.learning.em.ascent import ascend
from dynax.learning.em.discrete import DiscreteFamily, Uses, expected_log
from dynax.learning.em.family import Term, Total
from dynax.learning.layout import named_arrays
from dynax.models.discrete.hsmm import HSMM


class SemiMarkovFamily(DiscreteFamily):
    """The steps for an `HSMM` whose first visit begins at the first step."""

    takes_parametric = False

    @classmethod
    def of(cls, model: HSMM, inference: Method | None) -> Self | Any:
        """A stationary start ties the dwell times to the order, and all then move together."""
        return (DiscreteFamily if model.is_stationary else super()).of(model, inference)

    def expect(self, model: Any, data: Data) -> tuple[Uses, Float[Array, ""]]:
        """One forward-backward pass, with the probabilities by regime."""
        uses, log_likelihood = super().expect(model, data)
        return uses._replace(
            probs=jax.vmap(lambda row: model.regime_probs(row))(uses.probs)
        ), log_likelihood

    def maximise(self, model: HSMM, statistics: Total) -> HSMM:
        """The updates of an `HMM`, and a step for the dwell times."""

        def of_jumps(term: Term, jumps: Any) -> Any:
            def without_ages(plain: Any, data: Data, uses: Uses) -> Any:
                return term(plain, data, Uses(uses.probs, Matrix(uses.counts.matrix)))

            return statistics(without_ages, jumps)

        stays, ends = statistics(
            lambda _, __, uses: (uses.counts.stay, uses.counts.root_of_leave), model
        )

        def height(model: HSMM) -> Array:
            stay, root_of_leave = cast(paramax.unwrap(model), stays.dtype).hazards().as_leaves()
            return expected_log(stays, stay) + expected_log(ends, root_of_leave)

        if named_arrays(model.jumps):
            model = with_fields(model, **vars(super().maximise(model.jumps, of_jumps)))
        return ascend(
            height, model, [name for name in named_arrays(model) if name.startswith("dwell")]
        )
