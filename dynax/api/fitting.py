"""Learning the wrapped parameters of a model, by maximum likelihood or posterior mode."""

import math
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from dynax.api.fit_options import check_options
from dynax.api.verbs import evidence
from dynax.core.arrays import as_array, is_traced
from dynax.core.checks import check_observations
from dynax.core.data import Data, as_data, as_input_tree
from dynax.core.errors import InputError
from dynax.core.precision import Precision
from dynax.inference.failures import explain_failure
from dynax.inference.method import Method
from dynax.learning.driver import search
from dynax.learning.lanes import Lanes
from dynax.learning.layout import Layout, priors
from dynax.learning.objective import Objective, Problem
from dynax.learning.result import Fit, as_fit
from dynax.models.base import StateSpaceModel


def _log_likelihood(method: Method | None, model: StateSpaceModel, data: Data) -> Float[Array, ""]:
    return evidence(method, model, data).log_likelihood


def _layout(model: StateSpaceModel, data: PyTree) -> Layout:
    if not isinstance(model, StateSpaceModel):
        raise InputError(f"model must be a dx.StateSpaceModel, not a {type(model).__name__}.")
    if is_traced((model, data)):
        raise InputError(
            "A fit runs from Python, so it cannot be traced. In place of jax.vmap use dx.fit_each, "
            "and in place of jax.jit nothing: a fit compiles what it needs."
        )
    return Layout.of(model)


def _on_device(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.device_put(x) if eqx.is_array(x) else x, tree)


def _lanes(rows: int) -> Lanes:
    return Lanes(1 if rows < 8 else 32)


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
    layout, precision = _layout(model, data), Precision.of(data.y)
    values = np.asarray(data.y)
    check_observations(values)
    observations = np.array([np.count_nonzero(~np.isnan(values))])
    if not observations[0]:
        raise InputError("y has nothing to fit: every value is missing.")
    with precision.scope():
        problem = _on_device(Problem(_log_likelihood, inference, model, data))
        lanes = _lanes(1 + options.restarts)
        outcome = search(
            Objective(problem, layout, precision.dtype, lanes, observations, np.arange(1)), options
        )
    if not np.isfinite(outcome.maxima).any():
        _explain_start(model, data, inference)
    return as_fit(model, outcome, observations, precision, batched=False)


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
    layout, precision = _layout(model, data), Precision.of(data.y)
    data = jax.tree.map(np.asarray, data)
    data = data._replace(y=np.atleast_3d(data.y))
    observations = np.count_nonzero(~np.isnan(data.y), axis=(1, 2))
    with precision.scope():
        problem = _on_device(Problem(_log_likelihood, inference, model, None))
        lanes = _lanes(len(data.y) * (1 + options.restarts))
        outcome = search(
            Objective(
                problem, layout, precision.dtype, lanes, observations, np.arange(len(data.y)), data
            ),
            options,
        )
    return as_fit(model, outcome, observations, precision, batched=True)
