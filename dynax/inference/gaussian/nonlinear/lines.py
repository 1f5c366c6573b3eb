"""Two ways to put a straight line through a model's function near a Gaussian.

The tangent is the extended filter's. The regression on sigma points is the unscented
filter's (Lefebvre, Bruyninckx and De Schutter 2002): what the line misses joins the noise.
Where a Gaussian is too narrow for its points to show a slope, the regression takes its limit,
which is the tangent.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from dynax.core.angles import wrap
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.nonlinear.jacobians import expansion, jacobian_if_any
from dynax.inference.gaussian.nonlinear.rules import Rule
from dynax.models.conditionals import Conditional
from dynax.numerics.algebra import (
    SMALL,
    as_matrix,
    diagonal,
    dot,
    epsilon,
    gram,
    indices,
    put,
    sweep,
)
from dynax.numerics.derivatives import pin
from dynax.numerics.roots import rounding

_NUDGE = 0.125
"""A turn, in radians, that is far above rounding and well short of ambiguous."""


class Line(NamedTuple):
    """Near a centre `c`, the conditional is about `N(value + matrix (x - c), cov)`."""

    value: Float[Array, " m"]
    matrix: Float[Array, "m n"]
    noise: Float[Array, "m m"] | Float[Array, " m"]
    """The conditional's own covariance."""
    loads: Float[Array, "n m"] | None = None
    """For a regression, how the value loads on the Gaussian's sources."""
    misses: Float[Array, "k m"] | None = None
    """For a regression, a root of the covariance of its residuals."""

    @property
    def cov(self) -> Float[Array, "m m"] | Float[Array, " m"]:
        """The covariance about the line."""
        return self.noise if self.misses is None else as_matrix(self.noise) + gram(self.misses)


def tangent(conditional: Conditional, about: Belief) -> Line:
    """The first-order expansion at the mean."""
    matrix, (value, noise) = expansion(conditional, about)
    return Line(value, matrix, noise)


def _blind(about: Belief) -> Bool[Array, " n"]:
    """The states that, given those before them, vary by no more than their rounding."""
    size = jnp.abs(about.mean) + lax.sqrt(diagonal(about.finite))
    return diagonal(about.spread.root) <= rounding(size) * size


def _solve(
    root: Float[Array, "n n"], blind: Bool[Array, " n"], right: Float[Array, "n m"]
) -> Float[Array, "n m"]:
    """`x` with `root @ x == right` for a triangular root, but `x == right` in the blind rows."""
    root = jnp.where(blind[:, None], jnp.eye(len(root), dtype=root.dtype), root)
    if len(root) > SMALL:
        return solve_triangular(root, right)

    def substitute(x: Array, given: tuple[Array, ...]) -> tuple[Array, None]:
        index, row, target, scale = given
        return put(x, index, (target - dot(row, x)) * scale), None

    rows = indices(len(root)), root, right, 1 / diagonal(root)
    return sweep(substitute, jnp.zeros_like(right), rows, reverse=True)[0]


@jax.custom_jvp
def _smooth_root(
    root: Float[Array, "n n"], cov: Float[Array, "n n"], blind: Bool[Array, " n"]
) -> Float[Array, "n n"]:
    """The triangular `root` of `cov`, with a derivative in which the blind rows stand still."""
    return root


@_smooth_root.defjvp
def _smooth_root_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    root, blind = _smooth_root(*primals), primals[2]
    identity = jnp.eye(len(root), dtype=root.dtype)
    inverse = _solve(root, blind, jnp.where(blind[:, None], 0, identity))
    half = dot(inverse.T, tangents[1])
    lower = jnp.tril(jnp.ones_like(root)) - identity / 2
    return root, half - dot(lower * dot(half, inverse), root)


def _snapped(measured: Array, straight: Array | float, resolution: Array) -> Array:
    """`straight`, wherever `measured` differs from it by rounding alone."""
    return pin(jnp.where(jnp.abs(measured - straight) <= resolution, straight, measured), measured)


def _windings(conditional: Conditional, centre: Array, value: Array) -> Float[Array, "n m"]:
    """How many turns each angle of the value makes as each angle of the state makes one."""
    nudges = jnp.asarray(np.eye(len(centre))[list(conditional.state_angles)], centre.dtype)
    moved = jax.vmap(lambda nudge: conditional(centre + _NUDGE * nudge)[0] - value)(nudges)
    return lax.stop_gradient(dot(nudges.T, jnp.round(wrap(moved, conditional.angles) / _NUDGE)))


def through_points(
    rule: Rule,
    conditional: Conditional,
    centre: Float[Array, " n"],
    root: Float[Array, "n n"],
    slopes: Float[Array, "n m"] | None = None,
) -> Line:
    """The least-squares line through the sigma points, as a function of the root's sources.

    Differences that depart from those along `slopes` by rounding alone are taken as straight.
    """
    points, weights = (jnp.asarray(x, centre.dtype) for x in rule[:2])
    on_axes = np.array_equal(rule.points, rule.reach * np.eye(len(root)))
    outward = rule.reach * root if on_axes else dot(points, root)
    steps = jnp.concatenate([outward, -outward])
    value, noise = conditional(centre)
    values, noises = jax.vmap(conditional)(centre[None] + steps)

    changes = values - value[None]
    if conditional.angles and conditional.state_angles:
        # A point more than half a turn from the centre must not pass for a nearer one.
        turned = dot(steps, _windings(conditional, centre, value))
        changes += lax.stop_gradient(wrap(changes - turned, conditional.angles) + turned - changes)
    else:
        changes = wrap(changes, conditional.angles)

    ahead, behind = jnp.split(changes, 2)
    even, odd = (ahead + behind) / 2, (ahead - behind) / 2
    if slopes is not None:
        extent = jnp.abs(centre)[None] + jnp.abs(outward)
        resolution = 2 * epsilon(value) * (jnp.abs(value)[None] + dot(extent, jnp.abs(slopes)))
        even, odd = _snapped(even, 0, resolution), _snapped(odd, dot(outward, slopes), resolution)
    shift, scales = dot(weights, even), lax.sqrt(weights)[:, None]
    misses = scales * (even - rule.recentring * shift[None])
    loads = odd / rule.reach if on_axes else dot(points.T, weights[:, None] * odd)
    if not on_axes:
        misses = jnp.concatenate([misses, scales * (odd - dot(points, loads))])
    spreads = (noises - noise[None]).reshape(len(steps), -1)
    noise += dot(jnp.tile(weights / 2, 2), spreads).reshape(noise.shape)
    return Line(value + shift, loads.T, noise, loads, misses)


def regression(rule: Rule, conditional: Conditional, about: Belief, redrawn: bool) -> Line:
    """The least-squares line under a Gaussian whose root is triangular.

    A `redrawn` line will be applied to a wider Gaussian than this, so that even its slopes in
    blind directions need their derivatives.
    """
    blind, slopes = _blind(about), jacobian_if_any(conditional, about, held=not redrawn).T
    root = _smooth_root(about.spread.root, about.finite, blind)
    line = through_points(rule, conditional, about.mean, root, slopes)
    assert line.loads is not None
    return line._replace(
        matrix=_solve(root, blind, jnp.where(blind[:, None], slopes, line.loads)).T
    )
