"""The Kalman filter and Rauch-Tung-Striebel smoother, in square-root form."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from dynax.core.arrays import AnyArray
from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.results import Moments, Summaries
from dynax.core.system import Affine, System
from dynax.inference.advice import mismatch
from dynax.inference.checked import CheckedMethod, setting_at
from dynax.inference.evidence import Evidence
from dynax.inference.gaussian import belief, parallel
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.derivatives import PARALLEL, SEQUENTIAL, Passes
from dynax.inference.gaussian.filtering import Series
from dynax.inference.gaussian.innovations import innovation_pass
from dynax.inference.residuals import Residuals
from dynax.models.base import StateSpaceModel
from dynax.models.equations import EMISSION, TRANSITION, Equation
from dynax.models.linear_gaussian import LinearGaussian
from dynax.numerics.dispatch import fused
from dynax.numerics.forward import run_forward


class KalmanState(eqx.Module, Summaries):
    """What is known of the state at one `step`: `mean`, `cov`, `std` and `interval`."""

    belief: Belief
    step: AnyArray

    @property
    def mean(self) -> AnyArray:
        """The mean, (n,)."""
        return self.belief.mean

    @property
    def cov(self) -> AnyArray:
        """The covariance, (n, n)."""
        return self.belief.cov


def as_linear(model: StateSpaceModel) -> LinearGaussian:
    """The unwrapped model, which must be linear."""
    model = paramax.unwrap(model)
    if not isinstance(model, LinearGaussian):
        raise mismatch("Kalman", "a LinearGaussian model", model)
    return model


def check_sensor_count(y: Array, H: Any) -> None:
    """Refuse data with another number of sensors than `H` has."""
    shape = jax.tree.leaves(H)[0].shape[-2:]
    if y.shape[-1] != shape[0]:
        raise InputError(
            f"y has shape {y.shape}, but H has shape {shape}, so y needs {shape[0]} per step."
        )


def linear_arrays(model: StateSpaceModel, data: Data) -> tuple[System, Series]:
    """The model and the data as the passes take them."""
    system = as_linear(model).system(data.inputs, data.y.dtype)
    check_sensor_count(data.y, system.H)
    return system, Series.of(data.y, system.d, data.length)


def _one_step(
    model: StateSpaceModel, equation: Equation, state: KalmanState, u: PyTree | None
) -> tuple[Affine, float]:
    """An equation's arrays at the state's step, NaN past the last `per_step` entry."""
    model, dtype = as_linear(model), state.mean.dtype
    now = setting_at(model, state.step, u, dtype)
    step = as_linear(now.model).one_step(equation, now.u, dtype)
    if step.matrix.shape[1:] != state.mean.shape:
        raise InputError(
            f"state has shape {state.mean.shape}, but {equation.matrix} has {step.matrix.shape}."
        )
    return step, model.slack(dtype)


@functools.cache
def _kernel(step: Callable[..., Any], slack: float) -> Callable[..., Any]:
    return fused(functools.partial(step, slack=slack))


def _seen(before: Belief, emission: Affine, y: Array, slack: float) -> tuple[Belief, Array]:
    H, R, d = emission
    series = Series.of(y[None], d)
    updated, log_density, _ = belief.update(before, H, R, series.y[0], series.present[0], slack)
    sound = jnp.all(jnp.isfinite(updated.mean)) & jnp.all(jnp.isfinite(updated.finite))
    return updated, jnp.where(sound, log_density, jnp.nan)


class Kalman(CheckedMethod):
    """Exact inference in a `LinearGaussian` model, and its default method.

    Its steps take data as the verbs do, and compute in the precision of the state, which
    `init` takes from the model.

    With `parallel=True`, a pass over T steps has a depth of O(log T), for one long series
    on an accelerator. It gives the same answers, or refuses the model.
    """

    parallel: bool = eqx.field(default=False, static=True, kw_only=True)

    def __check_init__(self) -> None:
        if not isinstance(self.parallel, bool):
            raise InputError(f"parallel must be True or False, not {self.parallel!r}.")

    @property
    def passes(self) -> Passes:
        """The sequential passes, or the parallel ones."""
        return PARALLEL if self.parallel else SEQUENTIAL

    def _init(self, model: StateSpaceModel, like: Array) -> KalmanState:
        model = as_linear(model)
        first = belief.start(model.prior(like.dtype), model.slack(like.dtype))
        return KalmanState(first, jnp.int32(0))

    def _predict(self, model: StateSpaceModel, state: KalmanState, u: PyTree | None) -> KalmanState:
        state = KalmanState(state.belief, state.step + 1)
        transition, slack = _one_step(model, TRANSITION, state, u)
        return KalmanState(_kernel(belief.predict, slack)(state.belief, transition), state.step)

    def _update(
        self, model: StateSpaceModel, state: KalmanState, y: Array, u: PyTree | None
    ) -> tuple[KalmanState, Float[Array, ""]]:
        emission, slack = _one_step(model, EMISSION, state, u)
        check_sensor_count(y, emission.matrix)
        given = state.belief, emission, y.astype(state.mean.dtype)
        updated, log_density = _kernel(_seen, slack)(*given)
        return KalmanState(updated, state.step), log_density

    def _observe(self, model: StateSpaceModel, state: KalmanState, u: PyTree | None) -> Moments:
        seen = belief.observe(state.belief, *_one_step(model, EMISSION, state, u))
        return Moments(seen.mean, seen.cov)

    def evidence(self, model: StateSpaceModel, data: Data) -> Evidence:
        """The log-likelihood."""
        return self.passes.evidence(*linear_arrays(model, data))

    def filter(self, model: StateSpaceModel, data: Data) -> tuple[Moments, Evidence]:
        """Each state given the observations up to its step."""
        return self.passes.filter_moments(*linear_arrays(model, data))

    def innovations(
        self, model: StateSpaceModel, data: Data, covariances: bool
    ) -> tuple[Residuals, Evidence]:
        """Each step's `innovation`, with its covariance if `covariances`."""
        driver = parallel.run_forward if self.parallel else run_forward
        return innovation_pass(covariances, self.passes, driver)(*linear_arrays(model, data))

    def predict_next(self, model: StateSpaceModel, data: Data) -> tuple[KalmanState, Evidence]:
        """The state one step past the data, whose inputs reach that far."""
        predicted, evidence = self.passes.predict_next(*linear_arrays(model, data))
        return KalmanState(predicted, jnp.int32(data.end)), evidence

    def smooth(self, model: StateSpaceModel, data: Data) -> tuple[Moments, Evidence]:
        """Each state given all the observations."""
        return self.passes.smooth_moments(*linear_arrays(model, data))

    def sample_posterior(
        self, model: StateSpaceModel, data: Data, key: PRNGKeyArray, count: int
    ) -> tuple[Float[Array, "count T n"], Evidence]:
        """Draws of the whole state path given all the observations."""
        return self.passes.sample_paths(*linear_arrays(model, data), key, count)
