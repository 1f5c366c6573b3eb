"""Plain scans over the steps in `belief`, from which the tuned passes take derivatives."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import block_diag, solve_triangular
from jaxtyping import Array, Bool, Float

from dynax.core.results import Moments
from dynax.core.system import System
from dynax.inference.gaussian import belief
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.covariance_form import (
    Adjoint,
    before_readings,
    in_blocks,
    pulled_back,
)
from dynax.inference.gaussian.filtering import (
    Quantities,
    Series,
    StepPlan,
    split_by_time,
    transition,
)
from dynax.inference.gaussian.smoothing import SmoothPass, smoothing_trip
from dynax.inference.gaussian.spread import Spread
from dynax.numerics.algebra import diagonal, dot, gram, sandwich
from dynax.numerics.derivatives import pin

_CANCELLATION = 100
"""Where smoothing shrinks a variance by more than this, `P - P N P` loses too many digits."""


def plain_pass(system: System, series: Series) -> tuple[Belief, Any]:
    """The prediction past the series, and each step's update and prediction."""
    constants, rows = split_by_time(system, series)

    def step(predicted: Belief, row: Quantities) -> tuple[Belief, Any]:
        now = constants | row
        updated = belief.update(
            predicted, now["H"], now["R"], now["y"], now["present"], system.slack
        )
        predicted = belief.predict(updated[0], transition(now), system.slack)
        return predicted, (*updated, predicted)

    return lax.scan(step, belief.start(system.prior, system.slack), rows)


def plain_filter(system: System, series: Series) -> Moments:
    """The filtered moments, less any infinite part."""
    filtered = plain_pass(system, series)[1][0]
    return Moments(filtered.mean, filtered.finite)


class _Probe(SmoothPass):
    """The square-root smoother, which also shows how each state hangs on the next sources."""

    def plan(self, slow: Spread, inputs: Any, earlier: StepPlan) -> tuple[Spread, Any]:
        assert earlier.predicted and earlier.filtered and earlier.predict_link
        before, (step, cov) = super().plan(slow, inputs, earlier)
        root, flat = earlier.filtered
        cancels = jnp.any(diagonal(gram(root)) > _CANCELLATION * diagonal(cov))
        cancels &= True if flat is None else jnp.all(flat == 0)
        loads, n = dot(earlier.predict_link.kept, root), len(cov)
        explained = loads - dot(gram(slow.root[:, :n]), loads)
        return before, (step, (cancels, earlier.predicted.root, loads, explained))

    def apply(self, plan: Any, fast: Array, inputs: Any, earlier: Any) -> tuple[Array, Any]:
        sources, (mean, shown) = super().apply(plan, fast, inputs, earlier)
        return sources, (*shown, fast[: len(mean)])


class _Known(NamedTuple):
    """Values at one step that the square-root smoother knows accurately, if `used`."""

    used: Bool[Array, ""]
    gain: Float[Array, "n n"]
    """The Rauch-Tung-Striebel gain `G`, or zero if not `used`."""
    r: Float[Array, " n"]
    pull: Float[Array, "n n"]
    """`N P G'`, with `P` the predicted covariance."""


def _known(system: System, series: Series) -> _Known:
    def solve(
        cancels: Array, root: Array, loads: Array, explained: Array, sources: Array
    ) -> _Known:
        gain, r, pull = (solve_triangular(root, x) for x in (loads, sources, explained))
        used = cancels & jnp.all(diagonal(root) > 0) & jnp.all(jnp.isfinite(gain))
        return _Known(used, jnp.where(used, gain.T, 0), r, pull)

    cancels, roots, *rest = smoothing_trip(*lax.stop_gradient((system, series)), _Probe()).outputs
    return jax.vmap(solve)(cancels.at[-1].set(False), jnp.roll(roots, -1, axis=0), *rest)


def _where_known(used: Array, value: Array, formula: Array) -> Array:
    """`formula`, with its leading block pinned to `value` if `used`."""
    return pin(
        jnp.where(used, lax.dynamic_update_slice(formula, value, (0,) * value.ndim), formula),
        formula,
    )


def plain_smooth(system: System, series: Series) -> Moments:
    """The smoothed moments, less any infinite part.

    With `D = P_filtered F' - G P_predicted`, these formulas hold for any constant `G`.
    `G = 0` is the Bryson-Frazier smoother, which inverts nothing but cancels under a large
    prior. There the Rauch-Tung-Striebel gain is used instead, for which `D = 0`.
    """
    constants, rows = split_by_time(system, series)
    last, (filtered, _, readings, predicted) = plain_pass(system, series)
    n, blocks = len(system.m0), 1 + bool(system.diffuse)

    def step(carry: tuple[Adjoint, Moments], given: Any) -> tuple[tuple[Adjoint, Moments], Moments]:
        ((r, N), later), (row, now, ahead, readings, known) = carry, given
        F, G = block_diag(*[transition(constants | row).matrix] * blocks), known.gain
        carried = dot(G, in_blocks(ahead.finite, ahead.infinite)[:n])
        D = dot(in_blocks(now.finite, now.infinite)[:n], F.T) - carried
        D = _where_known(known.used, jnp.zeros_like(G), D)
        cross = dot(D, _where_known(known.used, known.pull, dot(N, carried.T)))
        smoothed = Moments(
            now.mean
            + dot(D, _where_known(known.used, known.r, r))
            + dot(G, later.mean - ahead.mean),
            now.finite - sandwich(D, N) - cross - cross.T - sandwich(G, ahead.finite - later.cov),
        )
        return (before_readings(pulled_back(Adjoint(r, N), F), readings), smoothed), smoothed

    zeros = jnp.zeros((blocks * n, blocks * n), system.m0.dtype)
    first = Adjoint(zeros[0], zeros), Moments(last.mean, last.finite)
    given = rows, filtered, predicted, readings, _known(system, series)
    return lax.scan(step, first, given, reverse=True)[1]
