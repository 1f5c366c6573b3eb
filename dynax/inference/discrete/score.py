"""The derivatives of the log-likelihood, from the tables of the two passes.

Times a probability, its derivative is how often that probability is expected to be used.
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from dynax.core.moves import Moves
from dynax.core.time_variation import PerStep, is_per_step
from dynax.inference.discrete.trellis import Trellis
from dynax.numerics.chunking import in_chunks, where_rows
from dynax.numerics.semirings import LOG_SUM, SUM_PRODUCT, Semiring, safe_log
from dynax.numerics.summation import RunningSum


class Score(NamedTuple):
    """The log-likelihood's derivatives in the log-emissions, `first` and `moves`."""

    probs: Float[Array, "T S"]
    first: Any
    moves: Any


def _push(ring: Semiring, constant: Moves, own: Moves, filtered: Array) -> Array:
    return eqx.combine(constant, own).push(ring, filtered)


def pulled_back(
    ring: Semiring, constant: Moves, own: Moves, filtered: Array, weights: Array
) -> tuple[Moves, Moves]:
    """The gradient of the next prediction times `weights`, in each part of `Trellis.onward`.

    All but `constant` may lead with an axis of steps.
    """
    push = functools.partial(_push, ring)
    push = jax.vmap(push, (None, 0, 0)) if filtered.ndim == 2 else push
    return jax.vjp(lambda constant, own: push(constant, own, filtered), constant, own)[1](weights)


def as_moves(constant: Moves, each: Moves) -> Moves:
    """The two parts of `Trellis.onward` as one, shaped like the trellis's moves."""
    each = jax.tree.map(lambda rows: PerStep(jnp.roll(rows, 1, 0)), each)
    return eqx.combine(constant, each, is_leaf=is_per_step)


def over_series(trellis: Trellis, ring: Semiring, filtered: Array, weights: Array) -> Moves:
    """`pulled_back` for all steps, from tables of `filtered` and of each step's own `weights`."""
    constant, varying = trellis.onward(ring)

    def visit(so_far: RunningSum, fresh: Array, rows: PyTree, _: PyTree) -> tuple[Any, PyTree]:
        continued, filtered, weights, own = rows
        live = fresh & continued
        given = where_rows(live, filtered, ring.zero), where_rows(live, weights, 0)
        in_constant, in_own = pulled_back(ring, constant, own, *given)
        return so_far.add(in_constant), in_own

    rows = trellis.continued, filtered, jnp.roll(weights, -1, 0), varying
    start, blank = RunningSum.zeros_like(constant), jax.tree.map(jnp.zeros_like, varying)
    so_far, each = in_chunks(visit, start, rows, blank, filtered.shape[1])
    return as_moves(so_far.value, each)


def from_logarithms(trellis: Trellis, predicted: Array, gains: Array, factors: Array) -> Score:
    """The score, from the tables of the passes in logarithms."""
    probs, filtered = where_rows(trellis.real, jnp.exp(predicted + factors), 0), predicted + gains
    counts = over_series(trellis, LOG_SUM, filtered, probs)
    # No count tells the derivative in a probability of 0, which may be past the range of floats.
    most = jnp.log(jnp.finfo(factors.dtype).max / (4 * factors.size))
    capped = jnp.exp(jnp.minimum(factors, most))
    at_zero = over_series(trellis, SUM_PRODUCT, jnp.exp(filtered), capped)

    def derivative(p: Array, count: Array, slope: Array) -> Array:
        # The derivative of a plain quotient may square p, and so overflow.
        return jnp.where(p > 0, jnp.exp(safe_log(count) - jnp.log(jnp.where(p > 0, p, 1))), slope)

    in_first = derivative(trellis.first, probs[0], capped[0])
    return Score(probs, in_first, jax.tree.map(derivative, trellis.moves, counts, at_zero))
