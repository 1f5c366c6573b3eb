"""What EM needs of the posterior, from one backward pass.

By Fisher's identity, the score already holds the posterior moments of the noise. Take a
noise `e` of covariance `Q`, and the score's `r` and `N` for the offset beside it. Then
`E[e] = Q r` and `Cov[e] = Q - Q N Q`, and the score in the matrix gives `Cov[e, x]`. This
inverts nothing, and a missing sensor's noise is inferred along with the rest. Only the
state's own moments are left for the smoother to add. No covariance is kept step by step.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dynax.core.system import System
from dynax.inference.evidence import Evidence
from dynax.inference.gaussian import shortcut
from dynax.inference.gaussian.filtering import (
    FilterPass,
    Quantities,
    Series,
    StepPlan,
    set_up_filter,
    split_by_time,
)
from dynax.inference.gaussian.score import ScorePass, past_the_end
from dynax.inference.gaussian.shortcut.backward import Twin, twin
from dynax.inference.gaussian.spread import Spread
from dynax.numerics.algebra import gram, indices, total
from dynax.numerics.recursion import Carry, Recursion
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

    def then(self, terms: Quantities, now: Int[Array, ""]) -> _Sums:
        """The sums once a new plan takes over, `now` steps before the last."""
        served = {name: x * (now - self.since).astype(x.dtype) for name, x in self.latest.items()}
        return _Sums(self.settled.add(served), terms, now)


class _Slow(NamedTuple):
    of_score: Any
    sums: _Sums
    last_cov: Float[Array, "n n"] | None


class _ExpectationPass(Recursion):
    """The score pass, which sums its plans' terms and leaves the rest step by step."""

    score: ScorePass

    def plan(self, slow: _Slow, inputs: Quantities, earlier: StepPlan) -> tuple[_Slow, StepPlan]:
        of_score, (_, terms) = self.score.plan(slow.of_score, inputs, earlier)
        left, last_cov = inputs["steps_left"], None
        if slow.last_cov is not None:
            last_cov = jnp.where(left == 0, terms["cov"], slow.last_cov)
            terms["cov"] = jnp.where(left > 0, terms["cov"], 0)
        return _Slow(of_score, slow.sums.then(terms, left), last_cov), earlier

    def apply(self, plan: StepPlan, fast: Any, inputs: Quantities, earlier: Any) -> tuple[Any, Any]:
        score = dataclasses.replace(self.score, wanted=("b", "y", "x"))
        fast, found = score.apply((plan, {}), fast, inputs, earlier)
        return fast, (found["b"], -found["y"], found["x"])

    def gauge(self, slow: _Slow) -> tuple[Array, Array]:
        return self.score.gauge(slow.of_score)


@twin.register
def _(backward: _ExpectationPass, last: Carry, forward: FilterPass, cov: Array) -> Twin:
    inner = twin(backward.score, last._replace(slow=last.slow.of_score), forward, cov)

    def around(carry: Carry, slow: _Slow) -> Carry:
        return carry._replace(slow=slow._replace(of_score=carry.slow))

    def hand_back(carry: Carry, root: Array) -> tuple[Carry, Array]:
        careful, sound = inner.hand_back(carry._replace(slow=carry.slow.of_score), root)
        return around(careful, carry.slow), sound

    return Twin(_ExpectationPass(inner.backward), around(inner.last, last.slow), hand_back)


def expectations(
    wanted: tuple[str, ...], system: System, series: Series, end: Int[Array, ""] | int
) -> Found:
    """The posterior of each equation, by the name of its noise, over the steps before `end`.

    `wanted` names those of `F`, `Q`, `H` and `R` that are to be learned, which are constant.
    """
    with_states, end = "F" in wanted or "H" in wanted, jnp.int32(end)
    forward, first, steps = set_up_filter(system, series, "links" if with_states else "gains")
    steps = steps._replace(inputs=steps.inputs | {"steps_left": end - 1 - indices(len(series.y))})
    constants = split_by_time(system, series)[0]
    terms = {name: jnp.zeros_like(constants[name]) for name in wanted}
    curvature, slope = past_the_end(system, {}, with_states)
    if with_states:
        # Flat sources that the data never fix are held at zero.
        variances = jnp.pad(jnp.ones_like(system.m0), (0, len(system.diffuse)))
        curvature = curvature._replace(spread=Spread(jnp.diag(variances)))
        terms["cov"] = jnp.zeros_like(curvature.root)
    slow = _Slow(curvature, _Sums(RunningSum.zeros_like(terms), terms, end), terms.get("cov"))
    backward = _ExpectationPass(ScorePass(constants, tuple(terms)))
    trip = shortcut.run_round_trip(forward, first, backward, Carry(slow, slope), steps)

    (slow, slope), (moves, readings, x) = trip.backward, trip.outputs
    sums, root = slow.sums.then({}, end).settled.value, slow.of_score.root
    start = Expected(slope.r[None], gram(root) if system.P0.ndim == 2 else total(root * root))
    moves, readings = Expected(moves[:-1], sums.get("Q")), Expected(readings, sums.get("R"))
    if "F" in wanted:
        moves = moves._replace(x=x[:-1], cov=sums["cov"], cross=sums["F"])
    if "H" in wanted:
        readings = readings._replace(x=x, cov=sums["cov"] + slow.last_cov, cross=sums["H"])
    return {"P0": start, "Q": moves, "R": readings}, trip.forward.fast.tally.evidence
