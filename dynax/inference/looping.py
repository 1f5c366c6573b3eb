"""Running any method's steps over a series, fused where the model's functions allow it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from dynax.core.data import Data
from dynax.core.precision import cast
from dynax.core.time_variation import is_per_step
from dynax.inference.evidence import Evidence, Tally
from dynax.models.base import StateSpaceModel
from dynax.numerics.algebra import indices
from dynax.numerics.derivatives import is_perturbed, with_derivatives_of
from dynax.numerics.programs import Program
from dynax.numerics.scan import Step, fused_scan, plain_scan, scan_gradient, scan_values
from dynax.numerics.windows import row_shapes, window


class Setting(NamedTuple):
    """What holds at one step: the model with that step's `per_step` entries, and the input."""

    model: StateSpaceModel
    u: PyTree | None


Advance = Callable[[Any, Array, Setting, Setting], tuple[Any, Float[Array, ""], Any]]
"""From a prediction, `y`, and this step's setting and the next: the next prediction, the
log-density of `y`, and whatever is to be kept."""


def over_time(model: StateSpaceModel, data: Data) -> tuple[Callable[[PyTree], Setting], PyTree]:
    """All that varies with time, and the function that makes a `Setting` from a row of it."""
    varying, constant = eqx.partition(cast(model, data.y.dtype), is_per_step, is_leaf=is_per_step)
    entries = jax.tree.map(lambda node: node.values, varying, is_leaf=is_per_step)
    rows = entries, cast(data.inputs, data.y.dtype)
    return lambda row: Setting(eqx.combine(constant, row[0]), row[1]), rows


def first_setting(model: StateSpaceModel, data: Data) -> Setting:
    """What holds at the data's first row."""
    setting, varying = over_time(model, data)
    return setting(jax.tree.map(lambda rows: rows[0], varying))


def with_next(rows: PyTree, start: Int[Array, ""] | int, count: int) -> tuple[PyTree, PyTree]:
    """`count` rows, and the row after each; past the end the last one stands in."""
    later = jax.tree.map(lambda x: jnp.concatenate([x[1:], x[-1:]]), rows)
    return window((rows, later), start, count)


def as_scan(advance: Advance, model: StateSpaceModel, data: Data, first: Any) -> tuple[Any, ...]:
    """The arguments of a scan that carries a prediction and a `Tally`."""
    setting, varying = over_time(model, data)

    def step(carry: tuple[Any, Tally], row: Any) -> tuple[tuple[Any, Tally], Any]:
        (predicted, tally), (real, y, pair) = carry, row
        predicted, log_density, kept = advance(predicted, y, *map(setting, pair))
        after = predicted, tally.add(log_density)
        if real is not None:
            after = jax.tree.map(lambda new, old: lax.select(real, new, old), after, carry)
            log_density = jnp.where(real, log_density, 0)
        return after, (log_density, kept)

    real = None if data.length is None else indices(len(data.y)) < data.length
    rows = real, data.y, with_next(varying, 0, len(data.y))
    return step, (first, Tally.start(data.y.dtype)), rows


def run_steps(
    advance: Advance, model: StateSpaceModel, data: Data, first: Any
) -> tuple[Any, Any, Evidence]:
    """The prediction past the data, what each step kept, and the evidence."""
    (state, tally), (_, kept) = fused_scan(*as_scan(advance, model, data, first))
    return state, kept, tally.evidence


@jax.custom_jvp
def _evidence(step: Program, carry: PyTree, rows: PyTree) -> Evidence:
    """The evidence in the last carry of a scan whose outputs are the log-densities."""
    return scan_values(lambda *given: (step(*given)[0], None), carry, rows)[0][1].evidence


def _score(wanted: PyTree, *given: PyTree) -> tuple[Evidence, PyTree]:
    (_, tally), gradients = scan_gradient(*given, wanted)  # pyright: ignore[reportCallIssue]
    failed = ~lax.is_finite(tally.evidence.log_likelihood)
    return tally.evidence, jax.tree.map(lambda x: jnp.where(failed, jnp.nan, x), gradients)


def _plain_score(wanted: PyTree, *given: PyTree) -> tuple[Evidence, PyTree]:
    def total(moving: PyTree) -> tuple[Array, Evidence]:
        found = plain_scan(*eqx.combine(moving, given))[0][1].evidence
        return found.log_likelihood, found

    gradients, found = jax.grad(total, has_aux=True)(eqx.filter(given, wanted))
    return found, gradients


@functools.partial(_evidence.defjvp, symbolic_zeros=True)
def _evidence_jvp(primals: Sequence[PyTree], tangents: Sequence[PyTree]) -> tuple[Any, Any]:
    wanted = jax.tree.map(is_perturbed, tuple(tangents))
    rules = (functools.partial(rule, wanted) for rule in (_plain_score, _score))
    found, gradients = with_derivatives_of(*rules)(*primals)
    slopes = [slope for slope in jax.tree.leaves(tangents) if is_perturbed(slope)]
    return found, found.tangent(jax.tree.leaves(gradients), slopes)


def sum_scan(step: Step, carry: PyTree, rows: PyTree) -> Evidence:
    """The evidence of a scan shaped like `as_scan`'s, without what its steps would keep."""

    def term(carry: PyTree, row: PyTree) -> tuple[PyTree, Array]:
        carry, (log_density, _) = step(carry, row)
        return carry, log_density

    return _evidence(Program.of(term, carry, row_shapes(rows)), carry, rows)


def sum_steps(advance: Advance, model: StateSpaceModel, data: Data, first: Any) -> Evidence:
    """The evidence alone, whose gradient is one tuned pass back through the steps."""
    return sum_scan(*as_scan(advance, model, data, first))
