"""A filter that takes its observations as they arrive."""

import collections
import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from dynax.api import tasks
from dynax.api.engine import Engine, Mark, as_arrays
from dynax.api.observations import (
    Window,
    as_observation,
    as_one_row,
    as_step_input,
    blank_observation,
    refuse_tracing,
)
from dynax.api.resuming import last_state, resume, stretch
from dynax.core.arrays import AnyArray, resized
from dynax.core.checks import check_count, check_finite, check_level
from dynax.core.data import Data, as_data
from dynax.core.errors import InputError
from dynax.core.frames.continuity import History
from dynax.core.precision import Precision, to_host
from dynax.core.results import Moments, Summaries
from dynax.core.time_variation import per_step_shapes
from dynax.inference.checked import check_entry
from dynax.inference.evidence import Evidence
from dynax.inference.failures import explain_failure
from dynax.inference.gaussian.flat import needs_float64
from dynax.inference.gaussian.kalman import Kalman, KalmanState
from dynax.inference.method import Method
from dynax.inference.particle.cloud import Particles
from dynax.models.base import StateSpaceModel
from dynax.models.discrete.base import DiscreteModel
from dynax.models.linear_gaussian import LinearGaussian
from dynax.models.parametric import named_inputs

_choose = eqx.filter_jit(tasks.choose)


def _covariance(state: Any) -> Any:
    return state.cov


def _regime_probs(model: StateSpaceModel, state: Any) -> Any:
    return model.regime_probs(state.probs) if isinstance(model, DiscreteModel) else state.probs


def _starts_in_float64(model: StateSpaceModel) -> bool:
    return isinstance(model, LinearGaussian) and needs_float64(model.start_partition().diffuse)


@functools.cache
def _quantile(level: float) -> Callable[[Particles], Any]:
    return lambda cloud: cloud.quantiles((level,))[0]


