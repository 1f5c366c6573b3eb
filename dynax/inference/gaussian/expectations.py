"""What EM needs of the posterior, from one backward pass.

By Fisher's identity, the score already holds the posterior moments of the noise. Take a
noise `e` of covariance `Q`, and the score's `r` and `N` for the offset beside it. Then
`E[e] = Q r` and `Cov[e] = Q - Q N Q`, and the score in the matrix gives `Cov[e, x]`. This
inverts nothing, and a missing sensor's noise is inferred along with the rest. Only the
state's own moments are left for the smoother to add. No covariance is kept step by step.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from dynax.core.system import System
from dynax.inference.evidence import Evidence
from dynax.inference.gaussian.filtering import Quantities, Series, StepPlan, split_by_time
from dynax.inference.gaussian.score import Curvature, ScorePass, Slope
from dynax.inference.gaussian.state_moments import InCovariances, NoStates, OnSources, StateMoments
from dynax.numerics.algebra import SMALL, gram, indices, total
from dynax.numerics.dispatch import by_platform, side_by_side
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


Found = tuple[dict[str, Expected], Evidence]


class _Sums(NamedTuple):
    """Sums of the terms that the data do not affect. A plan's count for every step it serves."""

    settled: RunningSum
    latest: Quantities
    since: Int[Array, ""]

    def then(self, terms: Quantities, now: Int[Array, ""]) -> "_Sums":
        """The sums once a new plan takes over, `now` steps before the last."""
        served = {name: x * (now - self.since).astype(x.dtype) for name, x in self.latest.items()}
        return _Sums(self.settled.add(served), terms, now)


class _Slow(NamedTuple):
    curvature: Curvature
    states: Any
    sums: _Sums
    last_cov: Float[Array, "n n"] | None


class _ExpectationPass(Recursion):
    """The score pass, with the states' moments beside it."""

    score: ScorePass
    states: StateMoments

    def plan(self, slow: _Slow, inputs: Quantities, earlier: StepPlan) -> tuple[_Slow, StepPlan]:
        curvature, (_, terms) = self.score.plan(slow.curvature, inputs, earlier)
        now, left, last_cov = self.score.constants | inputs, inputs["steps_left"], None
        states, more = self.states.plan(slow.states, slow.curvature, now["F"], earlier)
        if slow.last_cov is not None:
            last_cov = jnp.where(left == 0, more["cov"], slow.last_cov)
            more["cov"] = jnp.where(left > 0, more["cov"], 0)
        terms = {name: (terms | more)[name] for name in slow.sums.latest}
        return _Slow(curvature, states, slow.sums.then(terms, left), last_cov), earlier

    def apply(self, plan: StepPlan, fast: Any, inputs: Quantities, earlier: Any) -> tuple[Any, Any]:
        (slope, states), constants = fast, self.score.constants
        before, found = ScorePass(constants, ("b", "y")).apply((plan, {}), slope, inputs, earlier)
        states, x = self.states.apply(states, slope.r, (constants | inputs)["F"], plan, earlier)
        return (before, states), (found["b"], -found["y"], x)

    def gauge(self, slow: _Slow) -> tuple[Array, Array]:
        return self.states.gauge(slow.states, self.score.gauge(slow.curvature))


def _by(
    states: StateMoments, wanted: tuple[str, ...], system: System, series: Series, end: Array
) -> tuple[Found, Quantities]:
    """The expectations, and the sums from which they come."""
    forward, first, steps = states.set_up_filter(system, series)
    steps = steps._replace(inputs=steps.inputs | {"steps_left": end - 1 - indices(len(series.y))})
    constants, last = split_by_time(system, series)[0], states.last(system)
    terms = {name: jnp.zeros_like(constants[name]) for name in wanted} | last.terms
    sums = _Sums(RunningSum.zeros_like(terms), terms, end)
    slow = _Slow(last.curvature, last.slow, sums, terms.get("cov"))
    fast = Slope(jnp.zeros_like(system.m0), None, RunningSum.zeros_like({})), last.fast
    backward = _ExpectationPass(ScorePass(constants, wanted), states)
    trip = run_round_trip(forward, first, backward, Carry(slow, fast), steps)

    (slow, (slope, _)), (moves, readings, x) = trip.backward, trip.outputs
    sums, root = slow.sums.then({}, end).settled.value, slow.curvature.root
    start = Expected(slope.r[None], gram(root) if system.P0.ndim == 2 else total(root * root))
    moves, readings = Expected(moves[:-1], sums.get("Q")), Expected(readings, sums.get("R"))
    if "F" in wanted:
        moves = moves._replace(x=x[:-1], cov=sums["cov"], cross=sums["F"])
    if "H" in wanted:
        readings = readings._replace(x=x, cov=sums["cov"] + slow.last_cov, cross=sums["H"])
    return ({"P0": start, "Q": moves, "R": readings}, trip.forward.fast.tally.evidence), sums


def expectations(
    wanted: tuple[str, ...], system: System, series: Series, end: Int[Array, ""] | int
) -> Found:
    """The posterior of each equation, by the name of its noise, over the steps before `end`.

    `wanted` names those of `F`, `Q`, `H` and `R` that are to be learned, which are constant.
    """
    given = system, series, jnp.int32(end)
    if "F" not in wanted and "H" not in wanted:
        return _by(NoStates(), wanted, *given)[0]

    def careful(*given: Any) -> Found:
        return _by(OnSources(), wanted, *given)[0]

    def quick_if_safe(*given: Any) -> Found:
        found, sums = _by(InCovariances(), wanted, *given)
        return lax.cond(sums["cancels"] == 0, lambda: found, functools.partial(careful, *given))

    if len(system.m0) <= SMALL or system.diffuse:
        return careful(*given)
    # A batch would take both branches, and its members share their plans in any case.
    return by_platform(
        careful, quick_if_safe, cpu_batch=lambda _, *batch: side_by_side(careful, *batch)
    )(*given)
