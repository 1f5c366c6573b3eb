"""The linear-Gaussian model, which the Kalman filter solves exactly."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float, PyTree

from dynax.core.arrays import concrete
from dynax.core.checks import covariance_slack
from dynax.core.distributions import MultivariateNormal
from dynax.core.errors import InputError
from dynax.core.precision import Precision
from dynax.core.system import Affine, Prior, System
from dynax.core.time_variation import at_step, is_per_step, per_step_shapes
from dynax.models.base import StateSpaceModel
from dynax.models.equations import EMISSION, TRANSITION, Equation, check_shapes, terms
from dynax.models.quantities import (
    Size,
    as_quantity,
    check_quantities,
    covariance_shape,
    in_shape,
    step_shape,
    vector_shape,
)
from dynax.models.starts import (
    Partition,
    Start,
    check_stationary,
    embed,
    known_covariance,
    partition,
    select,
    stationary_moments,
)
from dynax.numerics.algebra import as_matrix


class LinearGaussian(StateSpaceModel):
    """A linear model with Gaussian noise, n states and m sensors.

        x[0] ~ N(m0, P0)
        x[t] = F x[t-1] + b + B u[t] + N(0, Q)
        y[t] = H x[t]   + d + D u[t] + N(0, R)

    A covariance may be singular, and may be given as its diagonal or as a multiple of
    the identity. `P0` may also be `diffuse()` or `stationary()`. `m0` defaults to zero,
    and for stationary states to their mean at `u = 0`. All but `m0` and `P0` may be
    `per_step(...)` or a function of `u`, and `fit` learns whatever is wrapped.
    """

    F: Any
    Q: Any
    H: Any
    R: Any
    m0: Any
    P0: Any
    b: Any
    d: Any
    B: Any
    D: Any

    def __init__(
        self,
        *,
        F: Any,
        Q: Any,
        H: Any,
        R: Any,
        P0: Any,
        m0: Any = None,
        b: Any = None,
        d: Any = None,
        B: Any = None,
        D: Any = None,
    ) -> None:
        required = {"F": F, "Q": Q, "H": H, "R": R, "P0": P0}
        for name, value in (required | {"m0": m0, "b": b, "d": d, "B": B, "D": D}).items():
            if value is None and name in required:
                raise InputError(f"{name} is needed, but is None.")
            if name == "P0" and (isinstance(value, str) or callable(value)):
                raise InputError("P0 must be a covariance, dx.diffuse() or dx.stationary().")
            is_start = name == "P0" and isinstance(value, Start)
            setattr(self, name, value if is_start else as_quantity(value, name))

    def __check_init__(self) -> None:
        for equation in (TRANSITION, EMISSION):
            check_shapes(equation, self._quantities(equation), self._size())
        self.start_partition()
        self.check_values()

    def _quantities(self, equation: Equation) -> dict[str, Any]:
        return {name: getattr(self, name) for name in equation}

    def _size(self) -> Size:
        """The number of states, from the first quantity whose shape tells it."""
        for name in ("F", "H", "m0", "Q", "P0"):
            shape = step_shape(getattr(self, name))
            if shape or (shape == () and name in ("F", "H")):
                return Size(shape[-1] if shape else 1, f"{name} has shape {shape}")
        return Size(1, "no vector m0 says that there is more than one state")

    def start_partition(self) -> Partition:
        """Which states start as known, which as stationary and which as diffuse."""
        size, cov = self._size(), known_covariance(self.P0)
        for name, quantity in (("m0", self.m0), ("P0", cov)):
            if is_per_step(quantity) or callable(quantity):
                raise InputError(f"{name} is for the first step alone, so it must be an array.")
        vector_shape("m0", step_shape(self.m0) or (), size)
        parts, shape = partition(self.P0, size.length), step_shape(cov) or ()
        if shape not in ((len(parts.known),), (len(parts.known),) * 2):
            covariance_shape("P0", shape, size)
        steady = {"F": self.F, "Q": self.Q, "b": self.b if self.m0 is None else None}
        for name, quantity in steady.items():
            if parts.stationary and (is_per_step(quantity) or callable(quantity)):
                hint = "Pass m0." if name == "b" else "Pass a covariance or dx.diffuse()."
                raise InputError(f"P0 is stationary, but {name} varies with time. {hint}")
        return parts

    def check_values(self, inputs: PyTree | None = None, first_step: int = 0) -> None:
        """Refuse invalid covariances, entries that are not finite and false stationarity."""
        quantities = self._quantities(TRANSITION) | self._quantities(EMISSION)
        start = {"m0": self.m0, "P0": known_covariance(self.P0)}
        check_quantities(quantities | start, inputs, first_step)
        states = self.start_partition().stationary
        if states and (F := concrete(self.F)) is not None:
            check_stationary(np.atleast_2d(F), states)

    def slack(self, dtype: Any) -> float:
        """How far from valid a covariance may be, once held in this model and in `dtype`."""
        return max(covariance_slack(dtype), covariance_slack(Precision.of(self).dtype))

    def prior(self, dtype: Any) -> Prior:
        """The distribution of the first state, as arrays."""
        size, parts = self._size(), self.start_partition()
        n = size.length
        cov = jnp.zeros(n, dtype)
        if parts.known:
            given = jnp.asarray(parts.known_cov, dtype)
            if not given.ndim:
                given = jnp.broadcast_to(given, (len(parts.known),))
            elif len(given) != len(parts.known):
                given = given[select(parts.known, given.ndim)]
            cov = embed(given, parts.known, n)
        mean = self.m0
        if parts.stationary:
            steady = self._quantities(TRANSITION) | {
                "B": None,
                "b": self.b if mean is None else None,
            }
            F, Q, b = terms(TRANSITION, steady, size, None, dtype)
            settled_mean, settled = stationary_moments(F, Q, b, parts.stationary)
            mean, cov = settled_mean if mean is None else mean, as_matrix(cov) + settled
        return Prior(in_shape(0.0 if mean is None else mean, (n,), dtype), cov, parts.diffuse)

    def system(self, inputs: PyTree | None, dtype: Any) -> System:
        """The model's arrays for a series with these inputs."""
        quantities = [self._quantities(equation) for equation in (TRANSITION, EMISSION)]
        functions = any(callable(q) for named in quantities for q in named.values())
        if inputs is not None and self.B is None and self.D is None and not functions:
            raise InputError("inputs were given, but the model has no B, D or function of u.")
        # No transition leads into step 0, and a function need not be defined there.
        later = jax.tree.map(
            lambda u: jnp.concatenate([u[1:2], u[1:]]) if len(u) > 1 else u, inputs
        )
        F, Q, b = terms(TRANSITION, quantities[0], self._size(), later, dtype)
        H, R, d = terms(EMISSION, quantities[1], self._size(), inputs, dtype)
        return System(F, Q, b, H, R, d, *self.prior(dtype), self.slack(dtype))

    def one_step(self, equation: Equation, u: PyTree | None, dtype: Any) -> Affine:
        """The arrays of the transition or the emission, for the input `u`."""
        quantities = paramax.unwrap(self._quantities(equation))
        for name, _ in per_step_shapes(quantities):
            raise InputError(f"{name} is per_step, so choose a step first: model.at(step).")
        inputs = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], u)
        return at_step(terms(equation, quantities, self._size(), inputs, dtype), 0)

    def initial(self) -> MultivariateNormal:
        """The distribution of the first state, which may not be diffuse."""
        dtype = jax.dtypes.canonicalize_dtype(Precision.of(self).dtype)
        mean, cov, diffuse = paramax.unwrap(self).prior(dtype)
        if diffuse:
            raise InputError(
                "P0 is diffuse, so the first state has no distribution. Use dx.Kalman(), or give "
                "P0 a covariance."
            )
        return MultivariateNormal(mean, cov)

    def transition(self, x: Float[Array, " n"], u: PyTree | None = None) -> MultivariateNormal:
        """The distribution of this step's state, given the last step's state `x`."""
        return self._given(TRANSITION, x, u)

    def emission(self, x: Float[Array, " n"], u: PyTree | None = None) -> MultivariateNormal:
        """The distribution of this step's observation, given this step's state `x`."""
        return self._given(EMISSION, x, u)

    def _given(self, equation: Equation, x: Array, u: PyTree | None) -> MultivariateNormal:
        x = jnp.atleast_1d(jnp.asarray(x))
        step = self.one_step(equation, u, jnp.result_type(float, x))
        return MultivariateNormal(step.mean(x), step.noise)
