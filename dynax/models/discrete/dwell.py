"""A visit's length as a Markov chain on its age (Langrock and Zucchini 2011).

A visit that has lasted d steps ends with the hazard P(length = d | length >= d), and otherwise
grows a step older. The last age that is tracked repeats, and so keeps its hazard. Data that end
within a visit ask only that it has lasted so long, which is what censoring means.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dynax.core.moves import Moves
from dynax.core.per_state import log_probs
from dynax.core.probabilities import SLACK
from dynax.numerics.algebra import epsilon, indices
from dynax.numerics.semirings import Semiring, log_sum, safe_log

_REACH = 4
"""How many times the tracked ages the probabilities are summed over."""

_SQUARINGS = 4
"""Hazards are held as 16th roots: that of a far too short visit is below the smallest float."""


def _rounding(logs: Float[Array, "N K"]) -> float:
    return 8 * len(logs) * epsilon(logs)


def _log_remainder(logs: Float[Array, "N K"]) -> Float[Array, " K"]:
    """Of all longer visits: what is left of 1, or if that is only rounding, a geometric series."""
    left = -jnp.expm1(log_sum(logs, 0))
    falls = lax.is_finite(logs[-1]) & (logs[-1] < logs[-2])
    fall = jnp.where(falls, logs[-2], 1) - jnp.where(falls, logs[-1], 0)
    series = jnp.where(falls, logs[-1] - fall - jnp.log(-jnp.expm1(-fall)), -jnp.inf)
    slack = max(SLACK, _rounding(logs))
    is_real = left > jnp.where(logs[-1] == -jnp.inf, slack, _rounding(logs))
    found = jnp.where(is_real, jnp.log(jnp.where(is_real, left, 1)), series)
    return jnp.where(left >= -slack, found, jnp.nan)


class Hazards(NamedTuple):
    """For each regime and age, the log-probabilities that the visit ends and that it goes on."""

    log_leave: Float[Array, "K D"]
    log_stay: Float[Array, "K D"]
    most_stay: Float[Array, " K"]
    """A bound on the chance of going on, at all ages from the last."""

    @classmethod
    def of(cls, dwell: Any, regimes: int, ages: int, dtype: Any) -> Hazards:
        """Those of visits that last one step more than a draw from `dwell`."""
        draws = indices(_REACH * ages).astype(dtype)[:, None]
        logs = jax.vmap(lambda draw: log_probs(dwell, draw, regimes))(draws).astype(dtype)

        def add(longer: Array, own: Array) -> tuple[Array, Array]:
            return log_sum(jnp.stack([longer, own]), 0), longer

        # Summing from the far end keeps the digits of a small survival probability.
        longer = lax.scan(add, _log_remainder(logs), logs, reverse=True)[1]
        # No visit reaches an age past the support, and any that did would end there.
        logs = jnp.where((logs == -jnp.inf) & (longer == -jnp.inf), 0, logs)
        at_least = log_sum(jnp.stack([logs, longer]), 0)
        log_leave, log_stay = (logs - at_least).T, (longer - at_least).T
        later = lax.stop_gradient(jnp.exp(log_stay[:, ages - 1 : (_REACH - 1) * ages]))
        wears_out = later.max(axis=1) <= later[:, 0] + _rounding(logs)
        return cls(log_leave[:, :ages], log_stay[:, :ages], jnp.where(wears_out, later[:, 0], 1))

    def as_leaves(self) -> tuple[Float[Array, "K D"], Float[Array, "K D"]]:
        """The `stay` and the `root_of_leave` of `Visits`."""
        return jnp.exp(self.log_stay), jnp.exp(self.log_leave / 2**_SQUARINGS)

    def log_occupancy(self) -> Float[Array, "K D"]:
        """The steps that a visit is expected to spend at each age."""
        reached = jnp.cumsum(jnp.pad(self.log_stay[:, :-1], ((0, 0), (1, 0))), axis=1)
        return reached.at[:, -1].add(-self.log_leave[:, -1])

    def stationary(self, entries: Float[Array, " K"]) -> Float[Array, "K D"]:
        """The regime and age at a step far from the start, if visits begin in these shares."""
        logs = safe_log(entries)[:, None] + self.log_occupancy()
        return jnp.exp(logs - log_sum(logs.ravel()))

    def remaining(self, log_ages: Float[Array, "K D"]) -> Hazards:
        """Those of what is left of a visit, whose present age has these log-weights."""

        def step(logs: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            total = log_sum(logs, 1)
            is_over = total == -jnp.inf
            logs -= jnp.where(is_over, 0, total)[:, None]
            stayed = logs + self.log_stay
            older = jnp.pad(stayed[:, :-1], ((0, 0), (1, 0)), constant_values=-jnp.inf)
            older = older.at[:, -1].set(log_sum(stayed[:, -2:], 1))
            leave = jnp.where(is_over, 0, log_sum(logs + self.log_leave, 1))
            return older, (leave, log_sum(stayed, 1))

        leave, stay = lax.scan(step, log_ages, length=log_ages.shape[1])[1]
        return self._replace(log_leave=leave.T, log_stay=stay.T)


class Visits(Moves):
    """A visit ages or ends. State `k * D + a` is in regime k, which it entered `a` steps ago."""

    matrix: Float[Array, "K K"]
    stay: Float[Array, "K D"]
    root_of_leave: Float[Array, "K D"]

    def _leave(self, ring: Semiring) -> Float[Array, "K D"]:
        leave = self.root_of_leave
        for _ in range(_SQUARINGS):
            leave = ring.times(leave, leave)
        return leave

    def push(self, ring: Semiring, x: Float[Array, " S"]) -> Float[Array, " S"]:
        """New visits take the weight of those that end, and the others move up one age."""
        x = x.reshape(self.stay.shape)
        begun = ring.dot(ring.sum(ring.times(x, self._leave(ring)), 1), self.matrix)
        aged = ring.times(x, self.stay)
        oldest = ring.plus(aged[:, -2], aged[:, -1])
        return jnp.concatenate([begun[:, None], aged[:, :-2], oldest[:, None]], axis=1).ravel()

    def pull(self, ring: Semiring, x: Float[Array, " S"]) -> Float[Array, " S"]:
        """Each age takes the weight of the next, and that of the visits that may follow."""
        x = x.reshape(self.stay.shape)
        following = ring.dot(x[:, 0], self.matrix.T)[:, None]
        older = jnp.concatenate([x[:, 1:], x[:, -1:]], axis=1)
        return ring.plus(
            ring.times(self._leave(ring), following), ring.times(self.stay, older)
        ).ravel()
