"""The hidden semi-Markov model."""

from collections.abc import Iterator
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from dynax.core.arrays import is_traced
from dynax.core.categorical import Categorical
from dynax.core.checks import check_count
from dynax.core.distributions.base import Distribution
from dynax.core.distributions.mixture import Mixture
from dynax.core.distributions.stacks import check_any, check_stack
from dynax.core.errors import InputError
from dynax.core.modules import with_fields
from dynax.core.parameters import unwrap
from dynax.core.per_state import as_emissions
from dynax.core.time_variation import is_per_step, per_step_shapes
from dynax.models.discrete.base import DiscreteModel, Past, check_size
from dynax.models.discrete.dwell import Hazards, Visits
from dynax.models.discrete.hmm import HMM, is_function
from dynax.models.starts import Start

TRACED_DWELL = 256
"""The ages tracked where `max_dwell` is not given and the data cannot be consulted."""


def _counts_steps(dwell: Any) -> bool:
    if isinstance(dwell, Mixture):
        return _counts_steps(dwell.components)
    is_ours = isinstance(dwell, Distribution) and not isinstance(dwell, Categorical)
    is_one = hasattr(dwell, "log_prob") and not isinstance(dwell, type)
    return is_one and bool(getattr(dwell, "is_discrete", not is_ours))


def _check_dwell(dwell: Any, regimes: int) -> None:
    if not _counts_steps(dwell):
        raise InputError(
            "dwell must be one distribution on 0, 1, 2, ... whose parameters lead with the "
            f"regimes, such as dx.Poisson([4.0, 9.0]), not a {type(dwell).__name__}."
        )
    if any(per_step_shapes(dwell)) or any(map(is_function, jax.tree.leaves(dwell, is_function))):
        raise InputError(
            "dwell cannot vary with time or inputs. transition_matrix and emissions can."
        )
    check_stack(unwrap(dwell), regimes, "dwell", "regimes")


def check_tail(max_dwell: Any, geometric_tail: Any) -> int | None:
    """`max_dwell` as an int, if the two options make sense together."""
    if not isinstance(geometric_tail, bool):
        raise InputError(f"geometric_tail must be True or False, not {geometric_tail!r}.")
    if max_dwell is None and geometric_tail:
        raise InputError("geometric_tail needs max_dwell, the length at which the tail begins.")
    if max_dwell is not None and check_count(max_dwell, "max_dwell") < 2:
        raise InputError("max_dwell must be at least 2. For geometric visits, use dx.HMM.")
    return None if max_dwell is None else int(max_dwell)


