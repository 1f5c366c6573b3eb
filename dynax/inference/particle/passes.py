"""Running a particle filter over a series, with a watch on its weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from dynax.core.data import Data
from dynax.inference.evidence import Evidence, Tally
from dynax.inference.failures import COLLAPSED
from dynax.inference.looping import Advance, as_scan, sum_scan
from dynax.models.base import StateSpaceModel
from dynax.numerics.scan import fused_scan

FEWEST = 2
"""With fewer effective particles than this, the weights have collapsed."""

_NEVER = np.int32(2**30)


class Watch(NamedTuple):
    """A `Tally`, and the first step at which the weights collapsed."""

    tally: Tally
    collapse: Int[Array, ""]

    @property
    def evidence(self) -> Evidence:
        """The log-likelihood so far, with any collapse in its `sound_steps`."""
        value, sound = self.tally.evidence
        step = jnp.where(value == -jnp.inf, sound, self.collapse)
        return Evidence(
            value, jnp.where(jnp.isnan(value) | (step == _NEVER), sound, COLLAPSED - step)
        )


def _watched(
    advance: Advance, model: StateSpaceModel, data: Data, first: Any
) -> tuple[Callable[..., Any], PyTree, PyTree]:
    """The arguments of a scan. `advance` keeps a pair: the step's ESS, and anything else."""
    step, (first, tally), rows = as_scan(advance, model, data, first)

    def watching(carry: tuple[Any, Watch], row: PyTree) -> tuple[tuple[Any, Watch], Any]:
        state, (before, collapse) = carry
        (state, tally), (log_density, (ess, kept)) = step((state, before), row)
        collapse = jnp.minimum(collapse, jnp.where(ess < FEWEST, before.sound_steps, _NEVER))
        return (state, Watch(tally, collapse)), (log_density, kept)

    return watching, (first, Watch(tally, jnp.asarray(_NEVER))), rows


def run(
    advance: Advance, model: StateSpaceModel, data: Data, first: Any
) -> tuple[Any, Any, Evidence]:
    """The state past the data, what each step kept beside its ESS, and the evidence."""
    (state, watch), (_, kept) = fused_scan(*_watched(advance, model, data, first))
    return state, kept, watch.evidence


def evidence(advance: Advance, model: StateSpaceModel, data: Data, first: Any) -> Evidence:
    """The evidence alone. Its gradient keeps each step's particles and nothing else."""
    return sum_scan(*_watched(advance, model, data, first))
