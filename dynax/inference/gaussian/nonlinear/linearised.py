"""A whole series, linearised: a linear model of the states' departures from a path.

Smoothing and sampling are then the Kalman passes, sequential or parallel in time.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from dynax.core.angles import Angles, wrap
from dynax.core.data import Data
from dynax.core.results import Moments
from dynax.core.system import Affine, System
from dynax.core.time_variation import PerStep
from dynax.inference.evidence import Evidence
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.derivatives import Passes
from dynax.inference.gaussian.filtering import Series
from dynax.inference.gaussian.nonlinear.steps import SLACK, Sighting
from dynax.numerics.algebra import indices


class Linearised(NamedTuple):
    """Each step's centre, its observation about that, and the transition out of it."""

    centres: Float[Array, "*T n"]
    sightings: Sighting
    transitions: Affine

    def arrays(self, start: Belief, data: Data, angles: Angles) -> tuple[System, Series]:
        """The linear model, whose first state is distributed as `start`."""
        F, Q, b = (PerStep(jnp.concatenate([x[:1], x[:-1]])) for x in self.transitions)
        H, R, residuals = self.sightings
        m0 = wrap(start.mean - self.centres[0], angles)
        system = System(F, Q, b, PerStep(H), PerStep(R), None, m0, start.finite, (), SLACK)
        idle = None if data.length is None else indices(len(residuals)) + 1 >= data.length
        return system, Series.of(residuals, None)._replace(padding=idle)

    def smooth(
        self, passes: Passes, start: Belief, data: Data, angles: Angles
    ) -> tuple[Moments, Evidence]:
        """The smoothed moments, with angles left on the branch of their centres."""
        departures, evidence = passes.smooth_moments(*self.arrays(start, data, angles))
        return Moments(self.centres + departures.mean, departures.cov), evidence

    def sample(
        self,
        passes: Passes,
        start: Belief,
        data: Data,
        angles: Angles,
        key: PRNGKeyArray,
        count: int,
    ) -> tuple[Float[Array, "count T n"], Evidence]:
        """Draws of the whole path."""
        departures, evidence = passes.sample_paths(*self.arrays(start, data, angles), key, count)
        return wrap(lax.broadcast(self.centres, (count,)) + departures, angles), evidence
