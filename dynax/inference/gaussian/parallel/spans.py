"""The spread at the start of every block, by an associative scan in square-root form.

A span of steps acts on the state `x` before it as one step does: its data tell of `x`
what n sensors of unit noise would, and the state after it is `x @ reach` plus noise
(Yaghoobi, Corenflos, Hassan and Sarkka 2022). So the ordinary update and prediction
serve both to add a step to a span and to join two spans.

A span opens with the noise that enters its first state, and stops short of the noise
that enters the next span's. That lets a sensor have no noise of its own.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from dynax.inference.gaussian.filtering import FilterPass, Quantities
from dynax.inference.gaussian.flat import flat_tolerance
from dynax.inference.gaussian.parallel.seams import deviations
from dynax.inference.gaussian.spread import Gain, Spread, predict_spread, update_spread
from dynax.numerics.algebra import dot_without_residue, drop_residue, indices, outer, sweep
from dynax.numerics.blocks import (
    across_blocks,
    block_count,
    each_block,
    for_all,
    handed_on,
    within_blocks,
)
from dynax.numerics.roots import merge, rounding


class Span(NamedTuple):
    """Some steps, given the state before them. The first span has the prior instead."""

    reach: Float[Array, "n n"]
    spread: Spread
    sensors: Float[Array, "n n"]
    """A triangular root of the information that the steps' data hold on that state."""


def _through_update(
    shifts: Float[Array, "k n"], gain: Gain
) -> tuple[Float[Array, "k n"], Float[Array, "m k"]]:
    """What an update leaves of shifts in the mean, and how much of them each sensor sees."""

    def observe(shifts: Array, sensor: tuple[Array, Array]) -> tuple[Array, Array]:
        # What a noiseless sensor fixes must stay fixed, and what none sees, unseen.
        seen = dot_without_residue(shifts, sensor[0], rounding(shifts))
        return drop_residue(shifts - outer(seen, sensor[1]), shifts, rounding(shifts)), seen

    return sweep(observe, shifts, (gain.sensors, gain.gains))


def _extended(
    span: Span, H: Array, R: Array, present: Bool[Array, " m"], F: Array, noise_root: Array
) -> Span:
    filtered, gain, _ = update_spread(span.spread, H, R, present)
    reach, seen = _through_update(span.reach, gain)
    return Span(
        dot_without_residue(reach, F.T, rounding(F)),
        predict_spread(filtered, F, noise_root)[0],
        merge(seen * lax.sqrt(gain.precisions)[:, None], span.sensors)[0],
    )


def _without_stray_loadings(spread: Spread) -> Spread:
    """Zero the flat loadings that are rounding beside their source's others, in deviations."""
    assert spread.flat is not None
    sd = deviations(spread.root)
    strongest = jnp.max(lax.abs(spread.flat) / jnp.where(sd > 0, sd, jnp.inf)[None], axis=1)
    return spread._replace(flat=drop_residue(spread.flat, outer(strongest, sd), rounding(sd)))


def _joined(first: Span, second: Span) -> Span:
    sensors, ones = second.sensors, jnp.ones_like(first.reach[0])
    rest = ones, ones > 0, second.reach.T, second.spread.root
    if first.spread.flat is None:
        return _extended(first, sensors, *rest)
    # The faintest loading on a flat source is decisive, so rounding must not pose as one.
    scale = jnp.where(jnp.any(first.spread.flat != 0), deviations(sensors), 0)
    span = _extended(first, drop_residue(sensors, scale[None], flat_tolerance(sensors)), *rest)
    return span._replace(spread=_without_stray_loadings(span.spread))


def block_spreads(
    forward: FilterPass, first: Spread, rows: Quantities
) -> tuple[Spread, Float[Array, "n n blocks"]]:
    """The predicted spread at each block's start, and each block's `Span.sensors`."""
    count, size = block_count(rows), len(rows["y"])

    def add_step(span: Span, given: tuple[Quantities, Array]) -> tuple[Span, None]:
        row, is_last = given
        H, R, F, noise_root = forward.matrices(row)
        inner_noise = jnp.where(is_last, 0, noise_root)
        return _extended(span, H, R, row["present"], F, inner_noise), None

    last_rows = {name: None if x is None else x[-1] for name, x in rows.items()}
    closing_noise = each_block(lambda row: forward.matrices(row)[3], last_rows)
    zeros, eye = jnp.zeros_like(first.root), jnp.eye(len(first.root), dtype=first.root.dtype)
    no_flat = None if first.flat is None else jnp.zeros_like(first.flat)
    empty = for_all(Span(eye, Spread(zeros, no_flat), zeros), count)
    empty = empty._replace(spread=empty.spread._replace(root=closing_noise))
    empty = handed_on(Span(zeros, first, zeros), empty)

    spans = within_blocks(add_step, empty, (rows, for_all(indices(size) == size - 1, count)))[0]
    ends = across_blocks(_joined, spans).spread
    roots = each_block(lambda rows, noise: merge(rows, noise)[0], ends.root, closing_noise)
    return handed_on(first, ends._replace(root=roots)), spans.sensors
