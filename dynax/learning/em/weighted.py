"""The observations of all the series, with the share of each that belongs to each member."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from dynax.models.discrete.members import Members
from dynax.numerics.algebra import epsilon

Rows = Float[Array, "T m"]
Shares = Float[Array, "T M"]
Table = Float[Array, "M m"]


def unless_slight(sums: Array, counts: Array) -> Array:
    """`sums`, or 0 where they come of next to no observations: an unused state stays as it is."""
    return jnp.where(counts <= epsilon(counts), 0, sums)


class Weighted(NamedTuple):
    """`total(function)` sums `function(y, shares)` over the series."""

    total: Callable[[Callable[[Rows, Shares], PyTree]], Any]
    members: Members
    sensors: int

    def through(
        self, change: Callable[[Rows, Shares], tuple[Rows, Shares]], members: Members, sensors: int
    ) -> "Weighted":
        """What is left of each series after a `change`."""
        return Weighted(lambda f: self.total(lambda *own: f(*change(*own))), members, sensors)

    def sums(self, function: Callable[[Float[Array, "T 1 m"]], Array]) -> tuple[Table, Table]:
        """The weighted sums of `function` of the values that are present, and their weights."""

        def of_series(y: Rows, shares: Shares) -> tuple[Table, Table]:
            y = y[:, None]
            weights = jnp.where(jnp.isnan(y), 0, shares[..., None])
            terms = jnp.where(weights == 0, 0, weights * function(y))
            return jax.lax.reduce_sum(terms, (0,)), jax.lax.reduce_sum(weights, (0,))

        sums, counts = self.total(of_series)
        return unless_slight(sums, counts), unless_slight(counts, counts)
