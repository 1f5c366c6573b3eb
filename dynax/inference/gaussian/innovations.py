"""The Kalman filter's one-step prediction errors, from its tuned forward pass.

The filter reads the sensors one at a time, so it standardises their errors as it goes.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax

from dynax.core.system import Affine, System
from dynax.inference.evidence import Evidence
from dynax.inference.gaussian import belief
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.derivatives import Passes, sparing_diagonal_noise
from dynax.inference.gaussian.filtering import (
    FilterPass,
    Progress,
    Quantities,
    Series,
    StepPlan,
    set_up_filter,
    split_by_time,
    transition,
)
from dynax.inference.gaussian.flat import flat_product, widened_if_diffuse
from dynax.inference.gaussian.spread import Spread, with_infinities
from dynax.inference.residuals import Residuals, scaled
from dynax.numerics.algebra import as_matrix, dot
from dynax.numerics.batches import Driver
from dynax.numerics.derivatives import with_derivatives_of


class _InnovationPass(FilterPass):
    covariances: bool = eqx.field(static=True)

    def plan(self, slow: Spread, inputs: Quantities, earlier: None) -> tuple[Spread, StepPlan]:
        predicted, plan = super().plan(slow, inputs, earlier)
        if not self.covariances:
            return predicted, plan
        H, R, *_ = self.matrices(inputs)
        flat = None if slow.flat is None else flat_product(slow.flat, H.T)
        finite, infinite = Spread(dot(slow.root, H.T), flat).parts()
        return predicted, plan._replace(cov=with_infinities(finite + as_matrix(R), infinite))

    def apply(
        self, plan: StepPlan, fast: Progress, inputs: Quantities, earlier: None
    ) -> tuple[Progress, Any]:
        now = self.constants | inputs
        progress, (_, sensed) = super().apply(plan, fast, inputs, earlier)
        error = jnp.where(now["present"], now["y"] - dot(now["H"], fast.mean), jnp.nan)
        return progress, Residuals(error, plan.cov, scaled(sensed, plan.gain.precisions))


def tuned_innovations(
    covariances: bool, system: System, series: Series, run: Driver
) -> tuple[Residuals, Evidence]:
    """Each step's prediction error, and the evidence."""
    forward, first, steps = set_up_filter(system, series, "gains")
    forward = _InnovationPass(forward.constants, forward.keep, covariances)
    (_, progress), residuals = run(forward, first, steps)
    return residuals, progress.tally.evidence


def _plain_innovations(covariances: bool, system: System, series: Series) -> Residuals:
    """The same, less any infinite part, from the steps that can be differentiated."""
    constants, rows = split_by_time(system, series)

    def step(predicted: Belief, row: Quantities) -> tuple[Belief, Residuals]:
        now = constants | row
        H, R, y, present = (now[name] for name in ("H", "R", "y", "present"))
        seen = belief.observe(predicted, Affine(H, R, None), system.slack)
        updated, _, readings = belief.update(predicted, H, R, y, present, system.slack)
        return belief.predict(updated, transition(now), system.slack), Residuals(
            jnp.where(present, y - seen.mean, jnp.nan),
            seen.finite if covariances else None,
            scaled(readings.innovation, readings.precision[:, 0, 0]),
        )

    return lax.scan(step, belief.start(system.prior, system.slack), rows)[1]


def innovation_pass(
    covariances: bool, passes: Passes, run: Driver
) -> Callable[[System, Series], tuple[Residuals, Evidence]]:
    """`tuned_innovations`, made differentiable to any order."""
    differentiable = with_derivatives_of(
        lambda *arrays: (_plain_innovations(covariances, *arrays), passes.evidence(*arrays)),
        sparing_diagonal_noise(functools.partial(tuned_innovations, covariances, run=run)),
    )
    return widened_if_diffuse(differentiable)
