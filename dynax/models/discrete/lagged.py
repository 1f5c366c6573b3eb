"""A chain whose state is its last few regimes.

The regimes are the digits of the state's number, the latest first. A move drops the last
digit and puts a new one in front, which takes one product for each state.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dynax.core.moves import Moves
from dynax.numerics.semirings import Semiring


class Lagged(Moves):
    """The moves of two or more regimes in a row, each of which follows the last by `probs`."""

    probs: Float[Array, "K K"]

    def push(self, ring: Semiring, x: Float[Array, " S"]) -> Float[Array, " S"]:
        """Forget the oldest regime, and draw a new one."""
        count = len(self.probs)
        kept = ring.sum(x.reshape(-1, count), 1).reshape(1, count, -1)
        return ring.times(self.probs.T[:, :, None], kept).ravel()

    def pull(self, ring: Semiring, x: Float[Array, " S"]) -> Float[Array, " S"]:
        """Sum over the new regime, whichever the oldest was."""
        count = len(self.probs)
        kept = ring.sum(ring.times(self.probs.T[:, :, None], x.reshape(count, count, -1)), 0)
        return jnp.repeat(kept.ravel(), count)


def regimes_of(state: Int[Array, ""], count: int, depth: int) -> Int[Array, " depth"]:
    """The `depth` regimes that a state stands for, the latest first."""
    return state // count ** np.arange(depth, dtype=np.int32)[::-1] % count


def unchanged(probs: Float[Array, " K"], depth: int) -> Float[Array, " S"]:
    """The distribution of `depth` regimes that are all the same."""
    count = len(probs)
    stride = sum(count**lag for lag in range(depth))
    return jnp.zeros(count**depth, probs.dtype).at[::stride].set(probs)
