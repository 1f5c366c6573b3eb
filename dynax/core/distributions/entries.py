"""What any distribution says of each entry of a draw, taken alone."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from dynax.core.distributions.gaussian import MultivariateNormal, Normal
from dynax.core.distributions.stacks import draw_like, simplest
from dynax.core.errors import InputError


def _entrywise(distribution: Any) -> Any:
    distribution = simplest(distribution)
    if isinstance(distribution, MultivariateNormal):
        return Normal(distribution.mean, jnp.sqrt(distribution.variance))
    return distribution


def entry_cdf(distribution: Any, value: Array) -> Float[Array, "..."]:
    """The probability that each entry is at most `value`."""
    try:
        return _entrywise(distribution).cdf(value)
    except (AttributeError, NotImplementedError) as error:
        name = type(getattr(distribution, "stack", distribution)).__name__
        raise InputError(f"This needs a cdf(value), which a {name} lacks.") from error


def entry_sf(distribution: Any, value: Array) -> Float[Array, "..."]:
    """The probability that each entry is above `value`. Without an `sf`, it is 1 less the cdf."""
    own = getattr(_entrywise(distribution), "sf", None)
    return own(value) if own else 1 - entry_cdf(distribution, value)


def whole_entries(distribution: Any) -> Bool[np.ndarray, "..."]:
    """Which entries are whole numbers: those drawn as integers, or marked by `is_discrete`."""
    like = draw_like(distribution)
    if not jnp.issubdtype(like.dtype, jnp.floating):
        return np.ones(like.shape, bool)
    return np.broadcast_to(getattr(distribution, "is_discrete", False), like.shape)


def circular_entries(distribution: Any) -> Bool[np.ndarray, " m"] | np.bool_:
    """Which entries are directions, whose mean and variance are circular; False if none is."""
    distribution = simplest(distribution)
    # NumPyro marks a direction by its support.
    is_foreign = type(getattr(distribution, "support", None)).__name__ == "_Circular"
    marks = getattr(distribution, "is_circular", is_foreign)
    if not np.any(marks):
        return np.False_
    return np.broadcast_to(marks, draw_like(distribution).shape).ravel()
