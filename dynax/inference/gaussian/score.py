"""The gradient of the log-likelihood by one backward pass (Koopman and Shephard 1992).

Write `r` for the gradient in the predicted mean and `-N` for the Hessian. Then the
gradient in an offset is `r`, and in a covariance `(r r' - N) / 2`. No factorisation is
differentiated, so this holds at singular covariances. `N` is carried as a root,
because forming it squares the rounding error on nearly collinear sensors.

`F` and `H` also need the smoothed state and its sensitivity to the predicted mean.
That is carried on the filter's sources, where a huge or flat prior costs no accuracy.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dynax.core.system import System
from dynax.core.time_variation import PerStep
from dynax.inference.evidence import Evidence
from dynax.inference.gaussian.filtering import (
    ONE_AHEAD,
    Quantities,
    Series,
    StepPlan,
    set_up_filter,
    split_by_time,
)
from dynax.inference.gaussian.smoothing import (
    SmoothPass,
    before_predict,
    gauge_covariance,
    step_back,
)
from dynax.inference.gaussian.spread import Gain, Spread
from dynax.numerics.algebra import SMALL, dot, gram, outer, sweep, total
from dynax.numerics.batches import Driver
from dynax.numerics.dispatch import fused
from dynax.numerics.recursion import Carry, Recursion
from dynax.numerics.roots import triangular_root
from dynax.numerics.round_trip import run_round_trip
from dynax.numerics.summation import RunningSum

Gradients = dict[str, Array]
"""By name: the fields of a `System`, and "y"."""


class Curvature(NamedTuple):
    """The data-independent carry of the backward pass."""

    root: Float[Array, "n n"]
    """A root of `N`."""
    sensitivity: Float[Array, "sources n"] | None
    """Minus the derivative of the smoothed sources in the predicted mean."""
    spread: Spread | None = None
    """The smoothed sources', if "cov" is wanted."""


class Slope(NamedTuple):
    """The data-dependent carry of the backward pass."""

    r: Float[Array, " n"]
    sources: Float[Array, " sources"] | None
    totals: RunningSum


