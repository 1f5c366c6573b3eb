"""EM for the linear-Gaussian model (Shumway and Stoffer 1982).

The start, the transition and the emission are three regressions, each updated on its own.
Missing observations count as hidden, like the states.
"""

import dataclasses
import functools
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float, Int

from dynax.core.data import Data
from dynax.core.parameters import covariance, positive
from dynax.core.parameters.base import ArrayParameter
from dynax.inference.gaussian.expectations import Expected, expectations
from dynax.inference.gaussian.flat import widened_if_diffuse
from dynax.inference.gaussian.kalman import Kalman, linear_arrays
from dynax.inference.method import Method
from dynax.learning.em.constraints import EQUATIONS, START, Constraints, quantity
from dynax.learning.em.family import Family, refusal
from dynax.learning.em.regression import HELD, Noise, Regression, best_noise, collapses
from dynax.learning.em.statistics import Statistics
from dynax.learning.layout import with_raws
from dynax.models.equations import TRANSITION, Equation
from dynax.models.linear_gaussian import LinearGaussian
from dynax.models.starts import select
from dynax.numerics.algebra import as_matrix, diagonal, indices


def labels_of(parameters: list[ArrayParameter], rows: int) -> list[Int[np.ndarray, "rows _"]]:
    """A number for each learned coefficient, in the layout of the regression."""
    labels, count = [], 0
    for parameter in parameters:
        free = ~parameter.fixed.array
        own = np.where(free, count + np.cumsum(free).reshape(free.shape) - 1, HELD)
        labels.append(own.reshape(rows, -1) if own.ndim else np.full((rows, 1), own))
        count += free.sum()
    return labels


def raw_noise(parameter: ArrayParameter, best: Noise) -> Array:
    """The stored numbers of the `best` covariance of the parameter's own structure."""
    fixed = parameter.fixed.array
    best = as_matrix(best) if fixed.ndim == 2 else diagonal(best) if best.ndim == 2 else best
    value = jnp.where(fixed, parameter.value, best if fixed.ndim else best.mean())
    if fixed.ndim == 2:
        value = jnp.where(
            collapses(jnp.asarray(parameter.value, value.dtype), value), jnp.nan, value
        )
    wrapped: Any = (positive if parameter.maker == "positive" else covariance)(value, fixed=fixed)
    return wrapped.raw


@dataclasses.dataclass(frozen=True)
class LinearGaussianFamily(Family):
    """The steps for a model with these `learned` fields and these `diagonal` noises."""

    learned: tuple[str, ...]
    diagonal: tuple[str, ...]
    known_states: tuple[int, ...]
    """Those that start with the covariance that the user gave."""

    @classmethod
    def of(cls, model: LinearGaussian, inference: Method | None) -> Self:
        """Refuse the constraints that the updates cannot keep."""
        if inference is not None and inference != Kalman():
            raise refusal(f"its E-step is dx.Kalman()'s smoother, but inference= is {inference}")
        found = Constraints.of(model)
        diagonal = tuple(filter(found.is_diagonal, found.noises))
        return cls(tuple(found.learned), diagonal, found.start.known)

    def _compact(self, name: str, noise: Any) -> Any:
        return diagonal(noise) if name in self.diagonal and noise.ndim == 2 else noise

    def known_regressors(self, equation: Equation, steps: int, data: Data) -> list[Array]:
        """What the equation's learned offset and input matrix multiply, at its `steps` steps."""
        known = []
        if equation.offset in self.learned:
            known.append(jnp.ones((steps, 1), data.y.dtype))
        if equation.control in self.learned:
            inputs = jnp.asarray(data.inputs, data.y.dtype).reshape(len(data.y), -1)
            known.append(inputs[int(equation == TRANSITION) :])
        return known

    def _statistics(self, equation: Equation, found: Expected, data: Data) -> Statistics:
        steps, first = len(found.r), int(equation == TRANSITION)
        known = self.known_regressors(equation, steps, data)
        return Statistics.of(found, known, indices(steps) + first < data.end)

    def expect(
        self, model: LinearGaussian, data: Data
    ) -> tuple[dict[str, Statistics], Float[Array, ""]]:
        """The statistics of each equation with something to learn, by the name of its noise."""
        system, series = linear_arrays(model, data)
        compact = {name: self._compact(name, getattr(system, name)) for name in self.diagonal}
        system = dataclasses.replace(system, **compact)
        wanted = tuple(name for name in ("F", "Q", "H", "R") if name in self.learned)
        run = widened_if_diffuse(functools.partial(expectations, wanted))
        found, evidence = run(system, series, data.end)
        statistics = {
            equation.noise: self._statistics(equation, found[equation.noise], data)
            for equation in EQUATIONS
            if set(equation) & set(self.learned)
        }
        return statistics, evidence.log_likelihood

    def pool(self, statistics: dict[str, Statistics]) -> dict[str, Statistics]:
        """Sums about the means of all the series."""
        return {name: each.pooled() for name, each in statistics.items()}

    def noise(self, model: LinearGaussian, equation: Equation, like: Array) -> Noise:
        """The covariance of an equation's noise, which has the rows of `like`."""
        plain: Any = paramax.unwrap(model)
        noise = plain.prior(like.dtype).cov if equation == START else getattr(plain, equation.noise)
        noise = jnp.asarray(noise, like.dtype)
        return self._compact(equation.noise, noise if noise.ndim else jnp.full(len(like), noise))

    def raws(
        self, model: LinearGaussian, equation: Equation, statistics: Statistics
    ) -> dict[str, Array]:
        """The new stored numbers of each field of one equation."""
        noise, raws = self.noise(model, equation, statistics.r), {}
        steps = Regression.of(statistics, noise)
        change = jnp.zeros_like(statistics.rz)
        if names := [name for name in equation if name in self.learned and name != equation.noise]:
            parameters = [quantity(model, name) for name in names]
            labels = labels_of(parameters, len(noise))
            change = steps.change(np.hstack(labels), noise)
            pieces = jnp.split(change, np.cumsum([own.shape[1] for own in labels[:-1]]), axis=1)
            for name, parameter, piece in zip(names, parameters, pieces, strict=True):
                piece = piece.reshape(parameter.shape) if parameter.shape else piece[0, 0]
                raws[name] = parameter.raw + piece
        if equation.noise in self.learned:
            best = best_noise(statistics, noise, steps, change)
            if equation == START:
                best = best[select(self.known_states, best.ndim)]
            raws[equation.noise] = raw_noise(quantity(model, equation.noise), best)
        return raws

    def maximise(self, model: LinearGaussian, statistics: dict[str, Statistics]) -> LinearGaussian:
        """The model after each equation's regression."""
        raws = {}
        for equation in EQUATIONS:
            if equation.noise in statistics:
                raws |= self.raws(model, equation, statistics[equation.noise])
        return with_raws(model, raws)
