"""The update for many independent sensors, which add up their information about the state.

With `P = U'U`, the state is `mean + z @ U` for a standard normal `z`, whose precision the sensors
raise to `I + U H' inv(R) H U'`. Nothing larger than the state is factored.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dynax.inference.gaussian.filtering import Quantities
from dynax.inference.gaussian.shortcut.forward import CovarianceFilter, Prediction
from dynax.numerics.algebra import diagonal, dot, product, total
from dynax.numerics.cholesky import cholesky


class _Gain(NamedTuple):
    sensors: Float[Array, "n m"]
    """`H.T`, each column over its sensor's standard deviation."""
    scales: Float[Array, " m"]
    """One over those deviations, or 0 for a sensor that is missing."""
    to_sources: Float[Array, "n n"]
    root: Float[Array, "n n"]
    log_normaliser: Float[Array, ""]


class InformationFilter(CovarianceFilter):
    """It leaves no innovations, so no backward pass can follow it."""

    def update(self, slow: Prediction, now: Quantities) -> tuple[Any, Array, Float[Array, ""]]:
        """The gain, the filtered covariance, and the factor by which rounding has grown."""
        present, unit = now["present"], jnp.diag(jnp.ones_like(slow.peak))
        scales = jnp.where(present, lax.rsqrt(now["R"]), 0)
        H = jnp.where(present[:, None], now["H"], 0) * scales[:, None]
        information, root = product(H.T, H), cholesky(slow.cov)[0]
        bend, unmix = cholesky(unit + product(product(root, information), root.T), unit)
        left = product(unmix, root)
        logs = jnp.where(present, lax.log(2 * math.pi * now["R"]), 0)
        log_normaliser = -total(logs) / 2 - total(lax.log(diagonal(bend)))
        gain = _Gain(H.T, scales, product(unmix.T, left), root, log_normaliser)
        growth = total(dot(unmix * unmix, 1 + dot(root * root, diagonal(information))))
        return gain, product(left.T, left), growth

    def update_mean(self, mean: Array, gain: Any, y: Array) -> tuple[Array, None, Float[Array, ""]]:
        """The misfit is taken at its minimum, where an error in the update matters least."""
        errors = y * gain.scales - dot(mean, gain.sensors)
        sources = dot(gain.to_sources, dot(gain.sensors, errors))
        change = dot(sources, gain.root)
        errors -= dot(change, gain.sensors)
        misfit = dot(errors, errors) + dot(sources, sources)
        return mean + change, None, gain.log_normaliser - misfit / 2
