"""A factorial model that takes its shapes and its starts from the data."""

from typing import Any, ClassVar, Literal, NoReturn, get_args

import equinox as eqx
import numpy as np

from dynax.core.checks import check_count
from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.modules import with_fields
from dynax.core.parameters import covariance, free, simplex
from dynax.core.parameters.moving import moved_to, with_raw
from dynax.models.discrete.base import DiscreteModel
from dynax.models.discrete.blanks import uniform
from dynax.models.discrete.factorial import FactorialHMM, joint_size
from dynax.models.discrete.many_maxima import ManyMaxima, Random, one_by_one
from dynax.models.discrete.redrawing import observed
from dynax.models.discrete.separation import from_first_states, separate

Form = Literal["full", "diagonal"]


class UnstartedFactorial(DiscreteModel, ManyMaxima):
    """What `factorial_hmm` returns. A fit, or `started_from`, makes a `FactorialHMM` of it."""

    default_restarts: ClassVar[int] = 2

    chains: int = eqx.field(static=True)
    states: int = eqx.field(static=True)
    form: Form = eqx.field(static=True)

    @property
    def size(self) -> int:
        """The number of joint states."""
        return joint_size(self.chains, self.states)

    def draws(self, series: list[Data], count: int, random: np.random.Generator) -> list[Any]:
        """Each is drawn on its own."""
        return one_by_one(self._drawn, series, count, random)

    def _drawn(self, series: list[Data], random: Random) -> FactorialHMM:
        """A start with the chains peeled off the data one by one."""
        if np.isnan(y := observed(series)).all():
            raise InputError("y has nothing to fit: every value is missing.")
        found = separate(y, self.chains, self.states, random or np.random.default_rng(0))
        # Only the sum of the chains' levels can be known, so the first chain carries it.
        fixed = np.zeros(found.means.shape, bool)
        fixed[1:, 0] = True
        return FactorialHMM(
            initial_probs=uniform(self.chains, self.states),
            transition_matrix=simplex(found.transition_matrix),
            means=free(found.means, fixed=fixed),
            cov=covariance(found.cov if self.form == "full" else found.cov.diagonal()),
        )

    def in_order(self, fitted: FactorialHMM, series: list[Data]) -> FactorialHMM:
        """States by their effect on the first sensor, and chains by its range, largest first."""
        first_sensor = fitted.means.value[..., 0]
        chains = np.argsort(-np.ptp(first_sensor, axis=1), kind="stable")
        places = chains[:, None], np.argsort(first_sensor[chains], axis=1, kind="stable")
        matrices = np.take_along_axis(fitted.transition_matrix.value[places], places[1][:, None], 2)
        return with_fields(
            fitted,
            initial_probs=moved_to(fitted.initial_probs, fitted.initial_probs.value[places]),
            transition_matrix=moved_to(fitted.transition_matrix, matrices),
            means=with_raw(fitted.means, from_first_states(fitted.means.value[places])),
        )

    def first_probs(self, *_: Any, **__: Any) -> NoReturn:
        """There are no values yet."""
        raise InputError(
            "A dx.factorial_hmm has no values until it has seen data. Use dx.fit(model, y).model, "
            "or model.started_from(y), or give the values to dx.FactorialHMM."
        )

    moves = emitted = first_probs


def factorial_hmm(chains: int, states: int, *, cov: Form = "full") -> UnstartedFactorial:
    """A factorial model for `dx.fit`, which tries several starts and sorts chains and states.

    The first chain's `means` carry the level. In every other, state 0 adds nothing. The noise's
    `cov` is "full" or "diagonal".
    """
    if cov not in get_args(Form):
        raise InputError(f'cov must be "full" or "diagonal", not {cov!r}.')
    if check_count(states, "states") < 2:
        raise InputError("states must be at least 2: a chain of one state adds only a constant.")
    return UnstartedFactorial(check_count(chains, "chains"), int(states), cov)
