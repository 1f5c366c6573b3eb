"""One Gaussian predict and one Gaussian update, on a state that can be differentiated.

Values come from the square-root steps in `spread`. But a square root has no derivative
where a covariance is singular, so each value is pinned to its formula in covariances,
which supplies the derivatives and is dead code otherwise.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float

from dynax.core.arrays import AnyArray
from dynax.core.system import Affine, Prior
from dynax.inference.gaussian.covariance_form import Reading, condition, symmetric
from dynax.inference.gaussian.flat import flat_product
from dynax.inference.gaussian.spread import (
    Spread,
    initial_spread,
    predict_spread,
    update_mean,
    update_spread,
    with_infinities,
)
from dynax.numerics.algebra import dot, sandwich
from dynax.numerics.derivatives import pin
from dynax.numerics.roots import checked_covariance, covariance_root, triangular_root


class Belief(NamedTuple):
    """A Gaussian with covariance `finite + k * infinite` for large k, and a root of it."""

    mean: Float[Array, " n"]
    spread: Spread
    finite: Float[Array, "n n"]
    infinite: Float[Array, "n n"] | None

    @classmethod
    def of(cls, mean: Float[Array, " n"], spread: Spread) -> Belief:
        """The belief with this mean and root."""
        return cls(mean, spread, *spread.parts())

    @property
    def cov(self) -> AnyArray:
        """The covariance, infinite where a diffuse state is still undetermined."""
        return with_infinities(self.finite, self.infinite)


def _pinned(mean: Array, spread: Spread, finite: Array, infinite: Array | None) -> Belief:
    return Belief(mean, spread, *pin(spread.parts(), (finite, infinite)))


def _mapped(belief: Belief, spread: Spread, step: Affine) -> Belief:
    finite = sandwich(step.matrix, belief.finite) + symmetric(step.noise)
    infinite = None if belief.infinite is None else sandwich(step.matrix, belief.infinite)
    return _pinned(step.mean(belief.mean), spread, finite, infinite)


def start(prior: Prior, slack: float) -> Belief:
    """The belief about the first state, before any observation."""
    spread = initial_spread(prior._replace(cov=stop_gradient(prior.cov)), slack)
    return _pinned(prior.mean, spread, symmetric(prior.cov), spread.parts()[1])


def predict(belief: Belief, transition: Affine, slack: float) -> Belief:
    """The belief about the state after `transition`."""
    spread, (F, Q, _) = stop_gradient((belief.spread, transition))
    return _mapped(belief, predict_spread(spread, F, covariance_root(Q, slack))[0], transition)


def observe(belief: Belief, emission: Affine, slack: float) -> Belief:
    """The belief about the observation that `emission` would make."""
    (root, flat), (H, R, _) = stop_gradient((belief.spread, emission))
    root = jnp.concatenate([dot(root, H.T), covariance_root(R, slack)])
    return _mapped(
        belief, Spread(root, None if flat is None else flat_product(flat, H.T)), emission
    )


def update(
    belief: Belief,
    H: Float[Array, "m n"],
    R: Float[Array, "m m"] | Float[Array, " m"],
    y: Float[Array, " m"],
    present: Bool[Array, " m"],
    slack: float | None,
) -> tuple[Belief, Float[Array, ""], Reading]:
    """The belief once `y` is seen, the log-density of `y`, and what each sensor read.

    `y` has its offset removed, and zeros where it is missing. With no `slack`, `R` is trusted.
    """
    noise = stop_gradient(R) if slack is None else checked_covariance(stop_gradient(R), slack)
    spread, gain, _ = update_spread(stop_gradient(belief.spread), stop_gradient(H), noise, present)
    mean, _, log_density = update_mean(stop_gradient(belief.mean), gain, stop_gradient(y))
    if spread.flat is not None:
        spread = Spread(triangular_root(spread.root), spread.flat)
    plain = condition(belief.mean, belief.finite, belief.infinite, H, R, y, gain)
    updated = _pinned(pin(mean, plain.mean), spread, plain.finite, plain.infinite)
    return updated, pin(log_density, plain.log_density), plain.readings
