"""Searching from several starts, and keeping the best."""

import jax
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from dynax.core.parameters.base import Kind
from dynax.learning.layout import Layout

_SPREADS = {Kind.LOG: 2.5, Kind.ANGLE: 0.5}
"""The standard deviations by which starts differ, in the raw numbers that have no units."""


def generator(key: PRNGKeyArray | None) -> np.random.Generator:
    """A NumPy generator seeded by `key`, or by 0, so that drawing compiles nothing."""
    return np.random.default_rng(0 if key is None else np.asarray(jax.random.key_data(key)))


def draw_starts(layout: Layout, count: int, key: PRNGKeyArray | None) -> Float[np.ndarray, "s p"]:
    """The model's own start, and then `count` random ones around it."""
    if count == 0:
        return layout.start[None]
    # A free number varies by its own size; a zero by its array's, or by 1 if that is all zeros.
    sizes = np.abs(layout.start)
    means = np.bincount(layout.owners, sizes) / np.bincount(layout.owners).clip(1)
    typical = means[layout.owners]
    spreads = np.select([sizes > 0, typical > 0], [sizes, typical], 1.0)
    for kind, spread in _SPREADS.items():
        spreads[layout.kinds == kind] = spread
    random, shape = generator(key), (count, len(spreads))
    nearby = layout.start + spreads * random.standard_normal(shape)
    # A logistic logit is uniform between its bounds.
    drawn = np.where(layout.kinds == Kind.LOGIT, random.logistic(size=shape), nearby)
    return np.vstack([layout.start, drawn])


def best_starts(
    loss: Float[np.ndarray, "series s"], margin: Float[np.ndarray, "series s"]
) -> Int[np.ndarray, " series"]:
    """For each series, the first start whose loss is within its `margin` of the lowest."""
    return np.argmax(loss <= loss.min(axis=1, keepdims=True) + margin, axis=1)
