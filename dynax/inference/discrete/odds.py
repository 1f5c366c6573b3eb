"""What a filter on finitely many states carries from step to step."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from dynax.core.arrays import AnyArray
from dynax.core.precision import cast
from dynax.models.discrete.base import DiscreteModel, Past
from dynax.numerics.semirings import safe_log


class Odds(NamedTuple):
    """The distribution of the expanded state at `step`, as logarithms, which lose no state."""

    log_probs: Float[AnyArray, " S"]
    past: Past | None
    step: Int[AnyArray, ""]

    @classmethod
    def first(cls, model: DiscreteModel, u: PyTree | None, dtype: Any) -> Odds:
        """Those before any observation."""
        shape = model.past_shape
        past = None if shape is None else jnp.full(shape, jnp.nan, dtype)
        return cls(safe_log(cast(model.first_probs(u), dtype)), past, jnp.int32(0))

    @property
    def probs(self) -> Float[AnyArray, " S"]:
        """The probabilities."""
        return (np if isinstance(self.log_probs, np.ndarray) else jnp).exp(self.log_probs)

    mean = probs

    @property
    def cov(self) -> Float[AnyArray, "S S"]:
        """With `mean`, the moments of the vector that is 1 at the state and 0 elsewhere."""
        probs = self.probs
        return probs.__array_namespace__().diag(probs) - probs[:, None] * probs[None, :]


def log_emissions(
    model: DiscreteModel, y: Float[Array, " m"], u: PyTree | None, past: Past | None
) -> Float[Array, " S"]:
    """The model's, or zeros at a step that is conditioned on because its past has a gap."""
    if past is not None:
        gaps = jnp.isnan(past)
        y, past = jnp.where(gaps.any(), jnp.nan, y), jnp.where(gaps, 0, past)
    found = model.log_emissions(y, u, past).astype(y.dtype)
    return jnp.where(jnp.isinf(y).any(), jnp.nan, found)
