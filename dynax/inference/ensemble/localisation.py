"""Confining each observation's effect to the states near it.

A small ensemble shows correlations between distant variables that are only sampling noise.
They are tapered to zero by the fifth-order function of Gaspari and Cohn (1999).
"""

from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Int

from dynax.core.arrays import as_array
from dynax.core.checks import check_finite
from dynax.core.errors import InputError

_MOST_PAIRS = 10**8


class Neighbours(NamedTuple):
    """For each of some points, the variables within reach; idle places have no weight."""

    places: Int[Array | np.ndarray, "points k"]
    weights: Float[Array | np.ndarray, "points k"]


def gaspari_cohn(share: Float[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
    """The taper at a distance that is this `share` of its reach."""
    r = 2 * np.minimum(share, 1)
    near = np.polyval([-1 / 4, 1 / 2, 5 / 8, -5 / 3, 0, 1], r)
    far = (2 - r) ** 4 * (r**2 + 2 * r - 1 / 2) / (12 * np.maximum(r, 1))
    return np.where(r <= 1, near, far)


def _positions(given: Any, name: str) -> Float[np.ndarray, "points d"]:
    positions = np.asarray(as_array(given, name), float)
    if positions.ndim not in (1, 2) or positions.size == 0:
        raise InputError(f"{name} has shape {positions.shape}, but needs a position for each.")
    check_finite(positions, name)
    return positions.reshape(len(positions), -1)


def _neighbours(points: np.ndarray, among: np.ndarray, radius: float, period: Any) -> Neighbours:
    from scipy.spatial import KDTree  # Slow to import, and needed nowhere else.

    tree = KDTree(among, boxsize=period)
    most = int(np.max(tree.query_ball_point(points, radius, return_length=True)))
    if most * len(points) > _MOST_PAIRS:
        raise InputError(
            f"radius reaches {most:,} variables from each of {len(points):,} points, and the "
            f"limit is {_MOST_PAIRS:,} pairs. Use a smaller radius, or no localisation."
        )
    distances, places = tree.query(points, range(1, most + 1))  # pyright: ignore[reportArgumentType]
    return Neighbours(np.asarray(places, np.int32), gaspari_cohn(np.asarray(distances) / radius))


class Localisation(eqx.Module):
    """Where the states and the sensors are, and the `radius` past which they are unrelated.

    Positions have shape (count,) or (count, dimensions), and `sensors` defaults to `states`.
    `period` is the length at which each dimension wraps round, and 0 for one that does not.
    """

    of_sensors: Neighbours
    """Among the states, and after them the sensors."""
    of_states: Neighbours
    """Among the states."""

    def __init__(self, states: Any, sensors: Any = None, *, radius: float, period: Any = 0) -> None:
        states = _positions(states, "states")
        sensors = states if sensors is None else _positions(sensors, "sensors")
        period = np.asarray(as_array(period, "period"), float)
        if states.shape[1] != sensors.shape[1] or period.shape not in ((), states.shape[1:]):
            raise InputError(
                f"states, sensors and period have shapes {states.shape}, {sensors.shape} and "
                f"{period.shape}, which differ in the number of dimensions."
            )
        if not (0 < radius < np.inf and np.all((period >= 0) & (period < np.inf))):
            raise InputError(f"radius must be above 0 and period at least 0: {radius}, {period}.")
        both = np.concatenate([states, sensors])
        both -= both.min(axis=0)
        both = np.where(period > 0, both % np.where(period > 0, period, 1), both)
        states, sensors = np.split(both, [len(states)])
        self.of_sensors = _neighbours(sensors, both, radius, period)
        self.of_states = _neighbours(states, states, radius, period)

    def check_sizes(self, states: int, sensors: int) -> None:
        """Refuse a model with other numbers of states or sensors."""
        placed = len(self.of_states.places), len(self.of_sensors.places)
        if placed != (states, sensors):
            raise InputError(
                "localisation places {} states and {} sensors, ".format(*placed)
                + f"but the model has {states} and {sensors}."
            )
