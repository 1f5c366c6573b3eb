"""The E-step of EM on one series, or on many that share a model."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from dynax.api.batching import Batching
from dynax.core.data import Data
from dynax.core.sequences import Group
from dynax.learning.em.family import Family
from dynax.learning.minibatches import Sample
from dynax.models.base import StateSpaceModel
from dynax.numerics.sharding import map_rows

Found = tuple[PyTree, Float[Array, ""]]
"""Statistics and a log-likelihood."""


def _pooled(family: Family, stack: Found) -> Found:
    return family.pool(stack[0]), stack[1].sum()


def _of_group(family: Family, batching: Batching, model: StateSpaceModel, group: Group) -> Found:
    def of_row(model: StateSpaceModel, row: Group) -> Found:
        found = family.expect(model, row.data)
        return jax.tree.map(lambda leaf: jnp.where(row.series >= 0, leaf, 0), found)

    model = batching.model_for(model, group.data.y.shape[1])
    return _pooled(family, map_rows(of_row, batching.mesh, model, group))


def expect(
    family: Family, settings: tuple[Batching, Any], model: StateSpaceModel, data: Data | Sample
) -> Found:
    """The statistics and the log-likelihood of all the data of an objective."""
    batching = settings[0]
    if isinstance(data, Data):
        return family.expect(batching.model_for(model, len(data.y)), data)
    each = [_of_group(family, batching, model, group) for group in data.groups]
    return _pooled(family, jax.tree.map(lambda *leaves: jnp.stack(leaves), *each))
