"""The verbs. Each takes a model and data as users hold them, and compiles once.

`y` is (T, m), or (T,) for one sensor; NaN, masked and `pandas.NA` entries are missing.
`inputs` has a row for each step. NumPy data give NumPy results, computed in float64
unless the data are float32. JAX data give JAX results in their own dtype. pandas data
give DataFrames, and their index is checked to advance by one step for each row.

`y` may also be `Sequences`, and `mesh` then spreads the series over its devices. `key` is for
a method that draws random numbers.
"""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray, PyTree

from dynax.api import tasks
from dynax.api.batching import as_series
from dynax.api.labelling import check_input_spacing, labelled_forecast
from dynax.api.running import run_task
from dynax.core.arrays import AnyArray, is_pandas, is_traced
from dynax.core.checks import check_count, check_key
from dynax.core.data import Data, as_input_tree
from dynax.core.errors import naming_series
from dynax.core.frames.labels import Labels, on_states
from dynax.core.many_results import Posteriors, by_series, in_order
from dynax.core.precision import Precision
from dynax.core.results import Forecast
from dynax.core.sequences import Sequences
from dynax.inference.failures import check_lags, explain_nan, has_nan
from dynax.inference.method import Method
from dynax.inference.randomised import with_key
from dynax.models.base import StateSpaceModel
from dynax.models.parametric import named_inputs


def _refuse_nan(
    what: str, model: StateSpaceModel, data: Data | Sequences, result: PyTree, after_data: bool
) -> None:
    """Explain NaN in a concrete result that the likelihood does not vouch for."""
    if is_traced(result) or not any(map(has_nan, jax.tree.leaves(result))):
        return
    if isinstance(data, Data):
        if after_data:
            check_lags(model, np.asarray(data.y))
        return explain_nan(model, data.inputs, result, len(data.y) * after_data, what)
    for number in range(len(data)):
        own = jax.tree.map(lambda x, row=number: x[row], result, is_leaf=lambda x: type(x) is list)
        with naming_series(number):
            _refuse_nan(what, model, data.data(number), own, after_data)


def log_likelihood(
    model: StateSpaceModel,
    y: Any,
    *,
    inputs: Any = None,
    method: Method | None = None,
    key: PRNGKeyArray | None = None,
    mesh: Mesh | None = None,
) -> AnyArray:
    """The log-density of the observed entries of `y`. No per-step moments are kept.

    Under a trace, where nothing can be raised, it is NaN for a bad model and -inf for
    impossible data.
    """
    tasks.check_likelihood(method)
    data = as_series(y, inputs, mesh, model=model)
    return run_task(tasks.log_likelihood, with_key(method, key), model, data, mesh)[1]


def _posterior(
    verb: str,
    model: StateSpaceModel,
    y: Any,
    inputs: Any,
    method: Method | None,
    mesh: Mesh | None,
) -> Any:
    data = as_series(y, inputs, mesh, model=model)
    result, total = run_task(tasks.posterior, method, model, data, mesh, verb)
    if isinstance(data, Sequences):
        return Posteriors(result, data.places, total, data.labels)
    return result.labelled(lambda x: on_states(x, Labels.of(y))) if is_pandas(y) else result


def filter(
    model: StateSpaceModel,
    y: Any,
    *,
    inputs: Any = None,
    method: Method | None = None,
    key: PRNGKeyArray | None = None,
    mesh: Mesh | None = None,
) -> Any:
    """The `Posterior` of each state given the observations up to and including its step."""
    return _posterior("filter", model, y, inputs, with_key(method, key), mesh)


def smooth(
    model: StateSpaceModel,
    y: Any,
    *,
    inputs: Any = None,
    method: Method | None = None,
    key: PRNGKeyArray | None = None,
    mesh: Mesh | None = None,
) -> Any:
    """The `Posterior` of each state given all the observations."""
    return _posterior("smooth", model, y, inputs, with_key(method, key), mesh)


def forecast(
    model: StateSpaceModel,
    y: Any,
    steps: int,
    *,
    inputs: Any = None,
    method: Method | None = None,
    key: PRNGKeyArray | None = None,
    mesh: Mesh | None = None,
) -> Forecast:
    """The distribution of the next `steps` observations, and in `.states` of the states.

    `inputs` and `per_step` quantities must cover the data and the steps ahead. For
    `Sequences`, each series is forecast from its own end, and results lead with the series.
    """
    steps = check_count(steps, "steps")
    data = as_series(y, inputs, mesh, steps, model)
    method = with_key(method, key)
    result = run_task(tasks.forecast, method, model, data, mesh, steps, ahead=steps)[0]
    result = in_order(result, data.places) if isinstance(data, Sequences) else result
    _refuse_nan("The forecast", model, data, result, after_data=True)
    labels = Labels.of(y, inputs) if is_pandas(y) else None
    return labelled_forecast(result, model, data, labels, steps)


def sample_posterior(
    model: StateSpaceModel,
    y: Any,
    *,
    key: PRNGKeyArray,
    num_samples: int = 1,
    inputs: Any = None,
    method: Method | None = None,
    mesh: Mesh | None = None,
) -> Any:
    """Draws of the whole state path given all the observations: (num_samples, T, n).

    For `Sequences` there is one such array for each series. A diffuse state that the
    data never determine has no posterior, and its draws are NaN.
    """
    data, count = as_series(y, inputs, mesh, model=model), check_count(num_samples, "num_samples")
    paths = run_task(tasks.sample, method, model, data, mesh, count, key=check_key(key))[0]
    if isinstance(data, Data):
        return paths
    return jax.tree.map(lambda *groups: by_series(groups, data.places, time_axis=1), *paths)


def simulate(
    model: StateSpaceModel,
    steps: Any,
    *,
    key: PRNGKeyArray,
    inputs: Any = None,
    start: Any = None,
    mesh: Mesh | None = None,
) -> tuple[PyTree, PyTree]:
    """States (T, n) and observations (T, m) drawn from the model, in the model's precision.

    A list of `steps` gives one series of each length. `start` sets the first state
    instead of drawing it, as a diffuse start requires.
    """
    start, inputs = as_input_tree(start, "start"), named_inputs(model, inputs)
    precision = Precision.of((model, start))
    blank = np.zeros if precision.on_host else jax.numpy.zeros
    if np.ndim(steps):
        blanks = [blank(check_count(count, "steps"), precision.dtype) for count in steps]
        data = as_series(Sequences(blanks, inputs), None, mesh)
    else:
        data = as_series(blank(check_count(steps, "steps"), precision.dtype), inputs, mesh)
        check_input_spacing(inputs, model, data)
    drawn = run_task(tasks.simulate, None, model, data, mesh, start, key=check_key(key))[0]
    if isinstance(data, Sequences):
        drawn = jax.tree.map(lambda *groups: by_series(groups, data.places), *drawn)
    _refuse_nan("The simulation", model, data, drawn, after_data=False)
    return drawn
