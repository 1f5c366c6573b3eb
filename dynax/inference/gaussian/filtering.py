"""The forward pass over a whole series.

Step `t` sees `y[t]` and then predicts step `t + 1`, so the carry is always a
prediction, with a triangular root that is unique and can be seen to settle.
"""

import functools
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from dynax.core.results import Moments
from dynax.core.system import Affine, System
from dynax.core.time_variation import PerStep
from dynax.inference.evidence import Evidence, Tally
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.flat import without_faint_starts
from dynax.inference.gaussian.spread import (
    Gain,
    PredictLink,
    Spread,
    UpdateLink,
    initial_spread,
    predict_spread,
    update_mean,
    update_spread,
)
from dynax.numerics.algebra import SMALL, as_matrix, diagonal, indices, total
from dynax.numerics.batches import Driver
from dynax.numerics.dispatch import in_lanes_if_batched
from dynax.numerics.forward import run_forward
from dynax.numerics.members import on_each_row
from dynax.numerics.recursion import Carry, Recursion, Steps
from dynax.numerics.roots import checked_covariance, covariance_root, standard_deviations


class Series(NamedTuple):
    """Observations less their offsets, with zeros where they are missing."""

    y: Float[Array, "T m"]
    present: Bool[Array, "T m"]
    padding: Bool[Array, " T"] | None = None
    """The steps past the series' end, over which the state stands still."""

    @classmethod
    def of(
        cls,
        y: Float[Array, "*T m"],
        offset: Array | PerStep | None,
        length: Int[Array, ""] | None = None,
    ) -> Series:
        """Split raw observations, in which NaN is missing and inf is a fault."""
        present = ~jnp.isnan(y)
        y = jnp.where(jnp.isinf(y), jnp.nan, y)
        if offset is not None:
            y = y - (offset.values[: len(y)] if isinstance(offset, PerStep) else offset[None])
        return cls(
            jnp.where(present, y, 0), present, None if length is None else indices(len(y)) >= length
        )


class Progress(NamedTuple):
    """The data-dependent carry of the forward pass."""

    mean: Float[Array, " n"]
    tally: Tally


class StepPlan(NamedTuple):
    """The covariance half of one step; parts that no later pass needs are None."""

    gain: Gain
    cov: Float[Array, "n n"] | None = None
    predicted: Spread | None = None
    filtered: Spread | None = None
    update_link: UpdateLink | None = None
    predict_link: PredictLink | None = None


Quantities = dict[str, Any]
"""Arrays by name: the fields of a `System`, and those of a `Series`."""

Keep = Literal["nothing", "moments", "gains", "links"]

ONE_AHEAD = ("F", "Q", "b")
"""The quantities whose entry `t + 1` belongs to step `t`."""


def split_by_time(system: System, series: Series) -> tuple[Quantities, Quantities]:
    """The quantities that every step shares, and those with a row for each step."""
    length = len(series.y)
    constants, rows = {}, series._asdict()
    for name in ("H", "R", *ONE_AHEAD):
        quantity = getattr(system, name)
        if not isinstance(quantity, PerStep):
            constants[name] = quantity
        elif name not in ONE_AHEAD:
            rows[name] = quantity.values[:length]
        else:
            # With no entry past the series, the last prediction is idle: any value serves.
            values = quantity.values
            idle = values[-1:] if len(values) > 1 else jnp.zeros_like(values)
            rows[name] = jnp.concatenate([values[1:], idle])[:length]
    return constants, rows


def transition(now: Quantities) -> Affine:
    """The transition out of a step. It is the identity in padding, where it could overflow."""
    step = Affine(now["F"], now["Q"], now["b"])
    if now["padding"] is None:
        return step
    still = jax.tree.map(jnp.zeros_like, step)._replace(
        matrix=jnp.eye(len(now["F"]), dtype=now["F"].dtype)
    )
    return jax.tree.map(lambda a, b: lax.select(now["padding"], a, b), still, step)


