"""The best path (Viterbi 1967) and draws of paths: both are traced back from the last step."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from dynax.inference.discrete import logarithms, passes, unscaled
from dynax.inference.discrete.scaled import ROUNDING
from dynax.inference.discrete.trellis import Trellis
from dynax.inference.discrete.tries import best_try
from dynax.inference.evidence import Evidence
from dynax.numerics.algebra import epsilon, first_largest
from dynax.numerics.chunking import for_whole_batch, where_rows
from dynax.numerics.layouts import Whole
from dynax.numerics.semirings import MAX_SUM, UNROLLED, largest
from dynax.numerics.stretches import Layout

_DRAWN_AT_ONCE = 2**22


def _traced_back(layout: Layout, trellis: Trellis, scores: Array) -> tuple[Array, Array]:
    """At each step the state with the largest score, counting its move to the next step's."""
    constant, varying = trellis.onward(MAX_SUM)

    def step(later: Int[Array, ""], row: Any) -> tuple[Array, Any]:
        (continued, own), scores = row
        moves = eqx.combine(constant, own).into(MAX_SUM, later, scores)
        state = first_largest(lax.select(continued, scores + moves, scores))
        return state, (state, None)

    rows = layout.split((trellis.continued, varying)), scores
    found = layout.scan_back(step, jnp.int32(0), rows, jnp.equal)
    return found.outputs, found.agreed


def _traced_back_in_parallel(trellis: Trellis, scores: Float[Array, "T S"]) -> Int[Array, " T"]:
    moves = where_rows(trellis.continued, logarithms.matrices(MAX_SUM, trellis), 0)
    sources = jnp.argmax(scores[:, :, None] + moves, axis=1).astype(jnp.int32)
    compose = jax.vmap(lambda later, earlier: earlier[later])
    return lax.associative_scan(compose, sources, reverse=True)[:, 0]


def _viterbi(layout: Layout, trellis: Trellis) -> tuple[Array, Any]:
    (constant, varying), emit = trellis.onward(MAX_SUM), trellis.emitted

    def step(predicted: Array, row: Any) -> tuple[Array, Any]:
        real, emitting, own = row
        logs = lax.optimization_barrier(emit(emitting))
        shift = largest(logs)
        joint = predicted + (logs - shift)
        best = lax.reduce_max(joint, (0,))
        after = eqx.combine(constant, own).push(MAX_SUM, joint) - best
        after = lax.select(real & lax.is_finite(best), after, jnp.zeros_like(after))
        return after, (joint, jnp.where(real, best + shift, 0))

    def agrees(assumed: Array, arrived: Array) -> Array:
        slack = ROUNDING * epsilon(assumed) * (1 + lax.min(lax.abs(assumed), lax.abs(arrived)))
        return jnp.all((assumed == arrived) | (lax.abs(arrived - assumed) <= slack))

    rows = layout.split((trellis.real, trellis.rows, varying))
    _, scores, value, agreed = layout.scan(step, MAX_SUM.lift(trellis.first), rows, agrees)
    path, traced = _traced_back(layout, trellis, scores)
    return agreed & traced & lax.is_finite(value), (path, Evidence(value, trellis.end))


def _with_failure(trellis: Trellis, found: Evidence) -> Evidence:
    """If there is no best path, the step at which the paths fail: that at which their sum does."""
    has_path = lax.is_finite(found.log_likelihood)

    def explained() -> Evidence:
        value, sound_steps = unscaled.forward(trellis)[1]
        failure = Evidence(jnp.where(lax.is_finite(value), jnp.nan, value), sound_steps)
        return jax.tree.map(lambda own, other: jnp.where(has_path, own, other), found, failure)

    return lax.cond(for_whole_batch(has_path), lambda: found, explained)


def best_path(trellis: Trellis, parallel: bool = False) -> tuple[Int[Array, " T"], Evidence]:
    """The most probable path, and the log-density of it and the data."""
    trellis = lax.stop_gradient(trellis)
    if not parallel:
        # Lanes of a step that is not unrolled would each hold all its S by S sums.
        trellis, in_lanes = trellis.ready_to_loop(), len(trellis.first) <= UNROLLED
        path, evidence = best_try(trellis, _viterbi, in_lanes)[1]
        return path, _with_failure(trellis, evidence)
    found = logarithms.forward(trellis, parallel, MAX_SUM)
    return _traced_back_in_parallel(trellis, found.predicted + found.gains), found.evidence


def sample_paths(
    trellis: Trellis, key: PRNGKeyArray, count: int, parallel: bool = False
) -> tuple[Int[Array, "count T"], Evidence]:
    """Paths drawn from the posterior. With Gumbel noise, the largest score is a fair draw."""
    trellis = lax.stop_gradient(trellis)
    filtered, found = passes.log_filtered(trellis, parallel)

    def draw(key: PRNGKeyArray) -> Int[Array, " T"]:
        scores = filtered + jax.random.gumbel(key, filtered.shape, filtered.dtype)
        if parallel:
            return _traced_back_in_parallel(trellis, scores)
        layout = Whole(trellis.steps)
        return _traced_back(layout, trellis, layout.split(scores))[0]

    keys, at_once = jax.random.split(key, count), count * filtered.size <= _DRAWN_AT_ONCE
    return jax.vmap(draw)(keys) if at_once else lax.map(draw, keys), found
