"""Which linear-Gaussian models EM can maximise, and why it cannot the others."""

from typing import Any, NamedTuple

import numpy as np
import paramax
from jaxtyping import Bool

from dynax.core.checks import covariance_slack
from dynax.core.parameters.base import ArrayParameter
from dynax.core.time_variation import is_per_step
from dynax.learning.em.family import refusal
from dynax.learning.layout import named_arrays, priors
from dynax.models.equations import EMISSION, TRANSITION, Equation
from dynax.models.linear_gaussian import LinearGaussian
from dynax.models.quantities import step_shape
from dynax.models.starts import Partition, known_covariance

START = Equation(matrix="", noise="P0", offset="m0", control="")
"""The first state is an equation too, of one step."""

EQUATIONS = (START, TRANSITION, EMISSION)


def quantity(model: LinearGaussian, name: str) -> Any:
    """A field of the model, and for `P0` the covariance of the states that have one."""
    return known_covariance(model.P0) if name == "P0" else getattr(model, name, None)


def _typical(noise: Any) -> np.ndarray | None:
    """A covariance with the zeros and the rank that `noise` can reach, if it is constant."""
    if isinstance(noise, ArrayParameter):
        shape = noise.fixed.shape
        learned = 1 + np.eye(shape[0]) if len(shape) == 2 else np.ones(shape)
        if noise.held is None:
            return learned
        held = np.asarray(noise.held)
        return np.where(noise.fixed.array, held, learned.astype(held.dtype))
    noise = paramax.unwrap(noise)
    return None if noise is None or is_per_step(noise) or callable(noise) else np.asarray(noise)


def _sensors(model: LinearGaussian) -> int:
    """The rows of the emission. Where only a function `H` knows them, the rest suit any number."""
    shape = step_shape(model.H)
    if shape is None:
        return (*(step_shape(model.R) or step_shape(model.d) or ()), 1)[0]
    return shape[0] if len(shape) == 2 else 1


def _check_noise(name: str, parameter: ArrayParameter, typical: np.ndarray) -> None:
    if parameter.maker not in ("covariance", "positive"):
        raise refusal(f"{name} is dx.{parameter.maker}(), but its update needs dx.covariance()")
    if typical.ndim < 2:
        return
    free = ~parameter.fixed.array
    if parameter.maker == "positive" and np.triu(free, 1).any():
        raise refusal(f"dx.positive() bounds the covariances in {name}, unlike dx.covariance()")
    if free.all():
        return
    # Within a block, each row is free in the same places, and is zero in all others.
    rows, columns = np.nonzero((typical != 0) & free.any(axis=1, keepdims=True))
    patterns = np.unique([row.tobytes() for row in free], return_inverse=True)[1]
    if not free[rows, columns].all() or (patterns[rows] != patterns[columns]).any():
        raise refusal(
            f"the fixed entries of {name} leave no closed-form update. There is one where "
            f"{name} falls into independent blocks, each wholly learned or wholly fixed"
        )


def _free_rows(parameter: ArrayParameter, rows: int) -> Bool[np.ndarray, " rows"]:
    free = ~parameter.fixed.array
    return free.reshape(rows, -1).any(axis=1) if free.ndim else np.ones(rows, bool)


def has_own_noise(cov: np.ndarray) -> Bool[np.ndarray, "..."]:
    """Which variables can move alone: no combination that is free of noise involves them."""
    if cov.ndim < 2:
        return cov > 0
    sd = np.sqrt(np.where(cov.diagonal() > 0, cov.diagonal(), 1))
    values, vectors = np.linalg.eigh(cov / np.outer(sd, sd))
    exact = vectors[:, values <= 8 * len(cov) * np.finfo(cov.dtype).eps]
    return np.abs(exact).max(axis=1, initial=0) <= covariance_slack(cov.dtype)


class Constraints(NamedTuple):
    """What a model learns, and what it holds."""

    learned: dict[str, ArrayParameter]
    noises: dict[str, np.ndarray | None]
    """A typical value of each covariance, or None where it is not one constant."""
    start: Partition
    sensors: int

    @classmethod
    def of(cls, model: LinearGaussian) -> Constraints:
        """Those of a model, which is refused if the closed-form updates would miss its maximum."""
        for name in priors(model):
            raise refusal(f"{name} has a prior, which its closed-form update would ignore")
        learned = {}
        for name, parameter in named_arrays(model).items():
            if parameter.fixed.array.all():
                continue
            if quantity(model, name) is not parameter:
                raise refusal(f"{name} is part of a quantity that varies with time, or is computed")
            learned[name] = parameter
        noises = {each.noise: _typical(quantity(model, each.noise)) for each in EQUATIONS}
        found = cls(learned, noises, model.start_partition(), _sensors(model))
        found._check_start(has_own_mean=model.m0 is not None)
        for equation in EQUATIONS:
            found._check_equation(equation)
        return found

    @property
    def states(self) -> int:
        """The size of the state."""
        return sum(map(len, self.start[:3]))

    def is_diagonal(self, name: str) -> bool:
        """Whether a noise's covariance is constant, and diagonal whatever is learned."""
        noise = self.noises[name]
        if noise is None or (name == "P0" and self.start.stationary):
            return False
        return noise.ndim < 2 or not np.triu(noise, 1).any()

    def _check_start(self, has_own_mean: bool) -> None:
        learned, (_, stationary, known, _) = self.learned, self.start
        for name in ("F", "Q") if has_own_mean else ("F", "Q", "b"):
            if name in learned and _free_rows(learned[name], self.states)[list(stationary)].any():
                raise refusal(
                    f"the stationary start depends on {name}, which then has no closed-form "
                    "update, as it has with a covariance or dx.diffuse() for P0"
                )
        if "P0" in learned and learned["P0"].fixed.shape[:1] not in ((), (len(known),)):
            raise refusal(f"P0's rest= is learned, so it must cover just the states {known}")

    def _stuck_rows(self, equation: Equation, noise: np.ndarray) -> Bool[np.ndarray, " rows"]:
        """The rows in which an equation holds exactly."""
        stuck = np.zeros(self.sensors if equation == EMISSION else self.states, bool)
        rows = np.array(self.start.known) if equation == START else np.arange(len(stuck))
        if noise.shape[:1] == stuck.shape:
            noise = noise[np.ix_(*[rows] * noise.ndim)]
        stuck[rows] = ~has_own_noise(noise)
        return stuck

    def _check_equation(self, equation: Equation) -> None:
        noise = self.noises[equation.noise]
        if equation.noise in self.learned and noise is not None:
            _check_noise(equation.noise, self.learned[equation.noise], noise)
        names = [name for name in equation if name in self.learned and name != equation.noise]
        for name in names:
            if (maker := self.learned[name].maker) != "free":
                raise refusal(f"dx.{maker}() bounds {name}, but its update needs dx.free()")
            if noise is None and equation != START:
                raise refusal(f"{name} is learned, but its noise {equation.noise} varies with time")
        is_free = equation.noise in self.learned and self.learned[equation.noise].held is None
        if noise is None or is_free or not names:
            return
        stuck = self._stuck_rows(equation, noise)
        for name in names:
            if (rows := stuck & _free_rows(self.learned[name], len(stuck))).any():
                raise refusal(
                    f"{equation.noise} is singular in rows {np.flatnonzero(rows).tolist()}, so the "
                    f"smoothed states fit the present {name} exactly, and EM could never move it"
                )
