"""A distribution of the state as a function of noise, which a posterior can then steer.

Steering the noise and not the state keeps a draw where the model allows it: in the range
of a singular covariance, or within a distribution's support.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PyTree

from dynax.core.checks import covariance_slack
from dynax.inference.particle.drawing import log_density
from dynax.learning.amortised.locating import entrywise, family, located, onto_support
from dynax.learning.amortised.network import Advice
from dynax.models.conditionals import moments
from dynax.numerics.algebra import diagonal, dot, outer
from dynax.numerics.roots import covariance_root

_UNROLLED = 6
"""Up to this many states, elimination written out beats LAPACK."""

Flat = Float[Array, " n"]
Noise = Float[Array, " k"]


class Move(NamedTuple):
    """A flat state, which is `centre + noise @ root` for small noise, or any if it is Gaussian."""

    centre: Flat
    root: Float[Array, "k n"]
    take: Callable[[Noise], tuple[Flat, Float[Array, ""]]]
    """The state that some noise leads to, and the log-density that the model gives that noise."""
    noise_of: Callable[[PyTree], Noise] | None = None
    """The noise that leads to a draw, unless the distribution is Gaussian."""


def _standard_log_density(noise: Noise) -> Float[Array, ""]:
    return -0.5 * (jnp.sum(noise * noise) + len(noise) * math.log(2 * math.pi))


def is_gaussian(distribution: Any) -> bool:
    """Whether it is one of our Gaussians or of NumPyro's."""
    return family(distribution) in ("Normal", "MultivariateNormal")


def _gaussian_move(gaussian: Any, dtype: Any) -> Move:
    mean, cov = moments(gaussian, "transition", dtype)
    root = covariance_root(cov, covariance_slack(jnp.float32))
    if hasattr(gaussian, "scale"):
        root = jnp.where(jnp.any(gaussian.scale < 0), jnp.nan, root)
    return Move(mean, root, lambda noise: (mean + dot(noise, root), _standard_log_density(noise)))


def _any_move(distribution: Any, dtype: Any) -> Move:
    """Noise is the state, freed of its bounds and roughly standardised. It need not be normal."""
    onto = onto_support(distribution)
    like = jax.eval_shape(lambda key: onto.inv(distribution.sample(key)), jax.random.key(0))
    one, shaped = ravel_pytree(jax.tree.map(jnp.zeros_like, like))
    middle, spread = located(distribution, onto)

    def take(noise: Noise) -> tuple[Flat, Float[Array, ""]]:
        free = shaped((middle + spread * noise).astype(one.dtype))
        value = onto(free)
        stretch = jnp.sum(onto.log_abs_det_jacobian(free, value)) + jnp.sum(jnp.log(spread))
        density = log_density(distribution, value) + stretch
        return ravel_pytree(value)[0].astype(dtype), density.astype(dtype)

    def noise_of(value: PyTree) -> Noise:
        return (ravel_pytree(onto.inv(value))[0] - middle) / spread

    slopes, centre = jax.jacfwd(lambda z: (take(z)[0],) * 2, has_aux=True)(one)
    return Move(centre, slopes.T, take, noise_of)


def as_move(distribution: Any, dtype: Any) -> Move:
    """What `initial` or `transition` returned, as a function of noise."""
    if is_gaussian(distribution):
        return _gaussian_move(entrywise(distribution), dtype)
    return _any_move(distribution, dtype)


def draw_gaussian(precision: Array, pull: Noise, normals: Noise) -> tuple[Noise, Float[Array, ""]]:
    """A Gaussian draw with mean `precision⁻¹ pull`, and half the log-determinant of `precision`."""
    if len(pull) > _UNROLLED:
        lower = jnp.linalg.cholesky(precision)
        white = solve_triangular(lower, pull, lower=True) + normals
        return solve_triangular(lower, white, lower=True, trans="T"), jnp.log(diagonal(lower)).sum()
    pivot, row = precision[0, 0], precision[0, 1:]
    first, log_root = pull[:1] / pivot + normals[:1] * jax.lax.rsqrt(pivot), jnp.log(pivot) / 2
    if len(pull) == 1:
        return first, log_root
    slopes = row / pivot
    rest, more = draw_gaussian(
        precision[1:, 1:] - outer(slopes, row), pull[1:] - slopes * pull[0], normals[1:]
    )
    return jnp.concatenate([first - dot(slopes, rest), rest]), log_root + more


def steer(move: Move, advice: Advice, normals: Flat) -> tuple[Flat, Float[Array, ""]]:
    """A draw from the move times the advice, and `log p - log q` of that draw."""
    size, loads = len(move.root), dot(move.root, advice.weights.T)
    precision = jnp.diag(advice.firmness[:size]) + dot(loads, loads.T)
    noise, log_root = draw_gaussian(precision, dot(loads, advice.miss), normals[:size])
    state, log_p = move.take(noise)
    return state, log_p - _standard_log_density(normals[:size]) - log_root
