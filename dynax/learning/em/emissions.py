"""The emissions that best fit weighted observations, as far as there is a closed form.

An update moves the parameters that it can, and hands back the others untouched.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Float

from dynax.core.categorical import Categorical
from dynax.core.distributions import (
    Bernoulli,
    MultivariateNormal,
    Normal,
    Poisson,
    SplineDensity,
)
from dynax.core.distributions.independent import Independent
from dynax.core.distributions.mixture import Mixture
from dynax.core.distributions.stacks import member
from dynax.core.masking import masked_log_prob
from dynax.core.parameters.backend import ratio
from dynax.core.parameters.bounded import Interval, Positive
from dynax.core.parameters.moving import from_counts, is_plain, moved_to, negligible, takes_counts
from dynax.learning.em import normals
from dynax.learning.em.weighted import Rows, Shares, Weighted, unless_slight
from dynax.learning.layout import named_arrays
from dynax.models.discrete.members import Members, shape_of, with_field
from dynax.numerics.algebra import indices
from dynax.numerics.semirings import finite_max, safe_log


def _to_mean(name: str, distribution: Any, data: Weighted) -> Any:
    """For a family whose one parameter is its mean."""
    parameter = getattr(distribution, name)
    if not is_plain(parameter, Positive, Interval) or not data.members.fits(
        parameter, data.sensors
    ):
        return distribution
    if name == "probs" and isinstance(parameter, Positive):
        return distribution
    mean, known = data.members.mean(*data.sums(lambda y: y), parameter.shape)
    mean = jnp.maximum(mean, jnp.minimum(parameter.value, negligible(mean)))
    return with_field(distribution, name, moved_to(parameter, mean, known))


def _to_counts(name: str, distribution: Any, data: Weighted, count: Callable[..., Array]) -> Any:
    """For probabilities, of which `count` gives one series' uses as (M, sensors, outcomes)."""
    parameter = getattr(distribution, name)
    if not takes_counts(parameter) or not data.members.fits(parameter, data.sensors, 1):
        return distribution
    counts = data.members.pooled(data.total(count), parameter.shape, 1)
    counts = unless_slight(counts, counts.sum(axis=-1, keepdims=True))
    return with_field(distribution, name, from_counts(parameter, counts))


def _categorical(distribution: Categorical, data: Weighted) -> Categorical:
    outcomes = shape_of(distribution.probs)[-1]

    def count(y: Rows, shares: Shares) -> Array:
        # A gap gets a number that is out of range, and is dropped.
        seen = jnp.where(jnp.isnan(y), outcomes, y).astype(jnp.int32)
        counts = jax.vmap(lambda column: jax.ops.segment_sum(shares, column, outcomes), 1)(seen)
        return counts.transpose(2, 0, 1)

    return _to_counts("probs", distribution, data, count)


def _spline(spline: SplineDensity, data: Weighted) -> SplineDensity:
    members = data.members

    def end(parameter: Any) -> Float[Array, "1 M m"]:
        shared = max(members.view(shape_of(parameter))[:-1]) == 1
        return members.table(parameter)[None, : 1 if shared else None]

    def count(y: Rows, shares: Shares) -> Array:
        weights, gaps = members.table(spline.weights, 1)[None], jnp.isnan(y)[:, None]
        pieces = SplineDensity(weights[0, 0, 0], end(spline.lower), end(spline.upper))
        logs = pieces.log_basis(jnp.where(gaps, 0, y[:, None]))
        terms = weights * jnp.exp(logs - finite_max(logs, -1))
        each = ratio(jnp.where(gaps, 0, shares[..., None]), terms.sum(axis=-1))
        return jnp.sum(each[..., None] * terms, axis=0)

    return _to_counts("weights", spline, data, count)


def _log_probs(stack: Any, shape: tuple[int, ...], y: Float[Array, " m"]) -> Array:
    """The log-density of `y` under every member of an unwrapped stack."""
    if not shape:
        return masked_log_prob(stack, y)
    return jax.vmap(lambda k: _log_probs(member(stack, k), shape[1:], y))(indices(shape[0]))


def _mixture(mixture: Mixture, data: Weighted) -> Mixture:
    """The component of each observation is one more hidden state."""
    weights, components = data.members.table(mixture.weights, 1), paramax.unwrap(mixture.components)
    inner = Members((*data.members.shape, weights.shape[-1]))

    def divided(y: Rows, shares: Shares) -> tuple[Rows, Shares]:
        logs = jax.vmap(functools.partial(_log_probs, components, inner.shape))(y)
        logs = logs.reshape(*shares.shape, -1) + safe_log(weights[None, :, 0])
        odds = jnp.exp(logs - finite_max(logs, -1))
        shares = jnp.where(jnp.isnan(y).all(axis=1, keepdims=True), 0, shares)
        return y, (ratio(shares, odds.sum(axis=-1))[..., None] * odds).reshape(len(y), -1)

    def count(y: Rows, shares: Shares) -> Array:
        return divided(y, shares)[1].sum(axis=0).reshape(weights.shape)

    moved = updated(mixture.components, data.through(divided, inner, data.sensors))
    return _to_counts("weights", with_field(mixture, "components", moved), data, count)


def _product(product: Independent, data: Weighted) -> Independent:
    def of_part(part: Any, own: slice) -> Any:
        sensors = own.stop - own.start
        return updated(part, data.through(lambda y, w: (y[:, own], w), data.members, sensors))

    parts = map(of_part, product.parts, data.members.columns(product), strict=False)
    return with_field(product, "parts", tuple(parts))


_UPDATES: dict[type, Callable[[Any, Weighted], Any]] = {
    Normal: normals.normal,
    MultivariateNormal: normals.multivariate_normal,
    Poisson: functools.partial(_to_mean, "rate"),
    Bernoulli: functools.partial(_to_mean, "probs"),
    Categorical: _categorical,
    SplineDensity: _spline,
    Mixture: _mixture,
    Independent: _product,
}


def updated(distribution: Any, data: Weighted) -> Any:
    """A wrapped stack of distributions, in which all that has a closed form is at its best."""
    # A subclass may have another density.
    update = _UPDATES.get(type(distribution))
    return update(distribution, data) if update and named_arrays(distribution) else distribution