class Online(Summaries):
    """A running filter, with the `mean`, `cov`, `std` and `interval` of the latest state.

    It computes in the precision of `state`, or else of the first observation (in float64 from
    two or more diffuse states), and gives NumPy arrays. A call that raises changes nothing.

    Args:
        model: Its `per_step` quantities count from the first step of all.
        method: As in `filter`.
        state: The `state` of an earlier run, to go on from.
        lag: How many steps back `smoothed` reaches.
    """

    steps: int
    """How many steps have been taken, with those behind `state` if it counts them."""
    log_density: float
    """That of the latest observation, given all before it."""
    log_likelihood: float
    """That of all the observations that this object has been given."""

    def __init__(
        self,
        model: StateSpaceModel,
        *,
        method: Method | None = None,
        state: Any = None,
        lag: int = 0,
    ) -> None:
        refuse_tracing()
        with jax.enable_x64(True):
            chosen = _choose(*as_arrays((method, model)), None)  # pyright: ignore
        self._given = model
        self._method, self._model = jax.tree.map(
            lambda x: to_host(x) if eqx.is_array(x) else x, chosen
        )
        self._entries = min(
            (shape[0] for _, shape in per_step_shapes(self._model)), default=math.inf
        )
        self._lag = 0 if lag == 0 else check_count(lag, "lag")
        smooths = type(self._method).smooth_from is not Method.smooth_from
        if lag and not smooths and type(self._method) is not Kalman:
            raise self._method._lacks("fixed-lag smoothing")
        self._window = collections.deque(maxlen=self._lag + 1)
        self._history = History({})
        self._mark: Mark | None = None
        self._blank: np.ndarray | None = None
        self.steps, self.log_density, self.log_likelihood = 0, math.nan, 0.0
        if state is not None:
            if self._entries < math.inf and not hasattr(state, "step"):
                raise InputError("The model has per_step quantities, but state has no step.")
            self._precision = Precision(Precision.of(state).dtype, on_host=True)
            self._load(state, int(getattr(state, "step", -1)) + 1)

    def _load(self, state: Any, steps: int) -> None:
        with self._precision.scope():
            self._engine = Engine(
                self._method, self._model, state, steps - 1, self._precision.dtype
            )
        self._mark, self.steps = self._engine.first, steps

    def step(self, y: Any, u: Any = None) -> Float[np.ndarray, " n"]:
        """Take in the next observation (m,), whose input is `u`, and return the state's mean.

        NaN entries are missing, and so is the whole of a `y` that is None.
        """
        history = self._history.after_row(y, u)
        before, u = self._mark, None if u is None else as_step_input(u)
        if y is None:
            y = self._blank = (
                blank_observation(self._method, self._model, u)
                if self._blank is None
                else self._blank
            )
        y = as_observation(y, self._precision.dtype if before else None)
        if before is None:
            self._catch_up(as_one_row(y, u))
        else:
            if self.steps >= self._entries:
                check_entry(self._model, self.steps)
            with self._precision.scope():
                mark = self._engine.step(before, y, u)
            log_density = mark.log_density
            if not math.isfinite(log_density):
                self._explain(as_one_row(y, u), Evidence(log_density, 0), self.steps)  # pyright: ignore
            self._mark, self.log_density = mark, log_density
            self.steps += 1
            self.log_likelihood += log_density
        self._history = history
        if self._lag:
            self._window.append(
                (before, y.copy(), None if u is None else jax.tree.map(np.array, u))
            )
        return self._engine.mean(self._mark)  # pyright: ignore[reportArgumentType]

    def extend(self, y: Any, inputs: Any = None) -> Float[np.ndarray, " n"]:
        """`step` for each row of `y`, as fast as `filter`; returns the last state's mean."""
        refuse_tracing()
        given = y, named_inputs(self._given, inputs)
        y, inputs, _ = jax.tree.map(np.asarray, as_data(*given, model=self._given))
        y = y if self._mark is None else y.astype(self._precision.dtype, copy=False)
        trial = copy.copy(self)
        trial._window = self._window.copy()
        # The rows that `smoothed` will need are taken one at a time.
        bulk = max(len(y) - self._lag - 1, 0) if self._lag else len(y)
        if bulk:
            trial._catch_up(jax.tree.map(lambda rows: rows[:bulk], Data(y, inputs)))
        for t in range(bulk, len(y)):
            trial.step(y[t], jax.tree.map(lambda rows, t=t: rows[t], inputs))
        trial._history = self._history.after_rows(*given, inputs, self._given)
        vars(self).update(vars(trial))
        return self.mean

    def _catch_up(self, data: Data) -> None:
        end = self.steps + len(data.y)
        check_entry(self._model, end - 1)
        if self._mark is None and _starts_in_float64(self._model):
            data = data._replace(y=data.y.astype(np.float64))
        self._precision = Precision(data.y.dtype, on_host=True)
        (state, log_density), found = self._run(last_state, self.state, self.steps, data)
        self._load(state, end)
        self.log_density = float(log_density)
        self.log_likelihood += float(found.log_likelihood)

    def _run(self, task: Any, state: Any, first: int, data: Data, *options: Any) -> tuple[Any, Any]:
        """A task on the steps from `first` on, given the `state` before them."""
        method, model = resume(state, self._method), stretch(self._model, first, len(data.y))
        result, found = self._precision.run(task, method, model, data, None, *options)
        self._explain(data, found, first)
        return result, found

    def _explain(self, data: Data, found: Evidence, first: int) -> None:
        for leaf in jax.tree.leaves(data.inputs):
            check_finite(leaf, "u", first)
        explain_failure(self._given, data, found, first)

    def _latest(self) -> Mark:
        if self._mark is None:
            raise InputError("There is no state before the first step. Call step or extend.")
        return self._mark

    @property
    def state(self) -> Any:
        """The method's filtered state: a pytree to store and resume from. None before any step."""
        return None if self._mark is None else self._engine.state(self._mark)

    @property
    def mean(self) -> Float[np.ndarray, " n"]:  # pyright: ignore[reportIncompatibleVariableOverride]
        """The latest state's mean."""
        mark = self._latest()
        return self._engine.mean(mark)

    @property
    def cov(self) -> Float[np.ndarray, "n n"]:  # pyright: ignore[reportIncompatibleVariableOverride]
        """The latest state's covariance."""
        mark = self._latest()
        state = self._engine.state(mark)
        return state.cov if type(state) is KalmanState else self._precision.run(_covariance, state)

    @property
    def probs(self) -> Float[np.ndarray, " K"]:
        """The latest regime's probabilities, for a model that has regimes."""
        state = self._engine.state(self._latest())
        if not hasattr(type(state), "probs"):
            raise InputError(f"{type(self._method).__name__} tracks no regimes. Use .mean.")
        return self._precision.run(_regime_probs, self._model, state)

    def quantile(self, level: float) -> AnyArray:
        """Each entry's quantile, and so its `interval`: for particles, their own."""
        if not isinstance(state := self.state, Particles):
            return super().quantile(level)
        return self._precision.run(_quantile(check_level(level)), state)

    @property
    def window(self) -> Window:
        """The last `lag + 1` steps or fewer. With them, a resumed run smooths as this one does."""
        if not self._window:
            raise InputError("No steps are kept: that needs lag=, and a call of step or extend.")
        marks, ys, us = zip(*self._window, strict=True)
        state = None if marks[0] is None else self._engine.state(marks[0])
        return Window(state, np.array(ys), jax.tree.map(lambda *u: np.array(u), *us))

    def smoothed(self) -> Moments:
        """The states of the `window`, oldest first, given all the observations so far."""
        state, y, inputs = self.window
        count = len(y)
        # One shape serves while the window fills.
        y, inputs = jax.tree.map(lambda rows: resized(rows, self._lag + 1), (y, inputs))
        y[count:] = np.nan
        data = Data(y, inputs, np.int32(count))  # pyright: ignore[reportArgumentType]
        found = self._run(tasks.posterior, state, self.steps - count, data, "smooth")[0]
        return found.cut(slice(count))
