"""Autoregressions whose coefficients follow a hidden chain of regimes (Hamilton 1989).

    y[t] = mean[s[t]] + x[t]
    x[t] = intercept[s[t]] + ar[s[t], 0] x[t-1] + ... + ar[s[t], p-1] x[t-p] + N(0, variance[s[t]])

Where the mean switches, `x[t-p]` is known only given `s[t-p]`. The expanded state is then
this regime and the p before it. Otherwise it is the regime alone.
"""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from dynax.core.arrays import AnyArray
from dynax.core.distributions import MultivariateNormal
from dynax.core.distributions.repeated import repeated_log_prob
from dynax.core.errors import InputError
from dynax.core.moves import Matrix, Moves
from dynax.models.columns import input_names
from dynax.models.discrete.base import DiscreteModel, Past, check_size
from dynax.models.discrete.chain import check_chain, first_regime_probs, matrix_at
from dynax.models.discrete.lagged import Lagged, regimes_of, unchanged
from dynax.numerics.algebra import take


class Sizes(NamedTuple):
    """What the shapes of an autoregression's parameters tell."""

    regimes: int
    order: int
    series: int
    mean_switches: bool

    @property
    def depth(self) -> int:
        """How many regimes in a row make an expanded state."""
        return 1 + self.order * self.mean_switches


class Dynamics(NamedTuple):
    """One step's parameters, in full."""

    mean: Float[Array, "K m"]
    intercept: Float[Array, "K m"]
    ar: Float[Array, "K p m m"]
    variance: Float[Array, "K m m"]


def _noise(mean: Float[Array, " m"], variance: Float[Array, "m m"]) -> MultivariateNormal:
    return MultivariateNormal(mean, variance[0] if len(variance) == 1 else variance)


class Autoregression(DiscreteModel):
    """What follows from a switching autoregression's `sizes` and `dynamics`."""

    initial_probs: Any
    transition_matrix: Any

    @property
    @abc.abstractmethod
    def sizes(self) -> Sizes:
        """The numbers of regimes, lags and series."""

    @abc.abstractmethod
    def dynamics(self, u: PyTree | None) -> Dynamics:
        """This step's parameters."""

    @property
    def size(self) -> int:
        """The number of expanded states."""
        return self.sizes.regimes**self.sizes.depth

    def __check_init__(self) -> None:
        regimes, order = self.sizes[:2]
        check_size(
            self.size,
            f"{regimes} regimes and {order} lags around a switching mean",
            f"Let the intercept switch in place of the mean, which takes only {regimes}.",
        )

    def check_values(self, inputs: PyTree | None = None, first_step: int = 0) -> None:
        """Refuse invalid probabilities."""
        check_chain(self.initial_probs, self.transition_matrix, inputs, first_step)

    def input_names(self) -> tuple[str, ...]:
        """The inputs that are read by name."""
        return input_names(self)

    def matrix(self, u: PyTree | None) -> Float[Array, "K K"]:
        """The regimes' transition matrix into this step."""
        return matrix_at(self.transition_matrix, u, self.sizes.regimes)

    def first_probs(self, u: PyTree | None) -> Float[Array, " S"]:
        """No likelihood reads the regimes before the first, so they are taken to equal it."""
        first = first_regime_probs(
            self.initial_probs, self.transition_matrix, u, self.sizes.regimes
        )
        return unchanged(first, self.sizes.depth)

    def moves(self, u: PyTree | None) -> Moves:
        """The transition into this step."""
        return (Matrix if self.sizes.depth == 1 else Lagged)(self.matrix(u))

    @property
    def past_shape(self) -> tuple[int, int] | None:
        """A row for each lag."""
        regimes, order, series, mean_switches = self.sizes
        return (order, series * regimes**mean_switches) if order else None

    def scored(self, y: Float[AnyArray, "*series T m"]) -> Bool[AnyArray, "*series T m"]:
        """Which values the likelihood counts: those observed whose lags have no gap."""
        xp, seen, order = y.__array_namespace__(), y == y, self.sizes.order
        gaps = xp.cumulative_sum(~seen.all(axis=-1, keepdims=True), axis=-2, include_initial=True)
        whole = gaps[..., order:-1, :] == gaps[..., : -1 - order, :]
        return seen & xp.concatenate([xp.zeros_like(seen[..., :order, :1]), whole], axis=-2)

    def _check_series(self, y: Float[Array, " m"]) -> None:
        if len(y) != self.sizes.series:
            raise InputError(
                f"y has {len(y)} entries per step, but the model has {self.sizes.series} series."
            )

    def remembered(self, y: Float[Array, " m"], u: PyTree | None) -> Float[Array, " width"]:
        """`y` less each regime's mean, or less the one that they share."""
        self._check_series(y)
        mean = self.dynamics(u).mean
        return (y[None] - (mean if self.sizes.mean_switches else mean[:1])).ravel()

    def lags_in(self, state: Int[Array, ""], past: Past) -> Float[Array, "p m"]:
        """The last values of `x`, were this the expanded state."""
        regimes, order, series, mean_switches = self.sizes
        if not mean_switches:
            return past
        earlier = regimes_of(state, regimes, 1 + order)[1:]
        return jax.vmap(take)(past.reshape(order, regimes, series), earlier)

    def emitted(self, state: Int[Array, ""], u: PyTree | None, past: Past | None) -> Any:
        """A Gaussian."""
        own = jax.tree.map(lambda x: take(x, self.regime(state)), self.dynamics(u))
        mean = own.mean + own.intercept
        if past is not None:
            mean += jnp.sum(own.ar * self.lags_in(state, past)[:, None, :], axis=(0, 2))
        return _noise(mean, own.variance)

    def log_emissions(
        self, y: Float[Array, " m"], u: PyTree | None, past: Past | None
    ) -> Float[Array, " S"]:
        """Each lag's effect is found once for each pair of regimes, and then added to all."""
        self._check_series(y)
        now, (regimes, order, series, _) = self.dynamics(u), self.sizes
        means = (now.mean + now.intercept)[:, None]
        if past is not None:
            effects = jnp.sum(now.ar[:, :, None] * past.reshape(1, order, -1, 1, series), axis=-1)
            for lag in reversed(range(order)):
                means = (effects[:, lag, :, None] + means[:, None]).reshape(regimes, -1, series)

        def density(mean: Array, variance: Array) -> Array:
            return repeated_log_prob(_noise(mean, variance), y)

        return jax.vmap(jax.vmap(density, (0, None)))(means, now.variance).ravel()

    def regime_probs(self, probs: Float[Array, " S"]) -> Float[Array, " K"]:
        """Those of the latest regime."""
        return probs.reshape(self.sizes.regimes, -1).sum(axis=1)

    def regime(self, state: Int[Array, ""]) -> Int[Array, ""]:
        """The latest regime."""
        return state // (self.size // self.sizes.regimes)
