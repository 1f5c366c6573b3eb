"""Wrapped emissions of a family, in the shapes that the data call for, with values yet to come."""

from typing import Any, NamedTuple

import numpy as np

from dynax.core.categorical import Categorical
from dynax.core.distributions import (
    Bernoulli,
    Gamma,
    MultivariateNormal,
    NegativeBinomial,
    Normal,
    Poisson,
    SplineDensity,
    StudentT,
    VonMises,
)
from dynax.core.distributions.independent import Independent
from dynax.core.distributions.mixture import Mixture
from dynax.core.errors import InputError
from dynax.core.parameters import covariance, free, interval, positive, simplex
from dynax.models.discrete.clustering import Rows

FAMILIES: dict[type, tuple[str, ...]] = {
    Normal: ("loc", "scale"),
    MultivariateNormal: ("loc", "cov"),
    StudentT: ("df", "loc", "scale"),
    Gamma: ("concentration", "rate"),
    VonMises: ("loc", "concentration"),
    Poisson: ("rate",),
    NegativeBinomial: ("mean", "concentration"),
    Bernoulli: ("probs",),
    Categorical: ("probs",),
    SplineDensity: ("weights",),
}
"""Those for which there are starts, with the fields that they learn."""

_MOST_OUTCOMES = 2**20


def uniform(*shape: int) -> Any:
    """Rows of equal probabilities, to be learned."""
    return simplex(np.full(shape, 1 / shape[-1]))


def _outcomes(y: Rows) -> int:
    if (largest := np.nanmax(y, initial=1)) >= _MOST_OUTCOMES:
        raise InputError(
            f"Categorical outcomes count from 0, but y reaches {largest:g}. Number them first, "
            "as np.unique(y, return_inverse=True) does."
        )
    return int(largest) + 1


class Blank(NamedTuple):
    """The checked options of `hmm`."""

    states: int
    families: type | tuple[type, ...]
    components: int | None
    pieces: int | None
    shared: tuple[str, ...]

    def _field(self, family: type, name: str, y: Rows, members: tuple[int, ...]) -> Any:
        sensors = y.shape[1]
        own = (sensors,) * (sensors > 1 or family is MultivariateNormal)
        if name in self.shared:
            members = (1,) * len(members) if own or family is Categorical else ()
        shape = members + own
        if family is Categorical:
            return uniform(*shape, _outcomes(y))
        if name == "cov":
            return covariance(np.broadcast_to(np.eye(sensors), (*shape, sensors)))
        if name == "probs":
            return interval(np.full(shape, 0.5), 0, 1)
        return free(np.zeros(shape)) if name == "loc" else positive(np.ones(shape))

    def _stack(self, family: type, y: Rows, members: tuple[int, ...]) -> Any:
        if family is SplineDensity:
            pieces = {} if self.pieces is None else {"pieces": self.pieces}
            rows = y[:, 0] if y.shape[1] == 1 else y
            return SplineDensity.from_data(rows, states=self.states, **pieces)
        return family(**{name: self._field(family, name, y, members) for name in FAMILIES[family]})

    def emissions(self, y: Rows) -> Any:
        """The distribution for these observations."""
        members = (self.states,) if self.components is None else (self.states, self.components)
        if not isinstance(self.families, tuple):
            stack = self._stack(self.families, y, members)
        elif len(self.families) == y.shape[1]:
            pairs = zip(self.families, y.T, strict=True)
            stack = Independent(*(self._stack(own, x[:, None], members) for own, x in pairs))
        else:
            raise InputError(
                f"emissions lists {len(self.families)} families, but y has {y.shape[1]} columns. "
                "Give one for each column."
            )
        return stack if self.components is None else Mixture(uniform(*members), stack)
