"""Normal distributions, of independent entries and of a vector."""

import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PRNGKeyArray

from dynax.core.angles import Angles, wrap
from dynax.core.checks import check_covariance, covariance_slack
from dynax.core.distributions.base import Distribution, aligned, as_floats, parameter
from dynax.core.distributions.domains import POSITIVE, REAL, Axes, Domain, concrete, place
from dynax.core.errors import InputError
from dynax.numerics.algebra import as_matrix, diagonal, dot
from dynax.numerics.roots import covariance_root, standard_deviations


class Normal(Distribution):
    """Independent normals with means `loc` and standard deviations `scale`.

    A `scale` of 0 has draws but no density.
    """

    loc: Any = parameter()
    scale: Any = parameter()

    domains: ClassVar[dict[str, Domain]] = {"loc": REAL, "scale": POSITIVE}

    def _broadcast(self) -> list[Array]:
        return list(jnp.broadcast_arrays(*aligned(loc=self.loc, scale=self.scale)))

    def _standardised(self, value: Any) -> tuple[Array, Array]:
        value, loc, scale = aligned(value=value, loc=self.loc, scale=self.scale)
        return (value - loc) / scale, scale

    @property
    def mean(self) -> Float[Array, "..."]:
        """The mean of each entry."""
        return self._broadcast()[0]

    @property
    def variance(self) -> Float[Array, "..."]:
        """The variance of each entry."""
        return self._broadcast()[1] ** 2

    def sample(self, key: PRNGKeyArray) -> Float[Array, "..."]:
        """One draw; NaN where `scale` is negative."""
        loc, scale = self._broadcast()
        draw = loc + scale * jax.random.normal(key, loc.shape, loc.dtype)
        return jnp.where(scale < 0, jnp.nan, draw)

    def log_prob(self, value: Any) -> Float[Array, "..."]:
        """The log-density of each entry."""
        z, scale = self._standardised(value)
        return -0.5 * z * z - (jnp.log(scale) + 0.5 * math.log(2 * math.pi))

    def cdf(self, value: Any) -> Float[Array, "..."]:
        """The probability that each entry is at most `value`."""
        z, scale = self._standardised(value)
        return jnp.where(scale < 0, jnp.nan, jax.scipy.special.ndtr(z))

    def sf(self, value: Any) -> Float[Array, "..."]:
        """The probability that each entry is above `value`, accurate however small."""
        z, scale = self._standardised(value)
        return jnp.where(scale < 0, jnp.nan, jax.scipy.special.ndtr(-z))


class MultivariateNormal(Distribution):
    """A Gaussian vector. `cov` is a matrix, a diagonal or a multiple of the identity.

    It may be singular, and then has draws but no density. Entries at the positions `angles`
    are drawn in [-pi, pi], and their distance from `loc` is taken the short way round.
    """

    loc: Any = parameter()
    cov: Any = parameter()
    angles: Angles = eqx.field(default=(), static=True)

    domains: ClassVar[dict[str, Domain]] = {"loc": REAL}

    def moments(self) -> tuple[Float[Array, " n"], Float[Array, "n n"] | Float[Array, " n"]]:
        """The mean, and the covariance or, if that is all there is, its diagonal."""
        loc, cov = as_floats(self.loc, self.cov)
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

    @property
    def variance(self) -> Float[Array, " n"]:
        """The variance of each entry."""
        cov = self.moments()[1]
        return cov if cov.ndim == 1 else diagonal(cov)

    def sample(self, key: PRNGKeyArray) -> Float[Array, " n"]:
        """One draw; NaN if `cov` is not a covariance."""
        mean, cov = self.moments()
        normals = jax.random.normal(key, mean.shape, mean.dtype)
        noise = normals * standard_deviations(cov) if cov.ndim == 1 else dot(normals, self._root())
        return wrap(mean + noise, self.angles)

    def log_prob(self, value: Any) -> Float[Array, ""]:
        """The log-density; NaN if `cov` is singular or not a covariance."""
        root = self._root()
        white = solve_triangular(root, wrap(jnp.asarray(value) - self.mean, self.angles), trans="T")
        misfit = dot(white, white) + len(root) * math.log(2 * math.pi)
        return -0.5 * misfit - jnp.sum(jnp.log(diagonal(root)))

    def check_values(self, name: str = "", axes: Axes = ()) -> None:
        """Raise an `InputError` for a concrete parameter that leaves it without a density."""
        super().check_values(name, axes)
        for covs, counted in concrete(self.cov, axes):
            for index in np.ndindex(covs.shape[: len(counted)]):
                _check_definite(covs[index], self.named(name, "cov") + place(counted, index))


def _check_definite(cov: np.ndarray, name: str) -> None:
    check_covariance(cov, name)
    variances = np.diagonal(cov) if cov.ndim == 2 else cov
    singular = not variances.all()
    if cov.ndim == 2 and not singular:
        sd = np.sqrt(variances)
        singular = np.linalg.matrix_rank(cov / np.outer(sd, sd), hermitian=True) < len(cov)
    if singular:
        raise InputError(f"{name} is singular, so it has no density.")
