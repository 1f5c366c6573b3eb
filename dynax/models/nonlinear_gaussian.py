"""Any dynamics and any sensors, with Gaussian noise added."""

import inspect
from annotationlib import Format
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Float, PyTree

from dynax.core.angles import Angles, angle_mask, as_angles
from dynax.core.distributions import MultivariateNormal
from dynax.core.errors import InputError
from dynax.core.time_variation import is_per_step
from dynax.models.base import StateSpaceModel
from dynax.models.quantities import (
    Size,
    as_quantity,
    at_input,
    check_quantities,
    covariance_shape,
    step_shape,
)
from dynax.models.starts import Start


def _as_function(function: Any, name: str) -> Any:
    if not isinstance(function, paramax.AbstractUnwrappable):
        if not callable(function):
            raise InputError(f"{name} must be a function {name}(x, u), not {function!r}.")
        try:
            inspect.signature(function, annotation_format=Format.FORWARDREF).bind("x", "u")
        except TypeError:
            raise InputError(
                f"{name} must take two arguments, the state x and the input u, which is None "
                "where there are no inputs."
            ) from None
    return as_quantity(function, name)


class NonlinearGaussian(StateSpaceModel):
    """A model with n states and m sensors.

        x[0] ~ N(m0, P0)
        x[t] = f(x[t-1], u[t]) + N(0, Q)
        y[t] = h(x[t],   u[t]) + N(0, R)

    `f` and `h` take one state of shape (n,), and may be Equinox modules or hold wrapped
    parameters. Covariances are given as for `LinearGaussian`; `Q` and `R` may be
    `per_step(...)` or functions of `u`. `state_angles` and `observation_angles` are the
    positions in x and in y of angles, in radians.
    """

    f: Any
    Q: Any
    h: Any
    R: Any
    m0: Any
    P0: Any
    state_angles: Angles = eqx.field(static=True)
    observation_angles: Angles = eqx.field(static=True)

    def __init__(
        self,
        *,
        f: Any,
        Q: Any,
        h: Any,
        R: Any,
        m0: Any,
        P0: Any,
        state_angles: Any = (),
        observation_angles: Any = (),
    ) -> None:
        self.f, self.h = _as_function(f, "f"), _as_function(h, "h")
        if isinstance(P0, Start):
            raise InputError("P0 must be a covariance: f and h are linearised about a known start.")
        for name, value in {"Q": Q, "R": R, "m0": m0, "P0": P0}.items():
            if value is None:
                raise InputError(f"{name} is needed, but is None.")
            if name in ("m0", "P0") and (is_per_step(value) or callable(value)):
                raise InputError(f"{name} is for the first step alone, so it must be an array.")
            setattr(self, name, as_quantity(value, name))
        self.state_angles = as_angles(state_angles, "state_angles")
        self.observation_angles = as_angles(observation_angles, "observation_angles")

    def __check_init__(self) -> None:
        size = self._size()
        for name in ("Q", "P0"):
            covariance_shape(name, step_shape(getattr(self, name)) or (), size)
        angle_mask(self.state_angles, size.length)
        self.check_values()

    def _size(self) -> Size:
        shape = self.m0.shape
        if len(shape) > 1:
            raise InputError(f"m0 has shape {shape}, but must be a vector.")
        return Size(shape[0] if shape else 1, f"m0 has shape {shape}")

    def check_values(self, inputs: PyTree | None = None, first_step: int = 0) -> None:
        """Refuse invalid covariances, and entries that are not finite."""
        named = {name: getattr(self, name) for name in ("Q", "R", "m0", "P0")}
        check_quantities(named, inputs, first_step)

    def _value(self, name: str, x: Array, u: PyTree | None) -> Float[Array, " k"]:
        value = paramax.unwrap(getattr(self, name))(jnp.atleast_1d(jnp.asarray(x)), u)
        if value is None:
            raise InputError(f"{name} returned None, but must return a vector.")
        value = jnp.asarray(value)
        if value.ndim > 1:
            raise InputError(f"{name} returned shape {value.shape}, but must return a vector.")
        return jnp.atleast_1d(value)

    def _noise(self, name: str, u: PyTree | None, size: Size) -> Array:
        cov = jnp.asarray(at_input(paramax.unwrap(getattr(self, name)), name, u))
        covariance_shape(name, cov.shape, size)
        return cov

    def initial(self) -> MultivariateNormal:
        """The distribution of the first state."""
        m0, P0 = paramax.unwrap((self.m0, self.P0))
        return MultivariateNormal(jnp.atleast_1d(m0), P0, self.state_angles)

    def transition(self, x: Float[Array, " n"], u: PyTree | None = None) -> MultivariateNormal:
        """The distribution of this step's state, given the last step's state `x`."""
        mean, size = self._value("f", x, u), self._size()
        if len(mean) != size.length:
            raise InputError(
                f"f returned shape {mean.shape}, but must return ({size.length},), "
                f"as {size.reason}."
            )
        return MultivariateNormal(mean, self._noise("Q", u, size), self.state_angles)

    def emission(self, x: Float[Array, " n"], u: PyTree | None = None) -> MultivariateNormal:
        """The distribution of this step's observation, given this step's state `x`."""
        mean = self._value("h", x, u)
        noise = self._noise("R", u, Size(len(mean), f"h returned shape {mean.shape}"))
        return MultivariateNormal(mean, noise, self.observation_angles)
