"""Searching with any optax optimizer.

The optimizer's update is compiled apart from the loss, so a new optimizer or learning
rate does not compile the filter again. It sees the raw numbers as a dict, by name.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from dynax.learning.chunks import Rows, put, take
from dynax.learning.layout import join, split
from dynax.learning.line_search import Numbers
from dynax.learning.objective import Objective, Points, Problem
from dynax.learning.record import Record, Status
from dynax.learning.survey import Survey, take_survey
from dynax.numerics.packing import Packed, Packing

_FIRST_PATIENCE = 3
"""Steps without a change in the loss before a survey. It doubles after each that fails."""


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _as_arrays(state: PyTree) -> list[Array]:
    """The state as arrays that NumPy can hold, which random keys are not."""
    leaves = map(jnp.asarray, jax.tree.leaves(state))
    return [jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in leaves]


def _as_state(arrays: list[Array], like: PyTree) -> PyTree:
    def restore(array: Array, leaf: Any) -> Array:
        leaf = jnp.asarray(leaf)
        if _is_key(leaf):
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
        return array

    return jax.tree.map(restore, jax.tree.structure(like).unflatten(arrays), like)


def _initial_state(optimizer: Any, problem: Problem, x: Float[Array, " p"]) -> Packed:
    # The state goes to the host and back at every step, at a cost for each of its arrays.
    arrays = _as_arrays(optimizer.init(split(problem.model, x)))
    return Packing.of(arrays, x.dtype).pack(arrays)


def _update(
    optimizer: Any, problem: Problem, own_data: PyTree, here: Any, packed: Packed
) -> tuple[Float[Array, " p"], Packed]:
    import optax  # Slow to import, and only fitting needs it.

    @jax.jit  # A line search calls this in several places, and it is traced once.
    def value_fn(params: dict[str, Array]) -> Array:
        return problem.loss(own_data, join(problem.model, params))[0]

    params, gradient = split(problem.model, here.x), split(problem.model, here.gradient)
    like = optimizer.init(params)
    packing = Packing.of(_as_arrays(like), here.x.dtype)
    state = _as_state(before := packing.unpack(packed), like)
    updates, state = optax.with_extra_args_support(optimizer).update(
        gradient, state, params, value=here.loss, grad=gradient, value_fn=value_fn
    )
    arrays = [new.astype(old.dtype) for new, old in zip(_as_arrays(state), before, strict=True)]
    return join(problem.model, updates), packing.pack(arrays)  # pyright: ignore[reportArgumentType]


class Stepper:
    """An optimizer, with a state for each row."""

    def __init__(self, optimizer: Any, objective: Objective, x: Float[np.ndarray, "k p"]) -> None:
        self.optimizer, self.objective = optimizer, objective
        self.state = self.initial_state(x)

    def initial_state(self, x: Float[np.ndarray, "k p"]) -> Packed:
        """The states in which searches from `x` begin."""
        shared, x = (self.optimizer, self.objective.problem), x.astype(self.objective.dtype)
        return self.objective.chunks.map(_initial_state, shared, len(x), lambda i: (x[i],))

    def step(self, objective: Objective, rows: Rows, here: Points) -> Float[np.ndarray, "k p"]:
        """Where the optimizer goes from `here`, which are points of `objective`."""
        given = Points(*(array.astype(objective.dtype) for array in here))
        updates, state = objective.chunks.map(
            _update,
            (self.optimizer, objective.problem),
            len(rows),
            lambda i: (objective.data_of(rows[i]), take(given, i), take(self.state, rows[i])),
        )
        put(self.state, rows, state)
        return here.x + updates


def judge(
    objective: Objective, record: Record, rows: Rows, here: Points, tolerance: float
) -> Survey:
    """Stop the rows for which `here` is a maximum, not a plateau or a place of small steps."""
    survey = take_survey(objective, rows, here)
    negligible = tolerance + objective.noise(rows, here.loss)
    lowest = np.minimum(survey.best.loss, record.points.loss[rows])
    at_best = np.maximum(here.loss - lowest, survey.promise) <= negligible
    record.stop(rows[at_best], Status.CONVERGED)
    return survey


def note_decreases(objective: Objective, record: Record, first: Numbers, last: Numbers) -> None:
    """Mark the searches that ran out of steps with a higher loss than they began with."""
    everyone = np.arange(len(first))
    worse = last > first + objective.noise(everyone, first)
    record.stop(everyone[worse & (record.status == Status.LIMIT_REACHED)], Status.DECREASED)


def search_by_optimizer(
    objective: Objective, record: Record, tolerance: float, optimizer: Any
) -> None:
    """Carry every search in `record` to its end. The record keeps the best point of each."""
    everyone = np.arange(len(record.running))
    current, first_loss = record.at(everyone), record.points.loss.copy()
    stepper = Stepper(optimizer, objective, current.x)
    calm, patience = np.zeros(len(everyone), int), np.full(len(everyone), _FIRST_PATIENCE)

    def review(rows: Rows) -> None:
        survey = judge(objective, record, rows, take(current, rows), tolerance)
        if (leave := survey.on_plateau & record.running[rows]).any():
            put(current, rows[leave], take(survey.best, leave))
            put(stepper.state, rows[leave], stepper.initial_state(survey.best.x[leave]))
        calm[rows], patience[rows] = 0, np.where(leave, _FIRST_PATIENCE, 2 * patience[rows])

    while len(rows := np.flatnonzero(record.running)):
        here = take(current, rows)
        there = objective.evaluate(rows, stepper.step(objective, rows, here))
        finite = np.isfinite(there.loss)
        record.stop(rows[~finite], Status.NON_FINITE)
        put(current, rows, there)
        record.keep_best(rows, there)
        record.count(rows[finite], there.loss[finite])
        still = np.abs(there.loss - here.loss) <= tolerance + objective.noise(rows, here.loss)
        calm[rows] = (calm[rows] + 1) * still
        if len(resting := np.flatnonzero(record.running & (calm >= patience))):
            review(resting)
    note_decreases(objective, record, first_loss, current.loss)
