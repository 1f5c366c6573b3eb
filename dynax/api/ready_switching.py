"""A switching linear model to learn, when only its sizes are known."""

from collections.abc import Iterable
from typing import Any, ClassVar, NoReturn

import equinox as eqx
import numpy as np
import paramax

from dynax.api.identifying import standardised_series
from dynax.core.checks import check_count
from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.parameters import covariance, free, positive, simplex
from dynax.learning.regime_subspace import Plan, identify_regimes
from dynax.models.base import StateSpaceModel
from dynax.models.discrete.many_maxima import ManyMaxima, Random, one_by_one
from dynax.models.equations import EMISSION, TRANSITION
from dynax.models.switching.linear import SwitchingLinearGaussian
from dynax.models.switching.sharing import per_regime, shared

_TRIES = 12
"""The sortings of the steps into regimes from which the first start is chosen."""


class UnstartedSwitching(ManyMaxima, StateSpaceModel, paramax.AbstractUnwrappable):
    """The sizes of a `SwitchingLinearGaussian`, whose values a fit draws from its data."""

    plan: Plan = eqx.field(static=True)
    sensors: int | None = eqx.field(static=True)
    diagonal: bool = eqx.field(static=True)

    default_restarts: ClassVar[int] = 0

    def initial(self, *_: Any, **__: Any) -> NoReturn:
        """There are no values yet."""
        raise InputError(
            "A dx.switching has no values until it has seen data. Use dx.fit(...).model, or "
            "model.started_from(y)."
        )

    transition = emission = unwrap = initial

    def draws(self, series: list[Data], count: int, random: np.random.Generator) -> list[Any]:
        """Each is drawn on its own."""
        return one_by_one(self._drawn, series, count, random)

    def _drawn(self, series: list[Data], random: Random) -> SwitchingLinearGaussian:
        """A wrapped model that roughly explains the series."""
        if self.sensors not in (None, (shape := series[0].y.shape)[1]):
            raise InputError(f"y has shape {shape}, but the model has sensors={self.sensors}.")
        (ys, y_mean, y_sd), (us, u_mean, u_sd) = standardised_series(series)
        tries = (_TRIES, np.random.default_rng(0)) if random is None else (1, random)
        found, (regimes, states, switching) = identify_regimes(ys, us, self.plan, *tries), self.plan

        B, D = found["B"] / u_sd, y_sd[:, None] * found["D"] / u_sd
        R = found["R"] * np.outer(y_sd, y_sd)
        values = {"F": found["F"], "Q": found["Q"], "H": y_sd[:, None] * found["H"]}
        values |= {"b": found["b"] - B @ u_mean, "d": y_mean + y_sd * found["d"] - D @ u_mean}
        values |= {"R": R.diagonal(axis1=1, axis2=2) if self.diagonal else R}
        values |= {"B": B, "D": D} if len(u_mean) else {}
        if missing := sorted({*switching} - {*values}):
            raise InputError(f"{missing[0]} is to switch, so inputs are needed.")

        def wrapped(name: str, each: np.ndarray) -> Any:
            value = each if name in switching else each[0]
            is_matrix = name == "Q" or (name == "R" and not self.diagonal)
            wrap = covariance if is_matrix else positive if name == "R" else free
            return (per_regime if name in switching else shared)(wrap(value))

        return SwitchingLinearGaussian(
            initial_probs=np.full(regimes, 1 / regimes),
            transition_matrix=simplex(found["transition_matrix"]),
            m0=shared(free(np.zeros(states))),
            P0=1.0,
            **{name: wrapped(name, each) for name, each in values.items()},
        )


def switching(
    regimes: int,
    states: int,
    sensors: int | None = None,
    *,
    switches: Iterable[str] = ("F", "b", "Q"),
    diagonal: bool = True,
) -> UnstartedSwitching:
    """A `SwitchingLinearGaussian` with everything to learn, from a start that `fit` finds.

        fit = dx.fit(dx.switching(3, 4), y, method=dx.EM(), inference=dx.Variational())

    Args:
        regimes: How many.
        states: The size of the state, which may be above or below the number of sensors.
        sensors: The columns that the data must have. By default, any number.
        switches: Those of F, b, B, Q, H, d, D and R that differ between the regimes.
        diagonal: Whether the sensors' noises are independent.
    """
    names, known = tuple(switches), (*TRANSITION, *EMISSION)
    if not names or not {*names} <= {*known}:
        raise InputError(f"switches must name some of {', '.join(known)}, but is {switches!r}.")
    plan = Plan(check_count(regimes, "regimes"), check_count(states, "states"), names)
    sensors = None if sensors is None else check_count(sensors, "sensors")
    return UnstartedSwitching(plan, sensors, bool(diagonal))
