"""The passes of `scaled` in logarithms, for a series on which underflow may matter.

Unlike those of `logarithms` they have no derivatives, and keep only the predictions: a
program reserves the memory of its last resort whether or not it comes to that.
"""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dynax.inference.discrete.score import Score, from_uses, uses_from_logarithms
from dynax.inference.discrete.trellis import Trellis
from dynax.inference.evidence import Evidence
from dynax.numerics.layouts import summing
from dynax.numerics.scan import plain_scan
from dynax.numerics.semirings import LOG_SUM, finite_max, log_sum
from dynax.numerics.summation import RunningSum


def _gains(predicted: Array, logs: Array) -> tuple[Float[Array, " S"], Float[Array, ""]]:
    """The log-emissions less the log-density of the observation, and that."""
    shift = finite_max(logs, 0)[0]
    chance = log_sum(predicted + (logs - shift))
    return logs - shift - chance, chance + shift


def forward(trellis: Trellis) -> tuple[Float[Array, "T S"], Evidence]:
    """The logarithms of the predictions, and the log-likelihood."""
    (constant, varying), emit = trellis.onward(LOG_SUM), trellis.emitted

    def step(predicted: Array, row: Any) -> tuple[Array, tuple[Array, Array]]:
        gains, term = _gains(predicted, emit(row[0]))
        return eqx.combine(constant, row[1]).push(LOG_SUM, predicted + gains), (predicted, term)

    table, terms = plain_scan(step, LOG_SUM.lift(trellis.first), (trellis.rows, varying))[1]
    return table, Evidence.of_terms(jnp.where(trellis.real, terms, 0), trellis.end)


def score(trellis: Trellis) -> tuple[Score, Evidence]:
    """The log-likelihood's derivatives, and itself."""
    table, found = forward(trellis)
    emit, nothing = trellis.emitted, jnp.zeros_like(trellis.first)
    constant, varying = zip(trellis.onward(), trellis.onward(LOG_SUM), strict=True)

    def step(later: tuple[Array, Array], row: Any) -> tuple[Any, Any]:
        real, continued, emitting, own, predicted = row
        gains = _gains(predicted, emit(emitting))[0]
        pulled = eqx.combine(constant[1], own[1]).pull(LOG_SUM, later[1])
        factors = gains + jnp.where(continued, pulled, 0)
        factors = jnp.where(real, factors - log_sum(predicted + factors), 0)
        probs = jnp.where(real, jnp.exp(predicted + factors), 0)
        filtered = jnp.where(continued, predicted + gains, -jnp.inf)
        total, each = uses_from_logarithms(trellis, own, filtered, *later)
        return (probs, factors), ((probs, each), total)

    rows = trellis.real, trellis.continued, trellis.rows, varying, table
    start = (nothing, nothing), RunningSum.zeros_like(constant)
    ((_, factors), total), (probs, each) = lax.scan(
        summing(step, RunningSum.add), start, rows, reverse=True
    )
    return from_uses(trellis, probs, factors, total.value, each), found


def smoothed(trellis: Trellis) -> tuple[Float[Array, "T S"], Evidence]:
    """Each state's probability given all the data. The rest of the score is never computed."""
    found, evidence = score(trellis)
    return found.probs, evidence
