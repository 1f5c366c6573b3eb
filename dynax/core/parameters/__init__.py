"""Wrappers that mark the leaves of a model which `fit` learns.

A wrapper takes a value on its natural scale and stores unconstrained numbers, so that
any step of any optimiser leaves a variance positive and a row of probabilities summing
to 1. `unwrap` turns a wrapped model back into a plain one.
"""

from dynax.core.parameters.base import Parameter, unwrap
from dynax.core.parameters.bounded import interval, positive, simplex
from dynax.core.parameters.covariance import covariance
from dynax.core.parameters.free import free
from dynax.core.parameters.stable import invertible, stable

__all__ = [
    "Parameter",
    "covariance",
    "free",
    "interval",
    "invertible",
    "positive",
    "simplex",
    "stable",
    "unwrap",
]
