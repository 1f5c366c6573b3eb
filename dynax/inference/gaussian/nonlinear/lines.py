"""Two ways to put a straight line through a model's function near a Gaussian.

The tangent is the extended filter's. The regression on sigma points is the unscented
filter's (Lefebvre, Bruyninckx and De Schutter 2002): what the line misses joins the noise.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from dynax.core.angles import wrap
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.nonlinear.rules import Rule
from dynax.models.conditionals import Conditional
from dynax.numerics.algebra import SMALL, as_matrix, diagonal, dot, gram, indices, put, sweep
from dynax.numerics.programs import operations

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


def tangent(conditional: Conditional, centre: Float[Array, " n"]) -> Line:
    """The first-order expansion at `centre`."""

    def mean(x: Array) -> tuple[Array, tuple[Array, Array]]:
        found = conditional(x)
        return found[0], found

    # A diffrax solve, among others, has a derivative in reverse mode only.
    names = {each.primitive.name for each in operations(jax.make_jaxpr(conditional)(centre))}
    jacobian = jax.jacrev if "custom_vjp_call" in names else jax.jacfwd
    matrix, (value, noise) = jacobian(mean, has_aux=True)(centre)
    return Line(value, matrix, noise)


def _solve(root: Float[Array, "n n"], right: Float[Array, "n m"]) -> Float[Array, "n m"]:
    """`x` with `root @ x == right`, for a triangular root; zero in the root's zero rows."""
    empty = diagonal(root) == 0
    pivots = jnp.where(empty, 1, diagonal(root))
    if len(root) > SMALL:
        return solve_triangular(
            root + jnp.diag(empty.astype(root.dtype)), jnp.where(empty[:, None], 0, right)
        )

    def substitute(x: Array, given: tuple[Array, ...]) -> tuple[Array, None]:
        index, row, target, scale = given
        return put(x, index, (target - dot(row, x)) * scale), None

    rows = indices(len(root)), root, right, jnp.where(empty, 0, 1 / pivots)
    return sweep(substitute, jnp.zeros_like(right), rows, reverse=True)[0]


@jax.custom_jvp
def _smooth_root(root: Float[Array, "n n"], cov: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The triangular `root` of `cov`, with a derivative along the covariances of its rank."""
    return root


@_smooth_root.defjvp
def _smooth_root_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    root = _smooth_root(*primals)
    identity = jnp.eye(len(root), dtype=root.dtype)
    inverse = _solve(root, identity)
    half = dot(inverse.T, tangents[1])
    lower = jnp.tril(jnp.ones_like(root)) - identity / 2
    return root, half - dot(lower * dot(half, inverse), root)


def _windings(conditional: Conditional, centre: Array, value: Array) -> Float[Array, "n m"]:
    """How many turns each angle of the value makes as each angle of the state makes one."""
    nudges = jnp.asarray(np.eye(len(centre))[list(conditional.state_angles)], centre.dtype)
    moved = jax.vmap(lambda nudge: conditional(centre + _NUDGE * nudge)[0] - value)(nudges)
    return lax.stop_gradient(dot(nudges.T, jnp.round(wrap(moved, conditional.angles) / _NUDGE)))


def regression(rule: Rule, conditional: Conditional, about: Belief) -> Line:
    """The least-squares line under a Gaussian whose root is triangular."""
    centre, root = about.mean, _smooth_root(about.spread.root, about.finite)
    points, weights = (jnp.asarray(x, centre.dtype) for x in rule[:2])
    reach = float(rule.points[0, 0])
    on_axes = np.array_equal(rule.points, reach * np.eye(len(root)))
    steps = reach * root if on_axes else dot(points, root)
    steps = jnp.concatenate([steps, -steps])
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
    shift, scales = dot(weights, even), lax.sqrt(weights)[:, None]
    misses = scales * (even - rule.recentring * shift[None])
    loads = odd / reach if on_axes else dot(points.T, weights[:, None] * odd)
    if not on_axes:
        misses = jnp.concatenate([misses, scales * (odd - dot(points, loads))])
    spreads = (noises - noise[None]).reshape(len(steps), -1)
    noise += dot(jnp.tile(weights / 2, 2), spreads).reshape(noise.shape)
    return Line(value + shift, _solve(root, loads).T, noise, loads, misses)
