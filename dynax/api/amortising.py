"""What a fit by `Amortised` does before and after its search."""

import warnings
from typing import Any

import jax
import numpy as np

from dynax.api import verbs
from dynax.core.data import Data
from dynax.core.precision import Precision, on_host
from dynax.core.sequences import Sequences
from dynax.inference.failures import CollapseWarning
from dynax.inference.particle.method import ParticleFilter
from dynax.learning.amortised.network import PosteriorNetwork
from dynax.learning.amortised.parts import Units, units_of
from dynax.learning.amortised.suitability import check_suitable
from dynax.learning.amortised.training import Pair, Training
from dynax.learning.driver import Outcome
from dynax.learning.layout import outline
from dynax.learning.objective import Objective
from dynax.learning.restarts import generator
from dynax.learning.result import Fit, as_fit
from dynax.models.base import StateSpaceModel
from dynax.models.linear_gaussian import LinearGaussian
from dynax.nn.deep_markov import DeepMarkov

_PILOT_SERIES, _PILOT_PARTICLES = 16, 256

_FINAL_SHARE = 0.1
"""The work that goes into estimating the final bound, as a share of that of the training."""


def _longest(data: Data | Sequences) -> list[Data]:
    if isinstance(data, Data):
        return [data]
    return [data.data(int(i)) for i in np.argsort(-data.lengths, kind="stable")[:_PILOT_SERIES]]


def _state_units(model: StateSpaceModel, series: list[Data], key: Any) -> Units:
    """Where the states lie, roughly, by a filter with the starting parameters."""
    if isinstance(model, DeepMarkov):
        return Units.plain(model.state_size)
    with Precision.of(series[0].y).scope():
        is_linear = isinstance(outline(model), LinearGaussian)
    method = None if is_linear else ParticleFilter(_PILOT_PARTICLES, quantiles=(), key=key)
    y, inputs = series[0][:2]
    if len(series) > 1:
        inputs = None if inputs is None else [one.inputs for one in series]
        y, inputs = Sequences([one.y for one in series], inputs), None
    with warnings.catch_warnings(action="ignore", category=CollapseWarning):
        post = verbs.filter(model, y, inputs=inputs, method=method)
    means, spreads = (np.vstack(list(rows)) for rows in (post.mean, post.std))
    # The median is blind to the first few steps from a vague start.
    return Units.of(means, np.ma.median(np.ma.masked_invalid(spreads), axis=0).filled(0) ** 2)


def for_training(
    model: StateSpaceModel, method: Any, data: Data | Sequences, precision: Precision
) -> tuple[Pair, Training]:
    """What to search over, and by what method. An `Amortised` that has been trained goes on."""
    key, series, network = method.key_for(0), on_host(_longest(data)), method.network
    check_suitable(model, jax.tree.map(lambda rows: rows[-1], series[0].inputs), precision)
    if network is None:
        units = *units_of(data), _state_units(model, series, key)
        network = PosteriorNetwork.drawn(generator(key), method.hidden_size, *units)
    return Pair.of(model, network), Training.of(method)


def _settled_bound(objective: Objective, outcome: Outcome) -> np.ndarray:
    """The mean of estimates from draws that chose neither the steps nor the best start."""
    per_epoch = 1 if objective.minibatches is None else objective.minibatches.per_epoch
    found = [outcome.log_likelihood] if outcome.maxima.size == 1 else []
    count = 1 + int(_FINAL_SHARE * outcome.iterations[0] / per_epoch) - len(found)
    fresh = (objective.redrawn(2**32 - 1 - number) for number in range(count))
    return np.mean(found + [each.parts(np.arange(1), outcome.x)[:, 0] for each in fresh], axis=0)


def as_amortised_fit(
    pair: Any, outcome: Outcome, precision: Precision, objectives: list[Objective], inference: Any
) -> Fit:
    """`as_fit` for the model of a `Pair` alone, with the trained network in its `inference`."""
    (objective,) = objectives
    with precision.scope():
        bound = _settled_bound(objective, outcome)
    own, network = pair.parted(outcome.x[0])
    # Without standard errors to compute, the result need not keep the data.
    problem = objective.problem._replace(model=pair.model, data=None)
    return as_fit(
        pair.model,
        outcome._replace(x=own[None], log_likelihood=bound),
        precision,
        [objective._replace(problem=problem, minibatches=None)],
        inference=inference.with_network(network),
    )
