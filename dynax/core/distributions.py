"""Distributions, with NumPyro's `sample(key)` and `log_prob(value)`."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from dynax.core.angles import Angles, wrap
from dynax.core.checks import covariance_slack
from dynax.core.errors import InputError
from dynax.numerics.algebra import as_matrix, diagonal, dot
from dynax.numerics.roots import covariance_root, standard_deviations


def _as_floats(*values: ArrayLike) -> list[Array]:
    arrays = [jnp.asarray(value) for value in values]
    dtype = jnp.result_type(float, *arrays)
    return [array.astype(dtype) for array in arrays]


class Normal(eqx.Module):
    """Independent normals with means `loc` and standard deviations `scale`."""

    loc: Float[ArrayLike, "..."]
    scale: Float[ArrayLike, "..."]

    @property
    def mean(self) -> Float[Array, "..."]:
        """The mean of each entry."""
        return jnp.broadcast_arrays(*_as_floats(self.loc, self.scale))[0]

    @property
    def variance(self) -> Float[Array, "..."]:
        """The variance of each entry."""
        return jnp.broadcast_arrays(*_as_floats(self.loc, self.scale))[1] ** 2

    def sample(self, key: PRNGKeyArray) -> Float[Array, "..."]:
        """One draw; NaN where `scale` is negative."""
        loc, scale = jnp.broadcast_arrays(*_as_floats(self.loc, self.scale))
        draw = loc + scale * jax.random.normal(key, loc.shape, loc.dtype)
        return jnp.where(scale < 0, jnp.nan, draw)

    def log_prob(self, value: Float[ArrayLike, "..."]) -> Float[Array, "..."]:
        """The log-density of each entry."""
        value, loc, scale = jnp.broadcast_arrays(*_as_floats(value, self.loc, self.scale))
        return jax.scipy.stats.norm.logpdf((value - loc) / scale) - jnp.log(scale)


class MultivariateNormal(eqx.Module):
    """A Gaussian vector. `cov` is a matrix, a diagonal or a multiple of the identity.

    It may be singular, and then has draws but no density. Entries at the positions `angles`
    are drawn in [-pi, pi], and their distance from `loc` is taken the short way round.
    """

    loc: Float[ArrayLike, " n"]
    cov: Float[ArrayLike, "n n"] | Float[ArrayLike, " n"] | Float[ArrayLike, ""]
    angles: Angles = eqx.field(default=(), static=True)

    def moments(self) -> tuple[Float[Array, " n"], Float[Array, "n n"] | Float[Array, " n"]]:
        """The mean, and the covariance or, if that is all there is, its diagonal."""
        loc, cov = _as_floats(self.loc, self.cov)
        if loc.ndim != 1 or cov.shape not in ((), loc.shape, 2 * loc.shape):
            raise InputError(f"loc has shape {loc.shape}, which cov's {cov.shape} does not fit.")
        return loc, cov if cov.ndim else jnp.broadcast_to(cov, loc.shape)

    def _root(self) -> Float[Array, "n n"]:
        cov = self.moments()[1]
        return covariance_root(cov, covariance_slack(cov.dtype))

    @property
    def mean(self) -> Float[Array, " n"]:
        """The mean."""
        return self.moments()[0]

    @property
    def covariance_matrix(self) -> Float[Array, "n n"]:
        """The covariance in full."""
        return as_matrix(self.moments()[1])

    def sample(self, key: PRNGKeyArray) -> Float[Array, " n"]:
        """One draw; NaN if `cov` is not a covariance."""
        mean, cov = self.moments()
        normals = jax.random.normal(key, mean.shape, mean.dtype)
        noise = normals * standard_deviations(cov) if cov.ndim == 1 else dot(normals, self._root())
        return wrap(mean + noise, self.angles)

    def log_prob(self, value: Float[ArrayLike, " n"]) -> Float[Array, ""]:
        """The log-density; NaN if `cov` is singular or not a covariance."""
        root = self._root()
        white = solve_triangular(root, wrap(jnp.asarray(value) - self.mean, self.angles), trans="T")
        misfit = dot(white, white) + len(root) * math.log(2 * math.pi)
        return -0.5 * misfit - jnp.sum(jnp.log(diagonal(root)))


class Poisson(eqx.Module):
    """Independent counts with means `rate`."""

    rate: Float[ArrayLike, "..."]

    @property
    def mean(self) -> Float[Array, "..."]:
        """The mean of each entry."""
        return _as_floats(self.rate)[0]

    variance = mean

    def sample(self, key: PRNGKeyArray) -> Float[Array, "..."]:
        """One draw, as floats; NaN where `rate` is not a mean."""
        rate = self.mean
        return jnp.where(rate >= 0, jax.random.poisson(key, rate).astype(rate.dtype), jnp.nan)

    def log_prob(self, value: Float[ArrayLike, "..."]) -> Float[Array, "..."]:
        """The log-probability of each entry."""
        value, rate = jnp.broadcast_arrays(*_as_floats(value, self.rate))
        # The usual formula has no derivative at a rate of 0, which an extinct population has.
        usual = jax.scipy.stats.poisson.logpmf(value, jnp.where(rate == 0, 1, rate))
        return jnp.where(rate == 0, jnp.where(value == 0, -rate, -jnp.inf), usual)
