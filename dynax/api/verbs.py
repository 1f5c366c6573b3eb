"""The verbs. Each takes a model and data as users hold them, and compiles once.

`y` is (T, m), or (T,) for one sensor; NaN, masked and `pandas.NA` entries are missing.
`inputs` has a row for each step. NumPy data give NumPy results, computed in float64
unless the data are float32. JAX data give JAX results in their own dtype.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import paramax
from jaxtyping import PRNGKeyArray, PyTree

from dynax.core.arrays import AnyArray, is_traced
from dynax.core.checks import check_count, check_key
from dynax.core.data import Data, as_data, as_input_tree, as_inputs
from dynax.core.errors import InferenceError, InputError
from dynax.core.precision import Precision
from dynax.core.results import Forecast, Posterior
from dynax.core.time_variation import check_length
from dynax.inference import simulation
from dynax.inference.evidence import Evidence
from dynax.inference.failures import explain_failure, explain_nan
from dynax.inference.gaussian.kalman import Kalman
from dynax.inference.method import Method
from dynax.models.base import StateSpaceModel
from dynax.models.linear_gaussian import LinearGaussian


def _unwrapped(model: StateSpaceModel, length: int) -> StateSpaceModel:
    if not isinstance(model, StateSpaceModel):
        raise InputError(f"model must be a dx.StateSpaceModel, not a {type(model).__name__}.")
    model = paramax.unwrap(model)
    check_length(model, length)
    return model


def _choose(
    method: Method | None, model: StateSpaceModel, length: int
) -> tuple[Method, StateSpaceModel]:
    """The method to run, and the model as methods take it."""
    model = _unwrapped(model, length)
    if method is None and isinstance(model, LinearGaussian):
        return Kalman(), model
    if method is None:
        raise InputError(
            f"No built-in method applies to a {type(model).__name__}: dx.Kalman() needs a "
            "LinearGaussian model. Pass a dx.Method of your own as method=."
        )
    if not isinstance(method, Method):
        raise InputError(f"method must be a method object, such as dx.Kalman(), not {method!r}.")
    return method, model


def evidence(method: Method | None, model: StateSpaceModel, data: Data) -> Evidence:
    """The log-likelihood, for use in traced code."""
    method, model = _choose(method, model, len(data.y))
    return method.evidence(model, data)


def _log_likelihood(
    method: Method | None, model: StateSpaceModel, data: Data
) -> tuple[None, Evidence]:
    return None, evidence(method, model, data)


def _filter(method: Method | None, model: StateSpaceModel, data: Data) -> tuple[Any, Evidence]:
    method, model = _choose(method, model, len(data.y))
    return method.filter(model, data)


def _smooth(method: Method | None, model: StateSpaceModel, data: Data) -> tuple[Any, Evidence]:
    method, model = _choose(method, model, len(data.y))
    return method.smooth(model, data)


def _forecast(
    method: Method | None, model: StateSpaceModel, data: Data, steps: int
) -> tuple[Any, Evidence]:
    method, model = _choose(method, model, len(data.y) + steps)
    return method.forecast(model, data, steps)


def _sample(
    method: Method | None, model: StateSpaceModel, data: Data, key: PRNGKeyArray, count: int
) -> tuple[Any, Evidence]:
    method, model = _choose(method, model, len(data.y))
    return method.sample_posterior(model, data, key, count)


def _run(
    task: Callable[..., tuple[Any, Evidence]],
    method: Method | None,
    model: StateSpaceModel,
    data: Data,
    *options: Any,
) -> tuple[Any, AnyArray]:
    result, found = Precision.of(data.y).run(task, method, model, data, *options)
    explain_failure(model, data, found)
    return result, found.log_likelihood


def log_likelihood(
    model: StateSpaceModel, y: Any, *, inputs: Any = None, method: Method | None = None
) -> AnyArray:
    """The log-density of the observed entries of `y`. No per-step moments are kept.

    Under a trace, where nothing can be raised, it is NaN for a bad model and -inf for
    impossible data.
    """
    return _run(_log_likelihood, method, model, as_data(y, inputs))[1]


def filter(
    model: StateSpaceModel, y: Any, *, inputs: Any = None, method: Method | None = None
) -> Posterior:
    """The distribution of each state given the observations up to and including its step."""
    moments, value = _run(_filter, method, model, as_data(y, inputs))
    return Posterior(moments.mean, moments.cov, value)


def smooth(
    model: StateSpaceModel, y: Any, *, inputs: Any = None, method: Method | None = None
) -> Posterior:
    """The distribution of each state given all the observations."""
    moments, value = _run(_smooth, method, model, as_data(y, inputs))
    return Posterior(moments.mean, moments.cov, value)


def forecast(
    model: StateSpaceModel, y: Any, steps: int, *, inputs: Any = None, method: Method | None = None
) -> Forecast:
    """The distribution of the next `steps` observations, and in `.states` of the states.

    `inputs` and `per_step` quantities must cover the data and the steps ahead.
    """
    steps = check_count(steps, "steps")
    data = as_data(y, inputs, ahead=steps)
    ahead = _run(_forecast, method, model, data, steps)[0]
    explain_nan(model, data.inputs, (ahead.mean, ahead.cov), len(data.y), "The forecast")
    return ahead


def sample_posterior(
    model: StateSpaceModel,
    y: Any,
    *,
    key: PRNGKeyArray,
    num_samples: int = 1,
    inputs: Any = None,
    method: Method | None = None,
) -> AnyArray:
    """Draws of the whole state path given all the observations: (num_samples, T, n).

    A diffuse state that the data never determine has no posterior, and its draws are NaN.
    """
    options = check_key(key), check_count(num_samples, "num_samples")
    return _run(_sample, method, model, as_data(y, inputs), *options)[0]


def _simulate(
    model: StateSpaceModel,
    steps: int,
    inputs: PyTree,
    start: PyTree,
    key: PRNGKeyArray,
    dtype: np.dtype,
) -> tuple[PyTree, PyTree]:
    return simulation.simulate(_unwrapped(model, steps), steps, inputs, start, key, dtype)


def simulate(
    model: StateSpaceModel, steps: int, *, key: PRNGKeyArray, inputs: Any = None, start: Any = None
) -> tuple[PyTree, PyTree]:
    """States (T, n) and observations (T, m) drawn from the model, in the model's precision.

    `start` sets the first state instead of drawing it, as a diffuse start requires.
    """
    steps = check_count(steps, "steps")
    inputs, start = as_inputs(inputs, steps, "one for each step"), as_input_tree(start, "start")
    precision = Precision.of((model, inputs, start))
    drawn = precision.run(_simulate, model, steps, inputs, start, check_key(key), precision.dtype)
    explain_nan(model, inputs, drawn, 0, "The simulation")
    return drawn
