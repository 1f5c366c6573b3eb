"""The Rauch-Tung-Striebel smoother and backward sampler, on the filter's sources.

The filter leaves each step's sources as an affine function of the next step's sources
and of fresh normals that no later observation sees. Carrying the sources' posterior
back through those links is the RTS recursion with no matrix to invert, so it holds
for singular predictions and for diffuse starts alike.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from dynax.core.results import Moments
from dynax.core.system import System
from dynax.inference.evidence import Evidence
from dynax.inference.gaussian.filtering import Series, StepPlan, set_up_filter
from dynax.inference.gaussian.flat import flat_product
from dynax.inference.gaussian.spread import Spread
from dynax.numerics.algebra import diagonal, dot, gram, outer
from dynax.numerics.batches import Driver
from dynax.numerics.recursion import Carry, Recursion
from dynax.numerics.roots import triangular_root
from dynax.numerics.round_trip import RoundTrip, run_round_trip


def before_predict(sources: Float[Array, "*k after"], kept: Array) -> Float[Array, "*k before"]:
    """What the predicted sources say of the filtered ones. Flat sources pass unchanged."""
    n = len(kept)
    proper = dot(sources[..., :n], kept)
    return proper if sources.shape[-1] == n else jnp.concatenate([proper, sources[..., n:]], -1)


def step_back(
    filtered_sources: Float[Array, "*k after"], step: StepPlan, earlier: tuple[Array, Array]
) -> tuple[Float[Array, "*k before"], Float[Array, "*k n"]]:
    """The sources before an update, and the state, at given values of the sources after."""
    assert step.filtered is not None and step.update_link is not None
    mean, innovations = earlier
    shift, turn = step.update_link
    leading = filtered_sources.shape[:-1]
    state = lax.broadcast(mean, leading) + dot(filtered_sources, step.filtered.rows)
    return lax.broadcast(dot(innovations, shift), leading) + dot(filtered_sources, turn), state


def gauge_covariance(cov: Float[Array, "n n"]) -> tuple[Array, Array]:
    """A covariance, and the scale of each entry."""
    sd = lax.sqrt(diagonal(cov))
    return cov, outer(sd, sd)


def _unresolved_before(flat: Array | None, step: StepPlan) -> tuple[Array | None, Array | None]:
    """How never-observed flat sources load on the earlier flat sources and the state."""
    assert step.filtered is not None and step.update_link is not None
    if flat is None or step.filtered.flat is None:
        return None, None
    turn = step.update_link.turn[-len(flat) :, -len(flat) :]
    return flat_product(flat, turn), flat_product(flat, step.filtered.flat)


class SmoothPass(Recursion):
    """Carries the posterior spread (slow) and mean (fast) of the predicted sources."""

    def plan(self, slow: Spread, inputs: Any, earlier: StepPlan) -> tuple[Spread, Any]:
        """The sources' spread one step earlier, and the smoothed covariance at this step."""
        assert earlier.filtered is not None and earlier.update_link and earlier.predict_link
        kept, lost = earlier.predict_link
        carried = before_predict(slow.root, kept)
        lost = jnp.pad(lost, ((0, 0), (0, carried.shape[1] - len(lost))))
        rows = jnp.concatenate([carried, lost])
        flat, state_flat = _unresolved_before(slow.flat, earlier)
        cov = Spread(dot(rows, earlier.filtered.rows), state_flat).covariance()
        return Spread(triangular_root(dot(rows, earlier.update_link.turn)), flat), (earlier, cov)

    def apply(self, plan: Any, fast: Array, inputs: Any, earlier: Any) -> tuple[Array, Any]:
        """The sources' mean one step earlier, and the smoothed moments at this step."""
        step, cov = plan
        sources, mean = step_back(before_predict(fast, step.predict_link.kept), step, earlier)
        return sources, (mean, cov)

    def gauge(self, slow: Spread) -> tuple[Array, Array]:
        """The sources' covariance."""
        return gauge_covariance(gram(slow.root))


class SamplePass(Recursion):
    """Carries draws of the predicted sources (fast) and the unresolved flat ones (slow)."""

    def plan(self, slow: Array | None, inputs: Any, earlier: StepPlan) -> tuple[Array | None, Any]:
        """Find the states at this step that have no proper posterior to draw from."""
        flat, state_flat = _unresolved_before(slow, earlier)
        return flat, (earlier, False if state_flat is None else jnp.any(state_flat != 0, axis=0))

    def apply(self, plan: Any, fast: Array, inputs: Any, earlier: Any) -> tuple[Array, Array]:
        """The draws of the sources one step earlier, and of the state at this step."""
        step, improper = plan
        kept, lost = step.predict_link
        sources = before_predict(fast, kept)
        fresh = dot(inputs["normals"], lost)
        sources += jnp.pad(fresh, ((0, 0), (0, sources.shape[1] - len(lost))))
        sources, states = step_back(sources, step, earlier)
        return sources, jnp.where(jnp.broadcast_to(improper, states.shape), jnp.nan, states)

    def gauge(self, slow: Array | None) -> tuple[Array, Array]:
        """The flat loadings."""
        values = jnp.zeros((1, 1), jnp.float32) if slow is None else slow
        return values, lax.abs(values)


def smoothing_trip(
    system: System, series: Series, backward: SmoothPass, run: Driver = run_round_trip
) -> RoundTrip:
    """The filter, and then `backward` from the sources' prior."""
    forward, first, steps = set_up_filter(system, series, "links")
    n, q, dtype = len(system.m0), len(system.diffuse), system.m0.dtype
    root = jnp.diag(jnp.pad(jnp.ones(n, dtype), (0, q)))
    last = Carry(Spread(root, jnp.eye(q, dtype=dtype) if q else None), jnp.zeros(n + q, dtype))
    return run(forward, first, backward, last, steps)


def smooth_moments(
    system: System, series: Series, run: Driver = run_round_trip
) -> tuple[Moments, Evidence]:
    """The smoothed means and covariances, and the evidence."""
    trip = smoothing_trip(system, series, SmoothPass(), run)
    return Moments(*trip.outputs), trip.forward.fast.tally.evidence


def sample_paths(
    system: System, series: Series, key: PRNGKeyArray, count: int, run: Driver = run_round_trip
) -> tuple[Float[Array, "count T n"], Evidence]:
    """Draws of the whole state path given the series, and the evidence."""
    forward, first, steps = set_up_filter(system, series, "links")
    n, q, dtype = len(system.m0), len(system.diffuse), system.m0.dtype
    length, m = series.y.shape
    last_key, steps_key = jax.random.split(key)
    sources = jnp.pad(jax.random.normal(last_key, (count, n), dtype), ((0, 0), (0, q)))
    normals = jax.random.normal(steps_key, (length, count, n + min(m, q)), dtype)
    steps = steps._replace(inputs=steps.inputs | {"normals": normals})
    last = Carry(jnp.eye(q, dtype=dtype) if q else None, sources)
    trip = run(forward, first, SamplePass(), last, steps)
    return jnp.swapaxes(trip.outputs, 0, 1), trip.forward.fast.tally.evidence
