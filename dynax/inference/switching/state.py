"""What a collapsing filter knows at one step."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from dynax.core.angles import Angles
from dynax.core.arrays import AnyArray
from dynax.core.precision import Precision
from dynax.core.results import Summaries
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.nonlinear.steps import triangular
from dynax.inference.gaussian.spread import Spread
from dynax.inference.switching.mixtures import (
    collapse,
    conditionals,
    each,
    flattened,
    mixed_moments,
)
from dynax.inference.switching.results import SwitchingMoments


class PerRegime(NamedTuple):
    """One Gaussian for each regime."""

    log_probs: Float[Array, "*T K"]
    beliefs: Belief

    @classmethod
    def of(cls, log_weights: Float[Array, "K P"], table: Belief, angles: Angles) -> PerRegime:
        """The collapse of each row of a table of components."""
        if log_weights.shape[1] == 1:
            return cls(log_weights[:, 0], flattened(table))
        weights, log_probs = conditionals(log_weights)
        return cls(
            log_probs,
            each(lambda shares, row: triangular(collapse(shares, row, angles)), weights, table),
        )


class SwitchingState(eqx.Module, Summaries):
    """A mixture with P Gaussians for each regime: `probs`, `mean`, `cov`, `std`, `interval`.

    All its arrays but `step` lead with (K, P).
    """

    log_weights: AnyArray
    means: AnyArray
    roots: AnyArray
    covs: AnyArray
    step: AnyArray
    angles: Angles = eqx.field(static=True, default=())

    @classmethod
    def of(cls, log_weights: Array, table: Belief, step: Array, angles: Angles) -> SwitchingState:
        """The state with this table of components."""
        return cls(log_weights, table.mean, table.spread.root, table.finite, step, angles)

    @property
    def beliefs(self) -> Belief:
        """The table of components."""
        return Belief(self.means, Spread(self.roots), self.covs, None)

    def per_regime(self) -> PerRegime:
        """Each regime's components as one. For traced code."""
        return PerRegime.of(self.log_weights, self.beliefs, self.angles)

    def summary(self) -> SwitchingMoments:
        """The probabilities and the moments. For traced code."""
        weights = jnp.exp(self.log_weights)
        moments = mixed_moments(weights.ravel(), flattened(self.beliefs), self.angles)
        return SwitchingMoments(moments.mean, moments.cov, jnp.sum(weights, axis=1))

    def _summary(self) -> SwitchingMoments:
        return Precision.of(self.means).run(SwitchingState.summary, self)

    @property
    def probs(self) -> AnyArray:
        """The probability of each regime, (K,)."""
        return self._summary().probs

    @property
    def mean(self) -> AnyArray:
        """The mean over all regimes, (n,)."""
        return self._summary().mean

    @property
    def cov(self) -> AnyArray:
        """The covariance over all regimes, (n, n)."""
        return self._summary().cov
