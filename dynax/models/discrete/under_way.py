"""A semi-Markov model whose first visit is under way, rewritten for the search of its best path.

The age of the first visit is unknown, so one path of regimes is many paths of expanded states,
and the best of those need not belong to the best of these. Here the ages are summed out: the
first visit is to a copy of its regime, with the length of what is left of a visit.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from dynax.core.modules import with_fields
from dynax.models.discrete.base import Past
from dynax.models.discrete.dwell import Hazards
from dynax.models.discrete.hsmm import HSMM
from dynax.numerics.semirings import log_sum


class UnderWay(HSMM):
    """The K copies come first, and then the regimes."""

    log_ages: Float[Array, "K D"]
    """The log-probability of each regime and age at the first step."""

    @classmethod
    def of(cls, model: HSMM, log_probs: Float[Array, " S"]) -> UnderWay:
        """An unwrapped model, from the prediction for its first step."""
        return with_fields(model, cls, log_ages=log_probs.reshape(model.regimes, -1))

    @property
    def size(self) -> int:
        """Twice the model's."""
        return 2 * super().size

    def hazards(self, ages: int | None = None) -> Hazards:
        """Those of the copies, and then the model's."""
        whole = super().hazards(ages)
        first = whole.remaining(self.log_ages.astype(whole.log_stay.dtype))
        return jax.tree.map(lambda *both: jnp.concatenate(both), first, whole)

    def log_first(self) -> Float[Array, "2K D"]:
        """The log-probabilities at the first step, where a copy begins."""
        padding = (0, self.regimes), (0, self.ages - 1)
        return jnp.pad(log_sum(self.log_ages, 1)[:, None], padding, constant_values=-jnp.inf)

    def first_visit(self, u: PyTree | None, ages: int) -> Float[Array, "2K D"]:
        """The same as probabilities."""
        return jnp.exp(self.log_first())

    def next_regimes(self, u: PyTree | None) -> Float[Array, "2K 2K"]:
        """No visit is followed by a copy."""
        return jnp.pad(jnp.tile(super().next_regimes(u), (2, 1)), ((0, 0), (self.regimes, 0)))

    def log_emissions(
        self, y: Float[Array, " m"], u: PyTree | None, past: Past | None
    ) -> Float[Array, " S"]:
        """A copy emits as its regime does."""
        return jnp.tile(super().log_emissions(y, u, past), 2)

    def regime(self, state: Int[Array, ""]) -> Int[Array, ""]:
        """The regime, or the one that is copied."""
        return super().regime(state) % self.regimes
