"""A parameter that depends on the inputs, as in a generalised linear model.

    link(value) = intercept + coefficients @ regressors

With the softmax link on a transition matrix, each row is a multinomial logit.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from dynax.core.checks import covariance_slack
from dynax.core.errors import InputError
from dynax.core.parameters import Parameter, free
from dynax.core.parameters.bounded import Interval
from dynax.core.parameters.moving import moved_to
from dynax.models.columns import Columns, as_columns
from dynax.models.ready.arguments import as_parameter, known_value, learned_entries

_INVERSE_LINKS = {
    "identity": lambda x: x,
    "log": jnp.exp,
    "logit": jax.nn.sigmoid,
    "softmax": jax.nn.softmax,
}
_LINKS_OF_WRAPPERS = {"free": "identity", "positive": "log", "simplex": "softmax"}


class WithCovariates(eqx.Module):
    """A function of the input `u`. Make one with `with_covariates`."""

    intercept: Any
    coefficients: Any
    """Shaped like the value, with a last axis for the regressors. Axes of length 1 are shared."""
    allowed: Any
    """Under the softmax link, 0 for each probability that is always 0, and otherwise 1."""
    regressors: Columns
    link: str = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the value."""
        return self.intercept.shape

    def __call__(self, u: PyTree) -> Float[Array, "..."]:
        """The value at one step's input. The parameters must have been unwrapped."""
        row = jnp.broadcast_to(self.regressors(u), self.coefficients.shape)
        predictor = self.intercept + jnp.sum(self.coefficients * row, axis=-1)
        if self.allowed is not None:
            predictor = jnp.where(self.allowed > 0, predictor, -jnp.inf)
        return _INVERSE_LINKS[self.link](predictor)

    def at_baseline(self, value: np.ndarray) -> WithCovariates:
        """With its learned intercept moved, so as to give `value` where the regressors are 0."""
        intercept = moved_to(self.intercept, _linked(value, self.link))
        return dataclasses.replace(self, intercept=intercept)


def _choose_link(value: Any, link: str | None) -> str:
    if link is None and isinstance(value, Interval):
        link = "logit" if np.all(value.lower == 0) and np.all(value.upper == 1) else None
    elif link is None:
        link = _LINKS_OF_WRAPPERS.get(getattr(value, "maker", ""))
    if link not in _INVERSE_LINKS:
        raise InputError(
            f"link must be one of {list(_INVERSE_LINKS)}, not {link!r}. It may be left out for a "
            "value in dx.free, dx.positive, dx.simplex or dx.interval(value, 0, 1)."
        )
    return link


def _references(allowed: Bool[np.ndarray, "... k"]) -> Bool[np.ndarray, "... k"]:
    """The entry of each row whose logit is 0: staying if that is allowed, or else the first."""
    is_square = allowed.ndim == 2 and len(allowed) == allowed.shape[1]
    rank = allowed * (1 + np.eye(len(allowed))) if is_square else allowed
    return rank.argmax(-1)[..., None] == np.arange(allowed.shape[-1])


def _linked(value: np.ndarray, link: str) -> np.ndarray:
    """The value on the scale of its link, where it must be finite."""
    with np.errstate(all="ignore"):
        if link == "softmax":
            sums_to_1 = np.abs(value.sum(-1) - 1) <= covariance_slack(value.dtype)
            if not (value.ndim and (value >= 0).all() and sums_to_1.all()):
                raise InputError(f"The softmax link needs rows of probabilities, not {value}.")
            reference = np.sum(value * _references(value > 0), axis=-1, keepdims=True)
            return np.log(np.where(value > 0, value / reference, 1))
        odds = value / (1 - value) if link == "logit" else value
        linked = value if link == "identity" else np.log(odds)
    if not np.isfinite(linked).all():
        needed = "above 0" if link == "log" else "strictly between 0 and 1"
        raise InputError(f"The {link} link needs values {needed}, not {value}.")
    return linked


def _as_coefficients(given: Any, held: Bool[np.ndarray, "..."], columns: Columns) -> Any:
    full = (*held.shape, columns.count)
    if given is None:
        return free(np.zeros(full), fixed=np.broadcast_to(held[..., None], full))
    given = as_parameter(given, "coefficients", None)
    fits = len(given.shape) == len(full) and given.shape[-1] == columns.count
    if not fits or any(own not in (1, size) for own, size in zip(given.shape, full, strict=True)):
        raise InputError(
            f"coefficients has shape {given.shape}, but must have shape {full}: that of the "
            "value, and then one for each regressor. An axis of length 1 is shared."
        )
    return given


def with_covariates(
    value: Any, regressors: Any, *, link: str | None = None, coefficients: Any = None
) -> WithCovariates:
    """A transition matrix, or a parameter of the emissions, that moves with the inputs.

        dx.HMM(
            initial_probs=[0.5, 0.5],
            transition_matrix=dx.with_covariates(dx.simplex([[0.9, 0.1], [0.2, 0.8]]), 1),
            emissions=dx.Poisson(dx.with_covariates(dx.positive([2.0, 9.0]), 1)),
        )

    Args:
        value: The value where the regressors are 0, which gives the intercept. It is learned
            if it is wrapped. Probabilities of 0 stay 0 at every input.
        regressors: The number of columns in an array of inputs, or names in a dict.
        link: "identity", "log", "logit" or "softmax". The default follows the wrapper.
        coefficients: Known numbers, or `dx.free(...)`. By default they are learned from 0.
    """
    value, columns = as_parameter(value, "value", None), as_columns(regressors, "with_covariates")
    link, known = _choose_link(value, link), known_value(value)
    if known is None:
        raise InputError("with_covariates needs a concrete value, so call it outside jit and grad.")
    if getattr(value, "prior", None) is not None:
        raise InputError("The value's prior does not carry over to the intercept. Leave it out.")
    intercept, allowed, held = _linked(known, link), None, np.zeros(known.shape, bool)
    if link == "softmax":
        allowed, held = (known > 0).astype(known.dtype), (known == 0) | _references(known > 0)
    if isinstance(value, Parameter):
        fixed = ~learned_entries(value)
        if link == "softmax" and (fixed & (known > 0) & (known < 1)).any():
            raise InputError("Of probabilities that move with the inputs, only 0 can be fixed.")
        intercept = free(intercept, fixed=held | fixed)
    slopes = _as_coefficients(coefficients, held, columns)
    return WithCovariates(intercept, slopes, allowed, columns, link)
