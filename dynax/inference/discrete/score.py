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
from dynax.numerics.algebra import sweep
from dynax.numerics.chunking import cut, division, joined, where_rows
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


def uses_from_logarithms(
    trellis: Trellis, own: tuple[Moves, Moves], filtered: Array, probs: Array, factors: Array
) -> tuple[Any, Any]:
    """The counts of the moves and their derivatives at 0, in each part of `Trellis.onward`.

    `own` is a row of the moves and of their logarithms; `probs` and `factors` are the next step's.
    """
    counts = pulled_back(LOG_SUM, trellis.onward(LOG_SUM)[0], own[1], filtered, probs)
    weights = jnp.exp(filtered), _capped(trellis, factors)
    at_zero = pulled_back(SUM_PRODUCT, trellis.onward()[0], own[0], *weights)
    return (counts[0], at_zero[0]), (counts[1], at_zero[1])


def _capped(trellis: Trellis, factors: Array) -> Array:
    # No count tells the derivative in a probability of 0, which may be past the range of floats.
    most = jnp.log(jnp.finfo(factors.dtype).max / (4.0 * trellis.steps * len(trellis.first)))
    return jnp.exp(jnp.minimum(factors, most))


def from_uses(trellis: Trellis, probs: Array, first_factors: Array, total: Any, each: Any) -> Score:
    """The score, from the two parts of `uses_from_logarithms` over all steps."""

    def derivative(p: Array, count: Array, slope: Array) -> Array:
        # The derivative of a plain quotient may square p, and so overflow.
        return jnp.where(p > 0, jnp.exp(safe_log(count) - jnp.log(jnp.where(p > 0, p, 1))), slope)

    in_first = derivative(trellis.first, probs[0], _capped(trellis, first_factors))
    in_moves = jax.tree.map(derivative, trellis.moves, *map(as_moves, total, each, strict=False))
    return Score(probs, in_first, in_moves)


def from_logarithms(trellis: Trellis, predicted: Array, gains: Array, factors: Array) -> Score:
    """The score, from the tables of the passes in logarithms."""
    probs = where_rows(trellis.real, jnp.exp(predicted + factors), 0)
    count, size = division(*probs.shape)

    def visit(so_far: RunningSum, rows: PyTree) -> tuple[RunningSum, PyTree]:
        continued, own, filtered, *later = rows
        filtered = where_rows(continued, filtered, -jnp.inf)
        later = (where_rows(continued, x, 0) for x in later)
        total, each = uses_from_logarithms(trellis, own, filtered, *later)
        return so_far.add(total), each

    constant, varying = zip(trellis.onward(), trellis.onward(LOG_SUM), strict=True)
    later = (jnp.roll(x, -1, 0) for x in (probs, factors))
    chunks = cut((trellis.continued, varying, predicted + gains, *later), count, size)
    total, each = sweep(visit, RunningSum.zeros_like(constant), chunks)
    return from_uses(trellis, probs, factors[0], total.value, joined(each, trellis.steps))
