"""What a particle filter returns. A state that is a pytree is flattened, in JAX's leaf order."""

import math
from typing import Any

import equinox as eqx
from jaxtyping import Array, Float, PyTree

from dynax.core.arrays import AnyArray
from dynax.core.errors import InputError
from dynax.core.frames.labels import labelled_like
from dynax.core.results import Forecast, Moments, Posterior
from dynax.inference.particle.cloud import weighted_moments
from dynax.inference.particle.passes import FEWEST
from dynax.inference.particle.quantiles import weighted_quantiles


class Quantiles:
    """Intervals from a sample's own `quantiles` (..., levels, n), which need not be symmetric."""

    mean: AnyArray
    quantiles: AnyArray
    levels: tuple[float, ...]

    def quantile(self, level: float) -> AnyArray:
        """Each entry's quantile at one of the `levels`, shaped like `mean`."""
        for place, kept in enumerate(self.levels):
            if math.isclose(kept, level, rel_tol=1e-6):
                return labelled_like(self.quantiles[..., place, :], self.mean)
        raise InputError(
            f"The {level:g} quantile was not kept. Ask for it with ParticleFilter(quantiles=[...])."
        )


class SampleMoments(Quantiles, Moments):
    """The moments and quantiles of a weighted sample."""

    quantiles: AnyArray
    levels: tuple[float, ...] = eqx.field(static=True)

    @classmethod
    def of(
        cls, points: Float[Array, "N n"], weights: Float[Array, " N"], levels: tuple[float, ...]
    ) -> SampleMoments:
        """Those of one step."""
        found = weighted_moments(points, weights)
        quantiles = weighted_quantiles(points, weights, levels, found)
        return cls(found.mean, found.cov, quantiles, levels)


class ParticlePosterior(Quantiles, Posterior):
    """A `Posterior` with quantiles, and the exponential of whose `log_likelihood` is unbiased."""

    labelled_fields = ("mean", "ess")

    quantiles: AnyArray
    levels: tuple[float, ...] = eqx.field(static=True)
    ess: AnyArray
    """The effective number of distinct particles behind each step's estimate."""
    particles: PyTree | None = None
    """With `keep_particles`, the states, whose leaves lead with (T, N)."""
    weights: AnyArray | None = None
    """With `keep_particles`, their weights (T, N)."""

    @property
    def collapsed(self) -> Any:
        """Whether each step's estimate rests on fewer than 2 effective particles."""
        return ~(self.ess >= FEWEST)


class ParticleForecast(Quantiles, Forecast):
    """A `Forecast` with quantiles, also in its `states`."""

    quantiles: AnyArray
    levels: tuple[float, ...] = eqx.field(static=True)
