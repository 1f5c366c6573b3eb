"""Mixtures of Gaussians: weights that cannot underflow, and collapsing to one Gaussian.

Weights are held as logarithms. A regime that cannot occur has a log-weight of -inf, passes no
gradient, and keeps a finite Gaussian, so that zero times it is zero.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from dynax.core.angles import Angles, wrap
from dynax.core.distributions import Normal
from dynax.core.results import Moments
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.covariance_form import symmetric
from dynax.inference.gaussian.spread import Spread
from dynax.numerics.algebra import dot, first_largest, sweep, take, total
from dynax.numerics.semirings import finite_max, safe_log


def each(function: Callable[..., PyTree], *stacked: PyTree) -> Any:
    """`vmap` as a loop: vectorised, the square-root step's pivots would be gathers."""
    return sweep(lambda _, rows: (None, function(*rows)), None, stacked)[1]


def normalised(log_weights: Float[Array, "*K P"]) -> tuple[Float[Array, "*K P"], Array]:
    """The log-weights with each row scaled to sum to 1, and the log of each row's sum."""
    # In two stages, as the sum's logarithm is lost in rounding beside a huge largest term.
    largest = finite_max(log_weights, -1)
    shifted = log_weights - largest
    rest = safe_log(jnp.sum(jnp.exp(shifted), axis=-1, keepdims=True))
    return shifted - jnp.where(rest == -jnp.inf, 0, rest), (largest + rest)[..., 0]


def conditionals(log_joint: Float[Array, "K P"]) -> tuple[Float[Array, "K P"], Float[Array, " K"]]:
    """The weights within each row, and the log of its total.

    An impossible row takes the weights of the columns as a whole.
    """
    within, log_totals = normalised(log_joint)
    overall = lax.stop_gradient(total(jnp.exp(log_joint)))
    return jnp.where((log_totals == -jnp.inf)[:, None], overall[None], jnp.exp(within)), log_totals


def _departures(
    weights: Float[Array, " P"], means: Float[Array, "P n"], angles: Angles
) -> tuple[Float[Array, " n"], Float[Array, "P n"]]:
    """A mixture's mean, and each component's less that."""
    # Measured from the heaviest, components that agree add no variance by rounding.
    anchor = lax.stop_gradient(take(means, first_largest(weights)))
    offsets = wrap(means - anchor[None], angles)
    shift = dot(weights, offsets)
    return wrap(anchor + shift, angles), offsets - shift[None]


def mixed_moments(weights: Float[Array, " P"], beliefs: Belief, angles: Angles) -> Moments:
    """The mean and covariance of a mixture."""
    mean, departures = _departures(weights, beliefs.mean, angles)
    within = jnp.tensordot(weights, beliefs.finite, 1, precision="highest")
    between = jnp.matmul(departures.T, weights[:, None] * departures, precision="highest")
    return Moments(mean, symmetric(within + between))


def marginals(centre: Float[Array, " n"], beliefs: Belief, angles: Angles) -> Normal:
    """Each entry of each component, with angles in the turn that is nearest to `centre`."""
    variances = jnp.diagonal(beliefs.finite, axis1=1, axis2=2)
    means = centre[None] + wrap(beliefs.mean - centre[None], angles) if angles else beliefs.mean
    # A scale of 0 would leave no distribution function at the mean.
    return Normal(means, lax.sqrt(jnp.maximum(variances, jnp.finfo(variances.dtype).tiny)))


def collapse(weights: Float[Array, " P"], beliefs: Belief, angles: Angles) -> Belief:
    """The Gaussian with the moments of a mixture. Its root has P (n + 1) rows."""
    if len(weights) == 1:
        return jax.tree.map(lambda leaf: leaf[0], beliefs)
    moments = mixed_moments(weights, beliefs, angles)
    departures = _departures(weights, beliefs.mean, angles)[1]
    rows = jnp.concatenate([beliefs.spread.root, departures[:, None]], axis=1)
    rows = lax.stop_gradient(lax.sqrt(weights)[:, None, None] * rows)
    return Belief(moments.mean, Spread(rows.reshape(-1, rows.shape[-1])), moments.cov, None)


def flattened(beliefs: Belief) -> Belief:
    """A table of components as a list."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), beliefs)
