"""A semi-Markov model with a stationary start, rewritten for the search of its best path.

The age of the first visit is unknown, so one path of regimes is many paths of expanded states,
and the best of those need not belong to the best of these. Here the ages are summed out: the
first visit is to a copy of its regime, with the length of what is left of a visit.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from dynax.models.discrete.base import DiscreteModel, Past, with_fields
from dynax.models.discrete.dwell import Hazards
from dynax.models.discrete.hsmm import HSMM


class _UnderWay(HSMM):
    """The K copies come first, and then the regimes."""

    @property
    def size(self) -> int:
        return 2 * super().size

    def hazards(self, ages: int | None = None) -> Hazards:
        whole = super().hazards(ages)
        return jax.tree.map(lambda *both: jnp.concatenate(both), whole.remaining(), whole)

    def first_visit(self, u: PyTree | None, ages: int) -> Float[Array, "2K D"]:
        probs = with_fields(self, HSMM).first_visit(u, ages).sum(axis=1, keepdims=True)
        return jnp.pad(probs, ((0, self.regimes), (0, ages - 1)))

    def next_regimes(self, u: PyTree | None) -> Float[Array, "2K 2K"]:
        return jnp.pad(jnp.tile(super().next_regimes(u), (2, 1)), ((0, 0), (self.regimes, 0)))

    def log_emissions(
        self, y: Float[Array, " m"], u: PyTree | None, past: Past | None
    ) -> Float[Array, " S"]:
        return jnp.tile(super().log_emissions(y, u, past), 2)

    def regime(self, state: Int[Array, ""]) -> Int[Array, ""]:
        return super().regime(state) % self.regimes


def with_one_path_each(model: DiscreteModel) -> DiscreteModel:
    """The same model, in which a semi-Markov path of regimes is one path of expanded states."""
    is_under_way = isinstance(model, HSMM) and model.is_stationary
    return with_fields(model, _UnderWay) if is_under_way else model
