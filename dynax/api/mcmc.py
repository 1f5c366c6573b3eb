"""Drawing the wrapped parameters of a model, and its states, from their posterior."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree

from dynax.api import tasks
from dynax.api.batching import Batching, as_series
from dynax.api.running import run_once
from dynax.api.starting import check_prior_densities
from dynax.core.arrays import is_traced
from dynax.core.checks import check_count, check_key
from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.many_results import by_series
from dynax.core.packing import Group
from dynax.core.parameters.base import Kind
from dynax.core.precision import Precision
from dynax.core.sequences import Sequences
from dynax.inference.method import Method
from dynax.inference.particle.method import ParticleFilter
from dynax.inference.randomised import with_key
from dynax.learning.layout import Layout, named_arrays, priors
from dynax.learning.mcmc.driver import Schedule, sample
from dynax.learning.mcmc.result import Chains, MixingWarning
from dynax.learning.mcmc.samplers import Marginal, ParticleGibbs
from dynax.learning.mcmc.walkers import Walkers
from dynax.learning.ownership import own_copy
from dynax.learning.positions import position_of
from dynax.models.base import StateSpaceModel


class _Target(NamedTuple):
    """A `samplers.Target`. What belongs to series comes in a tuple, with an entry a group."""

    model: StateSpaceModel
    data: Data | tuple[Group, ...]
    batching: Batching
    inference: Method | None
    paths: bool

    @property
    def precision(self) -> Precision:
        return Precision.of(self.data.y if isinstance(self.data, Data) else self.data[0].data.y)

    def over_series(
        self, function: Callable[..., Any], model: StateSpaceModel, key: Any, own: PyTree
    ) -> tuple[Array, PyTree]:
        if isinstance(self.data, Data):
            model = tasks.unwrapped(model, len(self.data.y))
            term, result = function(model, self.data, key, own and own[0])
            return term, (result,)

        def of_group(group: Group, own: PyTree) -> tuple[Array, PyTree]:
            def of_row(row: Group, own: PyTree) -> tuple[Array, PyTree]:
                own_key = None if key is None else jax.random.fold_in(key, row.series)
                return function(unwrapped, row.data, own_key, own)

            unwrapped = self.batching.model_for(model, group.data.y.shape[1])
            terms, results = jax.vmap(of_row)(group, own)
            return jnp.sum(jnp.where(group.series >= 0, terms, 0)), results

        terms, results = zip(
            *map(of_group, self.data, own or [None] * len(self.data), strict=False), strict=True
        )
        return jnp.sum(jnp.stack(terms)), results

    def estimate(self, model: StateSpaceModel, key: PRNGKeyArray) -> tuple[Array, PyTree]:
        def run(model: StateSpaceModel, data: Data, key: PRNGKeyArray, _: None) -> tuple:
            method = with_key(self.inference, key)
            if not self.paths:
                return tasks.evidence(method, model, data).log_likelihood, None
            path, found = tasks.sample(method, model, data, key, 1)
            assert found is not None
            return found.log_likelihood, jax.tree.map(lambda leaf: leaf[0], path)

        total, paths = self.over_series(run, model, key, None)
        return total, paths if self.paths else None


def _check_priors(model: StateSpaceModel) -> None:
    """Refuse a flat prior over an endless range, under which there may be no posterior."""
    given = priors(model)
    endless = [
        name
        for name, array in named_arrays(model).items()
        if np.isin(array.kinds(), (Kind.LINEAR, Kind.LOG)).any()
        and not any(f"{name}.".startswith(f"{outer}.") for outer in given)
    ]
    if endless:
        raise InputError(
            f"No prior is given for {', '.join(endless)}, and with a flat one over an endless "
            "range the posterior may not exist. Pass prior= to the wrapper, as in "
            "dx.positive(1.0, prior=numpyro.distributions.LogNormal(0, 1)), or use dx.interval, "
            "whose default prior is uniform."
        )


def _check_method(method: Any, inference: Any) -> None:
    tasks.check_likelihood(inference)
    if not isinstance(method, ParticleGibbs | None):
        raise InputError(
            f"method must be dx.ParticleGibbs(particles), or None for the marginal sampler, not "
            f"{method!r}. A filter goes in inference=."
        )
    if method is not None and inference is not None:
        raise InputError("ParticleGibbs runs its own filter, so pass either method= or inference=.")


def _explain_start(
    target: _Target, data: Data | Sequences, method: ParticleGibbs | None, key: PRNGKeyArray
) -> NoReturn:
    check_prior_densities(target.model, target.precision)
    inference = target.inference if method is None else ParticleFilter(method.particles)
    found = run_once(tasks.log_likelihood, with_key(inference, key), target.model, data, None)[1]
    if method is not None and math.isfinite(found):
        raise InputError(
            "ParticleGibbs needs the density of a path, but initial or transition has none: some "
            "part of the state has no noise. Leave out method= for the marginal sampler."
        )
    raise InputError(
        "The likelihood is zero at the model's values, so no chain can start there. Start from "
        "values that fit the data better, or use more particles."
    )


def _arranged(groups: tuple[PyTree, ...], data: Data | Sequences) -> PyTree:
    """Paths as `sample_posterior` gives them, with the chains and draws for its samples."""
    if isinstance(groups[0], np.ndarray):
        axes = 3 if isinstance(data, Data) else 4
        groups = tuple(paths.reshape(*paths.shape[:axes], -1) for paths in groups)
    if isinstance(data, Data):
        return groups[0]
    groups = jax.tree.map(lambda paths: np.moveaxis(paths, 2, 0), groups)
    return jax.tree.map(lambda *own: list(by_series(own, data.places, time_axis=2)), *groups)


def mcmc(
    model: StateSpaceModel,
    y: Any,
    *,
    key: PRNGKeyArray,
    inputs: Any = None,
    inference: Method | None = None,
    method: ParticleGibbs | None = None,
    num_samples: int = 2000,
    warmup: int = 1000,
    chains: int = 4,
    thin: int = 1,
    paths: bool = False,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Chains:
    """Draw the wrapped parameters from their posterior, with no need of gradients.

    Args:
        model: Chains start around its wrapped values. Those of endless range need a prior.
        y: One series, or `Sequences` that share the model.
        key: The source of all draws.
        inputs: A row for each step.
        inference: The method that computes the likelihood. With a particle filter the
            posterior is exact, although the likelihood is only estimated.
        method: `ParticleGibbs(particles)`, in place of marginal Metropolis-Hastings.
        num_samples: How many draws each chain keeps.
        warmup: How many iterations before those tune the proposal, and are dropped.
        chains: How many chains run side by side.
        thin: How many iterations there are to each draw that is kept.
        paths: Whether to keep a path of the states with each draw.
        mesh: The devices over which to spread the chains.
        progress: Whether to show a bar. By default, only in a terminal or notebook.
    """
    counts = {"warmup": warmup, "num_samples": num_samples, "thin": thin, "chains": chains}
    *schedule, chains = (check_count(count, name) for name, count in counts.items())
    _check_method(method, inference)
    tasks.check_is_model(model)
    if not isinstance(mesh, Mesh | None):
        raise InputError(f"mesh must be a jax.sharding.Mesh, not a {type(mesh).__name__}.")
    data = as_series(y, inputs, None, model=model)
    if is_traced((model, data, check_key(key))):
        raise InputError("mcmc runs from Python, so it cannot be traced. It compiles what it uses.")
    model = own_copy(model)
    kinds = Layout.of(model).kinds
    _check_priors(model)
    if isinstance(data, Data):
        target = _Target(model, data, Batching(None, None, 0), inference, bool(paths))
    else:
        target = _Target(model, data.groups, Batching.of(model, data, None), inference, bool(paths))
    precision = target.precision
    with precision.scope():
        position = position_of(model).astype(precision.dtype)
        walkers = Walkers(method or Marginal(), target, position, chains, key, mesh)
        if not walkers.start():
            _explain_start(target, data, method, key)
        run = sample(walkers, kinds, Schedule(*schedule), progress)
    found = Chains(model, run, _arranged(run.points.path, data) if paths else None, precision)
    if not found.mixed:
        warnings.warn(" ".join(found.notes()), MixingWarning, stacklevel=2)
    return found
