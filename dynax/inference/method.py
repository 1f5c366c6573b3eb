"""What every inference method is: three pure steps, and the passes made of them."""

import abc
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
from dynax.inference.evidence import Evidence, Tally
from dynax.models.base import StateSpaceModel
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
    under `filter` and `log_likelihood`; with `observe`, under `forecast` too. The verbs
    call the passes below with an unwrapped model, under `jit`. A method may override
    them with faster equivalents.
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
        raise self._lacks("forecast")

    def _lacks(self, verb: str) -> InputError:
        return InputError(f"{type(self).__name__} does not offer {verb}. Use another method=.")

    def _scan(self, model: StateSpaceModel, data: Data) -> tuple[Any, Moments, Evidence]:
        model = cast(model, data.y.dtype)

        def step(carry: tuple[Any, Tally], row: Any) -> tuple[tuple[Any, Tally], Moments]:
            (state, tally), (real, y, (u, next_u)) = carry, row
            state, log_density = self.update(model, state, y, u)
            after = self.predict(model, state, next_u), tally.add(log_density)
            after = jax.tree.map(lambda new, old: lax.select(real, new, old), after, carry)
            return after, Moments(state.mean, state.cov)

        first = self.init(model), Tally.start(data.y.dtype)
        rows = jnp.arange(len(data.y)) < data.end, data.y, _with_next(data.inputs, 0, len(data.y))
        (state, tally), moments = lax.scan(step, first, rows)
        return state, moments, tally.evidence

    def evidence(self, model: StateSpaceModel, data: Data) -> Evidence:
        """The log-likelihood."""
        return self._scan(model, data)[2]

    def filter(self, model: StateSpaceModel, data: Data) -> tuple[Moments, Evidence]:
        """Each state given the observations up to its step."""
        return self._scan(model, data)[1:]

    def predict_next(self, model: StateSpaceModel, data: Data) -> tuple[Any, Evidence]:
        """The state one step past the data, whose inputs reach that far."""
        state, _, evidence = self._scan(model, data)
        return state, evidence

    def forecast(self, model: StateSpaceModel, data: Data, steps: int) -> tuple[Forecast, Evidence]:
        """The `steps` observations after the data, whose inputs reach that far."""
        state, evidence = self.predict_next(model, data)
        inputs = _with_next(data.inputs, data.end, steps)
        arrays, static = eqx.partition((self, model), eqx.is_array)

        def run(arrays: PyTree, state: Any, inputs: PyTree) -> Forecast:
            method, model = eqx.combine(arrays, static)

            def step(state: Any, row: Any) -> tuple[Any, Forecast]:
                seen = method.observe(model, state, row[0])
                ahead = Forecast(seen.mean, seen.cov, Moments(state.mean, state.cov))
                return method.predict(model, state, row[1]), ahead

            return lax.scan(step, state, inputs, length=steps)[1]

        return fused(run)(arrays, state, inputs), evidence

    def smooth(self, model: StateSpaceModel, data: Data) -> tuple[Moments, Evidence]:
        """Each state given all the observations."""
        raise self._lacks("smooth")

    def sample_posterior(
        self, model: StateSpaceModel, data: Data, key: PRNGKeyArray, count: int
    ) -> tuple[Float[Array, "count T n"], Evidence]:
        """Draws of the whole state path given all the observations."""
        raise self._lacks("sample_posterior")
