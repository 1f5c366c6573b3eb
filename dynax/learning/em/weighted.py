"""The observations of all the series, with the share of each that belongs to each member."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from dynax.models.discrete.members import Members
from dynax.numerics.algebra import epsilon, total
from dynax.numerics.chunking import division, in_chunks, where_rows
from dynax.numerics.windows import window

Rows = Float[Array, "T m"]
Shares = Float[Array, "T M"]
Table = Float[Array, "M m"]


def unless_slight(sums: Array, counts: Array) -> Array:
    """`sums`, or 0 where they come of next to no observations: an unused state stays as it is."""
    return jnp.where(counts <= epsilon(counts), 0, sums)


def in_parts(function: Callable[[Rows, Shares], Any], y: Rows, shares: Shares, width: int) -> Any:
    """The sum of `function` over chunks of a series, in which a row takes `width` numbers."""

    def visit(so_far: PyTree, fresh: Array, rows: tuple[Rows, Shares], _: None) -> Any:
        found = function(rows[0], where_rows(fresh, rows[1], 0))
        return jax.tree.map(jnp.add, so_far, found), None

    shapes = jax.eval_shape(function, *window((y, shares), 0, division(len(y), width)[1]))
    return in_chunks(visit, jax.tree.map(jnp.zeros_like, shapes), (y, shares), None, width)[0]


class Weighted(NamedTuple):
    """`total(function)` sums `function(y, shares)` over the series."""

    total: Callable[[Callable[[Rows, Shares], PyTree]], Any]
    members: Members
    sensors: int

    def through(
        self, change: Callable[[Rows, Shares], tuple[Rows, Shares]], members: Members, sensors: int
    ) -> Weighted:
        """What is left of each series after a `change`."""
        return Weighted(lambda f: self.total(lambda *own: f(*change(*own))), members, sensors)

    def sums(self, function: Callable[[Float[Array, "T 1 m"]], Array]) -> tuple[Table, Table]:
        """The weighted sums of `function` of the values that are present, and their weights."""

        def of_rows(y: Rows, shares: Shares) -> tuple[Array, Array]:
            weights = jnp.where(jnp.isnan(y[:, None]), 0, shares[..., None])
            return jnp.where(weights == 0, 0, weights * function(y[:, None])), weights

        def of_series(y: Rows, shares: Shares) -> tuple[Table, Table]:
            # Adding whole chunks is a vector operation, and summing down a few columns is not.
            width = 4 * shares.shape[1] * y.shape[1]
            return jax.tree.map(total, in_parts(of_rows, y, shares, width))

        sums, counts = self.total(of_series)
        return unless_slight(sums, counts), unless_slight(counts, counts)
