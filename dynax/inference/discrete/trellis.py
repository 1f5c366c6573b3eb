"""A chain and a series, reduced to what the forward-backward algorithm reads."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from dynax.core.data import Data
from dynax.core.moves import Moves
from dynax.core.precision import cast
from dynax.core.time_variation import PerStep, is_per_step
from dynax.inference.discrete.odds import Odds, log_emissions
from dynax.inference.looping import over_time
from dynax.models.discrete.base import DiscreteModel
from dynax.numerics.algebra import indices
from dynax.numerics.chunking import in_chunks, map_in_chunks
from dynax.numerics.fusion import qualifies
from dynax.numerics.programs import Program, streamlined
from dynax.numerics.semirings import SUM_PRODUCT, Semiring
from dynax.numerics.windows import row_shapes, window


class Trellis(NamedTuple):
    """The weight of a path is `first`, times its `moves`, times its emissions.

    The emissions are computed when they are needed, so that a likelihood need not hold them all.
    """

    first: Float[Array, " S"]
    moves: Moves
    """A `PerStep` leaf has T entries, of which entry t leads into step t."""
    emit: Program | None
    """The log-emissions (S,) of one of the `rows`. If None, the rows are the log-emissions."""
    rows: PyTree
    length: Int[Array, ""] | None
    """The number of steps before any padding."""

    @classmethod
    def of_arrays(
        cls,
        first: Float[Array, " S"],
        moves: Moves,
        log_emissions: Float[Array, "T S"],
        length: Int[Array, ""] | None = None,
    ) -> Trellis:
        """The trellis with these weights."""
        return cls(first, moves, None, log_emissions, length)

    @classmethod
    def of(cls, model: DiscreteModel, data: Data, start: Odds | None = None) -> Trellis:
        """That of an unwrapped model, from its first step or from the prediction `start`."""
        (setting, varying), dtype, count = over_time(model, data), data.y.dtype, len(data.y)
        varying = window(varying, 0, count)
        at_first: Any = setting(jax.tree.map(lambda x: x[0], varying))
        start = Odds.first(at_first.model, at_first.u, dtype) if start is None else start
        # Stored odds may be too long for a probability, so they join the first emission.
        first = jnp.where(start.step == 0, cast(at_first.model.first_probs(at_first.u), dtype), 1)
        head = jnp.where(start.step == 0, 0, start.log_probs)

        def emit(row: Any) -> Float[Array, " S"]:
            is_first, y, past, own = row
            model, u = setting(own)
            return log_emissions(model, y, u, past) + jnp.where(is_first, head, 0)  # pyright: ignore

        def moves(own: Any) -> Moves:
            now: Any = setting(own)
            return cast(now.model.moves(now.u), dtype)

        pasts = None if start.past is None else pasts_of(model, data, start.past)[:-1]
        rows = indices(count) == 0, data.y, pasts, varying
        emitter = Program.of(emit, row_shapes(rows))
        return cls(first, _per_step_if_varying(moves, varying), emitter, rows, data.length)

    @property
    def steps(self) -> int:
        """T, with any padding."""
        return len(jax.tree.leaves(self.rows)[0])

    @property
    def end(self) -> Int[Array, ""]:
        """The number of steps without padding."""
        return jnp.asarray(self.steps if self.length is None else self.length, jnp.int32)

    @property
    def real(self) -> Bool[Array, " T"]:
        """Which steps are not padding."""
        return indices(self.steps) < self.end

    @property
    def continued(self) -> Bool[Array, " T"]:
        """Which steps have a real one after them."""
        return indices(self.steps) + 1 < self.end

    @property
    def is_dense(self) -> bool:
        """Whether the moves hold an S by S matrix."""
        return any(x.shape[-2:] == 2 * self.first.shape for x in jax.tree.leaves(self.moves))

    @property
    def _work(self) -> int:
        """Roughly how many numbers one step's emissions are worked out from."""
        return len(self.first) * max(x.size for x in jax.tree.leaves(row_shapes(self.rows)))

    def log_emissions(self) -> Float[Array, "T S"]:
        """Those of every step."""
        if self.emit is None:
            return self.rows
        return map_in_chunks(self.emit.hoisted(), self.rows, self._work)

    def emitted(self, row: PyTree) -> Float[Array, " S"]:
        """The log-emissions of one of the `rows`."""
        return row if self.emit is None else self.emit(row)

    def ready_to_loop(self) -> Trellis:
        """The same without derivatives, and `evaluated` unless its emissions fit in a kernel."""
        if self.emit is None:
            return self
        lean = streamlined(lambda row: self.emit(row), row_shapes(self.rows))  # pyright: ignore
        if qualifies(lean.jaxpr):
            return self._replace(emit=lean)
        emit, blank = self.emit.hoisted(), lax.broadcast(self.first, (self.steps,))

        def visit(_: None, fresh: Array, rows: PyTree, table: Array) -> tuple[None, Array]:
            return None, jax.vmap(lambda row: emit(row))(rows)

        return self._replace(
            emit=None, rows=in_chunks(visit, None, self.rows, blank, self._work)[1]
        )

    def evaluated(self) -> Trellis:
        """The same trellis, with its emissions computed."""
        return self._replace(emit=None, rows=self.log_emissions())

    def onward(self, ring: Semiring = SUM_PRODUCT) -> tuple[Moves, Moves]:
        """The constant leaves of the moves, and a row of the others for the move out of each step.

        `eqx.combine` of the first and one row of the second is a step's `Moves`, in `ring`.
        """
        lifted = jax.tree.map(ring.lift, self.moves)
        varying, constant = eqx.partition(lifted, is_per_step, is_leaf=is_per_step)
        return constant, jax.tree.map(
            lambda node: jnp.concatenate([node.values[1:], node.values[-1:]]),
            varying,
            is_leaf=is_per_step,
        )

    def with_moves_per_step(self) -> Trellis:
        """The same trellis, in which each step has its own copy of the moves."""

        def repeated(node: Any) -> PerStep:
            return node if is_per_step(node) else PerStep(lax.broadcast(node, (self.steps,)))

        return self._replace(moves=jax.tree.map(repeated, self.moves, is_leaf=is_per_step))


def _per_step_if_varying(function: Callable[[PyTree], PyTree], rows: PyTree) -> PyTree:
    """`function` of each row, with one copy of the leaves that do not depend on the row."""
    once = function(jax.tree.map(lambda x: x[0], rows))
    if not jax.tree.leaves(rows):
        return once
    varies = Program.of(function, row_shapes(rows)).varying_outputs()
    each = jax.vmap(function)(rows)
    return jax.tree.map(lambda own, a, b: PerStep(a) if own else b, varies, each, once)


def pasts_of(model: DiscreteModel, data: Data, before: Array) -> Float[Array, "T+1 lags width"]:
    """The `Past` of each step and of the one after the last, given that of the first."""
    (setting, varying), count, lags = over_time(model, data), len(data.y), len(before)

    def remembered(y: Array, own: Any) -> Array:
        now: Any = setting(own)
        return now.model.remembered(y, now.u)

    rows = jax.vmap(remembered)(data.y, window(varying, 0, count))
    history = jnp.concatenate([before[::-1], rows])
    return jnp.stack([history[lags - lag - 1 :][: count + 1] for lag in range(lags)], axis=1)
