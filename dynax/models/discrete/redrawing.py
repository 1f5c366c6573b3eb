"""Starts for an `HMM` of a given structure, from guesses at the state of each step."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from dynax.core.categorical import Categorical
from dynax.core.data import Data
from dynax.core.distributions import Bernoulli, SplineDensity
from dynax.core.distributions.mixture import Mixture
from dynax.core.errors import InputError
from dynax.core.parameters.base import ArrayParameter
from dynax.core.parameters.bounded import Simplex
from dynax.core.parameters.moving import from_counts, with_raw
from dynax.models.discrete import clustering, relabelling, spectral
from dynax.models.discrete.clustering import Rows, Weights
from dynax.models.discrete.hmm import HMM
from dynax.models.discrete.many_maxima import ManyMaxima, Random, one_by_one
from dynax.models.discrete.matching import Sample, features, matched
from dynax.models.discrete.members import Members, varies, with_field
from dynax.models.starts import Start

_FLEXIBLE = Categorical, Bernoulli, SplineDensity
"""Families that could copy a partition of the values, which EM would be slow to leave."""

_MORE_DOUBT = 0.4


def observed(series: list[Data]) -> Rows:
    """All rows, end to end, with NaN for what is not finite."""
    y = np.concatenate([each.y for each in series], dtype=float)
    return np.where(np.isfinite(y), y, np.nan)


def _by_series(rows: np.ndarray, series: list[Data]) -> list[np.ndarray]:
    return np.split(rows, np.cumsum([len(each.y) for each in series])[:-1])


def _never_returns(matrix: Any) -> bool:
    """Whether the chain can only move on to later states."""
    values = np.asarray(matrix) if isinstance(matrix, Simplex | np.ndarray) else np.ones((2, 2))
    return not np.tril(values, -1).any()


def _renumbered(model: HMM, order: Callable[[HMM], relabelling.Order]) -> HMM:
    """The model in that order, unless its masks, bounds or priors tell the states apart."""
    opaque = jax.tree.leaves(model, is_leaf=lambda node: hasattr(node, "unwrap"))
    arrays = ArrayParameter | np.ndarray | np.generic | float
    if varies(model) or not all(isinstance(node, arrays) for node in opaque):
        return model
    other = relabelling.renumbered(model, order(model))
    return other if relabelling.same_structure(model, other) else model


@dataclasses.dataclass(frozen=True)
class Redrawn(ManyMaxima):
    """Restarts for a user's `model`: it is the first start, and its states keep their roles."""

    model: HMM

    def _features(self, series: list[Data]) -> Rows:
        emissions, y = self.model.emissions, observed(series)
        return y if varies(emissions) else features(emissions, y, Members((self.model.size,)))

    def _weights(self, series: list[Data], random: Random) -> Weights:
        states = self.model.size
        if _never_returns(self.model.transition_matrix):
            weights = clustering.in_turn([len(each.y) for each in series], states, random)
        else:
            weights = clustering.memberships([self._features(series)], states, random)
            # Where the states have roles, any cluster may suit any of them.
            weights = weights if random is None else random.permutation(weights, axis=1)
        doubt = _MORE_DOUBT * isinstance(self.model.emissions, _FLEXIBLE)
        return (1 - doubt) * weights + doubt / states

    def _with_chain(self, model: HMM, first: np.ndarray, matrix: np.ndarray) -> HMM:
        for name, value in (("initial_probs", first), ("transition_matrix", matrix)):
            if isinstance(parameter := getattr(model, name), Simplex):
                model = with_field(model, name, from_counts(parameter, value))
        return model

    def _with_emissions(self, model: HMM, y: Rows, weights: Weights, random: Random) -> HMM:
        if varies(model.emissions):
            return model
        sample = Sample(y, weights, Members((model.size,)))
        return with_field(model, "emissions", matched(model.emissions, sample, random))

    def _clustered(self, model: HMM, series: list[Data], random: Random) -> HMM:
        weights = self._weights(series, random)
        model = self._with_chain(model, np.ones(model.size), clustering.transitions(weights))
        return self._with_emissions(model, observed(series), weights, random)

    def _drawn(self, series: list[Data], random: Random) -> HMM:
        """The user's start, or one in which NaN leaves to the search what the data do not tell."""

        def forgotten(node: Any) -> Any:
            return with_raw(node, node.raw * np.nan) if isinstance(node, ArrayParameter) else node

        if random is None:
            return self.model
        blank = jax.tree.map(forgotten, self.model, is_leaf=lambda x: isinstance(x, ArrayParameter))
        return self._clustered(blank, series, random)

    def draws(self, series: list[Data], count: int, random: np.random.Generator) -> list[Any]:
        """Each is drawn on its own."""
        return one_by_one(self._drawn, series, count, random)

    def in_order(self, fitted: HMM, series: list[Data]) -> HMM:
        """With each state where the start had the one most like it."""
        return _renumbered(fitted, lambda model: relabelling.nearest_to(model, self.model))


