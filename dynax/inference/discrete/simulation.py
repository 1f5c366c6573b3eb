"""Drawing regimes and observations from a model with finitely many states."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.precision import cast
from dynax.inference.discrete.visits import draw_visits
from dynax.inference.looping import over_time
from dynax.models.discrete.base import DiscreteModel, Past
from dynax.models.discrete.hsmm import HSMM
from dynax.numerics.algebra import first_largest, indices
from dynax.numerics.scan import scan_values
from dynax.numerics.semirings import MAX_SUM, safe_log


def _path(model: DiscreteModel, data: Data, key: PRNGKeyArray) -> tuple[Int[Array, " T"], Array]:
    """The expanded states, and whether each was drawn from valid probabilities."""
    (setting, varying), dtype = over_time(model, data), data.y.dtype
    at_first: Any = setting(jax.tree.map(lambda x: x[0], varying))
    first = safe_log(cast(at_first.model.first_probs(at_first.u), dtype))

    def step(before: Array, row: Any) -> tuple[Array, tuple[Array, Array]]:
        is_first, noise, own = row
        now: Any = setting(own)
        moves = jax.tree.map(safe_log, cast(now.model.moves(now.u), dtype))
        scores = lax.select(is_first, first, moves.out_of(MAX_SUM, before, first)) + noise
        state = first_largest(scores)
        return state, (state, ~jnp.isnan(scores).any())

    noise = jax.random.gumbel(key, (len(data.y), len(first)), dtype)
    return scan_values(step, jnp.int32(0), (indices(len(data.y)) == 0, noise, varying))[1]


def _first_past(now: Any, start: PyTree, dtype: Any) -> Past | None:
    """What is remembered of the rows of `start`, which come just before the first step."""
    model, shape = now.model, now.model.past_shape
    if start is None:
        return None if shape is None else jnp.zeros(shape, dtype)
    if shape is None:
        raise InputError("start= is for a continuous state or for lags. Set initial_probs instead.")
    if jnp.ndim(start) > 2 or len(rows := jnp.atleast_1d(start)) != shape[0]:
        raise InputError(
            f"start has shape {jnp.shape(start)}, but must be the {shape[0]} rows of y before the "
            "first, oldest first."
        )
    rows = rows.reshape(len(rows), -1).astype(dtype)
    return jax.vmap(lambda y: model.remembered(y, now.u))(rows[::-1])


def simulate(model: DiscreteModel, data: Data, start: PyTree, key: PRNGKeyArray) -> tuple[Any, Any]:
    """Regimes and observations, as many and of the same type as the rows of `data.y`."""
    (setting, varying), dtype = over_time(model, data), data.y.dtype
    path_key, key = jax.random.split(key)
    frozen = jax.tree.map(
        lambda x: lax.stop_gradient(x) if isinstance(x, jax.Array) else x, (model, data)
    )
    states, valid = (draw_visits if isinstance(model, HSMM) else _path)(
        frozen[0], frozen[1], path_key
    )

    def emit(past: Any, row: Any) -> tuple[Any, Array]:
        state, valid, key, own = row
        now: Any = setting(own)
        y = jnp.asarray(now.model.emitted(state, now.u, past).sample(key), dtype).ravel()
        y = jnp.where(valid, y, jnp.nan)
        if past is not None:
            past = jnp.concatenate([now.model.remembered(y, now.u)[None], past[:-1]])
        return past, y

    rows = states, valid, jax.random.split(key, len(states)), varying
    past = _first_past(setting(jax.tree.map(lambda x: x[0], varying)), start, dtype)
    if past is None:
        y = jax.vmap(lambda row: emit(None, row)[1])(rows)
    else:
        y = lax.scan(emit, past, rows)[1]
    return jax.vmap(lambda state: model.regime(state))(states), y
