"""What every inference method is: three pure steps, and the passes made of them."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.precision import cast
from dynax.core.results import Forecast, Moments
from dynax.core.time_variation import at_step
from dynax.inference.evidence import Evidence, Tally
from dynax.inference.residuals import Residuals, standardise
from dynax.models.base import StateSpaceModel
from dynax.numerics.algebra import indices
from dynax.numerics.dispatch import fused
from dynax.numerics.windows import window


def _with_next(inputs: PyTree | None, start: Any, count: int) -> tuple[PyTree, PyTree]:
    """Each step's input, and the next step's; past the end the last one stands in."""
    later = jax.tree.map(lambda u: jnp.concatenate([u[1:], u[-1:]]), inputs)
    return window((inputs, later), start, count)


class Method(eqx.Module):
    """A way to track the state, one observation at a time.

        state = method.init(model)
        for t in range(len(y)):
            if t > 0:
                state = method.predict(model, state, u[t])
            state, log_density = method.update(model, state, y[t], u[t])

    A method that defines these three, with a state that has a `mean` and a `cov`, runs
    under `filter` and `log_likelihood`; with `observe`, under `forecast` and `diagnose` too.
    The verbs call the passes below with an unwrapped model, under `jit`, and the passes
    select each step's `per_step` entries. A method may override them with faster equivalents.
    """

    @abc.abstractmethod
    def init(self, model: StateSpaceModel) -> Any:
        """The state at the first step, before its observation."""

    @abc.abstractmethod
    def predict(self, model: StateSpaceModel, state: Any, u: PyTree | None = None) -> Any:
        """The state one step later, where the input is `u`."""

    @abc.abstractmethod
    def update(
        self, model: StateSpaceModel, state: Any, y: Any, u: PyTree | None = None
    ) -> tuple[Any, Float[Array, ""]]:
        """The state once `y` is seen, and the log-density of `y` given all before it."""

    def observe(self, model: StateSpaceModel, state: Any, u: PyTree | None = None) -> Moments:
        """The moments of the observation at the state's step."""
        raise self._lacks("observe, which forecasts and diagnostics need")

    def innovation(
        self, model: StateSpaceModel, state: Any, y: Float[Array, " m"], u: PyTree | None = None
    ) -> Moments:
        """`y` less its prediction, NaN where `y` is, and the covariance of that difference.

        Override this where the difference is not a subtraction, as between angles.
        """
        seen = self.observe(model, state, u)
        if y.shape != seen.mean.shape:
            raise InputError(f"y has {len(y)} entries per step, but the model {len(seen.mean)}.")
        return Moments(y - seen.mean, seen.cov)

    def _lacks(self, verb: str) -> InputError:
        return InputError(f"{type(self).__name__} does not offer {verb}. Use another method=.")

    def _first_state(self, model: StateSpaceModel, data: Data) -> Any:
        return self.init(model)

    def _scan(
        self, model: StateSpaceModel, data: Data, record: Callable[..., Any] | None = None
    ) -> tuple[Any, Any, Evidence]:
        """Each step leaves its filtered moments, or `record(model, prediction, y, u)`."""
        model = cast(model, data.y.dtype)

        def step(carry: tuple[Any, Tally], given: Any) -> tuple[tuple[Any, Tally], Any]:
            (predicted, tally), (t, y, (u, next_u)) = carry, given
            now = at_step(model, t)
            state, log_density = self.update(now, predicted, y, u)
            after = self.predict(at_step(model, t + 1), state, next_u), tally.add(log_density)
            after = jax.tree.map(lambda new, old: lax.select(t < data.end, new, old), after, carry)
            return after, record(now, predicted, y, u) if record else Moments(state.mean, state.cov)

        first = self._first_state(model, data), Tally.start(data.y.dtype)
        rows = indices(len(data.y)), data.y, _with_next(data.inputs, 0, len(data.y))
        (state, tally), recorded = lax.scan(step, first, rows)
        return state, recorded, tally.evidence

    def evidence(self, model: StateSpaceModel, data: Data) -> Evidence:
        """The log-likelihood."""
        return self._scan(model, data)[2]

    def filter(self, model: StateSpaceModel, data: Data) -> tuple[Moments, Evidence]:
        """Each state given the observations up to its step."""
        return self._scan(model, data)[1:]

    def innovations(
        self, model: StateSpaceModel, data: Data, covariances: bool
    ) -> tuple[Residuals, Evidence]:
        """Each step's `innovation`, with its covariance if `covariances`."""

        def record(model: StateSpaceModel, state: Any, y: Array, u: PyTree | None) -> Residuals:
            found = self.innovation(model, state, y, u)
            standardised = standardise(found.mean, found.cov)
            return Residuals(found.mean, found.cov if covariances else None, standardised)

        return self._scan(model, data, record)[1:]

    def predict_next(self, model: StateSpaceModel, data: Data) -> tuple[Any, Evidence]:
        """The state one step past the data, whose inputs reach that far."""
        state, _, evidence = self._scan(model, data)
        return state, evidence

    def forecast(self, model: StateSpaceModel, data: Data, steps: int) -> tuple[Forecast, Evidence]:
        """The `steps` observations after the data, whose inputs reach that far."""
        state, evidence = self.predict_next(model, data)
        rows = data.end + indices(steps), _with_next(data.inputs, data.end, steps)
        arrays, static = eqx.partition((self, model), eqx.is_array)

        def run(arrays: PyTree, state: Any, rows: PyTree) -> Forecast:
            method, model = eqx.combine(arrays, static)

            def step(state: Any, given: Any) -> tuple[Any, Forecast]:
                t, (u, next_u) = given
                seen = method.observe(at_step(model, t), state, u)
                ahead = Forecast(seen.mean, seen.cov, Moments(state.mean, state.cov))
                return method.predict(at_step(model, t + 1), state, next_u), ahead

            return lax.scan(step, state, rows)[1]

        return fused(run)(arrays, state, rows), evidence

    def smooth(self, model: StateSpaceModel, data: Data) -> tuple[Moments, Evidence]:
        """Each state given all the observations."""
        model = cast(model, data.y.dtype)
        return self.smooth_from(model, data, self._first_state(model, data))

    def smooth_from(
        self, model: StateSpaceModel, data: Data, state: Any
    ) -> tuple[Moments, Evidence]:
        """`smooth`, where `state` is the prediction for the data's first row.

        `per_step` entries count from that row, whichever step `state` has reached. Defining
        this gives a method `smooth`, also when it resumes, and fixed-lag smoothing.
        """
        resumed = type(self).smooth is not Method.smooth
        raise self._lacks("smoothing from a stored state" if resumed else "smooth")

    def sample_posterior(
        self, model: StateSpaceModel, data: Data, key: PRNGKeyArray, count: int
    ) -> tuple[Float[Array, "count T n"], Evidence]:
        """Draws of the whole state path given all the observations."""
        raise self._lacks("sample_posterior")
