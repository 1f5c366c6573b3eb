"""The tuned Kalman passes, started from a stored square root instead of from `P0`.

Squaring that root into a `P0` would lose the digits that it exists to keep, and could not
express a diffuse part that the data have only partly fixed.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from dynax.core.data import Data
from dynax.core.results import Moments
from dynax.core.system import System
from dynax.inference.evidence import Evidence
from dynax.inference.gaussian import filtering, parallel, smoothing
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.derivatives import sparing_diagonal_noise
from dynax.inference.gaussian.filtering import Series
from dynax.inference.gaussian.flat import widened_if_diffuse
from dynax.inference.gaussian.innovations import innovation_pass, tuned_innovations
from dynax.inference.gaussian.kalman import Kalman, KalmanState, linear_arrays
from dynax.inference.residuals import Residuals
from dynax.inference.resumed import Resumed
from dynax.models.base import StateSpaceModel
from dynax.numerics.batches import Driver
from dynax.numerics.derivatives import pin, with_derivatives_of
from dynax.numerics.forward import run_forward
from dynax.numerics.recursion import Carry, Recursion
from dynax.numerics.roots import covariance_root
from dynax.numerics.round_trip import run_round_trip


def _from_root(
    tuned: Callable[..., Any], driver: Driver, system: System, series: Series, start: Belief
) -> Any:
    """What `tuned` gives when its first prediction is `start`."""

    def run(forward: Recursion, first: Carry, *others: Any) -> Any:
        return driver(forward, first._replace(slow=start.spread), *others)

    system = dataclasses.replace(system, m0=start.mean, P0=jnp.zeros_like(start.mean))
    return sparing_diagonal_noise(functools.partial(tuned, run=run))(system, series)


def _proper_covariance(start: Belief) -> Float[Array, "n n"]:
    """The covariance from which derivatives are taken; they are NaN while it is diffuse."""
    if start.infinite is None:
        return start.finite
    one = jnp.ones((), start.finite.dtype)
    return start.finite * jnp.where(jnp.any(start.infinite != 0), jnp.nan, one)


def _from_covariance(
    ordinary: Callable[..., Any], system: System, series: Series, start: Belief
) -> Any:
    """What `ordinary` gives with `start` as `m0` and `P0`, shaped like `_from_root`'s result."""

    def with_flat(node: Any) -> Any:
        if not isinstance(node, Belief):
            return node
        spread = node.spread._replace(flat=start.spread.flat)
        return node._replace(spread=spread, infinite=start.infinite)

    system = dataclasses.replace(system, m0=start.mean, P0=_proper_covariance(start), diffuse=())
    found = ordinary(system, series)
    return jax.tree.map(with_flat, found, is_leaf=lambda node: isinstance(node, Belief))


class ResumedKalman(Resumed):
    """`Resumed`, at the speed of the tuned passes."""

    method: Kalman  # pyright: ignore[reportIncompatibleVariableOverride]

    @property
    def _forward(self) -> Driver:
        return parallel.run_forward if self.method.parallel else run_forward

    @property
    def _round_trip(self) -> Driver:
        return parallel.run_round_trip if self.method.parallel else run_round_trip

    def _run(
        self,
        tuned: Callable[..., Any],
        driver: Driver,
        ordinary: Callable[..., Any],
        model: StateSpaceModel,
        data: Data,
    ) -> Any:
        run = with_derivatives_of(
            functools.partial(_from_covariance, ordinary),
            functools.partial(_from_root, tuned, driver),
        )
        start = self.first_state(model, data).belief
        return widened_if_diffuse(run)(*linear_arrays(model, data), start)

    def evidence(self, model: StateSpaceModel, data: Data) -> Evidence:
        """The log-likelihood, given all that came before the data."""

        def tuned(system: System, series: Series, run: Driver) -> Evidence:
            return filtering.predict_next(system, series, run)[1]

        return self._run(tuned, self._forward, self.method.passes.evidence, model, data)

    def filter(self, model: StateSpaceModel, data: Data) -> tuple[Moments, Evidence]:
        """Each state given the observations up to its step."""
        ordinary = self.method.passes.filter_moments
        return self._run(filtering.filter_moments, self._forward, ordinary, model, data)

    def innovations(
        self, model: StateSpaceModel, data: Data, covariances: bool
    ) -> tuple[Residuals, Evidence]:
        """Each step's `innovation`, with its covariance if `covariances`."""
        tuned = functools.partial(tuned_innovations, covariances)
        ordinary = innovation_pass(covariances, self.method.passes, self._forward)
        return self._run(tuned, self._forward, ordinary, model, data)

    def predict_next(self, model: StateSpaceModel, data: Data) -> tuple[KalmanState, Evidence]:
        """The state one step past the data, whose inputs reach that far."""
        ordinary = self.method.passes.predict_next
        ahead, evidence = self._run(filtering.predict_next, self._forward, ordinary, model, data)
        return KalmanState(ahead, jnp.int32(self.state.step + 1 + data.end)), evidence

    def smooth(self, model: StateSpaceModel, data: Data) -> tuple[Moments, Evidence]:
        """Each state given all the observations."""
        ordinary = self.method.passes.smooth_moments
        return self._run(smoothing.smooth_moments, self._round_trip, ordinary, model, data)

    def sample_posterior(
        self, model: StateSpaceModel, data: Data, key: PRNGKeyArray, count: int
    ) -> tuple[Float[Array, "count T n"], Evidence]:
        """Draws of the state path over the data, given all the observations."""
        start, (system, series) = self.first_state(model, data).belief, linear_arrays(model, data)
        root = pin(start.spread.root, covariance_root(_proper_covariance(start), system.slack))
        start = start._replace(spread=start.spread._replace(root=root))
        driver = with_derivatives_of(run_round_trip, self._round_trip)
        tuned = functools.partial(smoothing.sample_paths, key=key, count=count)
        run = widened_if_diffuse(functools.partial(_from_root, tuned, driver))
        return run(system, series, start)
