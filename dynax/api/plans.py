"""Where a fit's searches start, and how the states of the best are then numbered."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from dynax.api.starting import each_series, started
from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.precision import on_host
from dynax.core.sequences import Sequences
from dynax.learning import driver
from dynax.learning.driver import Options, Outcome
from dynax.learning.layout import vector_of, with_vector
from dynax.learning.objective import Objective
from dynax.learning.restarts import generator
from dynax.models.base import StateSpaceModel
from dynax.models.discrete.hmm import HMM
from dynax.models.discrete.many_maxima import ManyMaxima


def _recipe(model: StateSpaceModel, options: Options) -> ManyMaxima | None:
    if isinstance(model, ManyMaxima) and model.has_guesses:
        return model
    if type(model) is not HMM or not options.restarts:
        return None
    from dynax.models.discrete.redrawing import Redrawn  # Loads every way to start an HMM.

    return Redrawn(on_host(model))


def _draws(recipe: ManyMaxima, series: list[Data], count: int, options: Options) -> list[Any]:
    """Each series gets the starts that it would get alone."""
    with np.errstate(all="ignore"):
        return recipe.draws(series, count, generator(options.key))


def _vectors(models: list[Any]) -> Float[np.ndarray, "starts p"]:
    return np.array([vector_of(model) for model in models], np.float64)


class Plan(NamedTuple):
    """A model that is ready to be fitted, and its options, with the restarts that it wants."""

    model: Any
    options: Options
    recipe: ManyMaxima | None = None
    shares: Sequence[list[Data]] = ()
    """The series of each fit, in the order of the objectives."""
    drawn: list[Any] | None = None
    """The starts, if there is just one fit."""

    @classmethod
    def of(
        cls, model: Any, data: Data | Sequences, options: Options, restarts: Any, *, each: bool
    ) -> Plan:
        """The plan of one fit to all the data, or of a fit to `each` series."""
        if (recipe := _recipe(model, options)) is None:
            return cls(model if each else started(model, data), options)
        series = each_series(data)
        if restarts is None:
            options = options._replace(restarts=recipe.default_restarts)
        recipe = recipe.sized(series)
        drawn = _draws(recipe, series, 0 if each else options.restarts, options)
        if not each or isinstance(data, Data):
            return cls(drawn[0], options, recipe, [series], drawn)
        numbers = np.concatenate([on_host(group.series)[group.real_rows] for group in data.groups])
        return cls(drawn[0], options, recipe, [[series[number]] for number in numbers])

    def _starts(self, recipe: ManyMaxima, series: list[Data]) -> Float[np.ndarray, "starts p"]:
        count = self.options.restarts
        try:
            return _vectors(self.drawn or _draws(recipe, series, count, self.options))
        except InputError:
            # One of many series that has no starts of its own takes that of them all.
            return _vectors([self.model]).repeat(1 + count, axis=0)

    def search(self, objectives: Sequence[Objective], options: Options) -> Outcome:
        """Fit each series of each objective. Call this within the scope of the precision."""
        if (recipe := self.recipe) is None:
            return driver.search(objectives, options)
        starts = np.array([self._starts(recipe, series) for series in self.shares])
        ends = np.cumsum([len(objective.series) for objective in objectives])
        pairs = zip(objectives, np.split(starts, ends[:-1]), strict=True)
        outcome = driver.search([each._replace(drawn_starts=x) for each, x in pairs], options)
        model = on_host(self.model)
        for row in np.flatnonzero(np.isfinite(outcome.log_likelihood)).tolist():
            with np.errstate(all="ignore"):
                fitted = recipe.in_order(with_vector(model, outcome.x[row]), self.shares[row])
            outcome.x[row] = vector_of(fitted)
        return outcome
