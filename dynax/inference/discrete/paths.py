"""The best path (Viterbi 1967) and draws of paths: both are traced back from the last step."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from dynax.inference.discrete import logarithms
from dynax.inference.discrete.trellis import Trellis
from dynax.inference.evidence import Evidence
from dynax.numerics.algebra import first_largest
from dynax.numerics.chunking import where_rows
from dynax.numerics.scan import scan_values
from dynax.numerics.semirings import LOG_SUM, MAX_SUM

_DRAWN_AT_ONCE = 2**22


def _traced_back(trellis: Trellis, scores: Float[Array, "T S"], parallel: bool) -> Int[Array, " T"]:
    """At each step the state with the largest score, counting its move to the next step's."""
    if parallel:
        moves = where_rows(trellis.continued, logarithms.matrices(MAX_SUM, trellis), 0)
        sources = jnp.argmax(scores[:, :, None] + moves, axis=1).astype(jnp.int32)
        compose = jax.vmap(lambda later, earlier: earlier[later])
        return lax.associative_scan(compose, sources, reverse=True)[:, 0]
    constant, varying = trellis.onward(MAX_SUM)

    def step(later: Int[Array, ""], row: Any) -> tuple[Array, Array]:
        continued, scores, own = row
        moves = eqx.combine(constant, own).into(MAX_SUM, later, scores)
        state = first_largest(lax.select(continued, scores + moves, scores))
        return state, state

    return scan_values(step, jnp.int32(0), (trellis.continued, scores, varying), reverse=True)[1]


def best_path(trellis: Trellis, parallel: bool = False) -> tuple[Int[Array, " T"], Evidence]:
    """The most probable path, and the log-density of it and the data."""
    trellis = lax.stop_gradient(trellis)
    found = logarithms.forward(trellis, parallel, MAX_SUM, scan_values)
    return _traced_back(trellis, found.predicted + found.gains, parallel), found.evidence


def sample_paths(
    trellis: Trellis, key: PRNGKeyArray, count: int, parallel: bool = False
) -> tuple[Int[Array, "count T"], Evidence]:
    """Paths drawn from the posterior. With Gumbel noise, the largest score is a fair draw."""
    trellis = lax.stop_gradient(trellis)
    found = logarithms.forward(trellis, parallel, LOG_SUM, scan_values)
    filtered = found.predicted + found.gains

    def draw(key: PRNGKeyArray) -> Int[Array, " T"]:
        noise = jax.random.gumbel(key, filtered.shape, filtered.dtype)
        return _traced_back(trellis, filtered + noise, parallel)

    keys, at_once = jax.random.split(key, count), count * filtered.size <= _DRAWN_AT_ONCE
    return jax.vmap(draw)(keys) if at_once else lax.map(draw, keys), found.evidence
