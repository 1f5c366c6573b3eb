"""Checking the arguments of `markov_switching`, and wrapping the parameters that are left out."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from dynax.core.errors import InputError
from dynax.core.parameters import covariance, free, simplex
from dynax.models.columns import Columns
from dynax.models.discrete.chain import count_regimes
from dynax.models.discrete.covariates import with_covariates
from dynax.models.quantities import Shape, as_quantity
from dynax.models.ready.arguments import as_parameter

_MAY_SWITCH = ("mean", "intercept", "ar", "variance")


def as_switching(switching: Any, order: int, has_regressors: bool) -> tuple[str, ...]:
    """The names of the parameters that lead with the regimes."""
    is_list = isinstance(switching, Iterable) and not isinstance(switching, str)
    names = list(switching) if is_list else [switching]
    if not all(isinstance(name, str) and name in _MAY_SWITCH for name in names):
        raise InputError(f"switching must name some of {list(_MAY_SWITCH)}, not {switching!r}.")
    if "ar" in names and not order:
        raise InputError('switching names "ar", but order is 0.')
    if not names and not has_regressors:
        raise InputError("Nothing switches, so the regimes are all alike. Name it in switching.")
    return tuple(name for name in _MAY_SWITCH if name in names) + ("coefficients",) * has_regressors


def _default(name: str, shape: Shape, switches: bool) -> Any:
    """A start that tells the regimes apart, for use without a fit."""
    rising = np.ones(shape)
    if switches:
        rising *= 1 + np.arange(shape[0]).reshape(-1, *(1,) * (len(shape) - 1))
    if name == "variance":
        return covariance(rising * np.eye(shape[-1]) if len(shape) > 1 else rising)
    return free(rising - 1 if name in ("mean", "intercept") else np.zeros(shape))


def as_transitions(matrix: Any, regressors: Any, initial_probs: Any, regimes: int) -> Any:
    """The transition matrix, which moves with any `regressors`."""
    if matrix is None:
        matrix = simplex(0.8 * np.eye(regimes) + 0.2 / regimes)
    matrix = as_quantity(matrix, "transition_matrix")
    if (found := count_regimes(initial_probs, matrix)) not in (None, regimes):
        raise InputError(f"regimes is {regimes}, but the chain's probabilities are for {found}.")
    return matrix if regressors is None else with_covariates(matrix, regressors, link="softmax")


def choose_constant(given: dict[str, Any], switching: tuple[str, ...]) -> str:
    """Which of "mean" and "intercept" the model has."""
    named = [x for x in ("mean", "intercept") if given[x] is not None or x in switching]
    if len(named) > 1:
        raise InputError(
            'The model has a mean or an intercept, not both. switching is "mean" by default.'
        )
    return named[0] if named else "intercept"


def shapes_of(
    constant: str, order: int, series: int, own: Columns | None, shared: Columns | None
) -> dict[str, Shape]:
    """One regime's share of each parameter that the model has."""
    rows = (series,) if series > 1 else ()
    shapes = {constant: rows, "variance": 2 * rows}
    if order:
        shapes["ar"] = (order, *rows, *rows)
    for name, columns in (("coefficients", own), ("shared_coefficients", shared)):
        if columns is not None:
            shapes[name] = (*rows, columns.count)
    return shapes


def as_numbers(
    given: dict[str, Any], shapes: dict[str, Shape], switching: tuple[str, ...], regimes: int
) -> dict[str, Any]:
    """Each parameter as the model stores it, or None if the model lacks it."""
    numbers: dict[str, Any] = dict.fromkeys(given)
    for name, value in given.items():
        if name in shapes:
            shape = (regimes,) * (name in switching) + shapes[name]
            value = _default(name, shape, name in switching) if value is None else value
            numbers[name] = as_parameter(value, name, [shape])
        elif value is not None:
            raise InputError(f"{name} is given, but there are no lags or regressors for it.")
    return numbers
