"""The E-step of a factorial model, exact or variational.

The data are a regression on indicators of each chain's state. The two E-steps differ only in
the indicators' covariance, which under the approximation is 0 between chains. Missing
observations count as hidden, like the states.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Bool, Float

from dynax.core.data import Data
from dynax.core.parameters.backend import matmul
from dynax.core.precision import cast
from dynax.core.whitening import Whitener, with_whitener
from dynax.inference.discrete import passes
from dynax.inference.discrete.method import ForwardBackward
from dynax.inference.factorial import mean_field
from dynax.inference.gaussian.expectations import Expected
from dynax.inference.variational.ascent import Ascent
from dynax.models.discrete.factorial import FactorialHMM, indicators


class Uses(NamedTuple):
    """The expected uses of each chain's probabilities, and the posterior of the regression."""

    first: Float[Array, "M K"]
    moves: Float[Array, "M K K"]
    regression: Expected
    seen: Bool[Array, " T"]
    """The steps with any data, over which the sums of the `regression` run."""


def _regression(
    model: FactorialHMM,
    y: Float[Array, "T m"],
    probs: Float[Array, "T M K"],
    cov: Float[Array, "MK MK"],
    times_cov: Callable[[Float[Array, "T M K m"]], Float[Array, "T M K m"]],
) -> Expected:
    """From the indicators' means, their summed `cov`, and a product with each step's."""
    effects = model.effects()[1]

    def of_step(y: Array, probs: Array) -> tuple[Array, Array, Array]:
        def weighed(noise: Whitener) -> tuple[Array, Array, Array]:
            return noise.weigh(residual), noise.weigh(effects), noise.precision()

        residual = model.about_level(y) - matmul(probs.ravel(), effects.reshape(probs.size, -1))
        return with_whitener(weighed, model.noise(), ~jnp.isnan(y))

    r, weighed, precisions = jax.vmap(of_step)(y, probs)
    spread = times_cov(weighed)
    left, right = (x.reshape(-1, model.sensors) for x in (weighed, spread))
    unsure = matmul(left.T, right) if precisions.ndim == 3 else jnp.sum(left * right, axis=0)
    cross = spread.sum(axis=0).reshape(-1, model.sensors).T
    return Expected(r, precisions.sum(axis=0) - unsure, probs.reshape(len(y), -1), cov, cross)


def _second_moments(probs: Float[Array, " S"], chains: int, states: int) -> Float[Array, "MK MK"]:
    """Those of the indicators, from a table of one half of the chains against the other."""
    halves = chains // 2, chains - chains // 2
    a, b = (indicators(half, states, probs.dtype) for half in halves)
    table = probs.reshape(len(a), len(b))
    within = (
        matmul(a.T, table.sum(axis=1)[:, None] * a),
        matmul(b.T, table.sum(axis=0)[:, None] * b),
    )
    between = matmul(a.T, matmul(table, b))
    return jnp.block([[within[0], between], [between.T, within[1]]])


def exact(method: ForwardBackward, model: FactorialHMM, data: Data) -> tuple[Uses, Array]:
    """The uses under the posterior, and the log-likelihood."""
    model, seen = cast(model, data.y.dtype), ~jnp.isnan(data.y).all(axis=1)
    found, shape = (
        passes.expectations(method.trellis(model, data), method.parallel),
        model.means.shape,
    )
    seconds = jax.vmap(lambda row: _second_moments(row, *shape[:2]))(found.probs)
    means = jnp.diagonal(seconds, axis1=1, axis2=2)
    covs = (seconds - means[:, :, None] * means[:, None, :]) * seen[:, None, None]

    def times_cov(x: Array) -> Array:
        return matmul(covs, x.reshape(*means.shape, -1)).reshape(x.shape)

    probs = means.reshape(-1, *shape[:2])
    regression = _regression(model, data.y, probs, covs.sum(axis=0), times_cov)
    (moves,) = jax.tree.leaves(found.counts)
    return Uses(probs[0], moves, regression, seen), found.evidence.log_likelihood


def variational(method: Ascent, model: FactorialHMM, data: Data) -> tuple[Uses, Array]:
    """The uses under the best approximation found, and its bound."""
    model, seen = cast(model, data.y.dtype), ~jnp.isnan(data.y).all(axis=1)
    summit, found = mean_field.approximate(method, model, data)
    moves = mean_field.over_chains(passes.expectations, model, data, summit.factors).counts.probs
    counted = summit.factors.probs * seen[None, :, None]
    blocks = jax.vmap(lambda own: jnp.diag(own.sum(axis=0)) - matmul(own.T, own))(counted)
    probs = summit.factors.probs.swapaxes(0, 1)

    def times_cov(x: Array) -> Array:
        return probs[..., None] * (x - jnp.sum(probs[..., None] * x, axis=2, keepdims=True))

    regression = _regression(model, data.y, probs, block_diag(*blocks), times_cov)
    return Uses(probs[0], moves, regression, seen), found.log_likelihood