def _pull_back(
    gradients: Float[Array, "*k n"], gain: Gain, inputs: Float[Array, "m *k"]
) -> tuple[Float[Array, "*k n"], Float[Array, "m *k"]]:
    """Take gradients in the updated mean back through the sensors, last first.

    `inputs` is minus the direct gradient in each innovation. Returns the gradients in
    the predicted mean and in the observations' offset.
    """

    def unobserve(gradients: Array, sensor: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        h, k, direct = sensor
        u = direct - dot(gradients, k)
        return gradients + (outer(u, h) if u.ndim else u * h), u

    gradients, us = sweep(unobserve, gradients, (gain.sensors, gain.gains, inputs), reverse=True)
    return gradients, us if gain.unmix is None else dot(gain.unmix.T, us)


def _pull_back_root_of_many(root: Array, gain: Gain) -> tuple[Array, Array]:
    """`_pull_back_root` for independent sensors, in time linear in their number."""

    def unobserve(root: Array, sensor: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        h, k, precision = sensor
        u = -dot(root, k)
        rows = jnp.concatenate([root + outer(u, h), (lax.sqrt(precision) * h)[None]])
        return triangular_root(rows), precision + dot(u, u)

    return sweep(unobserve, root, (gain.sensors, gain.gains, gain.precisions), reverse=True)


def _pull_back_root(root: Float[Array, "n n"], gain: Gain) -> tuple[Array, Array]:
    """The root of `N` before an update, and minus the Hessian in the observations."""
    m, n = gain.gains.shape
    if gain.unmix is None and m > max(SMALL, 4 * n * n):
        return fused(_pull_back_root_of_many)(root, gain)
    inputs = jnp.pad(jnp.diag(lax.sqrt(gain.precisions)), ((0, 0), (n, 0)))
    rows, us = _sized(_pull_back, gain)(jnp.pad(root, ((0, m), (0, 0))), gain, inputs)
    return triangular_root(rows), total((us * us).T) if gain.unmix is None else gram(us.T)


def _sized(loop: Any, gain: Gain) -> Any:
    """`loop`, as a kernel of its own where the step is too large to be one."""
    return loop if max(gain.gains.shape) <= SMALL else fused(loop)


def _information(root: Array, like: Array) -> Array:
    """`N`, or its diagonal for a diagonal covariance."""
    return gram(root) if like.ndim == 2 else total(root * root)


def _covariance_gradient(slope: Array, information: Array) -> Array:
    return 0.5 * ((outer(slope, slope) if information.ndim == 2 else slope * slope) - information)


class ScorePass(Recursion):
    """Step `t` yields the gradients of the update at `t` and the transition after it.

    Beside the names of gradients, `wanted` may hold "x" and "cov" for the smoothed moments.
    """

    constants: Quantities
    wanted: tuple[str, ...] = eqx.field(static=True)

    def plan(self, slow: Curvature, inputs: Quantities, earlier: StepPlan) -> tuple[Curvature, Any]:
        """The curvature one step earlier, and the terms that the data do not affect."""
        now, gain = self.constants | inputs, earlier.gain
        F = now["F"]
        terms = {"Q": _information(slow.root, now["Q"])}
        root, terms["R"] = _pull_back_root(dot(slow.root, F), gain)
        sensitivity = None
        if slow.sensitivity is not None:
            assert (
                earlier.predicted
                and earlier.filtered
                and earlier.update_link
                and earlier.predict_link
            )
            shift, turn = earlier.update_link
            carried = before_predict(slow.sensitivity.T, earlier.predict_link.kept)
            terms["F"] = dot(carried, earlier.filtered.rows)
            carried = dot(dot(carried, turn).T, F)
            sensitivity, us = _sized(_pull_back, gain)(carried, gain, shift)
            terms["H"] = dot(us, earlier.predicted.rows)
        spread = None
        if slow.spread is not None:
            spread, (_, terms["cov"]) = SmoothPass().plan(slow.spread, None, earlier)
        terms = {name: term for name, term in terms.items() if name in self.wanted}
        return Curvature(root, sensitivity, spread), (earlier, terms)

    def before_update(self, fast: Slope, r: Array, step: StepPlan, earlier: Any) -> tuple[Any, ...]:
        """From `r` after an update: `r` before it, that of `y`'s offset, the sources, the state."""
        r, u = _pull_back(r, step.gain, step.gain.precisions * earlier[1])
        if fast.sources is None or step.predict_link is None:
            return r, u, None, None
        return r, u, *step_back(before_predict(fast.sources, step.predict_link.kept), step, earlier)

    def apply(
        self, plan: Any, fast: Slope, inputs: Quantities, earlier: Any
    ) -> tuple[Slope, Gradients]:
        """The slope one step earlier, and the gradients that are kept step by step."""
        step, terms = plan
        r = dot(fast.r, (self.constants | inputs)["F"])
        r, u, sources, state = self.before_update(fast, r, step, earlier)
        formulas = {
            "F": lambda: outer(fast.r, state) - terms["F"],
            "H": lambda: outer(u, state) - terms["H"],
            "Q": lambda: _covariance_gradient(fast.r, terms["Q"]),
            "R": lambda: _covariance_gradient(u, terms["R"]),
            "b": lambda: fast.r,
            "y": lambda: -u,
            "x": lambda: state,
            "cov": lambda: terms["cov"],
        }
        found = {name: formulas[name]() for name in self.wanted}
        totals = fast.totals.add({name: found.pop(name) for name in fast.totals.value})
        return Slope(r, sources, totals), found

    def gauge(self, slow: Curvature) -> tuple[Array, Array]:
        """`N` and the sensitivity, whose columns have the scale of the root's."""
        values, scale = gauge_covariance(gram(slow.root))
        if slow.sensitivity is None:
            return values, scale
        norms = lax.sqrt(total(slow.root * slow.root))
        beside = jnp.maximum(lax.abs(slow.sensitivity), norms[None])
        found = jnp.concatenate([values, slow.sensitivity]), jnp.concatenate([scale, beside])
        if slow.spread is None:
            return found
        values, scale = (
            jnp.concatenate([jnp.pad(a, ((0, 0), (0, len(b) - a.shape[1]))), b])
            for a, b in zip(found, SmoothPass().gauge(slow.spread), strict=True)
        )
        return values, scale


def past_the_end(system: System, summed: Gradients, with_states: bool) -> Carry:
    """The backward carry where there are no later data, with room for the `summed` gradients."""
    n, q, dtype = len(system.m0), len(system.diffuse), system.m0.dtype
    sensitivity = jnp.zeros((n + q, n), dtype) if with_states else None
    sources = jnp.zeros(n + q, dtype) if with_states else None
    slope = Slope(jnp.zeros(n, dtype), sources, RunningSum.zeros_like(summed))
    return Carry(Curvature(jnp.zeros((n, n), dtype), sensitivity), slope)


def _align(gradient: Array, name: str, quantity: PerStep) -> PerStep:
    """Per-step gradients, placed at the entries of `quantity` that they belong to."""
    length, ahead = len(quantity.values), int(name in ONE_AHEAD)
    gradient = jnp.pad(gradient, [(ahead, length)] + [(0, 0)] * (gradient.ndim - 1))
    return PerStep(gradient[:length])


def score(
    wanted: tuple[str, ...], system: System, series: Series, run: Driver = run_round_trip
) -> tuple[Evidence, Gradients]:
    """The evidence, and the log-likelihood's gradient in each of the `wanted` names."""
    with_states = "F" in wanted or "H" in wanted
    forward, first, steps = set_up_filter(system, series, "links" if with_states else "gains")
    constants = split_by_time(system, series)[0]
    backward = ScorePass(constants, tuple(name for name in wanted if name not in ("m0", "P0")))
    summed = {name: constants[name] for name in wanted if name in constants}
    trip = run(forward, first, backward, past_the_end(system, summed, with_states), steps)

    curvature, slope = trip.backward
    found = {"m0": slope.r, **slope.totals.value}
    if "P0" in wanted:
        found["P0"] = _covariance_gradient(slope.r, _information(curvature.root, system.P0))
    for name, gradient in trip.outputs.items():
        found[name] = gradient if name == "y" else _align(gradient, name, getattr(system, name))
    evidence = trip.forward.fast.tally.evidence
    failed = ~lax.is_finite(evidence.log_likelihood)
    gradients = {name: found[name] for name in wanted}
    return evidence, jax.tree.map(lambda x: jnp.where(failed, jnp.nan, x), gradients)
