"""Where one block ends and the next starts: do they agree, and how do their sources relate?

Two roots of one covariance differ by a rotation of the sources, even two triangular
roots if the covariance is singular. Triangles whose variables come in order of
independence are unique to rounding, so both roots are rotated into that form.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from dynax.inference.gaussian.filtering import StepPlan
from dynax.inference.gaussian.flat import flat_product
from dynax.inference.gaussian.spread import Spread, beside_identity
from dynax.numerics.algebra import (
    dot,
    epsilon,
    first_largest,
    indices,
    outer,
    put,
    sweep,
    take,
    total,
)
from dynax.numerics.blocks import each_block
from dynax.numerics.roots import reflect, rounding

_VISIBLE = 0.01
"""The standard deviations by which even a mean's own rounding may not move an innovation."""


class Seam(NamedTuple):
    """`sources at a block's end = sources at the next one's start @ turn`."""

    turn: Float[Array, "n n"]
    flat_turn: Float[Array, "q q"] | None
    holds: Bool[Array, ""]


def deviations(rows: Float[Array, "k *n"]) -> Float[Array, " *n"]:
    """The standard deviations of the variables with this root."""
    return lax.sqrt(total(rows * rows))


def is_negligible(
    error: Array, scale: Array | float, rounding_error: Array | float = 0
) -> Bool[Array, ""]:
    """Whether `error`, beyond any `rounding_error`, leaves half the digits of `scale`."""
    allowed = epsilon(error) ** 0.5 * scale + rounding_error
    return jnp.all(lax.abs(error) <= jnp.broadcast_to(allowed, error.shape))


def _ranked(end: Float[Array, "k n"], start: Float[Array, "k n"]) -> list[Float[Array, "k n+k"]]:
    """Both roots as triangles in one order of the variables, each beside its rotation."""
    k, n = end.shape
    variances = total(end * end)

    def split_off(table: Array, variable: Array) -> tuple[Array, Array]:
        unused = first_largest(deviations(table[:, n:].T))
        done = reflect(table, take(table, variable, axis=1), unused, rounding(table))
        return put(done.others, done.vacant, jnp.zeros_like(done.source)), done.source

    def eliminate(tables: list[Array], _: Array) -> tuple[list[Array], list[Array]]:
        share = total(tables[0][:, :n] ** 2) / jnp.where(variances > 0, variances, 1)
        rest, sources = zip(*(split_off(t, first_largest(share)) for t in tables), strict=True)
        return list(rest), list(sources)

    return sweep(eliminate, [beside_identity(end), beside_identity(start)], indices(k))[1]


def seam_between(
    end: Spread, start: Spread, least: Float[Array, " n"], sensors: Float[Array, "n n"]
) -> Seam:
    """Compare the two, minding that an error may be small only beside today's variances.

    `least` is each state's least standard deviation from here on, and `sensors` are
    what the next block will look at.
    """
    n, sd = len(least), deviations(end.root)
    ours, theirs = _ranked(end.root, start.root)
    root, error = ours[:, :n], ours[:, :n] - theirs[:, :n]
    sizes = deviations((root / jnp.where(sd > 0, sd, 1)[None]).T)
    holds = is_negligible(error, outer(sizes, sd) + least[None])
    holds &= is_negligible(dot(error, sensors.T), 1 + deviations(dot(root, sensors.T)))
    turn = dot(theirs[:, n:].T, ours[:, n:])
    if end.flat is None or start.flat is None:
        return Seam(turn, None, holds)
    ours, theirs = _ranked(end.flat, start.flat)
    holds &= is_negligible(ours[:, :n] - theirs[:, :n], deviations(end.flat))
    return Seam(turn, flat_product(theirs[:, n:].T, ours[:, n:]), holds)


def means_meet(
    gap: Float[Array, " n"],
    rounding_error: Float[Array, " n"],
    root: Float[Array, "n n"],
    sensors: Float[Array, "n n"],
) -> Bool[Array, ""]:
    """Whether the `gap` between two means is rounding, too fine for the next `sensors` to see."""
    unseen = lax.abs(dot(sensors, gap)) <= _VISIBLE * (1 + deviations(dot(root, sensors.T)))
    return is_negligible(gap, deviations(root), rounding_error) & jnp.all(unseen)


def _relinked(step: StepPlan, seam: Seam) -> StepPlan:
    assert step.filtered and step.update_link and step.predict_link
    kept = dot(seam.turn, step.predict_link.kept)
    step = step._replace(predict_link=step.predict_link._replace(kept=kept))
    assert step.filtered and step.update_link
    if seam.flat_turn is None or step.filtered.flat is None:
        return step
    # Flat sources pass through a prediction unchanged, so they turn before it.
    turn, q = step.update_link.turn, len(seam.flat_turn)
    turn = jnp.concatenate([turn[:-q], flat_product(seam.flat_turn, turn[-q:])])
    return step._replace(
        filtered=step.filtered._replace(flat=flat_product(seam.flat_turn, step.filtered.flat)),
        update_link=step.update_link._replace(turn=turn),
    )


def stitched(plans: StepPlan, seams: Seam) -> StepPlan:
    """The plans, with each block's last step linked to the next block's sources."""
    last = each_block(_relinked, jax.tree.map(lambda x: x[-1], plans), seams)
    return jax.tree.map(lambda x, new: x.at[-1].set(new), plans, last)