@dataclasses.dataclass(frozen=True)
class Guessed(Redrawn):
    """Starts for a `model` that gives only its structure, and the values of the fields `given`."""

    given: tuple[str, ...]
    estimator: Callable[[Rows, Weights], Any] | None
    """A user's own way from weighted observations to emissions."""

    def _with_emissions(self, model: HMM, y: Rows, weights: Weights, random: Random) -> HMM:
        if self.estimator is None:
            return super()._with_emissions(model, y, weights, random)
        chain = {name: getattr(model, name) for name in ("initial_probs", "transition_matrix")}
        return HMM(**chain, emissions=self.estimator(y, weights))

    def by_moments(self, series: list[Data], blur: float = 0.0) -> tuple[HMM, float]:
        """The spectral estimate, drawn towards equal states by `blur`, and its clarity."""
        y, states = observed(series), self.model.size
        symbols = isinstance(self.model.emissions, Categorical | Bernoulli)
        cells = clustering.cells(y, None if symbols else self._features(series), states)
        chain, weights, clarity = spectral.estimate(_by_series(cells, series), states)
        first, matrix, weights = (
            (1 - blur) * probs + blur / states for probs in (chain.probs, chain.matrix, weights)
        )
        model = self._with_emissions(self._with_chain(self.model, first, matrix), y, weights, None)
        return model, clarity

    def _drawn(self, series: list[Data], random: Random) -> HMM:
        """A start from clusters. The first keeps the values that the user gave."""
        model = self._clustered(self.model, series, random)
        for name in self.given if random is None else ():
            model = with_field(model, name, getattr(self.model, name))
        return model

    def draws(self, series: list[Data], count: int, random: np.random.Generator) -> list[HMM]:
        """Of several restarts, the first is the spectral estimate, where the data have one."""
        starts = super().draws(series, count, random)
        if count > 1 and not _never_returns(self.model.transition_matrix):
            with contextlib.suppress(InputError):
                starts[1] = self.by_moments(series, blur=0.05)[0]
        return starts

    def _is_symmetric(self, order: relabelling.Order) -> bool:
        other = relabelling.renumbered(self.model, order)
        pairs: list[Any] = [(getattr(self.model, x), getattr(other, x)) for x in self.given]
        return all(
            isinstance(a, Start) or np.allclose(np.asarray(a), np.asarray(b)) for a, b in pairs
        )

    def in_order(self, fitted: HMM, series: list[Data]) -> HMM:
        """From the lowest mean to the highest, unless what the user gave tells the states apart."""

        def order(model: HMM) -> relabelling.Order:
            found = relabelling.by_mean(model)
            return found if self._is_symmetric(found) else np.arange(len(found))

        if isinstance(fitted.emissions, Mixture) and self.estimator is None:
            emissions = relabelling.with_sorted_components(fitted.emissions, fitted.size)
            fitted = with_field(fitted, "emissions", emissions)
        return _renumbered(fitted, order)
