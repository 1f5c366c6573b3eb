"""The gain and covariances at which a Kalman filter settles."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from dynax.api.tasks import unwrapped
from dynax.core.arrays import AnyArray, is_traced
from dynax.core.errors import InferenceError, InputError
from dynax.core.precision import Precision
from dynax.inference.failures import check_model
from dynax.inference.gaussian.covariance_form import symmetric
from dynax.inference.gaussian.riccati import Riccati, stabilising_gain, steady_covariance
from dynax.inference.gaussian.stepper import fixed_equations
from dynax.models.base import StateSpaceModel
from dynax.models.linear_gaussian import LinearGaussian
from dynax.numerics.algebra import sandwich
from dynax.numerics.roots import checked_covariance


class SteadyState(eqx.Module):
    """The filter's limit, in which `filtered = predicted + gain @ innovation`."""

    gain: AnyArray
    predicted_cov: AnyArray
    filtered_cov: AnyArray
    innovation_cov: AnyArray


def _solved(model: StateSpaceModel, like: Array) -> tuple[SteadyState, Bool[Array, "2"]]:
    """The steady state; and whether a stable filter exists, and has a best gain."""
    model = unwrapped(model, None)
    if not isinstance(model, LinearGaussian):
        raise InputError(f"steady_state needs a LinearGaussian, not a {type(model).__name__}.")
    if (equations := fixed_equations(model, like.dtype)) is None:
        raise InputError("F, Q, H or R varies with time, so the filter has no steady state.")
    (F, Q, _), (H, R, _) = equations
    Q, R = (symmetric(checked_covariance(cov, model.slack(like.dtype))) for cov in (Q, R))
    matrices = Riccati(F, Q, H, R)
    fixed = jax.lax.stop_gradient(matrices)
    first_gain = stabilising_gain(fixed)
    first = fixed.held_by(first_gain)
    P = steady_covariance(matrices, first_gain)
    gain = matrices.gain(P)
    filtered = symmetric(sandwich(matrices.kept(gain), P) + sandwich(gain, R))
    found = SteadyState(gain, P, filtered, symmetric(matrices.innovation_cov(P)))
    return found, jnp.stack([jnp.all(jnp.isfinite(x)) for x in (first, fixed.gain(first))])


def steady_state(model: StateSpaceModel) -> SteadyState:
    """The limit of the filter on data with no gaps, from any start that is not singular.

    `F`, `Q`, `H` and `R` must not vary with time. Under a trace, where nothing can be
    raised, a model with no steady state gives NaN.
    """
    precision = Precision.of(model)
    found, checks = precision.run(_solved, model, precision.dtype.type(0))
    if is_traced(found) or np.isfinite(found.gain).all():
        return found
    check_model(model, precision, None, 0)
    if not checks[0]:
        reason = (
            "a state that does not decay is not seen by any sensor, so its variance never settles"
        )
    elif not checks[1]:
        reason = (
            "the innovation covariance is singular, as some sensors repeat others with no noise"
        )
    else:
        reason = (
            "a state that neither grows nor decays, such as a constant, gets no noise (or too "
            f"little for {precision.dtype}), so its variance and gain shrink for ever; or the "
            "innovation covariance becomes singular"
        )
    raise InferenceError(f"The filter has no steady state: {reason}.")
