"""Vouching for a model whose expanded states stop short, as the ages of a visit do.

The paths that go past the last state have the wrong weight. A second pass gives each of them
far more than either that or its true weight. If the answer stays as it is, they do not matter.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dynax.core.checks import covariance_slack
from dynax.core.precision import cast
from dynax.inference.discrete import passes
from dynax.inference.discrete.trellis import Trellis
from dynax.inference.evidence import TRUNCATED, Evidence
from dynax.numerics.algebra import epsilon

Doubt = Callable[[Trellis], Float[Array, ""]]
"""How much an answer changes on the overcounted trellis."""


def excess(more: Evidence, found: Evidence) -> Float[Array, ""]:
    """How far one log-likelihood is above another, past the rounding of both."""
    high, low = more.log_likelihood, found.log_likelihood
    rounding = 4 * epsilon(low) * jnp.where(lax.is_finite(low), lax.abs(low), 0)
    return jnp.where(high == low, 0, high - low - rounding)


def vouched(
    model: Any, trellis: Trellis, doubt: Doubt, result: Any, found: Evidence
) -> tuple[Any, Evidence]:
    """The result and its evidence, or NaN (in a path, -1) if the truncation matters to them."""
    model = cast(model, trellis.first.dtype) if model.is_truncated else model
    if (generous := model.overcounted(trellis.first, trellis.moves, trellis.steps)) is None:
        return result, found
    change = doubt(lax.stop_gradient(trellis._replace(first=generous[0], moves=generous[1])))
    refused = ~(change <= covariance_slack(change.dtype)) & ~jnp.isnan(found.log_likelihood)

    def spoiled(x: Array) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return jnp.where(refused, -1, x).astype(x.dtype)
        # A product spoils the derivatives too.
        return x * jnp.where(refused, jnp.nan, 1).astype(x.dtype)

    sound_steps = jnp.where(refused, TRUNCATED, found.sound_steps)
    return jax.tree.map(spoiled, result), Evidence(spoiled(found.log_likelihood), sound_steps)


def vouched_whole(
    model: Any, trellis: Trellis, parallel: bool, result: Any, found: Evidence
) -> tuple[Any, Evidence]:
    """`vouched`, for a result that only paths with weight in the likelihood can change."""

    def doubt(generous: Trellis) -> Array:
        return excess(passes.evidence(generous, parallel), found)

    return vouched(model, trellis, doubt, result, found)
