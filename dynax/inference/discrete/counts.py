"""The derivative of the log-likelihood in the moves, from the two passes' tables.

Times a probability, that derivative is how often the probability is expected to be used.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from dynax.core.moves import Moves
from dynax.core.time_variation import PerStep, is_per_step
from dynax.inference.discrete.trellis import Trellis
from dynax.numerics.chunking import in_chunks, where_rows
from dynax.numerics.semirings import LOG_SUM, SUM_PRODUCT, Semiring
from dynax.numerics.summation import RunningSum


def _pulled_back(trellis: Trellis, ring: Semiring, filtered: Array, weights: Array) -> Moves:
    """The gradient, in the lifted moves, of each step's prediction times its `weights`."""
    constant, varying = trellis.onward(ring)

    def visit(so_far: RunningSum, fresh: Array, rows: PyTree, _: PyTree) -> tuple[Any, PyTree]:
        continued, filtered, weights, own = rows
        live = fresh & continued
        filtered = where_rows(live, filtered, ring.zero)
        push: Callable = lambda constant, own, x: eqx.combine(constant, own).push(ring, x)  # noqa: E731
        pull = jax.vjp(lambda *moves: jax.vmap(push, (None, 0, 0))(*moves, filtered), constant, own)
        in_constant, in_own = pull[1](where_rows(live, weights, 0))
        return so_far.add(in_constant), in_own

    rows = trellis.continued, filtered, jnp.roll(weights, -1, 0), varying
    start, blank = RunningSum.zeros_like(constant), jax.tree.map(jnp.zeros_like, varying)
    so_far, each = in_chunks(visit, start, rows, blank, filtered.shape[1])
    each = jax.tree.map(lambda x: PerStep(jnp.roll(x, 1, 0)), each)
    return eqx.combine(so_far.value, each, is_leaf=is_per_step)


def from_scaled(
    trellis: Trellis, filtered: Float[Array, "T S"], factors: Float[Array, "T S"]
) -> Moves:
    """The derivative, from the filtered probabilities and the `factors` of the backward pass."""
    return _pulled_back(trellis, SUM_PRODUCT, filtered, factors)


def from_logarithms(trellis: Trellis, filtered: Array, factors: Array, probs: Array) -> Moves:
    """The same from the logarithms of those, and the smoothed `probs`."""
    counts = _pulled_back(trellis, LOG_SUM, filtered, probs)
    # No count tells the derivative in a probability of 0, which may be past the range of floats.
    most = jnp.log(jnp.finfo(factors.dtype).max / (2 * factors.size))
    at_zero = from_scaled(trellis, jnp.exp(filtered), jnp.exp(jnp.minimum(factors, most)))
    return jax.tree.map(
        lambda p, count, slope: jnp.where(p > 0, count / jnp.where(p > 0, p, 1), slope),
        trellis.moves,
        counts,
        at_zero,
    )
