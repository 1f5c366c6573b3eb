"""The best chain of states, given the probabilities of the regimes (Barber and Chiappa 2007).

The regimes' weighted log-densities add up to a linear model. Its transition is their
precision-weighted mean. What that leaves of their disagreement is, like the data, a reading
of the earlier state, and all readings of one state are merged into n made-up sensors.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from dynax.core.data import Data
from dynax.core.system import Affine, System
from dynax.inference.evidence import Evidence
from dynax.inference.gaussian.filtering import Series, StepPlan
from dynax.inference.gaussian.smoothing import SmoothPass, smoothing_trip
from dynax.inference.gaussian.spread import Spread
from dynax.inference.switching.variational.misfits import Terms, Variables
from dynax.inference.switching.whole_series import Equations
from dynax.numerics.algebra import as_matrix, dot, sweep
from dynax.numerics.derivatives import pin
from dynax.numerics.members import over_members
from dynax.numerics.roots import merge

Weights = Float[Array, "T K"]


def _merged(_: None, given: tuple[Array, Array, Array]) -> Float[Array, "v v"]:
    """A triangle with the sum of squares of the weighted rows and of another triangle."""
    rows, weights, triangle = given

    def add(triangle: Array, own: tuple[Array, Array]) -> tuple[Array, None]:
        return merge(own[0] * lax.sqrt(own[1]), triangle)[0], None

    return sweep(add, triangle, (rows, weights))[0]


_all_merged = over_members(_merged)


class Averaged(NamedTuple):
    """A linear model whose density, times the exponential of `log_scales`, is the weighted one."""

    equations: Equations
    log_scales: Float[Array, " T"]

    @classmethod
    def of(cls, terms: Terms, weights: Weights) -> Averaged:
        """The model for these probabilities of the regimes."""
        (moves, readings, direct, _), n = terms, terms.readings.rows.shape[-1] - 1
        zeros = jnp.zeros((len(weights), 2 * n + 1, 2 * n + 1), weights.dtype)
        triangles = _all_merged(None, (moves.rows, weights, zeros))
        left_over = triangles[:, n:, n:]
        later = jnp.pad(left_over[1:], ((0, 1), (0, 0), (0, 0)))
        sensors = _all_merged(None, (readings.rows, weights, later))

        identity = jnp.broadcast_to(jnp.eye(n, dtype=weights.dtype), (len(weights), n, n))
        precision_root = jnp.where(direct[:, None, None], identity, triangles[:, :n, :n])
        root = solve_triangular(precision_root, identity)
        slopes = -jax.vmap(dot)(root, triangles[:, :n, n:])
        transitions = Affine(slopes[..., :n], jax.vmap(dot)(root, root.mT), slopes[..., n])
        emissions = Affine(sensors[:, :n, :n], jnp.ones_like(root[:, 0]), sensors[:, :n, n])

        normaliser = n / 2 * math.log(2 * math.pi)
        widths = jnp.sum(jnp.log(jnp.diagonal(root, axis1=1, axis2=2)), axis=1) + normaliser
        unexplained = (sensors[:, n, n] ** 2).at[0].add(jnp.sum(left_over[0, :, n] ** 2))
        constants = jnp.sum(weights * (moves.constant + readings.constant), axis=1)
        log_scales = constants + jnp.where(direct, 0, widths) + normaliser - unexplained / 2
        return cls(Equations(transitions, emissions), log_scales)

    def arrays(self, terms: Terms, weights: Weights, data: Data, slack: float) -> tuple[Any, Any]:
        """The `System` and the `Series`, in which the `direct` transitions take their places."""

        def chosen(own: Array, averaged: Array) -> Array:
            shares = jnp.expand_dims(weights, range(2, own.ndim))
            direct = jnp.expand_dims(terms.direct, range(1, averaged.ndim))
            return jnp.where(direct, pin(own[:, 0], jnp.sum(shares * own, axis=1)), averaged)

        own = terms.transitions._replace(
            noise=jax.vmap(jax.vmap(as_matrix))(terms.transitions.noise)
        )
        transitions = jax.tree.map(chosen, own, self.equations.transitions)
        system = self.equations._replace(transitions=transitions).system(slack)
        return system, Series.of(jnp.zeros_like(transitions.offset), system.d, data.length)


class _WithLinks(SmoothPass):
    """The smoother, which shows how each state and the next load on the same sources."""

    def plan(self, slow: Spread, inputs: Any, earlier: StepPlan) -> tuple[Spread, Any]:
        assert earlier.predicted and earlier.filtered and earlier.predict_link
        kept, lost = earlier.predict_link
        loads = dot(jnp.concatenate([dot(slow.root, kept), lost]), earlier.filtered.root)
        shown = loads, slow.root, earlier.predicted.root
        return super().plan(slow, inputs, earlier)[0], (earlier, shown)


def smoothed_pairs(system: System, series: Series) -> tuple[Variables, Evidence]:
    """The joint posterior of each state and the one before it, which at step 0 is zero."""
    trip = smoothing_trip(system, series, _WithLinks())
    means, (loads, next_sources, predicted_roots) = trip.outputs
    onward = jax.vmap(dot)(next_sources[:-1], predicted_roots[1:])
    now = jnp.concatenate([loads[:1], jnp.concatenate([onward, jnp.zeros_like(onward)], axis=1)])

    def with_earlier(now: Array, own: Array) -> Array:
        earlier = jnp.concatenate([jnp.zeros_like(own[:1]), own[:-1]])
        return jnp.concatenate([now, earlier], axis=-1)

    pairs = Variables(with_earlier(means, means), with_earlier(now, loads))
    return pairs, trip.forward.fast.tally.evidence
