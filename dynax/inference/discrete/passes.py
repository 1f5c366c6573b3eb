"""Filtering, smoothing and the likelihood of a `Trellis`: fast, and safe from underflow.

The likelihood's derivative is its posterior. Other derivatives are those of the passes in
logarithms, in which a probability of exactly 0 is a constant.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import zero_from_primal
from jaxtyping import Array, Float

from dynax.core.moves import Moves
from dynax.inference.discrete import counts, logarithms, scaled
from dynax.inference.discrete.trellis import Trellis
from dynax.inference.evidence import Evidence
from dynax.numerics.chunking import for_whole_batch, where_rows
from dynax.numerics.derivatives import perturbed_jvp, with_derivatives_of

Found = TypeVar("Found")


class Score(NamedTuple):
    """The log-likelihood's derivatives in the log-emissions, `first` and `moves`."""

    probs: Float[Array, "T S"]
    first: Float[Array, " S"]
    moves: Moves


class Expectations(NamedTuple):
    """Given all the data: each state's probability, and the use of each leaf of the moves."""

    probs: Float[Array, "T S"]
    """Zero in any padding."""
    counts: Moves
    """Summed over the steps, but for `PerStep` leaves."""
    evidence: Evidence


def _guarded(
    from_scaled: Callable[[Trellis, Any, Any], Found] | None,
    from_logarithms: Callable[[Trellis, logarithms.Forward, bool], Found],
) -> Callable[[Trellis, bool], tuple[Found, Evidence]]:
    """A pass, from two ways to finish it: after a scaled forward pass, and after an exact one."""

    def exact(trellis: Trellis, parallel: bool = False) -> tuple[Found, Evidence]:
        found = logarithms.forward(trellis, parallel)
        return from_logarithms(trellis, found, parallel), found.evidence

    def fast(trellis: Trellis) -> tuple[Found, Evidence]:
        value, sure, *tables = scaled.forward(trellis, keep=from_scaled is not None)
        return lax.cond(
            for_whole_batch(sure),
            lambda: (from_scaled and from_scaled(trellis, *tables), Evidence(value, trellis.end)),
            lambda: exact(trellis),
        )

    in_turn = with_derivatives_of(exact, fast)
    return lambda trellis, parallel: exact(trellis, True) if parallel else in_turn(trellis)


def _score_from_scaled(trellis: Trellis, predicted: Array, gains: Array) -> Score:
    factors = scaled.backward(trellis, predicted, gains)
    in_moves = counts.from_scaled(trellis, predicted * gains, factors)
    return Score(where_rows(trellis.real, predicted * factors, 0), factors[0], in_moves)


def _score_from_logarithms(trellis: Trellis, found: logarithms.Forward, parallel: bool) -> Score:
    factors = logarithms.backward(trellis, found, parallel)
    probs = where_rows(trellis.real, jnp.exp(found.predicted + factors), 0)
    in_moves = counts.from_logarithms(trellis, found.predicted + found.gains, factors, probs)
    in_first = jnp.exp(jnp.minimum(factors[0], jnp.log(jnp.finfo(probs.dtype).max / 4)))
    return Score(probs, in_first, in_moves)


_likelihood = _guarded(None, lambda *_: None)
_score = _guarded(_score_from_scaled, _score_from_logarithms)
_filtered = _guarded(
    lambda _, predicted, gains: predicted * gains,
    lambda _, found, __: jnp.exp(found.predicted + found.gains),
)
_smoothed = _guarded(
    lambda trellis, predicted, gains: predicted * scaled.backward(trellis, predicted, gains),
    lambda trellis, found, parallel: jnp.exp(
        found.predicted + logarithms.backward(trellis, found, parallel)
    ),
)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _evidence(parallel: bool, trellis: Trellis) -> Evidence:
    return _likelihood(trellis, parallel)[1]


@functools.partial(_evidence.defjvp, symbolic_zeros=True)
def _evidence_jvp(parallel: bool, primals: Sequence[Trellis], tangents: Sequence[Any]) -> Any:
    trellis, slopes = perturbed_jvp(Trellis.evaluated, primals, tangents)
    score, found = _score(trellis, parallel)
    failed = ~lax.is_finite(found.log_likelihood)
    terms = jax.tree.map(
        lambda derivative, slope: jnp.sum(jnp.where(failed, jnp.nan, derivative) * slope),
        score,
        Score(slopes.rows, slopes.first, slopes.moves),
    )
    still = zero_from_primal(found.sound_steps, symbolic_zeros=True)
    return found, Evidence(sum(jax.tree.leaves(terms)), still)  # pyright: ignore


def evidence(trellis: Trellis, parallel: bool = False) -> Evidence:
    """The log-likelihood."""
    return _evidence(parallel, trellis)


def filtered(trellis: Trellis, parallel: bool = False) -> tuple[Float[Array, "T S"], Evidence]:
    """Each state's probability given the data up to its step."""
    return _filtered(trellis, parallel)


def smoothed(trellis: Trellis, parallel: bool = False) -> tuple[Float[Array, "T S"], Evidence]:
    """Each state's probability given all the data."""
    return _smoothed(trellis, parallel)


def expectations(trellis: Trellis, parallel: bool = False) -> Expectations:
    """What EM needs. With moves per step, the counts are the pair posteriors."""
    score, found = _score(trellis, parallel)
    used = jax.tree.map(lambda p, slope: jnp.where(p > 0, p * slope, 0), trellis.moves, score.moves)
    return Expectations(score.probs, used, found)
