"""Log-densities at many steps of a series, with the work on the parameters done once.

`masked_log_prob` lets each step's gaps act on the parameters, so under `vmap` over time it
takes their logarithms and factorises their covariance again at every step.
"""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from dynax.core.angles import wrap
from dynax.core.categorical import Categorical
from dynax.core.checks import covariance_slack
from dynax.core.distributions.base import Entrywise, as_floats
from dynax.core.distributions.gaussian import MultivariateNormal, Normal
from dynax.core.distributions.independent import Independent
from dynax.core.distributions.mixture import Mixture
from dynax.core.distributions.spline import SplineDensity
from dynax.core.distributions.stacks import draw_like, simplest
from dynax.core.masking import gaussian_log_density, masked_log_prob
from dynax.numerics.algebra import diagonal, dot, indices, outer
from dynax.numerics.chunking import for_whole_batch
from dynax.numerics.roots import decorrelate

_FEW_SENSORS = 4
"""Up to this many, factorising again at each gap is cheaper than calling a library."""


class _Repeated(eqx.Module):
    distribution: Any

    def sample(self, key: PRNGKeyArray) -> Array:
        return self.distribution.sample(key)

    def log_prob(self, value: Array) -> Array:
        return self.distribution.log_prob(value)


class _Entries(_Repeated):
    """Independent entries, whose gradient is finite even at an impossible value."""

    def marginal_log_prob(self, y: Float[Array, " m"]) -> Float[Array, ""]:
        own, valid = self.distribution, jnp.bool_(True)
        if isinstance(own, Normal | Entrywise):
            # An invalid parameter must not spoil the gradient of a step that is missing.
            harmless = {}
            for field, domain in own.domains.items():
                (values,) = as_floats(getattr(own, field))
                harmless[field] = jnp.where(domain.contains(values), values, 1)
                valid &= domain.contains(values).all()
            own = eqx.tree_at(
                lambda d: [getattr(d, f) for f in harmless], own, [*harmless.values()]
            )
        y = y.reshape(draw_like(own).shape)
        terms = jnp.where(valid, own.log_prob(jnp.where(jnp.isnan(y), 1, y)), jnp.nan)
        return jnp.sum(jnp.where(jnp.isnan(y), 0, terms))


def _log_density(unmix: Array, variances: Array, residual: Float[Array, " m"]) -> Float[Array, ""]:
    white = dot(unmix * lax.rsqrt(variances)[:, None], residual)
    return -0.5 * (jnp.sum(white * white) + jnp.sum(jnp.log(2 * math.pi * variances)))


def _integrated(
    room: int, unmix: Array, variances: Array, residual: Array, absent: Bool[Array, " m"]
) -> Float[Array, ""]:
    """The density with at most `room` absent entries integrated out.

    It is the joint density at their conditional mean, over their conditional density there.
    """
    precision = dot(unmix.T, unmix / variances[:, None])
    ranks = jnp.cumsum(absent, dtype=jnp.int32)
    chosen = absent[None] & (ranks[None] == indices(room)[:, None] + 1)
    places, used = jnp.argmax(chosen, axis=1), chosen.any(axis=1)
    block = precision[places[:, None], places[None]]
    root = jnp.linalg.cholesky(
        jnp.where(used[:, None] & used[None], block, jnp.eye(room, dtype=block.dtype)),
        symmetrize_input=False,
    )
    filling = cho_solve((root, True), jnp.where(used, dot(precision, residual)[places], 0))
    filled = jnp.where(absent, -filling[ranks - 1], residual)
    volume = jnp.where(used, 0.5 * math.log(2 * math.pi) - jnp.log(diagonal(root)), 0)
    return _log_density(unmix, variances, filled) + jnp.sum(volume)


class _Gaussian(_Repeated):
    """A Gaussian vector. Steps that are taken together pay for the most gaps among them."""

    def marginal_log_prob(self, y: Float[Array, " m"]) -> Float[Array, ""]:
        (mean, cov), absent, size = self.distribution.moments(), jnp.isnan(y), len(y)
        residual = wrap(jnp.where(absent, 0, y - mean), self.distribution.angles)
        if cov.ndim == 1:
            entries = _Entries(Normal(0.0, jnp.sqrt(cov)))
            return entries.marginal_log_prob(jnp.where(absent, jnp.nan, residual))
        unmix, variances = decorrelate((cov + cov.T) / 2, jnp.ones(size, bool))
        slack = covariance_slack(jnp.float32) ** 2 * outer(diagonal(cov), diagonal(cov))
        valid = jnp.all(variances > 0) & jnp.all((cov - cov.T) ** 2 <= slack)
        factors = unmix, jnp.where(valid, variances, 1), residual

        gaps = jnp.where(absent.all(), 0, absent.sum())
        ways = {0: lambda: _log_density(*factors)}
        if size <= _FEW_SENSORS:
            ways[size - 1] = lambda: gaussian_log_density(self.distribution, y, ~absent)
        else:
            for room in (size // 3, size - 1):
                ways[room] = functools.partial(_integrated, room, *factors, absent)
        way = sum(jnp.int32(~for_whole_batch(gaps <= room)) for room in list(ways)[:-1])
        # Without the checkpoint a gradient makes room for the working of every way.
        found = lax.switch(way, [jax.checkpoint(own) for own in ways.values()])
        return jnp.where(absent.all(), 0, jnp.where(valid, found, jnp.nan))


def _prepared(distribution: Any) -> Any:
    """Our own families in their repeated forms. A user's class keeps its parts as they are."""
    kind = type(distribution := simplest(distribution))
    if kind is Mixture:
        return Mixture(distribution.weights, _prepared(distribution.components))
    if kind is Independent:
        return Independent(*map(_prepared, distribution.parts))
    if kind is MultivariateNormal:
        return _Gaussian(distribution)
    is_known = kind in (Normal, Categorical, SplineDensity) or issubclass(kind, Entrywise)
    return _Entries(distribution) if is_known else distribution


def repeated_log_prob(distribution: Any, y: Float[Array, " m"]) -> Float[Array, ""]:
    """`masked_log_prob`, for a caller that maps it over the steps of a series."""

    return masked_log_prob(_prepared(distribution), y)
