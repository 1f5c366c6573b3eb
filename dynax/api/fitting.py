"""Learning the wrapped parameters of a model, by maximum likelihood or posterior mode."""

from typing import Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from dynax.api import objectives, tasks
from dynax.api.batching import Batching, as_sequences, as_series, run_many
from dynax.api.fit_options import check_batch_size, check_options, trains_network, with_method
from dynax.api.fitted_ages import checking_ages, checking_ages_of_each
from dynax.api.plans import Plan
from dynax.api.starting import check_prior_densities, precision_of
from dynax.core.arrays import is_traced
from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.sequences import Sequences
from dynax.inference.failures import explain_failure
from dynax.inference.method import Method
from dynax.inference.randomised import with_key
from dynax.learning.em.method import EM
from dynax.learning.objective import Objective
from dynax.learning.result import Fit, as_fit
from dynax.models.base import StateSpaceModel
from dynax.models.discrete.base import DiscreteModel
from dynax.models.parametric import named_inputs


def _check_fittable(model: StateSpaceModel, data: Data | Sequences, inference: Any) -> None:
    if not isinstance(model, StateSpaceModel):
        raise InputError(f"model must be a dx.StateSpaceModel, not a {type(model).__name__}.")
    if is_traced((model, data)):
        raise InputError(
            "A fit runs from Python, so it cannot be traced. For many series use dx.fit_each "
            "in place of jax.vmap. It needs no jax.jit: it compiles what it uses."
        )
    if hasattr(model, "in_units_of") and inference is None:
        raise InputError(
            "No method is exact for a DeepMarkov. Learn it by dx.fit with "
            "inference=dx.Amortised(), optimizer=optax.adam(1e-2) and a key."
        )
    if isinstance(model, DiscreteModel) and inference is None:
        _ = model.size  # Too many states are refused before any start is drawn.


def _in_data_units(model: Any, data: Data | Sequences) -> StateSpaceModel:
    """The model, with the units of these data if it is a neural one that has none yet."""
    if not hasattr(model, "in_units_of") or model.y_units is not None:
        return model
    return model.in_units_of(*data[:2]) if isinstance(data, Data) else model.in_units_of(data)


def _evidence(method: Method | None, model: StateSpaceModel, data: Data, _: None) -> tasks.Outcome:
    """As a task. To a fit, unlike to `log_likelihood`, impossible data are an error."""
    return None, tasks.evidence(method, model, data)


def _explain_start(model: StateSpaceModel, data: Data | Sequences, objective: Objective) -> None:
    """Raise the reason why the likelihood or a prior is not finite at the start."""
    precision, (batching, inference) = precision_of(data), objective.problem.settings
    if isinstance(data, Data):
        explain_failure(model, data, precision.run(tasks.evidence, inference, model, data))
    else:
        groups = data.groups if objective.minibatches is None else objective.minibatches.pieces()
        run_many(_evidence, batching, inference, model, data, groups, None)
    check_prior_densities(model, precision)


@checking_ages
def fit(
    model: StateSpaceModel,
    y: Any,
    *,
    inputs: Any = None,
    method: EM | None = None,
    optimizer: Any = None,
    inference: Method | None = None,
    max_iterations: int = 1000,
    tolerance: float | None = None,
    restarts: int | None = None,
    batch_size: int | None = None,
    key: PRNGKeyArray | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Fit:
    """Maximise the log-likelihood, plus any log-priors, over the wrapped parameters.

    Args:
        model: Its wrapped values are where the search starts.
        y: One series, or `Sequences` that share the model.
        inputs: A row for each step.
        method: `EM()`, for expectation-maximisation in place of an optimizer.
        optimizer: Any optax optimizer. The default is L-BFGS, scaled to the problem.
        inference: The method that computes the likelihood, or a lower bound on it.
        max_iterations: The most steps to take from each start.
        tolerance: The gain in log-likelihood that is not worth another step. By default
            1e-8, and 0.1 for EM on a switching model.
        restarts: How many random starts to try, besides the model's own. By default none,
            but for ready-made models with many maxima, such as `hmm`.
        batch_size: How many series each step of `optimizer` sees. By default, all.
        key: Draws the starts, the minibatches and the random numbers of `inference`.
        mesh: The devices over which to spread the series.
        progress: Whether to show a bar. By default, only in a terminal or notebook.
    """
    options = check_options(optimizer, max_iterations, tolerance, restarts, key, progress)
    data = as_series(y, inputs, mesh, model=model)
    _check_fittable(model, data, inference)
    plan = Plan.of(_in_data_units(model, data), data, options, restarts, each=False)
    model, options, starts = plan.model, plan.options, 1 + plan.options.restarts
    options = with_method(options, method, model, inference, tolerance)
    inference = with_key(inference, key)
    batch_size = check_batch_size(batch_size, options, many=isinstance(data, Sequences))
    precision, learned, by, finish = precision_of(data), model, inference, as_fit
    if options.trains_network:
        from dynax.api import amortising  # Loads the particle filter.

        learned, by = amortising.for_training(model, inference, data, precision)
        finish = amortising.as_amortised_fit
    with precision.scope():
        if isinstance(data, Data):
            objective = objectives.for_one_series(learned, by, data, starts)
        else:
            settings, groups = (Batching.of(model, data, mesh), by), data.groups
            objective = objectives.for_all_series(learned, settings, groups, starts, batch_size)
        if not objective.observations.any():
            raise InputError("y has nothing to fit: every value is missing.")
        objective = objective.redrawn(0) if options.noisy else objective
        outcome = plan.search([objective], options)
    if not np.isfinite(outcome.maxima).any():
        _explain_start(learned, data, objective)
    return finish(learned, outcome, precision, [objective], inference=inference)


@checking_ages_of_each
def fit_each(
    model: StateSpaceModel,
    ys: Any,
    *,
    inputs: Any = None,
    method: EM | None = None,
    optimizer: Any = None,
    inference: Method | None = None,
    max_iterations: int = 1000,
    tolerance: float | None = None,
    restarts: int | None = None,
    key: PRNGKeyArray | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Fit:
    """Fit the model to each series of `ys`. The options are `fit`'s.

    `ys` is `Sequences`, a list of series of any lengths, or a (B, T) or (B, T, m) array.
    `inputs` and every field of the result lead with B. A series that cannot be fitted
    raises nothing and affects no other: its status says what happened.
    """
    options = check_options(optimizer, max_iterations, tolerance, restarts, key, progress)
    many = as_sequences(ys, named_inputs(model, inputs))
    _check_fittable(model, many, inference)
    if trains_network(inference):
        raise InputError(
            "Amortised trains one network for all the series, so use dx.fit on dx.Sequences."
        )
    plan = Plan.of(_in_data_units(model, many), many, options, restarts, each=True)
    model, options, starts = plan.model, plan.options, 1 + plan.options.restarts
    options = with_method(options, method, model, inference, tolerance)
    inference = with_key(inference, key)
    precision, settings = precision_of(many), (Batching.of(model, many, mesh), inference)
    with precision.scope():
        each = [objectives.for_each_series(model, settings, group, starts) for group in many.groups]
        each = [objective.redrawn(0) if options.noisy else objective for objective in each]
        outcome = plan.search(each, options)
    order = many.places.order([len(objective.series) for objective in each])
    return as_fit(model, outcome, precision, each, order, inference=inference)
