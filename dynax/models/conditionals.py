"""Any model's distributions, as the mean and covariance of a flat vector."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from dynax.core.angles import Angles, angle_mask, as_angles
from dynax.core.distributions import MultivariateNormal
from dynax.core.distributions.entries import circular_entries
from dynax.core.errors import InputError
from dynax.models.base import StateSpaceModel, as_distribution
from dynax.models.nonlinear_gaussian import NonlinearGaussian
from dynax.numerics.algebra import diagonal, outer

MeanAndNoise = tuple[Float[Array, " m"], Float[Array, "m m"] | Float[Array, " m"]]
"""A covariance with one axis is a diagonal."""


def moments(distribution: Any, source: str, dtype: Any) -> MeanAndNoise:
    """The moments of the Gaussian that stands in for a distribution. `source` returned it.

    A direction's is the one that has its circular variance once wrapped round the circle.
    """
    mean, noise = stated_moments(distribution, source, dtype)
    if not (circular := circular_entries(distribution)).any():
        return mean, noise
    stated = noise if noise.ndim == 1 else diagonal(noise)
    # A uniform direction would have an infinite variance.
    spread = jnp.minimum(jnp.where(circular, stated, 0), 1 - jnp.finfo(stated.dtype).eps)
    variances = jnp.where(circular, -2 * jnp.log1p(-spread), stated)
    return mean, variances if noise.ndim == 1 else _with_variances(noise, variances)


def stated_moments(distribution: Any, source: str, dtype: Any) -> MeanAndNoise:
    """The moments of a distribution with NumPyro's names for them. `source` returned it."""
    if isinstance(as_distribution(distribution, source), MultivariateNormal):
        mean, noise = distribution.moments()
        return mean.astype(dtype), noise.astype(dtype)
    # The variances of a vector event, such as a multinomial's, leave out its correlations.
    independent = not getattr(getattr(distribution, "base_dist", distribution), "event_shape", ())
    try:
        mean = jnp.asarray(distribution.mean, dtype)
        full = hasattr(distribution, "covariance_matrix") or not independent
        noise = jnp.asarray(
            distribution.covariance_matrix if full else distribution.variance, dtype
        )
    except AttributeError, NotImplementedError:
        raise InputError(
            f"{source} returned a {type(distribution).__name__}, but this method needs a "
            "distribution with a mean, and a covariance_matrix or else independent entries "
            "with a variance."
        ) from None
    if full and noise.shape != (mean.size, mean.size):
        raise InputError(f"{source} has mean {mean.shape}, but covariance_matrix {noise.shape}.")
    if full:
        return mean.ravel(), _with_own_variances(distribution, noise)
    return mean.ravel(), jnp.broadcast_to(noise, mean.shape).ravel()


def _with_own_variances(distribution: Any, matrix: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """NumPyro's `MultivariateStudentT` gives its scale matrix the name of the covariance."""
    try:
        variances = jnp.asarray(distribution.variance, matrix.dtype).ravel()
    except AttributeError, NotImplementedError:
        return matrix
    return _with_variances(matrix, variances)


def _with_variances(matrix: Float[Array, "m m"], variances: Array) -> Float[Array, "m m"]:
    """The covariance that has the correlations of `matrix`."""
    fixed = diagonal(matrix) == 0
    factors = jnp.sqrt(jnp.where(fixed, 1, variances / jnp.where(fixed, 1, diagonal(matrix))))
    return matrix * outer(factors, factors)


def state_shape(model: StateSpaceModel) -> tuple[int, ...]:
    """The shape in which the model's own functions take a state."""
    key = jax.random.key(0)
    draw = jax.eval_shape(lambda key: as_distribution(model.initial(), "initial").sample(key), key)
    if not hasattr(draw, "shape"):
        raise InputError(
            f"This method needs a state that is one array, not a {type(draw).__name__}."
        )
    return draw.shape


def declared_angles(model: StateSpaceModel) -> tuple[Angles, Angles]:
    """The positions of the angles in the state, and in the observation."""
    states, observations = "state_angles", "observation_angles"
    return (
        as_angles(getattr(model, states, ()), states),
        as_angles(getattr(model, observations, ()), observations),
    )


class Conditional(NamedTuple):
    """A model's "transition" or "emission" at one input, as a function of a flat state."""

    model: StateSpaceModel
    name: str
    u: PyTree | None

    @property
    def state_angles(self) -> Angles:
        """The angles among its arguments."""
        return declared_angles(self.model)[0]

    @property
    def angles(self) -> Angles:
        """The angles among its values."""
        return declared_angles(self.model)[self.name == "emission"]

    def distribution(self, x: Float[Array, " n"]) -> Any:
        """What the model returns at `x`."""
        shape = state_shape(self.model)
        if x.size != math.prod(shape):
            raise InputError(f"state has shape {x.shape}, but the model's has shape {shape}.")
        return getattr(self.model, self.name)(x.reshape(shape), self.u)

    def __call__(self, x: Float[Array, " n"]) -> MeanAndNoise:
        """The mean and covariance at `x`."""
        distribution = self.distribution(x)
        mean, noise = moments(distribution, self.name, x.dtype)
        self._check_angles(circular_entries(distribution))
        if self.name == "transition":
            check_next_state(mean, x)
        return mean, noise

    def _check_angles(self, circular: Any) -> None:
        """Refuse directions whose differences would be taken the long way round."""
        if circular.any() and (circular & ~angle_mask(self.angles, len(circular))).any():
            field = "observation_angles" if self.name == "emission" else "state_angles"
            raise InputError(
                f"{self.name} returned directions at {np.flatnonzero(circular).tolist()}, which "
                f"this method needs the model to list in {field}."
            )


def check_next_state(after: Array, before: Array) -> None:
    """Refuse a transition that changes the size of the state."""
    if after.size != before.size:
        raise InputError(f"transition returned {after.size} entries, but initial {before.size}.")


def check_sensors(model: StateSpaceModel, expected: Float[Array, " m"], y: Array) -> None:
    """Refuse an observation of another size than the model makes."""
    if y.shape != expected.shape:
        name = "h" if isinstance(model, NonlinearGaussian) else "emission"
        raise InputError(f"{name} returned shape {expected.shape}, but y has {len(y)} per step.")
