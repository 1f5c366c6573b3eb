"""Kim's (1994) smoother.

It assumes that, given the next regime, later data say nothing more about this one. Each pair
of regimes then takes one Rauch-Tung-Striebel step. That step is the Gaussian update with the
next state as the observation, so it holds for singular predictions too.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dynax.core.angles import wrap
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.covariance_form import condition
from dynax.inference.gaussian.nonlinear.steps import triangular
from dynax.inference.gaussian.spread import Spread, update_mean, update_spread
from dynax.inference.switching.mixtures import collapse
from dynax.inference.switching.smoothing.backward import Pair, Passage, Smoother
from dynax.numerics.algebra import dot, gram, sandwich
from dynax.numerics.derivatives import pin


class Kim(Smoother):
    """Carries each regime's smoothed Gaussian."""

    def last(self, filtered: Belief) -> Belief:
        """The filtered Gaussian."""
        return filtered

    def pair(self, passage: Passage, later: Belief) -> Pair:
        """The state's belief, if the next state is believed to be `later`."""
        filtered, line, _ = passage
        F, Q, zero = line.matrix, line.cov, jnp.zeros_like(filtered.mean)
        given = lax.stop_gradient((filtered.spread, F, Q))
        spread, gain, _ = update_spread(*given, jnp.ones(len(F), bool))
        # A variable that the others determine has nothing to add.
        gain = gain._replace(precisions=jnp.where(jnp.isinf(gain.precisions), 0, gain.precisions))
        units = jnp.eye(len(F), dtype=F.dtype)
        exact = jax.vmap(lambda unit: update_mean(zero, gain, unit)[0])(units)
        plain = jax.vmap(lambda y: condition(zero, filtered.finite, None, F, Q, y, gain))(units)
        effects = pin(exact, plain.mean)
        root = jnp.concatenate([spread.root, dot(later.spread.root, exact)])
        cov = pin(gram(root), plain.finite[0] + sandwich(effects.T, later.finite))
        mean = filtered.mean + dot(wrap(later.mean - line.value, self.angles), effects)
        return Pair(Belief(mean, Spread(root), cov, None), jnp.zeros((), F.dtype))

    def merge(self, weights: Float[Array, " K"], filtered: Belief, pairs: Pair) -> Belief:
        """The collapse over the next regime."""
        return triangular(collapse(weights, pairs.smoothed, self.angles))
