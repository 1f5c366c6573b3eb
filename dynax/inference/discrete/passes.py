"""Filtering, smoothing and the likelihood of a `Trellis`: fast, and safe from underflow.

The likelihood's derivative is its posterior. Other derivatives are those of the passes in
logarithms, in which a probability of exactly 0 is a constant.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dynax.core.moves import Moves
from dynax.inference.discrete import logarithms, scaled, unscaled
from dynax.inference.discrete.score import Score, from_logarithms
from dynax.inference.discrete.trellis import Trellis
from dynax.inference.discrete.tries import in_layouts
from dynax.inference.evidence import Evidence
from dynax.numerics.chunking import where_rows
from dynax.numerics.derivatives import perturbed_jvp, with_derivatives_of
from dynax.numerics.stretches import Layout


class Expectations(NamedTuple):
    """Given all the data: each state's probability, and the use of each leaf of the moves."""

    probs: Float[Array, "T S"]
    """Zero in any padding."""
    counts: Moves
    """Summed over the steps, but for `PerStep` leaves."""
    evidence: Evidence


def _guarded[Found](
    keep: scaled.Keep,
    after_scaled: Callable[[Layout, Trellis, Any], tuple[Found, Any]],
    after_exact: Callable[[Trellis, logarithms.Forward, bool], Found],
    last_resort: Callable[[Trellis], tuple[Found, Evidence]] | None = None,
) -> Callable[[Trellis, bool], tuple[Found, Evidence]]:
    """A pass, from two ways to finish it: after a scaled forward pass, and after an exact one.

    The first gets the table of what it would `keep`, and also says whether it is sure.
    """

    def exact(trellis: Trellis, parallel: bool = False) -> tuple[Found, Evidence]:
        found = logarithms.forward(trellis, parallel)
        return after_exact(trellis, found, parallel), found.evidence

    def attempt(layout: Layout, trellis: Trellis) -> tuple[Array, Any]:
        found = scaled.forward(layout, trellis, keep)
        result, sure = after_scaled(layout, trellis, found.table)
        return found.sure & sure, (result, Evidence(found.log_likelihood, trellis.end))

    def fast(trellis: Trellis) -> tuple[Found, Evidence]:
        trellis = trellis.ready_to_loop()
        return in_layouts(trellis, attempt, last_resort or exact)

    in_turn = with_derivatives_of(exact, fast)
    return lambda trellis, parallel: exact(trellis, True) if parallel else in_turn(trellis)


def _score_from_logarithms(trellis: Trellis, found: logarithms.Forward, parallel: bool) -> Score:
    factors = logarithms.backward(trellis, found, parallel)
    return from_logarithms(trellis, found.predicted, found.gains, factors)


def _smoothed_from_scaled(layout: Layout, trellis: Trellis, table: Any) -> tuple:
    score, sure = scaled.backward(layout, trellis, table, slopes=False)
    return score.probs, sure


def _smoothed_from_logarithms(trellis: Trellis, found: logarithms.Forward, parallel: bool) -> Array:
    factors = logarithms.backward(trellis, found, parallel)
    return where_rows(trellis.real, jnp.exp(found.predicted + factors), 0)


def _in_order(layout: Layout, _: Trellis, table: Any) -> tuple:
    return layout.join(table), True


_score = _guarded(
    scaled.for_backward,
    functools.partial(scaled.backward, slopes=True),
    _score_from_logarithms,
    unscaled.score,
)
_filtered = _guarded(
    lambda _, step: step.predicted * step.gains,
    _in_order,
    lambda _, found, __: jnp.exp(found.predicted + found.gains),
)
_log_filtered = _guarded(
    lambda _, step: jnp.log(step.predicted * step.gains),
    _in_order,
    lambda _, found, __: found.predicted + found.gains,
)
_smoothed = _guarded(
    scaled.for_backward, _smoothed_from_scaled, _smoothed_from_logarithms, unscaled.smoothed
)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _evidence(parallel: bool, trellis: Trellis) -> Evidence:
    def attempt(layout: Layout, trellis: Trellis) -> tuple[Array, Evidence]:
        found = scaled.forward(layout, trellis, lambda *_: None)
        return found.sure, Evidence(found.log_likelihood, trellis.end)

    if parallel:
        return logarithms.forward(trellis, parallel).evidence
    trellis = trellis.ready_to_loop()
    return in_layouts(trellis, attempt, lambda own: unscaled.forward(own)[1])


@functools.partial(_evidence.defjvp, symbolic_zeros=True)
def _evidence_jvp(parallel: bool, primals: Sequence[Trellis], tangents: Sequence[Any]) -> Any:
    slopes = perturbed_jvp(Trellis.evaluated, primals, tangents)[1]
    score, found = _score(primals[0], parallel)
    failed = ~lax.is_finite(found.log_likelihood)
    score = jax.tree.map(lambda derivative: jnp.where(failed, jnp.nan, derivative), score)
    return found, found.tangent(score, Score(slopes.rows, slopes.first, slopes.moves))


def evidence(trellis: Trellis, parallel: bool = False) -> Evidence:
    """The log-likelihood."""
    return _evidence(parallel, trellis)


def filtered(trellis: Trellis, parallel: bool = False) -> tuple[Float[Array, "T S"], Evidence]:
    """Each state's probability given the data up to its step."""
    return _filtered(trellis, parallel)


def log_filtered(trellis: Trellis, parallel: bool = False) -> tuple[Float[Array, "T S"], Evidence]:
    """The logarithm of `filtered`, which is -inf only for states that no later data revive."""
    return _log_filtered(trellis, parallel)


def smoothed(trellis: Trellis, parallel: bool = False) -> tuple[Float[Array, "T S"], Evidence]:
    """Each state's probability given all the data; zero in any padding."""
    return _smoothed(trellis, parallel)


def expectations(trellis: Trellis, parallel: bool = False) -> Expectations:
    """What EM needs. With moves per step, the counts are the pair posteriors."""
    score, found = _score(trellis, parallel)
    failed = ~lax.is_finite(found.log_likelihood)

    def used(p: Array, slope: Array) -> Array:
        return jnp.where(failed, jnp.nan, jnp.where(p > 0, p * slope, 0))

    return Expectations(score.probs, jax.tree.map(used, trellis.moves, score.moves), found)
