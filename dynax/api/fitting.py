"""Learning the wrapped parameters of a model, by maximum likelihood or posterior mode."""

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from dynax.api.fit_options import check_options
from dynax.api.tasks import evidence
from dynax.core.arrays import as_array, is_traced
from dynax.core.checks import check_observations
from dynax.core.data import Data, as_data, as_input_tree
from dynax.core.errors import InputError
from dynax.core.precision import Precision
from dynax.inference.failures import explain_failure
from dynax.inference.method import Method
from dynax.learning.chunks import Chunks, on_device
from dynax.learning.driver import Options, search
from dynax.learning.layout import Layout, priors
from dynax.learning.objective import Objective, Problem
from dynax.learning.result import Fit, as_fit
from dynax.models.base import StateSpaceModel


def _log_likelihood(method: Method | None, model: StateSpaceModel, data: Data) -> Float[Array, ""]:
    return evidence(method, model, data).log_likelihood


def _check_fittable(model: StateSpaceModel, data: Data) -> None:
    if not isinstance(model, StateSpaceModel):
        raise InputError(f"model must be a dx.StateSpaceModel, not a {type(model).__name__}.")
    if is_traced((model, data)):
        raise InputError(
            "A fit runs from Python, so it cannot be traced. For many series use dx.fit_each "
            "in place of jax.vmap. It needs no jax.jit: it compiles what it uses."
        )


def _search(
    problem: Problem,
    own_data: Data | None,
    observations: Int[np.ndarray, " series"],
    precision: Precision,
    options: Options,
) -> Fit:
    """One fit to the problem's data, or one to each series of `own_data`."""
    with precision.scope():
        objective = Objective(
            problem=on_device(problem),
            layout=Layout.of(problem.model),
            dtype=precision.dtype,
            chunks=Chunks.for_rows(len(observations) * (1 + options.restarts)),
            observations=observations,
            series=np.arange(len(observations)),
            own_data=own_data,
        )
        outcome = search(objective, options)
    return as_fit(problem.model, outcome, observations, precision, batched=own_data is not None)


def _explain_start(model: StateSpaceModel, data: Data, inference: Method | None) -> None:
    """Raise the reason why the likelihood or a prior is not finite at the start."""
    precision = Precision.of(data.y)
    explain_failure(model, data, precision.run(evidence, inference, model, data))
    for name, parameter in priors(model).items():
        if not math.isfinite(precision.run(type(parameter).log_prior, parameter)):
            raise InputError(f"{name} starts at a value to which its prior gives no density.")


def fit(
    model: StateSpaceModel,
    y: Any,
    *,
    inputs: Any = None,
    optimizer: Any = None,
    inference: Method | None = None,
    max_iterations: int = 1000,
    tolerance: float = 1e-8,
    restarts: int = 0,
    key: PRNGKeyArray | None = None,
    progress: bool | None = None,
) -> Fit:
    """Maximise the log-likelihood, plus any log-priors, over the wrapped parameters.

    Args:
        model: Its wrapped values are where the search starts.
        y: One series.
        inputs: A row for each step.
        optimizer: Any optax optimizer. The default is L-BFGS, scaled to the problem.
        inference: The method that computes the likelihood.
        max_iterations: The most steps to take from each start.
        tolerance: The gain in log-likelihood that is not worth another step.
        restarts: How many random starts to try, besides the model's own.
        key: Draws the starts.
        progress: Whether to show a bar. By default, only in a terminal or notebook.
    """
    options = check_options(optimizer, max_iterations, tolerance, restarts, key, progress)
    data = as_data(y, inputs)
    _check_fittable(model, data)
    values = np.asarray(data.y)
    check_observations(values)
    observations = np.array([np.count_nonzero(~np.isnan(values))])
    if not observations[0]:
        raise InputError("y has nothing to fit: every value is missing.")
    problem = Problem(_log_likelihood, inference, model, data)
    result = _search(problem, None, observations, Precision.of(data.y), options)
    if not np.isfinite(result.maxima).any():
        _explain_start(model, data, inference)
    return result


def _as_batch(ys: Any, inputs: Any) -> Data:
    if hasattr(ys, "columns"):
        raise InputError(
            "ys must lead with the series, but a DataFrame's rows are usually steps. For one "
            "series in each column, pass ys.to_numpy().T."
        )
    ys, inputs = as_array(ys, "ys"), as_input_tree(inputs)
    if ys.ndim not in (2, 3) or ys.size == 0:
        raise InputError(
            f"ys has shape {ys.shape}, but must be (B, T) or (B, T, m), and not empty."
        )
    for leaf in jax.tree.leaves(inputs):
        if leaf.shape[:2] != ys.shape[:2]:
            raise InputError(
                f"inputs has shape {leaf.shape}, but must lead with {ys.shape[:2]}, like ys. "
                "To share inputs between series, use numpy.broadcast_to."
            )
    return Data(ys, inputs)


def fit_each(
    model: StateSpaceModel,
    ys: Any,
    *,
    inputs: Any = None,
    optimizer: Any = None,
    inference: Method | None = None,
    max_iterations: int = 1000,
    tolerance: float = 1e-8,
    restarts: int = 0,
    key: PRNGKeyArray | None = None,
    progress: bool | None = None,
) -> Fit:
    """Fit the model to each series of `ys`, (B, T) or (B, T, m). The options are `fit`'s.

    `inputs` and every field of the result lead with B. A series that cannot be fitted
    raises nothing and affects no other: its status says what happened.
    """
    options = check_options(optimizer, max_iterations, tolerance, restarts, key, progress)
    data = _as_batch(ys, inputs)
    _check_fittable(model, data)
    # The series stay on the host, and go to the device a chunk at a time.
    on_host = jax.tree.map(np.asarray, data)
    on_host = on_host._replace(y=np.atleast_3d(on_host.y))
    observations = np.count_nonzero(~np.isnan(on_host.y), axis=(1, 2))
    problem = Problem(_log_likelihood, inference, model, None)
    return _search(problem, on_host, observations, Precision.of(data.y), options)
