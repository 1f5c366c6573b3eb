"""The serial ensemble adjustment update (Anderson 2001, 2003).

Each sensor in turn moves the members so that their mean and covariance become the Kalman
update of their own mean and covariance. No observation is perturbed, nothing is inverted, and
the likelihood is the product of the sensors' scalar densities.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from dynax.inference.ensemble.localisation import Neighbours
from dynax.numerics.algebra import dot, indices, outer, take
from dynax.numerics.roots import decorrelate, standard_deviations


class Readings(NamedTuple):
    """Sensors whose noises are independent."""

    departures: Float[Array, "*m N"]
    """Of each member's prediction from their mean."""
    residual: Float[Array, " *m"]
    noise_sd: Float[Array, " *m"]
    present: Bool[Array, " *m"]

    @classmethod
    def of(
        cls, departures: Float[Array, "N m"], residual: Array, noise: Array, present: Array
    ) -> Readings:
        """From any sensors, whose `noise` is a covariance or its diagonal."""
        departures = jnp.where(present[:, None], departures.T, 0)
        residual = jnp.where(present, residual, 0)
        if noise.ndim == 2:
            unmix, noise = decorrelate(noise, present)
            departures, residual = dot(unmix, departures), dot(unmix, residual)
        return cls(departures, residual, standard_deviations(jnp.where(present, noise, 1)), present)


class Told(NamedTuple):
    """What each sensor told, given those before it."""

    log_density: Float[Array, " *m"]
    standardised: Float[Array, " *m"]


def _moves(rows: Float[Array, "k N"], now: Float[Array, " N"], sensor: Readings) -> tuple:
    """How one sensor, whose predictions stand at `now`, moves some variables' `rows`."""
    shift, freedom = jnp.mean(now), len(now) - 1
    own, error = now - shift, sensor.residual - shift
    sd = lax.sqrt(dot(own, own) / freedom + sensor.noise_sd**2)
    push = jnp.where(sensor.present, (error / sd - own / (sd + sensor.noise_sd)) / sd, 0)
    log_density = -0.5 * ((error / sd) ** 2 + math.log(2 * math.pi)) - lax.log(sd)
    told = Told(jnp.where(sensor.present, log_density, 0), error / sd)
    return outer(dot(rows, own) / freedom, push), told


def adjust(
    departures: Float[Array, "N n"], readings: Readings, near: Neighbours | None
) -> tuple[Float[Array, "N n"], Told]:
    """The updated members, less the mean that they had before."""
    (count, n), m = departures.shape, len(readings.residual)
    if near is None and count < n + m:
        # Every variable's members are mixed alike, so find the mixing alone.
        def mix(mixing: Array, sensor: Readings) -> tuple[Array, Told]:
            moves, told = _moves(mixing, dot(sensor.departures, mixing), sensor)
            return mixing + moves, told

        mixing, told = lax.scan(mix, jnp.eye(count, dtype=departures.dtype), readings)
        return dot(mixing.T, departures), told

    def move(table: Array, given: tuple) -> tuple[Array, Told]:
        number, sensor, near = given
        if near is None:
            moves, told = _moves(table, take(table, n + number), sensor)
            return table + moves, told
        moves, told = _moves(table[near.places], take(table, n + number), sensor)
        return table.at[near.places].add(near.weights[:, None] * moves), told

    table = jnp.concatenate([departures.T, readings.departures])
    table, told = lax.scan(move, table, (indices(m), readings, near))
    return table[:n].T, told
