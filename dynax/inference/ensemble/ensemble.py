"""A distribution held as a sample."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dynax.core.angles import Angles, angle_mask, wrap
from dynax.core.arrays import AnyArray
from dynax.core.results import Summaries, Variances
from dynax.numerics.algebra import gram


def split(
    members: Float[Array, "N n"], angles: Angles
) -> tuple[Float[Array, " n"], Float[Array, "N n"]]:
    """The members' mean, and their departures from it."""
    origin = members[0]
    if angles:
        heading = jnp.arctan2(jnp.sin(members).mean(axis=0), jnp.cos(members).mean(axis=0))
        origin = jnp.where(angle_mask(angles, len(origin)), heading, origin)
    departures = wrap(members - origin[None], angles)
    shift = departures.mean(axis=0)
    return wrap(origin + shift, angles), departures - shift[None]


def covariance(departures: Float[AnyArray, "N n"]) -> Any:
    """The sample covariance; its diagonal alone where it would be larger than the sample."""
    count, size = departures.shape
    if size > count:
        return Variances((departures**2).sum(axis=0) / (count - 1))
    on_host = isinstance(departures, np.ndarray)
    return (departures.T @ departures if on_host else gram(departures)) / (count - 1)


class Ensemble(eqx.Module, Summaries):
    """What is known of the state at one `step`: `members`, and their `mean`, `cov` and `std`."""

    mean: AnyArray
    departures: AnyArray
    step: AnyArray

    @property
    def members(self) -> AnyArray:
        """The sample, (N, n). Angles lie within half a turn of the mean."""
        return self.mean[None] + self.departures

    @property
    def cov(self) -> AnyArray:
        """The sample covariance, or its `Variances` if there are more states than members."""
        return covariance(self.departures)
