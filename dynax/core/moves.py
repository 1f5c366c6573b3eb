"""One transition of a finite chain, as an operator that need not be a matrix."""

import abc

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dynax.numerics.algebra import indices, take
from dynax.numerics.semirings import Semiring


class Moves(eqx.Module):
    """Stands for an S by S matrix whose entry (i, j) weighs the move from state i to state j.

    The leaves are probabilities. The methods get them lifted into `ring`, and must use only
    its arithmetic. The weight of a move is a product of entries of the leaves.
    """

    @abc.abstractmethod
    def push(self, ring: Semiring, x: Float[Array, " S"]) -> Float[Array, " S"]:
        """`x @ matrix`: weights carried one step forwards."""

    @abc.abstractmethod
    def pull(self, ring: Semiring, x: Float[Array, " S"]) -> Float[Array, " S"]:
        """`matrix @ x`: weights carried one step back."""

    def into(self, ring: Semiring, state: Int[Array, ""], like: Float[Array, " S"]) -> Array:
        """A column: the weight of the move from each state into `state`."""
        return self.pull(ring, _certain(ring, state, like))

    def out_of(self, ring: Semiring, state: Int[Array, ""], like: Float[Array, " S"]) -> Array:
        """A row: the weight of the move from `state` into each state."""
        return self.push(ring, _certain(ring, state, like))


def _certain(ring: Semiring, state: Int[Array, ""], like: Float[Array, " S"]) -> Array:
    return jnp.where(indices(len(like)) == state, jnp.full_like(like, ring.one), ring.zero)


class Matrix(Moves):
    """Any move may happen, with the probability that `probs` gives it."""

    probs: Float[Array, "S S"]

    def push(self, ring: Semiring, x: Float[Array, " S"]) -> Float[Array, " S"]:
        """`x @ probs`."""
        return ring.dot(x, self.probs)

    def pull(self, ring: Semiring, x: Float[Array, " S"]) -> Float[Array, " S"]:
        """`probs @ x`."""
        return ring.dot(x, self.probs.T)

    def into(self, ring: Semiring, state: Int[Array, ""], like: Float[Array, " S"]) -> Array:
        """One column."""
        return take(self.probs.T, state)

    def out_of(self, ring: Semiring, state: Int[Array, ""], like: Float[Array, " S"]) -> Array:
        """One row."""
        return take(self.probs, state)
