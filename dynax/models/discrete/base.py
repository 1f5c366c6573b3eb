"""What the forward-backward algorithm needs to know of a model."""

import abc
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Float, Int, PyTree

from dynax.core.categorical import Categorical
from dynax.core.distributions.repeated import repeated_log_prob
from dynax.core.errors import InputError
from dynax.core.moves import Moves
from dynax.models.base import StateSpaceModel
from dynax.numerics.algebra import indices
from dynax.numerics.semirings import SUM_PRODUCT

MOST_STATES = 2**16
"""The largest expanded state space on which inference is exact."""

Past = Float[Array, "lags width"]
"""What is `remembered` of the last steps, latest first; NaN where it is missing."""


def check_size(size: int, reason: str, alternative: str) -> None:
    """Refuse `size` expanded states, which `reason` brings about, if they are too many."""
    if size > MOST_STATES:
        raise InputError(
            f"{reason} make {size:,} expanded states, but exact inference takes at most "
            f"{MOST_STATES:,}. {alternative}"
        )


class DiscreteModel(StateSpaceModel):
    """A Markov chain on S expanded states, numbered from 0, and what is seen in each.

    An expanded state is a regime together with whatever makes the regimes a Markov chain: the
    last few of them, or the time spent in this one. The methods below describe one step, and
    are called on an unwrapped model with that step's `per_step` entries.
    """

    draws_regimes: ClassVar[bool] = False
    """Whether `initial` and `transition` draw what `regime` returns, and not expanded states."""

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """S."""

    @abc.abstractmethod
    def first_probs(self, u: PyTree | None) -> Float[Array, " S"]:
        """The distribution at the first step; NaN if the parameters are invalid."""

    @abc.abstractmethod
    def moves(self, u: PyTree | None) -> Moves:
        """The transition into this step; NaN if the parameters are invalid."""

    @abc.abstractmethod
    def emitted(self, state: Int[Array, ""], u: PyTree | None, past: Past | None) -> Any:
        """The distribution of the observation in one expanded state."""

    def log_emissions(
        self, y: Float[Array, " m"], u: PyTree | None, past: Past | None
    ) -> Float[Array, " S"]:
        """The log-density of `y` in each expanded state."""
        return jax.vmap(lambda state: repeated_log_prob(self.emitted(state, u, past), y))(
            indices(self.size)
        )

    @property
    def past_shape(self) -> tuple[int, int] | None:
        """That of `Past`, or None if emissions do not depend on earlier observations.

        A step with a gap in its past is conditioned on, as the first steps are: its `y` adds
        nothing to the likelihood.
        """
        return None

    def remembered(self, y: Float[Array, " m"], u: PyTree | None) -> Float[Array, " width"]:
        """One step's row of the `Past`."""
        return y

    @property
    def is_truncated(self) -> bool:
        """Whether the expanded states stop short, so that some paths have the wrong weight."""
        return False

    def truncations(self, steps: int) -> Iterator[Self]:
        """Copies with ever more expanded states, for a verb to try on a series of so many steps."""
        return iter(())

    def check_stepwise(self) -> None:
        """Refuse to go one step at a time, if the expanded states stop short."""
        if self.is_truncated:
            raise InputError(
                "One step at a time, nothing can tell whether a visit has been too long to track. "
                "Give the model a generous max_dwell with geometric_tail=True."
            )

    def overcounted(self, first: Array, moves: Any, steps: int) -> tuple[Array, Moves] | None:
        """The first weights and the moves under which those paths have at least their true weight
        and twice their present one. None if there is no such path of so many `steps`.
        """
        return None

    def regime_probs(self, probs: Float[Array, " S"]) -> Float[Array, "..."]:
        """The probabilities that users see, from those of the expanded states."""
        return probs

    def regime(self, state: Int[Array, ""]) -> Int[Array, "..."]:
        """The entry of a path that users see, from an expanded state."""
        return state

    def as_reported(self, x: Int[Array, "..."]) -> Int[Array, "..."]:
        """The regime."""
        return x if self.draws_regimes else self.regime(x)

    def regime_pairs(self, counts: Any) -> Float[Array, "... K K"]:
        """The table of one step's regimes, from the expected use of each leaf of its `moves`."""
        (pairs,) = jax.tree.leaves(counts)
        return pairs

    def initial(self) -> Categorical:
        """The distribution of the first expanded state."""
        self.check_stepwise()
        return Categorical(paramax.unwrap(self).first_probs(None))

    def transition(self, x: Int[Array, ""], u: PyTree | None = None) -> Categorical:
        """The distribution of this step's expanded state, given the last step's."""
        moves = paramax.unwrap(self).moves(u)
        like = jnp.zeros(self.size, jnp.result_type(float, *jax.tree.leaves(moves)))
        return Categorical(moves.out_of(SUM_PRODUCT, jnp.asarray(x, jnp.int32), like))

    def emission(self, x: Int[Array, ""], u: PyTree | None = None) -> Any:
        """The distribution of this step's observation, given its expanded state."""
        if self.past_shape is not None:
            raise InputError(
                f"The emissions of a {type(self).__name__} depend on earlier observations, which "
                "only the exact method follows. Leave out method=."
            )
        return paramax.unwrap(self).emitted(jnp.asarray(x, jnp.int32), u, None)
