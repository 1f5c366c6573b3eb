"""A smoother that carries the likelihood of the later data back, for each regime.

That likelihood is held as one linear observation of the state. A pair of regimes updates its
filtered Gaussian on it, which also says how probable the pair is. Nothing is run backwards
through `F`, so unlike in Kim's smoother the errors of collapsing do not grow.

A regime's new observation is the one under which its filtered Gaussian would get the average,
over the next regime, of the pairs' means and of their covariances.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dynax.core.angles import wrap
from dynax.core.system import Affine
from dynax.inference.gaussian import belief
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.covariance_form import Adjoint, before_readings, pulled_back
from dynax.inference.gaussian.nonlinear.steps import SLACK, Sighting
from dynax.inference.gaussian.spread import Spread, update_mean, update_spread
from dynax.inference.switching.smoothing.backward import Pair, Passage, Smoother
from dynax.numerics.algebra import dot, gram, sandwich, total
from dynax.numerics.roots import covariance_root, triangular_root


class _Likelihood(NamedTuple):
    """The later data as a sighting about `centre`."""

    centre: Float[Array, " n"]
    sighting: Sighting


def read(
    spread: Spread, means: Float[Array, "n+1 v"], seen: Sighting, exact: float = 0
) -> tuple[Spread, Float[Array, "n+1 v"], Float[Array, "m n+1"], Float[Array, ""]]:
    """Update variables that begin with the next state, on a sighting of that state.

    The last of `means` is the mean, and sees the data. The others are minus each of this
    state's directions and see zeros, so that their innovations are the sensors' loadings on it.
    Returns the spread, the means, the standardised innovations and the log-density. An
    innovation that has no variance is multiplied by `exact`.
    """
    n, present = len(means) - 1, ~jnp.isnan(seen.residual)
    sensors = jnp.pad(seen.matrix, ((0, 0), (0, means.shape[1] - n)))
    spread, gain, _ = update_spread(spread, sensors, seen.noise, present)
    ys = jnp.pad(jnp.where(present, seen.residual, 0)[None], ((n, 0), (0, 0)))
    means, innovations, densities = jax.vmap(update_mean, (0, None, 0))(means, gain, ys)
    scales = jnp.where(jnp.isinf(gain.precisions), exact, lax.sqrt(gain.precisions))
    return spread, means, scales[:, None] * innovations.T, densities[-1]


class TwoFilter(Smoother):
    """The smoother in square roots, which have no derivatives."""

    def last(self, filtered: Belief) -> _Likelihood:
        """An observation of nothing."""
        mean, cov = filtered.mean, filtered.finite
        noise = jnp.eye(len(mean), dtype=mean.dtype)
        return _Likelihood(mean, Sighting(jnp.zeros_like(cov), noise, jnp.zeros_like(mean)))

    def pair(self, passage: Passage, later: _Likelihood) -> Pair:
        """The state given the next observation and the `later` ones."""
        (filtered, line, seen), (centre, future) = passage, later
        n, F, root = len(centre), line.matrix, filtered.spread.root
        noise = jnp.pad(covariance_root(line.cov, SLACK), ((0, 0), (0, n)))
        spread = Spread(jnp.concatenate([jnp.concatenate([dot(root, F.T), root], 1), noise]))
        moved = dot(future.matrix, wrap(line.value - centre, self.angles))
        future = future._replace(residual=future.residual - moved)

        spread, means, first, density = read(spread, jnp.pad(-F.T, ((0, 1), (0, n))), seen)
        spread, means, rest, later_density = read(spread, means, future)
        smoothed = Belief.of(filtered.mean + means[-1, n:], Spread(spread.root[:, n:]))
        return Pair(smoothed, density + later_density, jnp.concatenate([first, rest]))

    def merge(self, weights: Float[Array, " K"], filtered: Belief, pairs: Pair) -> _Likelihood:
        """The observation, of unit covariance under `filtered`, that has the average effect."""
        n, scales = len(filtered.mean), lax.sqrt(weights)[:, None, None]
        table = triangular_root((scales * pairs.onward).reshape(-1, n + 1))
        matrix, residual = table[:n, :n], table[:n, n]
        # The noise V = I - G P G' is also V V + G P_smoothed G', in which nothing cancels.
        rough = jnp.eye(n, dtype=table.dtype) - gram(dot(filtered.spread.root, matrix.T))
        within = dot((scales * pairs.smoothed.spread.root).reshape(-1, n), matrix.T)
        return _Likelihood(filtered.mean, Sighting(matrix, gram(rough) + gram(within), residual))


class PlainTwoFilter(Smoother):
    """The same smoother in covariances, for derivatives only.

    It carries the Bryson-Frazier adjoint, with the filtered Gaussian that it is relative to.
    """

    def last(self, filtered: Belief) -> tuple[Belief, Adjoint]:
        """An adjoint of zero."""
        return filtered, Adjoint(jnp.zeros_like(filtered.mean), jnp.zeros_like(filtered.finite))

    def pair(self, passage: Passage, later: tuple[Belief, Adjoint]) -> Pair:
        """The state given the next observation and the `later` ones."""
        (filtered, line, (H, R, residual)), (reference, (r, N)) = passage, later
        centred, present = filtered._replace(mean=jnp.zeros_like(r)), ~jnp.isnan(residual)
        predicted = belief.predict(centred, Affine(line.matrix, line.cov, None), SLACK)
        y = jnp.where(present, residual, 0)
        updated, density, readings = belief.update(predicted, H, R, y, present, None)

        shift = wrap(line.value + updated.mean - reference.mean, self.angles)
        widening, slope = updated.finite - reference.finite, r - dot(N, shift)
        damping = jnp.eye(len(r), dtype=r.dtype) + dot(N, widening)
        moved = Adjoint(jnp.linalg.solve(damping, slope), jnp.linalg.solve(damping, N))
        gained = dot(shift, r + slope) + dot(slope, dot(widening, moved.r))
        density += (gained - jnp.linalg.slogdet(damping)[1]) / 2

        back, P = pulled_back(before_readings(moved, readings), line.matrix), filtered.finite
        smoothed = filtered._replace(
            mean=filtered.mean + dot(P, back.r), finite=P - sandwich(P, back.N)
        )
        return Pair(smoothed, density, back)

    def merge(
        self, weights: Float[Array, " K"], filtered: Belief, pairs: Pair
    ) -> tuple[Belief, Adjoint]:
        """The average adjoint."""
        r, N = pairs.onward
        return filtered, Adjoint(dot(weights, r), total(weights[:, None, None] * N))
