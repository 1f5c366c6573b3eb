"""The score and the smoother in covariances (Bryson and Frazier 1963; de Jong 1989).

Both come from the score's `r` and `N`: a state with filtered covariance `P` is smoothed by
adding `P r` to its mean and taking `P N P` from its covariance.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from dynax.inference.gaussian.filtering import FilterPass, Quantities, StepPlan
from dynax.inference.gaussian.score import Curvature, ScorePass, Slope
from dynax.inference.gaussian.shortcut.forward import most_cancellation, symmetrised
from dynax.inference.gaussian.smoothing import SmoothPass, gauge_covariance
from dynax.inference.gaussian.spread import Spread
from dynax.numerics.algebra import diagonal, dot, product, sandwich, total
from dynax.numerics.cholesky import cholesky
from dynax.numerics.recursion import Carry
from dynax.numerics.roots import covariance_root
from dynax.numerics.summation import RunningSum


class Information(NamedTuple):
    """`N`, and whether every later step has passed its checks."""

    N: Float[Array, "n n"]
    sound: Bool[Array, ""]


class _CovarianceScore(ScorePass):
    def plan(self, slow: Any, inputs: Quantities, earlier: StepPlan) -> tuple[Any, Any]:
        now, (unmix, sensors, gains, precisions, *_), P = (
            self.constants | inputs,
            earlier.gain,
            earlier.cov,
        )
        assert unmix is not None
        F, most = now["F"], most_cancellation(slow.N)
        carried = product(slow.N, F)
        N = product(F.T, carried)
        pulls = product(gains, N)
        spread = product(pulls, gains.T) + jnp.diag(precisions)
        before = symmetrised(N + product(sensors.T, product(spread, sensors) - 2 * pulls))
        sound = slow.sound & jnp.all(diagonal(N) <= most * diagonal(before))

        in_R = product(spread, unmix)
        terms = {
            "Q": slow.N if now["Q"].ndim == 2 else diagonal(slow.N),
            "R": product(unmix.T, in_R) if now["R"].ndim == 2 else total(unmix * in_R),
        }
        if P is not None:
            terms |= {"F": product(carried, P), "H": product(unmix.T, gains - product(pulls, P))}
            terms["cov"] = symmetrised(P - product(P, product(N, P)))
            left = diagonal(terms["cov"] if "cov" in self.wanted else P)
            sound &= jnp.all(diagonal(P) + dot(diagonal(N), P * P) <= most * left)
        terms = {name: term for name, term in terms.items() if name in self.wanted}
        return Information(before, sound), (earlier, terms)

    def before_update(self, fast: Slope, r: Array, step: StepPlan, earlier: Any) -> tuple[Any, ...]:
        (mean, innovations), gain = earlier, step.gain
        assert gain.unmix is not None
        u = innovations - dot(gain.gains, r)
        state = None if step.cov is None else mean + dot(r, step.cov)
        return r + dot(u, gain.sensors), dot(u, gain.unmix), None, state

    def gauge(self, slow: Any) -> tuple[Array, Array]:
        return gauge_covariance(slow.N)


class _CovarianceSmoother(_CovarianceScore):
    def apply(self, plan: Any, fast: Slope, inputs: Quantities, earlier: Any) -> tuple[Any, Any]:
        fast, found = super().apply(plan, fast, inputs, earlier)
        return fast, (found["x"], found["cov"])


class Twin(NamedTuple):
    """A backward pass in covariances, and its carry past the end of the series."""

    backward: Any
    last: Carry
    hand_back: Callable[[Carry, Float[Array, "n n"]], tuple[Carry, Bool[Array, ""]]]
    """From its carry at a prediction with this root: the careful pass's, and if it is sound."""


def _no_information(cov: Float[Array, "n n"], totals: RunningSum) -> Carry:
    slope = Slope(jnp.zeros_like(cov[0]), None, totals)
    return Carry(Information(jnp.zeros_like(cov), jnp.bool_(True)), slope)


def _like(model: Array, proper: Array) -> Array:
    """Values for the proper sources, with zeros for the flat ones, which have been spent."""
    return jnp.pad(proper, [(0, a - b) for a, b in zip(model.shape, proper.shape, strict=True)])


def _smoothed_sources(last: Spread, later: Information, root: Array) -> tuple[Spread, Array]:
    left = cholesky(jnp.eye(len(root), dtype=root.dtype) - sandwich(root, later.N))[0]
    sound = later.sound & jnp.all(diagonal(left) ** 2 * most_cancellation(root) > 1)
    return last._replace(root=_like(last.root, left)), sound


@functools.singledispatch
def twin(backward: Any, last: Carry, forward: FilterPass, cov: Array) -> Twin:
    """What does the work of `backward` from `last`, in covariances that are shaped like `cov`."""
    raise TypeError(f"{type(backward).__name__} has no form in covariances.")


@twin.register
def _(backward: SmoothPass, last: Carry, forward: FilterPass, cov: Array) -> Twin:
    def hand_back(carry: Carry, root: Array) -> tuple[Carry, Array]:
        spread, sound = _smoothed_sources(last.slow, carry.slow, root)
        return Carry(spread, _like(last.fast, dot(root, carry.fast.r))), sound

    smoother = _CovarianceSmoother(forward.constants, ("x", "cov"))
    return Twin(smoother, _no_information(cov, RunningSum.zeros_like({})), hand_back)


@twin.register
def _(backward: ScorePass, last: Carry, forward: FilterPass, cov: Array) -> Twin:
    def hand_back(carry: Carry, root: Array) -> tuple[Carry, Array]:
        (N, sound), slope = carry
        sensitivity = spread = None
        if last.slow.sensitivity is not None:
            sensitivity = _like(last.slow.sensitivity, dot(root, N))
            slope = slope._replace(sources=_like(last.fast.sources, dot(root, slope.r)))
        if last.slow.spread is not None:
            spread, sound = _smoothed_sources(last.slow.spread, carry.slow, root)
        bend = covariance_root(N, slack=1 / most_cancellation(N))
        return Carry(Curvature(bend, sensitivity, spread), slope), sound & lax.is_finite(bend[0, 0])

    score = _CovarianceScore(backward.constants, backward.wanted)
    return Twin(score, _no_information(cov, last.fast.totals), hand_back)
