"""The prediction covariance at which a time-invariant Kalman filter settles.

Newton's method (Hewer 1971) alternates between a gain and the covariance that this gain would
hold for ever. It allows a singular `Q` or `R`, and converges from any gain that keeps the
filter stable. Such a gain comes from a model with more noise, which doubling solves.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dynax.numerics.algebra import diagonal, dot, epsilon, outer, sandwich
from dynax.numerics.lyapunov import stationary_covariance

_MOST_ROUNDS = 200
"""Far from its answer, Newton's method only halves the distance in each round."""


class Riccati(NamedTuple):
    """The matrices, in full, of a model whose steps are all alike."""

    F: Float[Array, "n n"]
    Q: Float[Array, "n n"]
    H: Float[Array, "m n"]
    R: Float[Array, "m m"]

    def innovation_cov(self, P: Float[Array, "n n"]) -> Float[Array, "m m"]:
        """The innovation's covariance, where the prediction's is `P`."""
        return sandwich(self.H, P) + self.R

    def gain(self, P: Float[Array, "n n"]) -> Float[Array, "n m"]:
        """The best gain, where the prediction's covariance is `P`."""
        return _solve(self.innovation_cov(P), dot(self.H, P)).T

    def kept(self, gain: Float[Array, "n m"]) -> Float[Array, "n n"]:
        """What an update keeps of the prediction's error."""
        return jnp.eye(len(gain), dtype=gain.dtype) - dot(gain, self.H)

    def held_by(self, gain: Float[Array, "n m"]) -> Float[Array, "n n"]:
        """The prediction's covariance under a fixed gain; NaN if the filter is unstable."""
        noise = sandwich(dot(self.F, gain), self.R) + self.Q
        return stationary_covariance(dot(self.F, self.kept(gain)), noise)


def _solve(cov: Float[Array, "m m"], right: Float[Array, "m n"]) -> Float[Array, "m n"]:
    """`inverse(cov) @ right`; NaN if `cov` is singular, to rounding, in correlations."""
    scale = lax.rsqrt(diagonal(cov))
    correlations = cov * outer(scale, scale)
    least = jnp.linalg.eigvalsh(lax.stop_gradient(correlations))[0]
    solved = scale[:, None] * jnp.linalg.solve(correlations, scale[:, None] * right)
    return jnp.where(least > 8 * len(cov) * epsilon(cov), solved, jnp.nan)


def _state_variances(model: Riccati) -> Float[Array, " n"]:
    """A positive variance in each state's units: what the noise, or else a sensor, gives it."""
    F, Q, H, R = model
    shrunk = F / jnp.maximum(1, jnp.max(jnp.abs(diagonal(F))))

    def spread(A: Array, cov: Array) -> Array:
        return diagonal(lax.fori_loop(1, len(F), lambda _, P: cov + sandwich(A, P), cov))

    noise = diagonal(R)
    reached = spread(shrunk, Q)
    seen = spread(shrunk.T, sandwich(H.T, jnp.diag(jnp.where(noise > 0, 1 / noise, 0))))
    return jnp.where(reached > 0, reached, jnp.where(seen > 0, 1 / seen, 1))


def stabilising_gain(model: Riccati) -> Float[Array, "n m"]:
    """The steady gain under noise in every state and sensor, if there is one."""
    variances = _state_variances(model)
    Q = model.Q + jnp.diag(variances)
    sensed = diagonal(model.innovation_cov(jnp.diag(variances)))
    noisy = model._replace(Q=Q, R=model.R + jnp.diag(jnp.where(sensed > 0, sensed, 1)))

    def double(_: Array, span: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Join a span of steps to itself: its transition, its information and its noise."""
        A, G, P = span
        W = jnp.eye(len(A), dtype=A.dtype) + dot(P, G)
        WA, WP = jnp.linalg.solve(W, A), jnp.linalg.solve(W, P)
        return dot(A, WA), G + dot(A.T, dot(G, WA)), P + sandwich(A, WP)

    # In units of each state's own deviation, so that pivoting compares like with like.
    sd = lax.sqrt(variances)
    information = dot(model.H.T, _solve(noisy.R, model.H)) * outer(sd, sd)
    span = model.F * outer(1 / sd, sd), information, Q / outer(sd, sd)
    return noisy.gain(lax.fori_loop(0, jnp.finfo(Q.dtype).nmant, double, span)[2] * outer(sd, sd))


def steady_covariance(model: Riccati, gain: Float[Array, "n m"]) -> Float[Array, "n n"]:
    """The solution under which the filter is stable, from a stabilising `gain`; or NaN."""
    fixed, tolerance = lax.stop_gradient(model), epsilon(gain) ** 0.5

    def improve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rounds, _, P = carry
        better = fixed.held_by(fixed.gain(P))
        # A variance that is zero by cancellation is judged against the terms that cancel.
        sd = lax.sqrt(jnp.abs(diagonal(better)))
        sd += tolerance**0.5 * dot(jnp.abs(fixed.F), sd)
        return rounds + 1, jnp.any(jnp.abs(better - P) > tolerance * outer(sd, sd)), better

    first = jnp.int32(0), jnp.bool_(True), fixed.held_by(lax.stop_gradient(gain))
    _, moving, P = lax.while_loop(lambda c: c[1] & (c[0] < _MOST_ROUNDS), improve, first)
    # Two more rounds reach rounding, and carry the exact derivatives up to the third.
    P = jnp.where(moving, jnp.nan, P)
    return lax.scan(lambda P, _: (model.held_by(model.gain(P)), None), P, length=2)[0]