class HSMM(DiscreteModel):
    """Visits to K regimes, each of a length with its own distribution.

        the first regime ~ initial_probs
        a visit to k lasts 1 + (a draw from dwell, with each parameter at k) steps
        the next regime ~ transition_matrix[k], whose diagonal is 0

    The first visit begins at the first step, or with `stationary()` is already under way. The
    last may go on past the data. `emissions` and `transition_matrix` are as in an `HMM`.

    Args:
        max_dwell: How many ages of a visit are told apart. By default, as many as the data
            need. If longer visits could change a result, it is refused.
        geometric_tail: Whether, instead, a visit that has lasted `max_dwell` steps keeps the
            same chance of ending from then on. That is another model, and is exact.
    """

    initial_probs: Any
    transition_matrix: Any
    emissions: Any
    dwell: Any
    regimes: int = eqx.field(static=True)
    max_dwell: int | None = eqx.field(static=True)
    geometric_tail: bool = eqx.field(static=True)

    def __init__(
        self,
        *,
        initial_probs: Any,
        transition_matrix: Any,
        emissions: Any,
        dwell: Any,
        max_dwell: int | None = None,
        geometric_tail: bool = False,
    ) -> None:
        jumps = HMM(
            initial_probs=initial_probs, transition_matrix=transition_matrix, emissions=emissions
        )
        self.initial_probs, self.transition_matrix = jumps.initial_probs, jumps.transition_matrix
        self.emissions, self.regimes = jumps.emissions, jumps.size
        self.dwell = as_emissions(dwell) if hasattr(dwell, "log_prob") else dwell
        self.max_dwell, self.geometric_tail = check_tail(max_dwell, geometric_tail), geometric_tail

    def __check_init__(self) -> None:
        _check_dwell(self.dwell, self.regimes)
        if self.max_dwell is not None or self._longest is not None:
            _ = self.size
        self.check_values()

    @property
    def is_stationary(self) -> bool:
        """Whether the first visit began before the first step."""
        return isinstance(self.initial_probs, Start)

    @property
    def jumps(self) -> HMM:
        """The model whose every visit lasts one step."""
        return with_fields(self, HMM)

    @property
    def _longest(self) -> int | None:
        return self.dwell.probs.shape[-1] if isinstance(self.dwell, Categorical) else None

    @property
    def ages(self) -> int:
        """D."""
        limits = [limit for limit in (self.max_dwell, self._longest) if limit is not None]
        return max(min(limits, default=TRACED_DWELL), 2)

    @property
    def size(self) -> int:
        """The number of regimes times that of ages."""
        size = self.regimes * self.ages
        check_size(
            size,
            f"{self.regimes} regimes and visits of up to {self.ages:,} steps",
            "Pass a smaller max_dwell with geometric_tail=True, or use longer steps.",
        )
        return size

    @property
    def is_truncated(self) -> bool:
        """Whether visits can outlast the ages, and the model does not call their tail geometric."""
        return not self.geometric_tail and (self._longest is None or self._longest > self.ages)

    def truncations(self, steps: int) -> Iterator[Self]:
        """Those with a `max_dwell`, if it was left out. Each compiles apart, so there are few."""
        if self.max_dwell is None:
            ages = 64
            while ages <= steps or self.is_stationary:
                yield with_fields(self, max_dwell=ages)
                ages *= 4
            yield with_fields(self, max_dwell=steps + 1)

    def check_values(self, inputs: PyTree | None = None, first_step: int = 0) -> None:
        """Refuse invalid parameters, and a regime that follows itself."""
        self.jumps.check_values(inputs, first_step)
        check_any(self.dwell, "dwell", ("regime",))
        matrix = unwrap(self.transition_matrix)
        matrix = matrix.values[1:] if is_per_step(matrix) else matrix
        if not callable(matrix) and not is_traced(matrix) and np.diagonal(matrix, 0, -2, -1).any():
            raise InputError(
                "transition_matrix must have zeros on its diagonal: it chooses the regime after a "
                "visit has ended, and dwell decides how long one lasts."
            )

    def input_names(self) -> tuple[str, ...]:
        """The inputs that are read by name."""
        return self.jumps.input_names()

    def hazards(self, ages: int | None = None) -> Hazards:
        """Those of the first `ages` steps of a visit, in the precision of the parameters."""
        floats = [leaf for leaf in jax.tree.leaves(self) if eqx.is_inexact_array(leaf)]
        dtype = jnp.result_type(float, *floats)
        return Hazards.of(self.dwell, self.regimes, ages or self.ages, dtype)

    def first_visit(self, u: PyTree | None, ages: int) -> Float[Array, "K D"]:
        """The distribution of the regime and the age at the first step."""
        entries = self.jumps.first_probs(u)
        if self.is_stationary:
            return self.hazards(ages).stationary(entries)
        return jnp.pad(entries[:, None], ((0, 0), (0, ages - 1)))

    def first_probs(self, u: PyTree | None) -> Float[Array, " S"]:
        """The distribution of the first expanded state."""
        size = self.size
        return self.first_visit(u, self.ages).reshape(size)

    def next_regimes(self, u: PyTree | None) -> Float[Array, "K K"]:
        """This step's transition matrix; NaN unless its diagonal is 0."""
        matrix = self.jumps.moves(u).probs
        return jnp.where(jnp.sum(matrix * jnp.eye(len(matrix), dtype=bool)) == 0, matrix, jnp.nan)

    def moves(self, u: PyTree | None) -> Visits:
        """The transition into this step."""
        return Visits(self.next_regimes(u), *self.hazards().as_leaves())

    def overcounted(self, first: Array, moves: Any, steps: int) -> tuple[Array, Visits] | None:
        """Visits that reach the last age count double, and may end there at no cost."""
        if not self.is_truncated or (steps <= self.ages and not self.is_stationary):
            return None
        stay = moves.stay.at[:, -2].mul(2).at[:, -1].set(self.hazards().most_stay)
        first = first.reshape(stay.shape)
        # The share of a stationary start that is past the last age is in doubt as a whole.
        first = first.at[:, -1].mul(2) * (1 + first[:, -1].sum())
        return first.ravel(), Visits(moves.matrix, stay, moves.root_of_leave.at[:, -1].set(1))

    def emitted(self, state: Int[Array, ""], u: PyTree | None, past: Past | None) -> Any:
        """The distribution in the state's regime."""
        return self.jumps.emitted(self.regime(state), u, past)

    def log_emissions(
        self, y: Float[Array, " m"], u: PyTree | None, past: Past | None
    ) -> Float[Array, " S"]:
        """The log-density of `y` in each regime, repeated for its ages."""
        each = self.jumps.log_emissions(y, u, past)
        return jnp.broadcast_to(each[:, None], (self.regimes, self.ages)).ravel()

    def regime_probs(self, probs: Float[Array, " S"]) -> Float[Array, " K"]:
        """The sums over the ages."""
        return probs.reshape(self.regimes, -1).sum(axis=1)

    def regime(self, state: Int[Array, ""]) -> Int[Array, ""]:
        """The regime without its age."""
        return jax.lax.div(state, jnp.asarray(self.ages, state.dtype))

    def regime_pairs(self, counts: Visits) -> Float[Array, "K K"]:
        """The visits that end, and on the diagonal those that go on."""
        return counts.matrix + jnp.diag(counts.stay.sum(axis=1))
