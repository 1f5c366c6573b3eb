"""Where an observation falls in a distribution, in logarithms so that far tails keep their digits.

Each entry is placed given the entries before it (Rosenblatt 1952). If the observation was drawn
from the distribution, the places are then independent and uniform.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import log_ndtr, ndtri
from jaxtyping import Array, Float

from dynax.core.angles import wrap
from dynax.core.distributions.entries import entry_cdf, entry_sf, whole_entries
from dynax.core.distributions.gaussian import MultivariateNormal, Normal
from dynax.core.distributions.independent import Independent
from dynax.core.distributions.mixture import Mixture
from dynax.core.distributions.stacks import draw_like, simplest
from dynax.core.errors import InputError
from dynax.numerics.algebra import dot
from dynax.numerics.roots import decorrelate
from dynax.numerics.semirings import log_sum, safe_log


class Tails(NamedTuple):
    """Logarithms, for each entry given those before it. They mean nothing where it is missing."""

    below: Float[Array, "*c m"]
    at: Float[Array, "*c m"]
    """The probability of this very value, which only a count has."""
    above: Float[Array, "*c m"]
    density: Float[Array, "*c m"]
    """Or probability, for a count."""

    def mixed(self, log_weights: Float[Array, " c"], y: Float[Array, " m"]) -> Tails:
        """Those of a mixture of the rows, whose weights each entry of `y` updates for the next."""
        seen = jnp.where(jnp.isnan(y)[None], 0, self.density)
        logs = jnp.cumsum(jnp.concatenate([log_weights[:, None], seen[:, :-1]], axis=1), axis=1)
        logs -= log_sum(logs, 0)[None]
        return Tails(*(log_sum(logs + own, 0) for own in self))

    def normal_scores(self, share: Float[Array, " m"] | float) -> Float[Array, " m"]:
        """The standard normal quantiles of the places, with this `share` of `at` counted below."""
        below = log_sum(jnp.stack([self.below, self.at + jnp.log(share)]), 0)
        above = log_sum(jnp.stack([self.above, self.at + jnp.log1p(-share)]), 0)
        is_low = below < above
        return jnp.where(is_low, 1, -1) * _normal_quantile(jnp.where(is_low, below, above))


def _underflow(like: Array) -> float:
    """Below this, a probability may be a sum of terms that have underflowed."""
    kind = jnp.finfo(like.dtype)
    return float(kind.tiny) / float(kind.eps)


def _normal_quantile(log_p: Float[Array, " m"]) -> Float[Array, " m"]:
    """Of a probability up to a half. Past underflow, it inverts the series for Mills' ratio."""
    edge = math.log(_underflow(log_p))
    is_far = log_p < edge
    square = level = -2 * jnp.where(is_far, log_p, edge) - math.log(2 * math.pi)
    for _ in range(4):
        series = jnp.log1p(-(1 - (3 - 15 / square) / square) / square)
        square = jnp.where(jnp.isinf(level), level, level - jnp.log(square) + 2 * series)
    return jnp.where(is_far, -jnp.sqrt(square), ndtri(jnp.exp(jnp.where(is_far, -1, log_p))))


def _of_normals(residual: Float[Array, " m"], sd: Float[Array, " m"]) -> Tails:
    z = residual / sd
    density = Normal(0.0, sd).log_prob(residual)
    return Tails(log_ndtr(z), jnp.full_like(z, -jnp.inf), log_ndtr(-z), density)


def _of_gaussian(gaussian: MultivariateNormal, y: Float[Array, " m"]) -> Tails:
    (mean, cov), present = gaussian.moments(), ~jnp.isnan(y)
    residual = wrap(jnp.where(present, y - mean, 0), gaussian.angles)
    if cov.ndim == 2:
        unmix, cov = decorrelate(cov, present)
        residual = dot(unmix, residual)
    return _of_normals(residual, jnp.sqrt(jnp.where(present, cov, 1)))


def _far_tail(log_prob: Callable[[Array], Array], y: Array) -> Array:
    """The tail beyond `y`, from the density there. It is exact for exponentials and powers."""

    def with_slope(y: Array) -> tuple[Array, Array]:
        return jax.jvp(log_prob, (y,), (jnp.ones_like(y),))

    (height, slope), (_, bend) = jax.jvp(with_slope, (y,), (jnp.ones_like(y),))
    return height - jnp.log(abs(slope - bend / slope))


def _far_counts(log_prob: Callable[[Array], Array], y: Array) -> Float[Array, "2 ..."]:
    """The tails below and above the count `y`, as geometric series."""
    logs = jax.vmap(lambda step: log_prob(y + step))(jnp.array([-1, 1, -2, 2], y.dtype))
    first, second = logs[:2], logs[2:]
    return first - jnp.log(-jnp.expm1(second - first))


def _log_tail(tail: Array, far: Array, floor: float) -> Array:
    """The logarithm of `tail`, or the estimate `far` of it where it is lost below `floor`."""
    is_lost = (tail < floor) & ~jnp.isnan(far)
    estimate = lax.stop_gradient(jnp.minimum(far, math.log(floor)))
    return jnp.where(is_lost, estimate, safe_log(jnp.maximum(tail, 0)))


def _of_entries(distribution: Any, y: Float[Array, " m"]) -> Tails:
    like, is_whole = draw_like(distribution), whole_entries(distribution).all()
    y = jnp.where(jnp.isnan(y), 1, y).reshape(like.shape)

    def log_prob(value: Array) -> Array:
        return jnp.asarray(distribution.log_prob(value.astype(like.dtype)), y.dtype)

    if (density := log_prob(y)).size != y.size:
        raise InputError(
            "Pseudo-residuals need independent entries, a MultivariateNormal, or a Mixture or "
            "Independent of these, but the emissions have another joint distribution."
        )
    above = entry_sf(distribution, y)
    if is_whole:
        below = entry_cdf(distribution, y - 1)
        # Many a `cdf` is NaN below its support.
        below, at = jnp.where(jnp.isnan(below), 0, below), density
        far = _far_counts(log_prob, y)
    else:
        below, at = entry_cdf(distribution, y), jnp.full_like(y, -jnp.inf)
        far = (_far_tail(log_prob, y),) * 2
    # Without an `sf`, the upper tail is a difference from 1, which soon has few digits.
    floor = _underflow(y) if hasattr(distribution, "sf") else float(jnp.finfo(y.dtype).eps) ** 0.7
    below, above = _log_tail(below, far[0], _underflow(y)), _log_tail(above, far[1], floor)
    return Tails(*(own.ravel() for own in (below, at, above, density)))


def tails(distribution: Any, y: Float[Array, " m"]) -> Tails:
    """The place of each entry of a flat `y`, given the entries before it that are not NaN."""
    distribution = simplest(distribution)
    if isinstance(distribution, Mixture):
        each = distribution.each(lambda component: tails(component, y))
        return each.mixed(safe_log(distribution.parts()[0]), y)
    if isinstance(distribution, Independent):
        parts = map(tails, distribution.parts, distribution.split(y), strict=False)
        return Tails(*map(jnp.concatenate, zip(*parts, strict=True)))
    if isinstance(distribution, Normal):
        distribution = MultivariateNormal(distribution.mean.ravel(), distribution.variance.ravel())
    if isinstance(distribution, MultivariateNormal):
        return _of_gaussian(distribution, y)
    return _of_entries(distribution, y)
