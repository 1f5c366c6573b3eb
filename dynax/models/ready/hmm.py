"""A hidden Markov model that takes its shapes and its starts from the data."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import equinox as eqx
import numpy as np

from dynax.core.checks import check_count
from dynax.core.data import Data
from dynax.core.distributions import Normal, SplineDensity
from dynax.core.errors import InputError
from dynax.core.precision import on_host
from dynax.models.columns import input_names
from dynax.models.discrete import clustering
from dynax.models.discrete.base import DiscreteModel
from dynax.models.discrete.blanks import FAMILIES, Blank, uniform
from dynax.models.discrete.hmm import HMM
from dynax.models.discrete.many_maxima import ManyMaxima
from dynax.models.discrete.redrawing import Guessed, observed

_CHAIN = ("initial_probs", "transition_matrix")


class UnstartedHMM(DiscreteModel, ManyMaxima):
    """What `hmm` returns. A fit, or `started_from`, makes an `HMM` of it."""

    initial_probs: Any
    transition_matrix: Any
    blank: Blank = eqx.field(static=True)
    estimator: Callable[..., Any] | None = eqx.field(static=True)

    @property
    def size(self) -> int:
        """The number of states."""
        return self.blank.states

    def input_names(self) -> tuple[str, ...]:
        """The inputs that the transitions read by name."""
        return input_names(self.transition_matrix)

    def chain(self) -> dict[str, Any]:
        """The first probabilities and the transitions, all learned unless they were given."""
        first, matrix, states = on_host(self.initial_probs), self.transition_matrix, self.size
        return {
            "initial_probs": uniform(states) if first is None else first,
            "transition_matrix": uniform(states, states) if matrix is None else on_host(matrix),
        }

    def sized(self, series: list[Data]) -> Guessed:
        """The sensors, the outcomes and the range of a spline come from all the data."""
        y = observed(series)
        if np.isnan(y).all():
            raise InputError("y has nothing to fit: every value is missing.")
        if self.estimator is None:
            emissions = self.blank.emissions(y)
        else:
            emissions = self.estimator(y, clustering.memberships([y], self.size, None))
        given = tuple(name for name in _CHAIN if getattr(self, name) is not None)
        return Guessed(on_host(HMM(**self.chain(), emissions=emissions)), given, self.estimator)

    def draws(self, series: list[Data], count: int, random: np.random.Generator) -> list[HMM]:
        """Those of a model that is sized by these series alone."""
        return self.sized(series).draws(series, count, random)

    def first_probs(self, *_: Any, **__: Any) -> NoReturn:
        """There are no values yet."""
        raise InputError(
            "A dx.hmm has no values until it has seen data. Use dx.fit(model, y).model, or "
            "model.started_from(y), or give the values to dx.HMM."
        )

    moves = emitted = first_probs


def _checked_families(emissions: Any) -> tuple[type, ...]:
    families = tuple(emissions) if isinstance(emissions, list | tuple) else (emissions,)
    if not isinstance(emissions, type) and hasattr(emissions, "log_prob"):
        raise InputError(
            "emissions must be a family, such as dx.Poisson, with no values. For starts of your "
            "own, use dx.HMM, and pass restarts= to dx.fit."
        )
    if not families or not all(isinstance(x, type) and x in FAMILIES for x in families):
        names = ", ".join(f"dx.{family.__name__}" for family in FAMILIES)
        raise InputError(
            f"emissions must be one of {names}; a list with one of them for each column; or a "
            f"function of (y, weights). For mixtures, add components=. It is {emissions!r}."
        )
    return families


def _check_options(blank: Blank, families: tuple[type, ...]) -> None:
    fields = {name for family in families for name in FAMILIES[family]} - {"weights"}
    for name in set(blank.shared) - fields:
        raise InputError(f"shared names {name!r}, but the states can share only {sorted(fields)}.")
    if blank.pieces is not None and SplineDensity not in families:
        raise InputError("pieces is for dx.SplineDensity, which is not among the emissions.")
    if blank.components is not None and (SplineDensity in families or not families):
        raise InputError("components is not for a function, nor for dx.SplineDensity, a mixture.")


def hmm(
    states: int,
    emissions: Any = Normal,
    *,
    components: int | None = None,
    pieces: int | None = None,
    shared: str | Sequence[str] = (),
    initial_probs: Any = None,
    transition_matrix: Any = None,
) -> UnstartedHMM:
    """A hidden Markov model for `dx.fit`, which tries several starts and sorts the states by mean.

    Args:
        states: How many.
        emissions: A family, such as `dx.Poisson`; a list with a family for each column; or a
            function from observations (N, m) and weights (N, states) to a wrapped distribution.
        components: Makes each state a mixture of so many of the family.
        pieces: Those of a `dx.SplineDensity`.
        shared: The parameters that all states share, such as "scale".
        initial_probs: As in `dx.HMM`, such as `dx.stationary()`. Learned if left out.
        transition_matrix: As in `dx.HMM`, such as a `dx.simplex` with zeros. Learned if left out.
    """
    is_own = callable(emissions) and not hasattr(emissions, "log_prob")
    is_own = is_own and not isinstance(emissions, type)
    families = () if is_own else _checked_families(emissions)
    blank = Blank(
        check_count(states, "states"),
        emissions if isinstance(emissions, type) else families,
        None if components is None else check_count(components, "components"),
        None if pieces is None else check_count(pieces, "pieces"),
        (shared,) if isinstance(shared, str) else tuple(shared),
    )
    _check_options(blank, families)
    model = UnstartedHMM(initial_probs, transition_matrix, blank, emissions if is_own else None)
    checked = HMM(**model.chain(), emissions=Normal(0.0, 1.0))
    if checked.size != blank.states:
        raise InputError(f"states is {states}, but the probabilities given are for {checked.size}.")
    first, matrix = (
        None if getattr(model, name) is None else getattr(checked, name) for name in _CHAIN
    )
    return UnstartedHMM(first, matrix, blank, model.estimator)
