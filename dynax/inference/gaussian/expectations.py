"""What EM needs of the posterior, from one backward pass.

By Fisher's identity, the score already holds the posterior moments of the noise. Take a
noise `e` of covariance `Q`, and the score's `r` and `N` for the offset beside it. Then
`E[e] = Q r` and `Cov[e] = Q - Q N Q`, and the score in the matrix gives `Cov[e, x]`. This
inverts nothing, and a missing sensor's noise is inferred along with the rest. Only the
state's own moments are left for the smoother to add. No covariance is kept step by step.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dynax.core.system import System
from dynax.inference.evidence import Evidence
from dynax.inference.gaussian.filtering import (
    Quantities,
    Series,
    StepPlan,
    set_up_filter,
    split_by_time,
)
from dynax.inference.gaussian.score import Curvature, ScorePass, Slope
from dynax.inference.gaussian.smoothing import SmoothPass
from dynax.inference.gaussian.spread import Spread
from dynax.numerics.algebra import gram, indices, total
from dynax.numerics.recursion import Carry, Recursion
from dynax.numerics.round_trip import run_round_trip
from dynax.numerics.summation import RunningSum


class Expected(NamedTuple):
    """The posterior of one equation's noise, and of the state `x` that the equation reads.

    Matrices are sums over the steps, and are None unless they were wanted.
    """

    r: Float[Array, "steps rows"]
    N: Float[Array, "rows rows"] | Float[Array, " rows"] | None
    x: Float[Array, "steps n"] | None = None
    cov: Float[Array, "n n"] | None = None
    cross: Float[Array, "rows n"] | None = None
    """`Cov[e, x]` is minus the noise's covariance times this."""


class _Means(NamedTuple):
    slope: Slope
    sources: Float[Array, " sources"] | None
    sums: RunningSum
    last_cov: Float[Array, "n n"] | None


class _ScoreAndSmooth(Recursion):
    """The score pass, with the smoother beside it where the state is wanted."""

    constants: Quantities
    score: ScorePass

    def plan(self, slow: Any, inputs: Quantities, earlier: StepPlan) -> tuple[Any, Any]:
        curvature, (_, terms) = self.score.plan(slow[0], inputs, earlier)
        if slow[1] is None:
            return (curvature, None), (earlier, terms, None)
        spread, (_, cov) = SmoothPass().plan(slow[1], inputs, earlier)
        return (curvature, spread), (earlier, terms, cov)

    def apply(self, plan: Any, fast: _Means, inputs: Quantities, earlier: Any) -> tuple[Any, Any]:
        step, terms, cov = plan
        offsets = ScorePass(self.constants, ("b", "y"))
        slope, found = offsets.apply((step, {}), fast.slope, inputs, earlier)
        sources = last_cov = None
        if fast.sources is not None and fast.last_cov is not None:
            sources, (found["x"], _) = SmoothPass().apply((step, cov), fast.sources, None, earlier)
            terms = terms | {"cov": jnp.where(inputs["steps_left"] > 0, cov, 0)}
            last_cov = jnp.where(inputs["steps_left"] == 0, cov, fast.last_cov)
        return _Means(slope, sources, fast.sums.add(terms), last_cov), found

    def gauge(self, slow: Any) -> tuple[Array, Array]:
        own = self.score.gauge(slow[0])
        if slow[1] is None:
            return own
        values, scale = (
            jnp.concatenate([jnp.pad(a, ((0, 0), (0, len(b) - a.shape[1]))), b])
            for a, b in zip(own, SmoothPass().gauge(slow[1]), strict=True)
        )
        return values, scale


def _last_carry(system: System, summed: Quantities, with_states: bool) -> Carry:
    n, q, dtype = len(system.m0), len(system.diffuse), system.m0.dtype
    zeros = jnp.zeros((n, n), dtype)
    slope = Slope(zeros[0], None, RunningSum.zeros_like({}))
    if not with_states:
        means = _Means(slope, None, RunningSum.zeros_like(summed), None)
        return Carry((Curvature(zeros, None), None), means)
    # Flat sources that the data never fix are held at zero: they have no moments to sum.
    spread = Spread(jnp.diag(jnp.pad(jnp.ones(n, dtype), (0, q))))
    sums = RunningSum.zeros_like(summed | {"cov": zeros})
    means = _Means(slope, jnp.zeros(n + q, dtype), sums, zeros)
    return Carry((Curvature(zeros, jnp.zeros((n + q, n), dtype)), spread), means)


def expectations(
    wanted: tuple[str, ...], system: System, series: Series, end: Int[Array, ""] | int
) -> tuple[dict[str, Expected], Evidence]:
    """The posterior of each equation, by the name of its noise, over the steps before `end`.

    `wanted` names those of `F`, `Q`, `H` and `R` that are to be learned, which are constant.
    """
    with_states = "F" in wanted or "H" in wanted
    forward, first, steps = set_up_filter(system, series, "links" if with_states else "gains")
    steps = steps._replace(inputs=steps.inputs | {"steps_left": end - 1 - indices(len(series.y))})
    constants = split_by_time(system, series)[0]
    backward = _ScoreAndSmooth(constants, ScorePass(constants, wanted))
    last = _last_carry(system, {name: constants[name] for name in wanted}, with_states)
    trip = run_round_trip(forward, first, backward, last, steps)

    ((curvature, _), means), found = trip.backward, trip.outputs
    sums, root = means.sums.value, curvature.root
    start = Expected(means.slope.r[None], gram(root) if system.P0.ndim == 2 else total(root * root))
    moves, readings = Expected(found["b"][:-1], sums.get("Q")), Expected(-found["y"], sums.get("R"))
    if "F" in wanted:
        moves = moves._replace(x=found["x"][:-1], cov=sums["cov"], cross=sums["F"])
    if "H" in wanted:
        cov = sums["cov"] + means.last_cov
        readings = readings._replace(x=found["x"], cov=cov, cross=sums["H"])
    return {"P0": start, "Q": moves, "R": readings}, trip.forward.fast.tally.evidence
