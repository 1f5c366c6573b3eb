"""The normalised estimation error squared, for when the true states are known."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dynax.core.angles import Angles, wrap
from dynax.core.arrays import as_array, is_traced
from dynax.core.errors import InputError, naming_series
from dynax.core.frames.labels import Labels, labelled_like
from dynax.core.many_results import Posteriors
from dynax.core.precision import Precision, cast
from dynax.core.results import Moments
from dynax.diagnostics.chi_squared import ChiSquared
from dynax.numerics.algebra import diagonal, dot, epsilon, outer
from dynax.numerics.roots import rounding


def _at_step(
    error: Float[Array, " n"], cov: Float[Array, "n n"], size: Float[Array, " n"]
) -> ChiSquared:
    """Measured in correlations, so that the rank does not depend on the states' units.

    `size` is that of the numbers whose difference is `error`, and sets its rounding.
    """
    known = ~jnp.isnan(error) & ~jnp.isinf(diagonal(cov))
    cov = jnp.where(known[:, None] & known[None], cov, 0)
    error, size = (jnp.where(known, x, 0) for x in (error, size))
    varies = diagonal(cov) != 0
    scale = jnp.where(varies, jax.lax.rsqrt(jnp.where(varies, diagonal(cov), 1)), 0)
    variances, axes = jnp.linalg.eigh(cov * outer(scale, scale))
    floor = rounding(cov) * len(cov)
    spans, along = ~(variances <= floor), dot(error * scale, axes)
    value = jnp.sum(jnp.where(spans, along**2 / jnp.where(spans, variances, 1), 0))

    # An error where the filter claims none is infinitely many standard deviations.
    slack = epsilon(cov) ** 0.5
    allowed = dot(slack * size * scale, jnp.abs(axes)) + 10 * floor**0.5
    impossible = jnp.any(~varies & (jnp.abs(error) > slack * size))
    impossible |= jnp.any(~spans & (jnp.abs(along) > allowed))
    value = jnp.where(impossible, jnp.inf, jnp.where(jnp.any(spans), value, jnp.nan))
    return ChiSquared(value, jnp.sum(spans))


def _over_time(mean: Array, cov: Array, truth: Array, angles: Angles) -> ChiSquared:
    mean, cov, truth = cast((mean, cov, truth), mean.dtype)
    size = jnp.abs(truth) + jnp.abs(mean)
    return jax.vmap(_at_step)(wrap(truth - mean, angles), cov, size)


def nees(result: Any, states: Any) -> Any:
    """How far the true `states` (T, n) lie from those of `result`, as a `ChiSquared`.

    The degrees of freedom are the rank of each covariance, over the states that are neither
    NaN in `states` nor still diffuse. Angles that the model declares differ the short way
    round. For `Posteriors`, give and get a list.
    """
    if isinstance(result, Posteriors):
        return _each(result, states)
    result = getattr(result, "states", result)
    if not isinstance(result, Moments) or np.ndim(result.mean) != 2:
        raise InputError("result must be what filter, smooth or forecast returns.")
    Labels.of(result.mean, states)
    mean, truth = as_array(result.mean, "result.mean"), as_array(states, "states")
    if (truth[:, None] if truth.ndim == 1 else truth).shape != mean.shape:
        raise InputError(f"states has shape {truth.shape}, but result.mean has {mean.shape}.")
    if not is_traced(truth) and np.isinf(truth).any():
        raise InputError("states has an infinite entry. Mark an unknown one with NaN.")
    cov = result.cov if is_traced(result.cov) else np.asarray(result.cov)
    found = Precision.of(mean).run(_over_time, mean, cov, truth.reshape(mean.shape), result.angles)
    return ChiSquared(*(labelled_like(x, result.mean) for x in (found.values, found.dof)))


def _each(results: Posteriors, states: Any) -> list[ChiSquared]:
    if len(states) != len(results):
        raise InputError(f"states has {len(states)} series, but result has {len(results)}.")
    found = []
    for number in range(len(results)):
        with naming_series(number):
            found.append(nees(results[number], states[number]))
    return found
