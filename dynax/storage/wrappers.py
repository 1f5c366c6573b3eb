"""Wrapped arrays, saved as the arguments of the public function that makes them.

Those are on the natural scale, and are what the file means. But the way back to the raw
numbers rounds, and is closed to a value that has rounded onto its bound. So the raw numbers
are saved too, under the name of their coordinates, and used if they still give the value.
"""

from typing import Any

import numpy as np

from dynax.core import parameters
from dynax.core.parameters.base import ArrayParameter, Mask
from dynax.core.parameters.bounded import Interval, Positive, Simplex
from dynax.core.parameters.covariance import Covariance
from dynax.core.parameters.free import Free
from dynax.core.parameters.stable import Autoregression, PartlyFixed, StableMatrix
from dynax.core.precision import on_host
from dynax.storage.codecs import Fields, by_fields

MAKERS = {
    "free": parameters.free,
    "positive": parameters.positive,
    "interval": parameters.interval,
    "covariance": parameters.covariance,
    "simplex": parameters.simplex,
    "stable": parameters.stable,
    "invertible": parameters.invertible,
}

COORDINATES: dict[str, type[ArrayParameter]] = {
    "plain": Free,
    "logarithms": Positive,
    "logits": Interval,
    "spherical": Covariance,
    "stick_breaking": Simplex,
    "partial_autocorrelations": Autoregression,
    "ansley_kohn": StableMatrix,
    "plain_if_stable": PartlyFixed,
}
"""A wrapper whose raw numbers change their meaning takes a new name here."""

_NAMES = {cls: name for name, cls in COORDINATES.items()}


def is_wrapper(node: Any) -> bool:
    """Whether `node` is one of dynax's wrapped arrays."""
    return type(node) in _NAMES


def wrapper_fields(parameter: ArrayParameter) -> Fields:
    """The arguments of the wrapper's maker, and its `coordinates`."""
    stored = by_fields(type(parameter)).fields(parameter)
    del stored["fixed"], stored["maker"], stored["prior"]
    bounds = ("lower", "upper") if parameter.maker == "interval" else ()
    return {
        "value": on_host(parameter).value,
        **{bound: stored[bound] for bound in bounds},
        "fixed": parameter.fixed.array,
        "prior": parameter.prior,
        "coordinates": {"name": _NAMES[type(parameter)], **stored},
    }


def wrapper(maker: str, coordinates: Fields | None = None, **arguments: Any) -> Any:
    """The wrapper that has these fields."""
    stored = dict(coordinates or {})
    if cls := COORDINATES.get(stored.pop("name", None)):
        fixed, prior = Mask.of(arguments["fixed"]), arguments["prior"]
        exact = by_fields(cls).build(maker=maker, fixed=fixed, prior=prior, **stored)
        value, saved = on_host(exact).value, np.asarray(arguments["value"])
        slack = np.sqrt(np.finfo(saved.dtype).eps) * np.abs(np.nan_to_num(saved)).max(initial=0)
        if np.allclose(value, saved, rtol=0, atol=slack, equal_nan=True):
            return exact
    return MAKERS[maker](**arguments)
