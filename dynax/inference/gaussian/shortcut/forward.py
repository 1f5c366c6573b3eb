"""The Kalman filter in covariances, and the checks by which it vouches for itself.

Rounding moves an entry of a covariance by about epsilon times its two standard deviations.
That is a small change in every direction if the correlations are far from singular, and stays
small if no variance then shrinks by much. The correlations are checked every few steps, and
after any step that could squeeze a direction which later steps stretch again.
"""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from dynax.core.system import Affine
from dynax.inference.gaussian.covariance_form import symmetric
from dynax.inference.gaussian.filtering import (
    FilterPass,
    Keep,
    Progress,
    Quantities,
    StepPlan,
    transition,
)
from dynax.inference.gaussian.smoothing import gauge_covariance
from dynax.inference.gaussian.spread import Gain
from dynax.numerics.algebra import as_matrix, diagonal, dot, epsilon, gram, product, total
from dynax.numerics.cholesky import cholesky, exceeds
from dynax.numerics.recursion import Recursion

_CHECK_EVERY = 16
"""The most steps between checks of the correlations, which take a factorisation."""


def most_cancellation(x: Array) -> float:
    """The factor by which a sum may be smaller than its terms: a quarter of the digits."""
    return epsilon(x) ** (-1 / 4)


def is_well_conditioned(cov: Float[Array, "n n"]) -> Bool[Array, ""]:
    """Whether no combination of the variables has a far smaller variance than its terms."""
    return exceeds(cov, diagonal(cov) / most_cancellation(cov))


def symmetrised(cov: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """`symmetric`, worked out once however often it is read: a transpose is slow."""
    return lax.optimization_barrier(symmetric(cov))


def _own_noise(R: Float[Array, "m m"] | Float[Array, " m"]) -> Float[Array, " m"]:
    """The variance of each sensor's noise given the others': about 0, or NaN, if it has none."""
    return R if R.ndim == 1 else 1 / total(cholesky(R, jnp.diag(jnp.ones_like(R[0])))[1] ** 2)


class Prediction(NamedTuple):
    """A predicted covariance, and whether every step so far has passed its checks."""

    cov: Float[Array, "n n"]
    sound: Bool[Array, ""]
    unchecked_steps: Int[Array, ""]
    peak: Float[Array, " n"]
    """The largest variances in those steps."""

    @classmethod
    def of(cls, cov: Float[Array, "n n"]) -> Prediction:
        """The first, from a covariance that is well conditioned."""
        return cls(cov, jnp.bool_(True), jnp.int32(0), diagonal(cov))

    def then(self, cov: Float[Array, "n n"], sound: Array, is_squeezed: Array) -> Prediction:
        """The next, from a step that found itself `sound` or not."""
        due = is_squeezed | (self.unchecked_steps == _CHECK_EVERY - 1)
        sound &= self.sound & lax.cond(due, is_well_conditioned, lambda _: jnp.bool_(True), cov)
        peak = jnp.maximum(diagonal(cov), jnp.where(due, 0, self.peak))
        return Prediction(cov, sound, jnp.where(due, 0, self.unchecked_steps + 1), peak)


class CovarianceFilter(Recursion):
    """`FilterPass`, with all sensors at once: a gain's `sensors` read the predicted mean."""

    constants: Quantities
    transposed: Float[Array, " n*n"] | None
    """A constant `F.T`, held flat so that XLA really transposes it, and only once."""
    keep: Keep = eqx.field(static=True)

    @classmethod
    def like(cls, careful: FilterPass) -> CovarianceFilter:
        """The filter that leaves what `careful` does, with covariances in place of links."""
        constants = dict(careful.constants)
        if "Q" in constants:
            constants["Q"] = gram(constants["Q"])
        if "R" in constants:
            constants["own_noise"] = _own_noise(constants["R"])
        return cls(constants, constants["F"].T.ravel() if "F" in constants else None, careful.keep)

    def _transposed_transition(self, now: Quantities) -> Affine:
        F = now["F"].T if self.transposed is None else self.transposed.reshape(now["F"].shape)
        return transition(now | {"F": F})

    def update(self, slow: Prediction, now: Quantities) -> tuple[Any, Array, Float[Array, "*m"]]:
        """The gain, the filtered covariance, and the factors by which rounding has grown."""
        present = now["present"]
        H, unit = jnp.where(present[:, None], now["H"], 0), jnp.diag(jnp.ones_like(now["y"]))
        R = jnp.where(present[:, None] & present[None], as_matrix(now["R"]), unit)
        cross = product(H, slow.cov)
        root, unmix = cholesky(product(cross, H.T) + R, unit)
        gains = product(unmix, cross)
        logs = jnp.where(present, lax.log(diagonal(root)) + math.log(2 * math.pi) / 2, 0)
        gain = Gain(unmix, product(unmix, H), gains, present.astype(H.dtype), None, -total(logs))
        growth = dot(unmix * unmix, dot(slow.peak, (H * H).T) + diagonal(R))
        return gain, slow.cov - product(gains.T, gains), growth

    def update_mean(self, mean: Array, gain: Any, y: Array) -> tuple[Array, Any, Float[Array, ""]]:
        """The updated mean, the innovations and the log-density of `y`."""
        innovations = dot(gain.unmix, y) - dot(gain.sensors, mean)
        log_density = gain.log_normaliser - dot(innovations, innovations) / 2
        return mean + dot(innovations, gain.gains), innovations, log_density

    def _may_squeeze(self, slow: Prediction, now: Quantities) -> Bool[Array, ""]:
        """Whether `F` varies, or some sensor is far more precise than the prediction."""
        if self.transposed is None:
            return jnp.bool_(True)
        noise = now["own_noise"] if "own_noise" in now else _own_noise(now["R"])
        is_blunt = dot(now["H"] ** 2, slow.peak) < most_cancellation(noise) * noise
        return jnp.any(now["present"] & ~is_blunt)

    def plan(self, slow: Prediction, inputs: Quantities, earlier: None) -> tuple[Any, StepPlan]:
        """Update the covariance, and predict it at the next step."""
        now, most = self.constants | inputs, most_cancellation(slow.cov)
        (F, Q, _), Ft = transition(now), self._transposed_transition(now).matrix
        gain, filtered, growth = self.update(slow, now)
        predicted = symmetrised(product(product(F, filtered), Ft) + as_matrix(Q))
        sound = jnp.all(growth < most) & jnp.all(slow.peak < most * diagonal(filtered))
        sound &= jnp.all(dot(slow.peak, Ft * Ft) < most * diagonal(predicted))
        cov = filtered if self.keep in ("moments", "links") else None
        return slow.then(predicted, sound, self._may_squeeze(slow, now)), StepPlan(gain, cov)

    def apply(
        self, plan: StepPlan, fast: Progress, inputs: Quantities, earlier: None
    ) -> tuple[Progress, Any]:
        """Update the mean, and predict it at the next step."""
        now = self.constants | inputs
        mean, innovations, term = self.update_mean(fast.mean, plan.gain, now["y"])
        Ft, _, b = self._transposed_transition(now)
        progress = Progress(dot(mean, Ft) if b is None else dot(mean, Ft) + b, fast.tally.add(term))
        if self.keep == "nothing":
            return progress, None
        return progress, (mean, plan.cov if self.keep == "moments" else innovations)

    def gauge(self, slow: Prediction) -> tuple[Array, Array]:
        """The covariance."""
        return gauge_covariance(slow.cov)
