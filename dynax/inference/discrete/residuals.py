"""Normal pseudo-residuals (Zucchini, MacDonald and Langrock 2016, chapter 6)."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from dynax.core.data import Data
from dynax.core.distributions.tails import tails
from dynax.core.errors import InputError
from dynax.inference.discrete import logarithms
from dynax.inference.discrete.trellis import Trellis, pasts_of
from dynax.inference.discrete.truncation import excess, vouched
from dynax.inference.evidence import Evidence
from dynax.inference.looping import over_time
from dynax.models.discrete.base import DiscreteModel
from dynax.numerics.algebra import indices
from dynax.numerics.chunking import in_chunks, where_rows
from dynax.numerics.scan import fused_scan
from dynax.numerics.semirings import LOG_SUM
from dynax.numerics.windows import window


def _from_later_steps(trellis: Trellis, found: logarithms.Forward) -> Float[Array, "T S"]:
    """The logarithm of what the data after each step multiply its probabilities by."""
    (constant, varying), factors = (
        trellis.onward(LOG_SUM),
        logarithms.backward(trellis, found, False),
    )
    pull = jax.vmap(lambda later, own: eqx.combine(constant, own).pull(LOG_SUM, later))
    return where_rows(trellis.continued, pull(jnp.roll(factors, -1, axis=0), varying), 0)


def _shares(key: PRNGKeyArray | None, y: Float[Array, "T m"]) -> Float[Array, "T m"]:
    """How much of a count's own probability is taken to lie below it."""
    if key is None:
        return jnp.full_like(y, 0.5)
    return jax.random.uniform(key, y.shape, y.dtype, minval=jnp.finfo(y.dtype).eps)


def pseudo_residuals(
    model: DiscreteModel, data: Data, key: PRNGKeyArray | None, ordinary: bool
) -> tuple[Float[Array, "T m"], Evidence]:
    """Those given the earlier steps, or if `ordinary` given all the other steps."""
    if ordinary and model.past_shape is not None:
        raise InputError(
            'kind="ordinary" needs emissions that do not depend on earlier observations. Use '
            'kind="forecast".'
        )
    trellis, (setting, varying) = Trellis.of(model, data), over_time(model, data)
    pasts = None
    if model.past_shape is not None:
        pasts = pasts_of(model, data, jnp.full(model.past_shape, jnp.nan, data.y.dtype))[:-1]

    def of_step(row: Any) -> Float[Array, " m"]:
        log_weights, y, share, past, own = row
        now: Any = setting(own)
        if past is not None:
            y, past = jnp.where(jnp.isnan(past).any(), jnp.nan, y), jnp.nan_to_num(past)
        each = jax.vmap(lambda state: tails(now.model.emitted(state, now.u, past), y))
        scores = each(indices(model.size)).mixed(log_weights, y).normal_scores(share)
        return jnp.where(jnp.isnan(y), jnp.nan, scores)

    def visit(_: None, fresh: Array, rows: Any, table: Array) -> tuple[None, Array]:
        return None, jax.vmap(of_step)(rows)

    def on(trellis: Trellis) -> tuple[Float[Array, "T m"], Evidence]:
        found, (steps, sensors) = logarithms.forward(trellis, False, scan=fused_scan), data.y.shape
        weights = found.predicted + (_from_later_steps(trellis, found) if ordinary else 0)
        rows = weights, data.y, _shares(key, data.y), pasts, window(varying, 0, steps)
        scores = in_chunks(visit, None, rows, data.y, model.size * sensors)[1]
        is_possible = jnp.isfinite(found.evidence.log_likelihood)
        return jnp.where(is_possible, scores, jnp.nan), found.evidence

    def doubt(generous: Trellis) -> Array:
        # A residual leaves data out, so it may rest on paths that all the data rule out.
        others, more = on(generous)
        changes = jnp.nan_to_num(jnp.abs(others - scores) / (1 + jnp.abs(scores)))
        return jnp.maximum(excess(more, evidence), jnp.max(changes))

    scores, evidence = on(trellis)
    return vouched(model, trellis, doubt, scores, evidence)
