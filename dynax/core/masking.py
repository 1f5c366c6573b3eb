"""The density of an observation some of whose entries are missing, under any distribution."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from dynax.core.angles import Angles, wrap
from dynax.core.checks import covariance_slack
from dynax.core.distributions import MultivariateNormal
from dynax.core.distributions.stacks import draw_like, simplest
from dynax.core.errors import InputError
from dynax.numerics.algebra import dot
from dynax.numerics.roots import checked_covariance, decorrelate


def gaussian_log_density(
    gaussian: MultivariateNormal, y: Float[Array, " m"], present: Bool[Array, " m"]
) -> Float[Array, ""]:
    """The marginal log-density of the `present` entries; NaN if they have none."""
    mean, cov = gaussian.moments()
    residual = wrap(jnp.where(present, y - mean, 0), gaussian.angles)
    if cov.ndim == 2:
        checked = checked_covariance(lax.stop_gradient(cov), covariance_slack(jnp.float32))
        separate, cov = decorrelate(jnp.where(jnp.isnan(checked), jnp.nan, cov), present)
        residual = dot(separate, residual)
    variances = jnp.where(present, cov, 1)
    constants = jnp.where(present, jnp.log(variances) + math.log(2 * math.pi), 0)
    return -0.5 * (jnp.sum(residual * residual / variances) + jnp.sum(constants))


def _nearest_turn(distribution: Any, y: Float[Array, "..."], angles: Angles) -> Float[Array, "..."]:
    """`y`, with its angles within half a turn of `loc`, or of 0 if the support is one turn."""
    miss = lax.stop_gradient(y - jnp.broadcast_to(distribution.loc, y.shape)).ravel()
    miss = jnp.where(jnp.isfinite(miss), miss, 0)
    near = y + (wrap(miss, angles) - miss).reshape(y.shape)
    support = getattr(distribution, "support", None)
    if not support:
        return near
    return jnp.where(support(near), near, wrap(y.ravel(), angles).reshape(y.shape))


def held_unless(needed: Bool[Array, ""], distribution: Any) -> Any:
    """The distribution, without a gradient where it is not `needed`: that may be NaN."""

    def hold(leaf: Any) -> Any:
        moves = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
        return jnp.where(needed, leaf, lax.stop_gradient(leaf)) if moves else leaf

    return jax.tree.map(hold, distribution)


def masked_log_prob(
    distribution: Any, y: Float[Array, " m"], angles: Angles = ()
) -> Float[Array, ""]:
    """The log-density of the entries of a flat `y` that are not NaN, with a finite gradient.

    Gaussian vectors, independent entries and whatever has a `marginal_log_prob(y)` are
    marginalised. Any other joint distribution gives NaN where only some of `y` is missing. A
    distribution with a `loc` takes the entries at `angles` the short way round from it.
    """
    distribution, y = simplest(distribution), jnp.asarray(y)
    present = ~jnp.isnan(y)
    if not hasattr(distribution, "log_prob"):
        raise InputError(f"emission returned a {type(distribution).__name__} with no log_prob.")
    is_gaussian = isinstance(distribution, MultivariateNormal)
    if is_gaussian:
        like = distribution.mean
    elif hasattr(distribution, "sample"):
        like = draw_like(distribution)
    else:
        like = y
    if like.size != y.size:
        raise InputError(f"emission returned shape {like.shape}, but y has {len(y)} per step.")
    if angles and hasattr(distribution, "loc"):
        y = _nearest_turn(distribution, y.reshape(like.shape), angles).ravel()
    if is_gaussian:
        return gaussian_log_density(distribution, y, present)
    if hasattr(distribution, "marginal_log_prob"):
        return distribution.marginal_log_prob(y)

    y, present = y.reshape(like.shape), present.reshape(like.shape)
    # A gap is filled with a possible value, or the gradient would be zero times NaN.
    support = getattr(distribution, "support", None)
    value = jnp.where(present, y, support.feasible_like(y) if support else 1).astype(y.dtype)
    whole = not jnp.issubdtype(like.dtype, jnp.floating)
    distribution = held_unless(present.any(), distribution)
    terms = jnp.asarray(distribution.log_prob(value.astype(like.dtype) if whole else value))
    if whole:
        terms = jnp.where(jnp.all(value == jnp.round(value)), terms, -jnp.inf)
    if terms.size == y.size:
        return jnp.sum(jnp.where(present.ravel(), terms.ravel(), 0))
    return jnp.where(present.all(), terms.sum(), jnp.where(present.any(), jnp.nan, 0))
