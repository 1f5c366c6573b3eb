"""The update and the Bryson-Frazier backward step in covariances, for derivatives only.

These formulas lose digits that the square-root steps keep, but they are smooth at
singular covariances and invert nothing larger than a scalar.

A diffuse covariance `P + k Pinf` is handled as the block matrix `[[P, Pinf], [Pinf, 0]]`.
On it the ordinary recursions are the exact diffuse ones of Koopman and Durbin (2000),
with their expansions in 1/k stacked in blocks.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from dynax.inference.gaussian.spread import Gain
from dynax.numerics.algebra import as_matrix, dot, sandwich, sweep
from dynax.numerics.derivatives import pin


class Reading(NamedTuple):
    """One sensor's update, in `blocks` blocks of `v` variables."""

    sensor: Float[Array, "*m blocks blocks*v"]
    gain: Float[Array, "*m blocks*v blocks"]
    precision: Float[Array, "*m blocks blocks"]
    innovation: Float[Array, " *m"]


class Conditioned(NamedTuple):
    """The result of an update; `log_density` lacks its constant."""

    mean: Float[Array, " n"]
    finite: Float[Array, "n n"]
    infinite: Float[Array, "n n"] | None
    log_density: Float[Array, ""]
    readings: Reading


class Adjoint(NamedTuple):
    """The gradient, and minus the Hessian, of the later data's log-density in the mean."""

    r: Float[Array, " blocks*n"]
    N: Float[Array, "blocks*n blocks*n"]


def symmetric(cov: Float[Array, "n n"] | Float[Array, " n"]) -> Float[Array, "n n"]:
    """A covariance in full, in a form whose gradient is symmetric."""
    return (cov + cov.T) / 2 if cov.ndim == 2 else as_matrix(cov)


def in_blocks(finite: Float[Array, "n n"], infinite: Float[Array, "n n"] | None) -> Array:
    """The block matrix of a covariance."""
    if infinite is None:
        return finite
    return jnp.block([[finite, infinite], [infinite, jnp.zeros_like(finite)]])


def _precision(
    variances: Float[Array, "blocks blocks"], precision: Array, flat_variance: Array | None
) -> tuple[Float[Array, "blocks blocks"], Float[Array, ""]]:
    """An innovation's inverse variance in blocks, and the variance that its density has.

    The square-root step has decided which case holds, and knows the values better.
    """
    proper = precision != 0
    f = jnp.where(proper, pin(1 / jnp.where(proper, precision, 1), variances[0, 0]), 1)
    inverse = jnp.where(proper, 1 / f, 0)
    if flat_variance is None:
        return inverse.reshape(1, 1), f
    flat = flat_variance > 0
    f = jnp.where(flat, pin(flat_variance, variances[0, 1]), f)
    cross = jnp.where(flat, 1 / f, 0)
    return jnp.array([[inverse, cross], [cross, -variances[0, 0] * cross**2]]), f


def condition(
    mean: Float[Array, " n"],
    finite: Float[Array, "n n"],
    infinite: Float[Array, "n n"] | None,
    H: Float[Array, "m n"],
    R: Float[Array, "m m"] | Float[Array, " m"],
    y: Float[Array, " m"],
    gain: Gain,
) -> Conditioned:
    """Condition on the sensors one at a time, as the square-root step with `gain` did."""
    m, n = H.shape
    H = jnp.where(((gain.precisions != 0) | _is_flat(gain))[:, None], H, 0)
    if R.ndim == 2:
        # Correlated noise joins the state, and the sensors then read it without error.
        mean, finite = jnp.pad(mean, (0, m)), block_diag(finite, symmetric(R))
        infinite = None if infinite is None else jnp.pad(infinite, (0, m))
        H, R = jnp.concatenate([H, jnp.eye(m, dtype=H.dtype)], 1), jnp.zeros(m, R.dtype)
    size, blocks = len(mean), 1 + (infinite is not None)

    def read(state: tuple[Array, Array], given: tuple) -> tuple[tuple, tuple[Reading, Array]]:
        (mean, cov), (h, noise, value, *decided) = state, given
        sensor = block_diag(*[h[None]] * blocks)
        cross = dot(cov, sensor.T)
        variances = dot(sensor, cross) + jnp.pad(noise.reshape(1, 1), (0, blocks - 1))
        precision, variance = _precision(variances, *decided)
        k, innovation = dot(cross, precision), value - dot(h, mean)
        state = mean + k[:size, 0] * innovation, symmetric(cov - dot(k, cross.T))
        misfit = lax.log(variance) + precision[0, 0] * innovation**2
        return state, (Reading(sensor, k, precision, innovation), misfit)

    sensors = H, R, y, gain.precisions, gain.flat_variances
    (mean, cov), (readings, misfits) = sweep(read, (mean, in_blocks(finite, infinite)), sensors)
    infinite = None if infinite is None else cov[:n, size : size + n]
    return Conditioned(mean[:n], cov[:n, :n], infinite, -0.5 * jnp.sum(misfits), readings)


def _is_flat(gain: Gain) -> Array | bool:
    return False if gain.flat_variances is None else gain.flat_variances > 0


def before_readings(adjoint: Adjoint, readings: Reading) -> Adjoint:
    """The adjoint before an update, given that after it."""
    blocks, width = readings.sensor.shape[1:]
    states = jnp.eye(len(adjoint.r) // blocks, width // blocks, dtype=adjoint.r.dtype)
    narrow = block_diag(*[states] * blocks)

    def unread(adjoint: Adjoint, reading: Reading) -> tuple[Adjoint, None]:
        sensor, gain, precision, innovation = reading
        r = adjoint.r + dot(precision[0] * innovation - dot(adjoint.r, gain), sensor)
        N = adjoint.N - dot(dot(adjoint.N, gain), sensor)
        N += dot(sensor.T, dot(precision, sensor) - dot(gain.T, N))
        return Adjoint(r, N), None

    return pulled_back(
        sweep(unread, pulled_back(adjoint, narrow), readings, reverse=True)[0], narrow.T
    )


def pulled_back(adjoint: Adjoint, A: Float[Array, "after before"]) -> Adjoint:
    """The adjoint of `x`, given that of `A x`."""
    return Adjoint(dot(adjoint.r, A), sandwich(A.T, adjoint.N))
