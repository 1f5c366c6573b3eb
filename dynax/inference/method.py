"""What every inference method is: three pure steps, and the passes made of them."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from dynax.core.angles import wrap
from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.precision import cast
from dynax.core.results import Forecast, Moments
from dynax.inference.evidence import Evidence
from dynax.inference.looping import Advance, Setting, over_time, run_steps, sum_steps, with_next
from dynax.inference.residuals import Residuals, standardise
from dynax.models.base import StateSpaceModel
from dynax.models.conditionals import check_sensors, declared_angles
from dynax.numerics.algebra import indices
from dynax.numerics.scan import fused_scan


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

    @property
    def name_in_errors(self) -> str:
        """What errors call it. A plain `name` would stand in the way of a subclass's field."""
        return type(self).__name__

    def forms_to_try(self) -> tuple[Method, ...]:
        """Methods of which the first to find a finite log-likelihood gives this one's answer.

        A verb that is not being traced runs them in turn, and so compiles only what it needs.
        """
        return (self,)

    is_bound: ClassVar[bool] = False
    """Whether its evidence is only a lower bound on the log-likelihood."""
    continuous_only: ClassVar[bool] = False
    """Whether the verbs refuse it a model with regimes."""

    @property
    def finds_impossible(self) -> bool:
        """Whether a log-likelihood of -inf is the exact answer, and not a breakdown."""
        return False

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
        """`y` less its prediction, NaN where `y` is, and the covariance of that difference."""
        seen = self.observe(model, state, u)
        check_sensors(model, seen.mean, y)
        return Moments(wrap(y - seen.mean, declared_angles(model)[1]), seen.cov)

    def _lacks(self, verb: str) -> InputError:
        return InputError(f"{self.name_in_errors} does not offer {verb}. Use another method=.")

    def first_state(self, model: StateSpaceModel, data: Data) -> Any:
        """The prediction with which a pass over `data` begins."""
        return self.init(model)

    def _stepping(self, record: Callable[..., Any] | None) -> Advance:
        def advance(predicted: Any, y: Array, now: Setting, then: Setting) -> tuple[Any, ...]:
            state, log_density = self.update(now.model, predicted, y, now.u)
            if record is None:
                kept = Moments(state.mean, state.cov)
            else:
                kept = record(now.model, predicted, y, now.u)
            return self.predict(then.model, state, then.u), log_density, kept

        return advance

    def _scan(
        self, model: StateSpaceModel, data: Data, record: Callable[..., Any] | None = None
    ) -> tuple[Any, Any, Evidence]:
        """Each step leaves its filtered moments, or `record(model, prediction, y, u)`."""
        first = self.first_state(cast(model, data.y.dtype), data)
        return run_steps(self._stepping(record), model, data, first)

    def evidence(self, model: StateSpaceModel, data: Data) -> Evidence:
        """The log-likelihood."""
        first = self.first_state(cast(model, data.y.dtype), data)
        return sum_steps(self._stepping(lambda *_: None), model, data, first)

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
        state, _, evidence = self._scan(model, data, lambda *_: None)
        return state, evidence

    def _ahead(self, model: StateSpaceModel, state: Any, u: PyTree | None) -> Forecast:
        """One step of a forecast."""
        seen = self.observe(model, state, u)
        return Forecast(seen.mean, seen.cov, Moments(state.mean, state.cov))

    def forecast(self, model: StateSpaceModel, data: Data, steps: int) -> tuple[Forecast, Evidence]:
        """The `steps` observations after the data, whose inputs reach that far."""
        state, evidence = self.predict_next(model, data)
        setting, varying = over_time(model, data)

        def step(state: Any, row: Any) -> tuple[Any, Forecast]:
            now, then = map(setting, row[1])
            return self.predict(then.model, state, then.u), self._ahead(now.model, state, now.u)

        rows = indices(steps), with_next(varying, data.end, steps)
        return fused_scan(step, state, rows)[1], evidence

    def smooth(self, model: StateSpaceModel, data: Data) -> tuple[Moments, Evidence]:
        """Each state given all the observations."""
        model = cast(model, data.y.dtype)
        return self.smooth_from(model, data, self.first_state(model, data))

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