class FilterPass(Recursion):
    """The Kalman filter. `keep` says what it leaves behind at each step."""

    constants: Quantities
    """Here `Q` is a root; a `Q` that varies has a `noise_root` beside it. `R` has been checked."""
    keep: Keep = eqx.field(static=True)

    def matrices(self, inputs: Quantities) -> tuple[Array, Array, Array, Array]:
        """A step's `H` and `R`, and the `F` and the root of `Q` that lead out of it."""
        now = self.constants | inputs
        F, root, _ = transition(now | {"Q": now.get("noise_root", now["Q"])})
        return now["H"], now["R"], F, as_matrix(root)

    def plan(self, slow: Spread, inputs: Quantities, earlier: None) -> tuple[Spread, StepPlan]:
        """Update the spread, and predict it at the next step."""
        (H, R, F, noise_root), link = self.matrices(inputs), self.keep == "links"
        filtered, gain, update_link = update_spread(slow, H, R, inputs["present"], link=link)
        predicted, predict_link = predict_spread(filtered, F, noise_root, link=link)
        if link:
            return predicted, StepPlan(gain, None, slow, filtered, update_link, predict_link)
        return predicted, StepPlan(gain, filtered.covariance() if self.keep == "moments" else None)

    def apply(
        self, plan: StepPlan, fast: Progress, inputs: Quantities, earlier: None
    ) -> tuple[Progress, Any]:
        """Update the mean, and predict it at the next step."""
        now = self.constants | inputs
        mean, innovations, term = update_mean(fast.mean, plan.gain, now["y"])
        progress = Progress(transition(now).mean(mean), fast.tally.add(term))
        if self.keep == "nothing":
            return progress, None
        return progress, (mean, plan.cov if self.keep == "moments" else innovations)

    def gauge(self, slow: Spread) -> tuple[Array, Array]:
        """Each loading against its state's standard deviation, and the diagonal against itself.

        The diagonal shows a small direction that still moves beside a huge, unobserved one.
        """

        def scale(rows: Array) -> Array:
            return lax.broadcast(lax.sqrt(total(rows * rows)), (len(rows),))

        parts, own = jax.tree.leaves(slow), diagonal(slow.root)[None]
        return jnp.concatenate([*parts, own]), jnp.concatenate([*map(scale, parts), own])


def _repeats(rows: Quantities) -> Bool[Array, " T"]:
    same = [
        jnp.all(values[1:] == values[:-1], axis=tuple(range(1, values.ndim)))
        for name, values in rows.items()
        if name not in ("y", "b") and values is not None
    ]
    return jnp.pad(functools.reduce(jnp.logical_and, same), (1, 0))


def _factored(system: System) -> tuple[Quantities, Spread, Bool[Array, ""]]:
    """The noise that all steps share, the first spread, and whether these are valid."""
    noise = {}
    if not isinstance(system.Q, PerStep):
        noise["Q"] = covariance_root(system.Q, system.slack)
    if not isinstance(system.R, PerStep):
        noise["R"] = checked_covariance(system.R, system.slack)
    spread = initial_spread(system.prior, system.slack)
    # A bad value spoils every result, even where the data would never meet it.
    fixed = [x for x in (system.F, system.b, system.H) if not isinstance(x, PerStep)]
    arrays = [x.ravel() for x in jax.tree.leaves((fixed, noise, system.m0, spread.root))]
    return noise, spread, jnp.all(lax.is_finite(jnp.concatenate(arrays)))


_factored_small = in_lanes_if_batched(_factored)


def _factored_rows(rows: Quantities, slack: float) -> Quantities:
    """The noise of each step. It waits on no other step, so is factored outside the loop."""
    noise = {}
    if "Q" in rows:
        Q, root_of = rows["Q"], functools.partial(covariance_root, slack=slack)
        noise["noise_root"] = standard_deviations(Q) if Q.ndim == 2 else on_each_row(root_of, Q)
    if "R" in rows:
        noise["R"] = on_each_row(functools.partial(checked_covariance, slack=slack), rows["R"])
    return noise


def set_up_filter(system: System, series: Series, keep: Keep) -> tuple[FilterPass, Carry, Steps]:
    """The arguments with which a driver runs the forward pass."""
    constants, rows = split_by_time(system, series)
    if keep == "links" and system.diffuse and "H" in rows:
        rows["H"] = without_faint_starts(rows["H"], system.diffuse)
    noise, spread, valid = (_factored_small if len(system.m0) <= SMALL else _factored)(system)
    carry = Carry(
        spread, Progress(jnp.where(valid, system.m0, jnp.nan), Tally.start(system.m0.dtype))
    )
    steps = Steps(rows | _factored_rows(rows, system.slack), _repeats(rows))
    return FilterPass(constants | noise, keep), carry, steps


def predict_next(
    system: System, series: Series, run: Driver = run_forward
) -> tuple[Belief, Evidence]:
    """The state one step past the series, and the evidence."""
    (spread, progress), _ = run(*set_up_filter(system, series, "nothing"))
    return Belief.of(progress.mean, spread), progress.tally.evidence


def filter_moments(
    system: System, series: Series, run: Driver = run_forward
) -> tuple[Moments, Evidence]:
    """The filtered means and covariances, and the evidence."""
    (_, progress), (means, covs) = run(*set_up_filter(system, series, "moments"))
    return Moments(means, covs), progress.tally.evidence
