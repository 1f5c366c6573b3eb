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
from dynax.core.masking import masked_log_prob
from dynax.core.parameters.backend import matmul
from dynax.core.whitening import Whitener
from dynax.numerics.algebra import diagonal, indices, outer
from dynax.numerics.chunking import for_whole_batch
from dynax.numerics.roots import standard_deviations

_TABULATED = 3
"""Up to this many sensors, every pattern of gaps is factorised."""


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


def _integrated(room: int, whole: Whitener, residual: Array, absent: Array) -> Float[Array, ""]:
    """The density with at most `room` absent entries integrated out.

    It is the joint density at their conditional mean, over their conditional density there.
    """
    precision, ranks = whole.precision(), jnp.cumsum(absent, dtype=jnp.int32)
    chosen = absent[None] & (ranks[None] == indices(room)[:, None] + 1)
    places, used = jnp.argmax(chosen, axis=1), chosen.any(axis=1)
    block, padding = precision[places[:, None], places[None]], jnp.eye(room, dtype=residual.dtype)
    block = jnp.where(used[:, None] & used[None], block, padding)
    root = jnp.linalg.cholesky(block, symmetrize_input=False)
    filling = cho_solve((root, True), jnp.where(used, matmul(residual, precision)[places], 0))
    volume = jnp.where(used, 0.5 * math.log(2 * math.pi) - jnp.log(diagonal(root)), 0)
    return whole.log_density(jnp.where(absent, -filling[ranks - 1], residual)) + jnp.sum(volume)


def _by_pattern(cov: Array, residual: Array, absent: Array) -> tuple[Array, Bool[Array, ""]]:
    """The log-density from a whitener for every pattern of gaps, and whether `cov` is definite."""
    size = len(cov)
    patterns = (indices(2**size)[:, None] >> indices(size)[None]) % 2 == 0
    each, definite = jax.vmap(Whitener.guarded, (None, 0))(cov, patterns)
    own = sum(jnp.int32(gap) * 2**sensor for sensor, gap in enumerate(absent))
    chosen = Whitener(*(lax.select_n(own, *field) for field in each))
    return chosen.log_density(residual), definite[0]


def _by_count(cov: Array, residual: Array, absent: Array) -> tuple[Array, Bool[Array, ""]]:
    """The same from one whitener. Steps taken together pay for the most gaps among them."""
    size, (whole, definite) = len(cov), Whitener.guarded(cov, jnp.ones(len(cov), bool))
    gaps, rooms = absent.sum(dtype=jnp.int32) % size, (size // 3, size - 1)
    ways = [functools.partial(_integrated, room, whole, residual, absent) for room in rooms]
    way = sum(jnp.int32(~for_whole_batch(gaps <= room)) for room in (0, rooms[0]))
    # Without the checkpoints a gradient makes room for the working of every way.
    ways = map(jax.checkpoint, [lambda: whole.log_density(residual), *ways])
    return lax.switch(way, list(ways)), definite


class _Gaussian(_Repeated):
    """A Gaussian vector, whose covariance must be definite whichever entries are missing."""

    def marginal_log_prob(self, y: Float[Array, " m"]) -> Float[Array, ""]:
        (mean, cov), absent = self.distribution.moments(), jnp.isnan(y)
        residual = wrap(jnp.where(absent, 0, y - mean), self.distribution.angles)
        if cov.ndim == 1:
            entries = _Entries(Normal(0.0, standard_deviations(cov)))
            return entries.marginal_log_prob(jnp.where(absent, jnp.nan, residual))
        found, valid = (_by_pattern if len(y) <= _TABULATED else _by_count)(cov, residual, absent)
        sd = standard_deviations(diagonal(cov))
        valid &= jnp.all(abs(cov - cov.T) <= covariance_slack(jnp.float32) * outer(sd, sd))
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
