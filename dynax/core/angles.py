"""Vectors some of whose entries are angles, in radians."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from dynax.core.errors import InputError

Angles = tuple[int, ...]
"""The positions of the angles in a vector."""


def as_angles(given: Any, name: str) -> Angles:
    """A user's position, or list of positions."""
    positions = np.atleast_1d(given)
    if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
        raise InputError(f"{name} must list the positions of angles, such as [2], not {given!r}.")
    return tuple(map(int, positions))


def angle_mask(angles: Angles, size: int) -> Bool[np.ndarray, " size"]:
    """Which entries of a vector are angles."""
    if any(not -size <= position < size for position in angles):
        raise InputError(f"Angles are declared at {list(angles)}, but there are {size} entries.")
    return np.isin(np.arange(size), [position % size for position in angles])


def wrap(x: Float[Array, "*k n"], angles: Angles) -> Float[Array, "*k n"]:
    """`x`, with its angles brought into [-pi, pi]."""
    if not angles:
        return x
    turns = lax.stop_gradient(jnp.round(x * (0.5 / math.pi)))
    mask = np.broadcast_to(angle_mask(angles, x.shape[-1]), (1,) * (x.ndim - 1) + x.shape[-1:])
    return x - jnp.where(mask, 2 * math.pi * turns, 0)
