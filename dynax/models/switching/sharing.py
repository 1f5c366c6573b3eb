"""Telling a quantity that switches from one that all regimes share.

A shared quantity has a shape that `LinearGaussian` takes, and one that switches has a
further leading axis. A matrix with two axes is always one shared matrix. Where a shape
fits both readings, the user has to mark it.
"""

from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from dynax.core.errors import InputError
from dynax.core.time_variation import is_per_step
from dynax.models.quantities import Shape, step_shape

_VECTORS, _COVARIANCES, _CONTROLS = ("m0", "b", "d"), ("Q", "R", "P0"), ("B", "D")


class Marked(eqx.Module):
    """A quantity, and whether it switches. Make one with `per_regime` or `shared`."""

    value: Any
    switches: bool = eqx.field(static=True)


def per_regime(values: Any) -> Marked:
    """Mark a quantity as switching: `values[k]` is its value in regime `k`.

    A function of `u` returns the K values. `per_step` entries have the shape (T, K, ...).
    """
    return Marked(values, True)


def shared(value: Any) -> Marked:
    """Mark a quantity as the same in every regime."""
    return Marked(value, False)


class Sizes(NamedTuple):
    """The numbers of regimes, of a quantity's rows and of states, where they are known."""

    regimes: int | None
    rows: int | None
    states: int | None


def _ambiguous(name: str, shape: Shape, as_shared: str, as_switching: str) -> InputError:
    return InputError(
        f"{name} has shape {shape}, which could be {as_shared} for all regimes, or "
        f"{as_switching} for each. Pass dx.shared({name}) or dx.per_regime({name})."
    )


def _is_one_number(quantity: Any) -> bool:
    """Whether both readings of a vector give the same model."""
    return isinstance(quantity, np.ndarray) and bool(np.ptp(quantity) == 0)


def _refuse_both(name: str, quantity: Any, shape: Shape, sizes: Sizes) -> None:
    """Refuse K numbers that could be one for each row as well as one for each regime."""
    if shape == (sizes.regimes,) and sizes.rows in (*shape, None) and not _is_one_number(quantity):
        if name in _COVARIANCES:
            raise _ambiguous(name, shape, "a diagonal", "a multiple of the identity")
        raise _ambiguous(name, shape, "one vector", "a number")


def _covariance_switches(name: str, quantity: Any, shape: Shape, sizes: Sizes) -> bool:
    if len(shape) == 1:
        _refuse_both(name, quantity, shape, sizes)
        return shape[0] == sizes.regimes and sizes.rows not in (shape[0], None)
    values = quantity.values if is_per_step(quantity) else quantity
    if shape == (sizes.regimes,) * 2 != (1, 1) and getattr(values, "maker", None) == "positive":
        raise _ambiguous(name, shape, "a matrix", "a diagonal")
    # K diagonals always need a mark, or they would pass for one matrix once the size is K.
    return shape[0] > 1 == shape[1]


def switches(name: str, quantity: Any, sizes: Sizes) -> bool:
    """Whether an unmarked quantity leads with the regimes."""
    shape, most = step_shape(quantity), 1 if name in _VECTORS else 2
    if not shape or len(shape) > most:
        return bool(shape)
    if name in _CONTROLS:
        if sizes.rows == 1 and shape == (sizes.regimes,) != (1,):
            raise _ambiguous(name, shape, f"a row over {shape[0]} inputs", "a number")
        return sizes.rows == 1 and len(shape) == 2 and shape[0] > 1
    if len(shape) == 1 and (name == "F" or (sizes.states if name == "H" else sizes.rows) == 1):
        return shape != (1,)
    if name in _COVARIANCES:
        return _covariance_switches(name, quantity, shape, sizes)
    if name in ("b", "d"):
        _refuse_both(name, quantity, shape, sizes)
    return name == "F" and shape[0] > 1 == shape[-1]
