"""The M-step that has no closed form: a step of Newton's method that never goes down.

One step is enough for EM to converge as fast as with the exact maximum (Lange 1995). It is
the same step in any units, since the curvature is scaled by its own diagonal.
"""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from dynax.core.parameters.backend import matmul, ratio
from dynax.core.parameters.base import Kind
from dynax.learning.layout import (
    Layout,
    group_numbers,
    log_prior,
    named_arrays,
    vector_of,
    with_raws,
    with_vector,
)

_LONGEST = 2.0
"""The most that a step changes a logarithm, a logit or an angle."""

_MOST_HALVINGS = 40

_MOST_COLUMNS = 128
"""The most numbers whose Hessian is found in full."""

_COLUMNS_AT_ONCE = 8
"""How many columns of the Hessian are found together, each with a copy of the work's memory."""

Vector = Float[Array, " p"]


def _newton(slope: Vector, bend: Float[Array, "p p"]) -> Vector:
    """The way up a quadratic, with each direction taken to bend down as much as it bends."""
    scale = ratio(jnp.ones_like(slope), jnp.sqrt(jnp.abs(jnp.diagonal(bend))))
    values, vectors = jnp.linalg.eigh(bend * jnp.outer(scale, scale))
    sizes = jnp.maximum(jnp.abs(values), jnp.finfo(slope.dtype).eps ** (2 / 3))
    return scale * matmul(vectors, matmul(scale * slope, vectors) / sizes)


def _direction(
    height: Callable[[Vector], Array], x: Vector, groups: Int[np.ndarray, " p"], unitless: Any
) -> tuple[Array, Vector, Vector]:
    """The height at `x`, its gradient, and Newton's step. Each group moves along one line."""
    (level, gradient), change = jax.linearize(jax.value_and_grad(height), x)
    count = int(groups.max()) + 1

    def by_group(values: Vector) -> Array:
        return jax.ops.segment_sum(values, groups, count)

    alone, lines = np.bincount(groups)[groups] == 1, jnp.ones_like(x)
    if not alone.all():
        # The logits of a row hardly interact, so one product gives the bend of each.
        bends = jnp.abs(change(jnp.where(unitless & ~alone, lines, 0))[1])
        ways = ratio(gradient, jnp.where(unitless, jnp.maximum(bends, abs(gradient) / _LONGEST), 1))
        longest = jax.ops.segment_max(jnp.abs(ways), groups, count)[groups]
        lines = jnp.where(alone, lines, ratio(ways, longest))

    def column(group: Array) -> Array:
        return by_group(lines * change(jnp.where(groups == group, lines, 0))[1])

    # A width that divides the count leaves no remainder to compile apart.
    width = min(count, _COLUMNS_AT_ONCE)
    numbers = jnp.arange(count + -count % width).reshape(-1, width)
    bend = lax.map(jax.vmap(column), numbers).reshape(-1, count)[:count]
    # Damping shortens the steps that would be too long, and unlike a cut leaves the others.
    slope, is_unitless = by_group(lines * gradient), np.bincount(groups, unitless) > 0
    floor = jnp.where(is_unitless, jnp.abs(slope) / _LONGEST, 0)
    # A number whose best value is infinite stops once it gains nothing, long before it overflows.
    is_level = jnp.abs(slope) <= jnp.finfo(x.dtype).eps * jnp.abs(level)
    goes = ~(is_unitless & is_level & (jnp.diagonal(bend) <= 0))
    bend -= jnp.diag(jnp.maximum(floor - jnp.abs(jnp.diagonal(bend)), 0))
    step = goes * _newton(goes * slope, bend * jnp.outer(goes, goes))
    return level, gradient, lines * step[groups]


def _climb(
    height: Callable[[Vector], Array],
    x: Vector,
    groups: Int[np.ndarray, " p"],
    unitless: Bool[np.ndarray, " p"],
) -> Vector:
    level, gradient, step = _direction(height, x, groups, unitless)
    step /= jnp.maximum(jnp.max(jnp.abs(step) * unitless) / _LONGEST, 1)
    promise, rounding = jnp.sum(gradient * step), 4 * jnp.finfo(x.dtype).eps * jnp.abs(level)

    def halve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        length = state[0] / 2
        return length, height(x + length * step) - level >= length * promise / 10 - rounding

    def goes_on(state: tuple[Array, Array]) -> Array:
        return ~state[1] & (state[0] > 2.0**-_MOST_HALVINGS)

    length, rose = lax.while_loop(goes_on, halve, (jnp.asarray(2, x.dtype), jnp.asarray(False)))
    # A step that is not finite ends the search, which must not be taken for one at rest.
    return jnp.where(rose | ~jnp.isfinite(step), x + length * step, x)


def ascend(height: Callable[[Any], Array], model: Any, names: Collection[str] | None = None) -> Any:
    """The wrapped `model` where `height(model)` plus the log-prior is no lower. For traced code.

    Only the wrapped arrays in `names` move, as `named_arrays` calls them; by default all.
    """
    layout = Layout.of(jax.tree.map(lambda leaf: np.zeros(np.shape(leaf)), model))
    moves = np.array([names is None or name in names for name in named_arrays(model)])
    places = np.flatnonzero(moves[layout.owners]).astype(np.int32)
    if not len(places):
        return model
    whole = jnp.asarray(vector_of(model))
    groups = group_numbers(layout.owners[places], np.ones(len(places), bool), _MOST_COLUMNS)

    def at(x: Vector) -> Any:
        # The other arrays are kept as they are, so that no derivative is taken through them.
        moved = named_arrays(with_vector(model, whole.at[places].set(x)))
        chosen = [name for name, flag in zip(moved, moves, strict=True) if flag]
        return with_raws(model, {name: moved[name].raw for name in chosen})

    @jax.jit
    def objective(x: Vector) -> Array:
        return jnp.asarray(height(at(x)) + log_prior(at(x)), x.dtype)

    return at(_climb(objective, whole[places], groups, layout.kinds[places] != Kind.LINEAR))
