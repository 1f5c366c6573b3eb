"""Ways to find the smoothed states alongside the score pass, for EM."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from dynax.core.system import System
from dynax.inference.gaussian.filtering import (
    FilterPass,
    Progress,
    Quantities,
    Series,
    StepPlan,
    set_up_filter,
)
from dynax.inference.gaussian.score import Curvature, pull_back, sized
from dynax.inference.gaussian.smoothing import SmoothPass
from dynax.inference.gaussian.spread import Spread
from dynax.numerics.algebra import diagonal, dot, epsilon, gram, total
from dynax.numerics.recursion import Carry, Steps

Gauge = tuple[Array, Array]


class Last(NamedTuple):
    """The carries at the last step, and zeros in the shapes of the terms to be summed."""

    curvature: Curvature
    terms: Quantities
    slow: Any = None
    fast: Any = None


def _zeros(system: System) -> Float[Array, "n n"]:
    return jnp.zeros(system.m0.shape * 2, system.m0.dtype)


class StateMoments(eqx.Module):
    """A companion to the score pass. `curvature` and `r` are the score's, at the next step."""

    @abc.abstractmethod
    def set_up_filter(self, system: System, series: Series) -> tuple[FilterPass, Carry, Steps]:
        """A forward pass that leaves what is needed."""

    @abc.abstractmethod
    def last(self, system: System) -> Last:
        """Where the backward pass starts."""

    @abc.abstractmethod
    def plan(self, slow: Any, curvature: Curvature, F: Array, step: StepPlan) -> tuple[Any, Any]:
        """The next `slow`, and terms by name: the smoothed "cov", and any that the score lacks."""

    @abc.abstractmethod
    def apply(self, fast: Any, r: Array, F: Array, step: StepPlan, earlier: Any) -> tuple[Any, Any]:
        """The next `fast`, and the smoothed mean."""

    def gauge(self, slow: Any, of_score: Gauge) -> Gauge:
        """The score's gauge, with that of `slow`."""
        return of_score


class NoStates(StateMoments):
    """For noises and offsets, the score is enough."""

    def set_up_filter(self, system: System, series: Series) -> tuple[FilterPass, Carry, Steps]:
        """Gains alone."""
        return set_up_filter(system, series, "gains")

    def last(self, system: System) -> Last:
        """No later data."""
        return Last(Curvature(_zeros(system), None), {})

    def plan(self, slow: Any, curvature: Curvature, F: Array, step: StepPlan) -> tuple[Any, Any]:
        """Nothing."""
        return None, {}

    def apply(self, fast: Any, r: Array, F: Array, step: StepPlan, earlier: Any) -> tuple[Any, Any]:
        """Nothing."""
        return None, None


class OnSources(StateMoments):
    """The smoother itself, which is accurate for every model."""

    def set_up_filter(self, system: System, series: Series) -> tuple[FilterPass, Carry, Steps]:
        """The links between sources."""
        return set_up_filter(system, series, "links")

    def last(self, system: System) -> Last:
        """The sources' prior. Flat ones that the data never fix are held at zero."""
        zeros, flat = _zeros(system), (0, len(system.diffuse))
        variances = jnp.pad(jnp.ones_like(system.m0), flat)
        curvature = Curvature(zeros, jnp.pad(zeros, (flat, (0, 0))))
        return Last(curvature, {"cov": zeros}, Spread(jnp.diag(variances)), 0 * variances)

    def plan(self, slow: Any, curvature: Curvature, F: Array, step: StepPlan) -> tuple[Any, Any]:
        """The smoother's."""
        spread, (_, cov) = SmoothPass().plan(slow, None, step)
        return spread, {"cov": cov}

    def apply(self, fast: Any, r: Array, F: Array, step: StepPlan, earlier: Any) -> tuple[Any, Any]:
        """The smoother's."""
        sources, (mean, _) = SmoothPass().apply((step, None), fast, None, earlier)
        return sources, mean

    def gauge(self, slow: Any, of_score: Gauge) -> Gauge:
        """One above the other."""
        values, scale = (
            jnp.concatenate([jnp.pad(a, ((0, 0), (0, len(b) - a.shape[1]))), b])
            for a, b in zip(of_score, SmoothPass().gauge(slow), strict=True)
        )
        return values, scale


class _FilterWithCovariances(FilterPass):
    def apply(self, plan: StepPlan, fast: Progress, inputs: Quantities, earlier: None) -> Any:
        return FilterPass(self.constants, "gains").apply(plan, fast, inputs, earlier)


class InCovariances(StateMoments):
    """The Bryson-Frazier formulas. They need no links, which are costly for a large state.

    But they subtract, so the term "cancels" counts the steps at which too few digits are left.
    """

    def set_up_filter(self, system: System, series: Series) -> tuple[FilterPass, Carry, Steps]:
        """Filtered covariances, with the gains and the innovations."""
        forward, first, steps = set_up_filter(system, series, "moments")
        return _FilterWithCovariances(forward.constants, forward.keep), first, steps

    def last(self, system: System) -> Last:
        """No later data."""
        zeros = _zeros(system)
        return Last(Curvature(zeros, None), {"cov": zeros, "cancels": zeros[0, 0]})

    def plan(self, slow: Any, curvature: Curvature, F: Array, step: StepPlan) -> tuple[Any, Any]:
        """The filtered covariance less what later data explain, and the terms of `F` and `H`."""
        assert step.cov is not None
        root = dot(curvature.root, F)
        explained = dot(root, step.cov)
        cov, variances = step.cov - gram(explained), diagonal(step.cov)
        kept = jnp.eye(len(F), dtype=F.dtype) - dot(explained.T, root)
        _, pulls = sized(pull_back, step.gain)(kept, step.gain, 0 * step.gain.gains)
        most = epsilon(F) ** (-1 / 4)
        safe = (variances <= most * diagonal(cov)) & (variances * total(root * root) <= most)
        cancels = jnp.any(~safe).astype(F.dtype)
        return None, {
            "cov": cov,
            "F": dot(curvature.root.T, explained),
            "H": -pulls,
            "cancels": cancels,
        }

    def apply(self, fast: Any, r: Array, F: Array, step: StepPlan, earlier: Any) -> tuple[Any, Any]:
        """The filtered mean, moved by the score."""
        assert step.cov is not None
        return None, earlier[0] + dot(step.cov, dot(r, F))
