"""The E-step of EM on one series, or on many that share a model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from dynax.api.batching import Batching
from dynax.core.data import Data
from dynax.core.packing import Group
from dynax.learning.em.family import Family, Term, Total
from dynax.learning.minibatches import Sample
from dynax.models.base import StateSpaceModel
from dynax.numerics.sharding import map_rows

Found = tuple[PyTree, Float[Array, ""]]
"""Statistics and a log-likelihood."""


def _pooled(family: Family, stack: Found) -> Found:
    return family.pool(stack[0]), stack[1].sum()


def _of_rows(
    function: Callable[..., PyTree], batching: Batching, model: Any, group: Group, *own: PyTree
) -> PyTree:
    """`function(model, data, *own)` for each series of a group, and zeros for its padding."""

    def of_row(model: StateSpaceModel, rows: tuple) -> PyTree:
        row, *own = rows
        found = function(model, row.data, *own)
        return jax.tree.map(lambda x: jnp.where(row.series >= 0, x, jnp.zeros_like(x)), found)

    model = batching.model_for(model, group.data.y.shape[1])
    return map_rows(of_row, batching.mesh, model, (group, *own))


def _summed(stacks: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: sum(leaf.sum(axis=0) for leaf in leaves), *stacks)


def _over_one(batching: Batching, data: Data, statistics: PyTree) -> Total:
    return lambda term, model: term(batching.model_for(model, len(data.y)), data, statistics)


def _over_many(batching: Batching, sample: Sample, stacks: list[PyTree]) -> Total:
    def total(term: Term, model: StateSpaceModel) -> PyTree:
        pairs = zip(sample.groups, stacks, strict=True)
        return _summed([_of_rows(term, batching, model, *pair) for pair in pairs])

    return total


def expect(
    family: Family, settings: tuple[Batching, Any], model: StateSpaceModel, data: Data | Sample
) -> Found:
    """The statistics and the log-likelihood of all the data of an objective."""
    batching = settings[0]
    if isinstance(data, Data):
        statistics, log_likelihood = family.expect(batching.model_for(model, len(data.y)), data)
        if family.rereads:
            return _over_one(batching, data, statistics), log_likelihood
        return statistics, log_likelihood
    stacks = [_of_rows(family.expect, batching, model, group) for group in data.groups]
    if family.rereads:
        statistics, log_likelihoods = map(list, zip(*stacks, strict=True))
        return _over_many(batching, data, statistics), _summed(log_likelihoods)
    each = [_pooled(family, stack) for stack in stacks]
    return _pooled(family, jax.tree.map(lambda *leaves: jnp.stack(leaves), *each))
