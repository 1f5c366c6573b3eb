"""Markov-switching autoregressions and regressions (Hamilton 1989), ready to be fitted."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from dynax.core.checks import check_count
from dynax.core.data import Data
from dynax.core.parameters.moving import moved_to
from dynax.models.columns import Columns, as_columns
from dynax.models.discrete.autoregression import Autoregression, Dynamics, Sizes
from dynax.models.discrete.autoregressive_hmm import check_parameters
from dynax.models.discrete.chain import as_initial_probs
from dynax.models.discrete.covariates import WithCovariates
from dynax.models.discrete.many_maxima import ManyMaxima
from dynax.models.quantities import Shape
from dynax.models.ready import markov_starts
from dynax.models.ready.arguments import whole_numbers
from dynax.models.ready.markov_arguments import (
    as_numbers,
    as_switching,
    as_transitions,
    choose_constant,
    shapes_of,
)
from dynax.models.ready.part import left_out
from dynax.models.starts import Start, stationary

_NUMBERS = ("mean", "intercept", "ar", "variance", "coefficients", "shared_coefficients")


class MarkovSwitching(ManyMaxima, Autoregression):
    """Make one with `markov_switching`. A parameter that the model lacks is None."""

    mean: Any
    intercept: Any
    coefficients: Any
    shared_coefficients: Any
    ar: Any
    variance: Any
    regressors: Columns | None
    shared_regressors: Columns | None
    regimes: int = eqx.field(static=True)
    order: int = eqx.field(static=True)
    series: int = eqx.field(static=True)
    switching: tuple[str, ...] = eqx.field(static=True)
    """The parameters that lead with the regimes."""
    to_guess: tuple[str, ...] = eqx.field(static=True)
    """The parameters for which neither the user nor a fit has given a start."""

    @property
    def sizes(self) -> Sizes:
        """The numbers of regimes, lags and series."""
        switches = self.mean is not None and bool({"mean", "coefficients"} & set(self.switching))
        return Sizes(self.regimes, self.order, self.series, switches)

    def full_shape(self, name: str) -> Shape:
        """The shape of a parameter with an axis for the regimes, and those for the series."""
        m, columns = self.series, getattr(self, name.replace("coefficients", "regressors"))
        own = (m, columns.count) if isinstance(columns, Columns) else (m,)
        own = {"ar": (self.order, m, m), "variance": (m, m)}.get(name, own)
        return (self.regimes if name in self.switching else 1, *own)

    def _full(self, name: str) -> Array:
        value, shape = getattr(self, name), self.full_shape(name)
        if value is None:
            return jnp.zeros((self.regimes, *shape[1:]), self._full("variance").dtype)
        return jnp.broadcast_to(jnp.reshape(value, shape), (self.regimes, *shape[1:]))

    def dynamics(self, u: PyTree | None) -> Dynamics:
        """This step's parameters. The regressors add to the mean if there is one."""
        offsets = {name: self._full(name) for name in ("mean", "intercept")}
        for name, columns in self.columns().items():
            effect = jnp.sum(self._full(name) * columns(u)[None, None], axis=-1)
            offsets[self.constant] += effect
        return Dynamics(**offsets, ar=self._full("ar"), variance=self._full("variance"))

    @property
    def constant(self) -> str:
        """Which of "mean" and "intercept" the model has."""
        return "intercept" if self.mean is None else "mean"

    def columns(self) -> dict[str, Columns]:
        """The regressors, by the name of their coefficients."""
        named = {"coefficients": self.regressors, "shared_coefficients": self.shared_regressors}
        return {name: columns for name, columns in named.items() if columns is not None}

    def check_values(self, inputs: PyTree | None = None, first_step: int = 0) -> None:
        """Refuse invalid probabilities, coefficients and variances."""
        super().check_values(inputs, first_step)
        named = {name: getattr(self, name) for name in _NUMBERS}
        check_parameters(axes=("regime",) * ("variance" in self.switching), **named)

    @property
    def has_guesses(self) -> bool:
        """Whether some parameter was left to its default start."""
        return bool(self.to_guess)

    @property
    def default_restarts(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        """The starts are made for two regimes and a constant chain, and are rougher for more."""
        is_simple = self.regimes <= 2 and not callable(self.transition_matrix)
        return 1 if is_simple and self.is_interchangeable else ManyMaxima.default_restarts

    @property
    def is_interchangeable(self) -> bool:
        """Whether nothing that the user gave tells one regime from another."""
        own = {"transition_matrix", *self.switching}
        return isinstance(self.initial_probs, Start) and own <= set(self.to_guess)

    def draws(self, series: list[Data], count: int, random: np.random.Generator) -> list[Any]:
        """The start that is likeliest to succeed, and `count` that differ from it."""
        return [self._started_at(x) for x in markov_starts.starts(self, series, count, random)]

    def _started_at(self, guesses: dict[str, np.ndarray]) -> MarkovSwitching:
        moved = {}
        for name in self.to_guess:
            default, guess = getattr(self, name), guesses[name]
            if isinstance(default, WithCovariates):
                moved[name] = default.at_baseline(guess)
            else:
                guess = guess if name == "transition_matrix" else guess[: self.full_shape(name)[0]]
                moved[name] = moved_to(default, guess.reshape(default.shape))
        return dataclasses.replace(self, to_guess=(), **moved)

    def in_order(self, fitted: MarkovSwitching, series: list[Data]) -> MarkovSwitching:
        """The regimes from the lowest to the highest, unless the user has told them apart."""
        if not self.is_interchangeable:
            return fitted
        order = np.argsort(markov_starts.heights(fitted, series), kind="stable")
        if (order == np.arange(self.regimes)).all():
            return fitted
        moved = {name: _permuted(getattr(fitted, name), order) for name in self.switching}
        matrix = _permuted(fitted.transition_matrix, np.ix_(order, order))
        return dataclasses.replace(fitted, transition_matrix=matrix, **moved)


def _permuted(parameter: Any, index: Any) -> Any:
    if not isinstance(parameter, WithCovariates):
        return moved_to(parameter, parameter.value[index])
    parts = {
        name: _permuted(getattr(parameter, name), index) for name in ("intercept", "coefficients")
    }
    return dataclasses.replace(parameter, **parts)


def markov_switching(
    regimes: int = 2,
    order: int = 0,
    *,
    switching: str | Iterable[str] = "mean",
    regressors: int | str | Iterable[str] | None = None,
    shared_regressors: int | str | Iterable[str] | None = None,
    transition_regressors: int | str | Iterable[str] | None = None,
    series: int = 1,
    mean: Any = None,
    intercept: Any = None,
    coefficients: Any = None,
    shared_coefficients: Any = None,
    ar: Any = None,
    variance: Any = None,
    transition_matrix: Any = None,
    initial_probs: Any = None,
) -> MarkovSwitching:
    """An autoregression of this `order`, on any regressors, whose parameters follow a chain.

    With `level` for the mean or the intercept, plus the regressors' effects, the forms are

        mean:       y[t] - level[t] = ar[0] (y[t-1] - level[t-1]) + ... + N(0, variance)
        intercept:  y[t] = level[t] + ar[0] y[t-1] + ... + N(0, variance)

    The model has a mean if that is given or switches, and otherwise an intercept. A parameter
    that is None is learned from a start found in the data, one that is wrapped is learned from
    there, and a number is held. One that switches leads with the regimes.

    Args:
        regimes: How many there are.
        order: The number of lags. That many first steps are conditioned on.
        switching: Which of "mean" or "intercept", "ar" and "variance" differ between regimes.
        regressors: Inputs whose coefficients switch: the number of columns, or their names.
        shared_regressors: Inputs whose coefficients do not.
        transition_regressors: Inputs that move each row of `transition_matrix`, by a logit.
        series: How many are observed. Several give each parameter their axes.
        mean: (regimes,), or a number if it does not switch.
        intercept: Likewise.
        coefficients: (regimes, regressors).
        shared_coefficients: (shared_regressors,).
        ar: (order,), or (regimes, order) if it switches.
        variance: A number, or (regimes,) if it switches.
        transition_matrix: As in `HMM`.
        initial_probs: As in `HMM`. The default is `stationary()`.
    """
    regimes, series = check_count(regimes, "regimes"), check_count(series, "series")
    (order,) = whole_numbers([order], "order", "a whole number from 0")
    switching = as_switching(switching, order, regressors is not None)
    own = None if regressors is None else as_columns(regressors, "regressors")
    shared = (
        None if shared_regressors is None else as_columns(shared_regressors, "shared_regressors")
    )
    given = {"mean": mean, "intercept": intercept, "ar": ar, "variance": variance}
    given |= {"coefficients": coefficients, "shared_coefficients": shared_coefficients}
    shapes = shapes_of(choose_constant(given, switching), order, series, own, shared)
    numbers = as_numbers(given, shapes, switching, regimes)
    initial_probs = as_initial_probs(stationary() if initial_probs is None else initial_probs)
    model = MarkovSwitching(
        initial_probs,
        as_transitions(transition_matrix, transition_regressors, initial_probs, regimes),
        **numbers,
        regressors=own,
        shared_regressors=shared,
        regimes=regimes,
        order=order,
        series=series,
        switching=switching,
        to_guess=left_out(**{x: given[x] for x in shapes}, transition_matrix=transition_matrix),
    )
    model.check_values()
    return model
