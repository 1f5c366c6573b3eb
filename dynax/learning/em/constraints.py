"""Which linear-Gaussian models EM can maximise, and why it cannot the others."""

from typing import Any

import numpy as np
from jaxtyping import Bool

from dynax.core.checks import covariance_slack
from dynax.core.parameters.base import ArrayParameter, Kind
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
_NOISES = tuple(equation.noise for equation in EQUATIONS)


def quantity(model: LinearGaussian, name: str) -> Any:
    """A field of the model, and for `P0` the covariance of the states that have one."""
    return known_covariance(model.P0) if name == "P0" else getattr(model, name, None)


def start_of(model: LinearGaussian) -> Partition:
    """Which states start diffuse, stationary or with a known covariance."""
    return model._partition()


def learned_arrays(model: LinearGaussian) -> dict[str, ArrayParameter]:
    """The wrapped arrays that are not wholly fixed."""
    return {n: p for n, p in named_arrays(model).items() if (p.kinds() != Kind.UNUSED).any()}


def _varies(value: Any) -> bool:
    return is_per_step(value) or callable(value)


def _links(noise: Any) -> Bool[np.ndarray, "..."]:
    """The entries of a covariance that may be other than zero."""
    free = ~noise.fixed.array if isinstance(noise, ArrayParameter) else False
    return free | (np.asarray(noise) != 0)


def is_diagonal(model: LinearGaussian, name: str) -> bool:
    """Whether a noise's covariance is constant, and diagonal whatever is learned."""
    noise = quantity(model, name)
    if _varies(noise) or (name == "P0" and start_of(model).stationary):
        return False
    return noise is None or len(noise.shape) < 2 or not np.triu(_links(noise), 1).any()


def _check_noise(name: str, parameter: ArrayParameter) -> None:
    if parameter.maker not in ("covariance", "positive"):
        raise refusal(f"{name} is dx.{parameter.maker}(), but its update needs dx.covariance()")
    if len(parameter.shape) < 2:
        return
    free, links = ~parameter.fixed.array, _links(parameter)
    if parameter.maker == "positive" and np.triu(free, 1).any():
        raise refusal(f"dx.positive() bounds the covariances in {name}, unlike dx.covariance()")
    # Within a block, each row is free in the same places, and is zero in all others.
    rows, columns = np.nonzero(links & free.any(axis=1, keepdims=True))
    if not free[rows, columns].all() or (free[rows] != free[columns]).any():
        raise refusal(
            f"the fixed entries of {name} leave no closed-form update. There is one where "
            f"{name} falls into independent blocks, each wholly learned or wholly fixed"
        )


def _check_wrapper(model: LinearGaussian, name: str, parameter: ArrayParameter) -> None:
    if quantity(model, name) is not parameter:
        raise refusal(f"{name} is part of a quantity that varies with time, or is computed")
    if name in _NOISES:
        _check_noise(name, parameter)
    elif parameter.maker != "free":
        raise refusal(f"dx.{parameter.maker}() bounds {name}, but its update needs dx.free()")


def _rows(model: LinearGaussian, equation: Equation) -> int:
    if equation != EMISSION:
        return sum(map(len, start_of(model)[:3]))
    # Where H is a function, only the shape of R can tell, and a scalar R suits any number.
    matrix = step_shape(model.H)
    return (*(step_shape(model.R) or ()), 1)[0] if matrix is None else (1, 1, *matrix)[-2]


def _free_rows(parameter: ArrayParameter, rows: int) -> Bool[np.ndarray, " rows"]:
    free = ~parameter.fixed.array
    return free.reshape(rows, -1).any(axis=1) if free.ndim else np.ones(rows, bool)


def _has_own_noise(noise: Any, rows: int) -> Bool[np.ndarray, " rows"]:
    """Which variables can move alone: no combination that is free of noise involves them."""
    cov = np.asarray(noise)
    if cov.ndim < 2:
        return np.broadcast_to(cov > 0, rows)
    sd = np.sqrt(np.where(cov.diagonal() > 0, cov.diagonal(), 1))
    values, vectors = np.linalg.eigh(cov / np.outer(sd, sd))
    exact = vectors[:, values <= 8 * rows * np.finfo(cov.dtype).eps]
    return np.abs(exact).max(axis=1, initial=0) <= covariance_slack(cov.dtype)


def _check_coefficients(
    model: LinearGaussian, equation: Equation, name: str, parameter: ArrayParameter
) -> None:
    noise, rows = quantity(model, equation.noise), _rows(model, equation)
    if _varies(noise):
        raise refusal(f"{name} is learned, but its noise {equation.noise} varies with time")
    if noise is None:
        return
    numbers = np.array(start_of(model).known if equation == START else range(rows))
    if noise.shape[:1] not in ((), (len(numbers),)):
        noise = np.asarray(noise)[np.ix_(*[numbers] * len(noise.shape))]
    free = _free_rows(parameter, rows)
    if len(stuck := numbers[free[numbers] & ~_has_own_noise(noise, len(numbers))]):
        raise refusal(
            f"{equation.noise} is singular in rows {stuck.tolist()}, so the smoothed states fit "
            f"the present {name} exactly there, and EM could never move it"
        )


def _check_start(model: LinearGaussian, learned: dict[str, ArrayParameter]) -> None:
    parts, n = start_of(model), _rows(model, START)
    for name in ("F", "Q") if model.m0 is not None else ("F", "Q", "b"):
        if name in learned and _free_rows(learned[name], n)[list(parts.stationary)].any():
            raise refusal(
                f"the stationary start depends on {name}, which then has no closed-form update, "
                "as it has with a covariance or dx.diffuse() for P0"
            )
    if "P0" in learned and learned["P0"].shape[:1] not in ((), (len(parts.known),)):
        raise refusal(f"P0's rest= is learned, so it must cover just the states {parts.known}")


def check_constraints(model: LinearGaussian) -> None:
    """Refuse a model whose maximum the closed-form updates would miss."""
    for name in priors(model):
        raise refusal(f"{name} has a prior, which its closed-form update would ignore")
    learned = learned_arrays(model)
    for name, parameter in learned.items():
        _check_wrapper(model, name, parameter)
    _check_start(model, learned)
    for equation in EQUATIONS:
        for name in equation:
            if name in learned and name != equation.noise:
                _check_coefficients(model, equation, name, learned[name])
