"""Where the fits of a Markov-switching model start, and the order that its regimes end in."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.models.ready.clues import LARGEST, typical_value
from dynax.models.ready.divisions import (
    Division,
    Regression,
    Shares,
    Term,
    covariances,
    features,
    sharpened,
)

if TYPE_CHECKING:
    from dynax.models.ready.markov_switching import MarkovSwitching

_STRETCHES, _STRETCH = 10, 200
"""Of a long series, so many stretches of so many steps are enough for a start."""
_SKEWS = (1.0, 0.5, 2.4)
"""Regimes of equal size, a rare first one, and a rare last one."""
_ALIKE = 0.9
"""Divisions whose shares correlate this much would lead to the same maximum."""


class _Table(NamedTuple):
    """All the series end to end, with gaps between them, and the columns of their level."""

    y: Float[np.ndarray, "m T"]
    columns: dict[str, Float[np.ndarray, "d T"]]

    @classmethod
    def of(cls, model: MarkovSwitching, series: list[Data]) -> _Table:
        if (shape := series[0].y.shape)[1] != model.series:
            raise InputError(f"y has shape {shape}, but the model has {model.series} series.")

        def joined(arrays: list[np.ndarray]) -> Float[np.ndarray, "d T"]:
            gap = np.full((1, arrays[0].shape[1]), np.nan)
            rows = np.vstack([piece for array in arrays for piece in (array, gap)])
            if len(rows) > _STRETCHES * (stretch := _STRETCH + 2 * model.order):
                firsts = np.linspace(0, len(rows) - stretch, _STRETCHES).astype(int)
                rows = np.vstack([x for t in firsts for x in (rows[t : t + stretch], gap)])
            return np.ascontiguousarray(np.where(abs(rows) < LARGEST, rows, np.nan).T)

        y = joined([np.asarray(data.y) for data in series])
        columns = {
            name: joined([own.table(data.inputs) for data in series])
            for name, own in model.columns().items()
        }
        return cls(y, {model.constant: np.ones((1, y.shape[1])), **columns})


def _lagged(y: Float[np.ndarray, "*c m T"], order: int) -> Float[np.ndarray, "*c order*m T"]:
    padded = np.concatenate([np.full((*y.shape[:-1], order), np.nan), y], axis=-1)
    return np.concatenate([padded[..., order - lag : -lag] for lag in range(1, order + 1)], -2)


def _coefficients(model: MarkovSwitching, name: str) -> Float[np.ndarray, "K m d"]:
    """A parameter as the coefficients of its columns."""
    value = np.asarray(getattr(model, name), float).reshape(model.full_shape(name))
    value = value.swapaxes(1, 2) if name == "ar" else value
    return value.reshape(len(value), model.series, -1)


def _terms(model: MarkovSwitching, columns: dict[str, np.ndarray]) -> dict[str, Term]:
    given = {name: _coefficients(model, name) for name in columns if name not in model.to_guess}
    return {name: Term(x, name in model.switching, given.get(name)) for name, x in columns.items()}


def _lag_terms(model: MarkovSwitching, y: np.ndarray) -> dict[str, Term]:
    return _terms(model, {"ar": _lagged(y, model.order)} if model.order else {})


def _regressions(model: MarkovSwitching, table: _Table) -> list[Regression]:
    """The intercept form, which is linear. It stands in for a mean, as does leaving out lags."""
    level, lags = _terms(model, table.columns), _lag_terms(model, table.y)
    if model.mean is None or not model.order:
        return [Regression(table.y, level | lags, model.regimes)]
    any_level = {name: term._replace(given=None) for name, term in level.items()}
    # Only the levels that were given can tell which regime is which.
    is_numbered = any(term.switches and term.given is not None for term in level.values())
    choices = [level] if is_numbered else [any_level | lags, level]
    return [Regression(table.y, terms, model.regimes) for terms in choices]


def _guesses(model: MarkovSwitching, table: _Table, shares: Shares) -> dict[str, np.ndarray]:
    """Each parameter but the chain's, for each division and each regime."""
    terms, found, y = _terms(model, table.columns), {}, table.y
    if model.mean is not None and model.order:
        level = Regression(y, terms, model.regimes)
        # Steps that no division could place, such as the first, still serve as lags.
        usual = (shares.sum(axis=-1, keepdims=True) + 1) / (shares.shape[-1] + model.regimes)
        padded = np.where(shares.any(axis=1, keepdims=True), shares, usual)
        found, residuals = level.solve(padded)
        y = np.sum(residuals * padded[:, :, None], axis=1) / padded.sum(axis=1, keepdims=True)
        terms, y = {}, np.where(level.usable, y, np.nan)
    regression = Regression(y, terms | _lag_terms(model, y), model.regimes)
    rest, residuals = regression.solve(shares := shares * regression.usable)
    if "ar" in rest:
        rest["ar"] = rest["ar"].reshape(*shares.shape[:2], model.series, model.order, -1)
        rest["ar"] = rest["ar"].swapaxes(2, 3)
    variance = covariances(residuals, shares, "variance" in model.switching)
    return found | rest | {"variance": (variance + variance.mT) / 2}


def _distinct(shares: Shares, count: int) -> list[int]:
    """Up to `count` divisions, of which none is much like an earlier one."""
    centred = shares - shares.mean(axis=-1, keepdims=True)
    sizes = np.linalg.norm(centred, axis=-1, keepdims=True)
    units, chosen = centred / np.where(sizes > 0, sizes, 1), []
    for number, own in enumerate(units):
        if len(chosen) < count and np.all((units[chosen] @ own.T).max(1).min(1) < _ALIKE):
            chosen.append(number)
    return chosen


def _divisions(
    model: MarkovSwitching, table: _Table, count: int, random: np.random.Generator
) -> Division:
    """The `count` best that differ, eked out with random ones."""
    regressions, found, turns = _regressions(model, table), [], []
    clues = features(table.y, regressions[0])
    for regression in regressions:
        skews = np.repeat(_SKEWS, len(clues))
        rough = Division.by_rank(np.tile(clues, (len(_SKEWS), 1)), skews, regression)
        division, scores = sharpened(rough, regression, "variance" in model.switching)
        found.append(division)
        # Scores of different regressions do not compare, so the regressions take turns.
        turns.append(np.argsort(-scores, kind="stable").argsort())
    order = np.argsort(np.concatenate(turns), kind="stable")
    shares, pairs = (np.concatenate(x)[order] for x in zip(*found, strict=True))
    best = _distinct(shares, count)
    sizes = np.linalg.norm(clues, axis=1)
    mixes = random.normal(size=(count - len(best), len(clues))) ** 3 / np.where(sizes > 0, sizes, 1)
    others = Division.by_rank(mixes @ clues, random.lognormal(0, 0.7, len(mixes)), regressions[0])
    return Division(*map(np.concatenate, zip((shares[best], pairs[best]), others, strict=True)))


def starts(
    model: MarkovSwitching, series: list[Data], restarts: int, random: np.random.Generator
) -> list[dict[str, np.ndarray]]:
    """Values that lead with the regimes: the likeliest to succeed, and `restarts` more."""
    table = _Table.of(model, series)
    if model.order and not any(model.scored(data.y).any() for data in series):
        raise InputError(
            f"y has nothing to fit: no observed step comes after {model.order} wholly observed "
            "ones, as the lags need. Lower the order, or fill the gaps."
        )
    shares, pairs = _divisions(model, table, 1 + restarts, random)
    # Pairs of steps understate how long regimes last.
    staying = np.append(0.2, random.uniform(0, 0.6, restarts))[:, None, None]
    matrix = (1 - staying) * pairs / pairs.sum(-1, keepdims=True) + staying * np.eye(model.regimes)
    guesses = _guesses(model, table, shares) | {"transition_matrix": matrix}
    return [{name: x[number] for name, x in guesses.items()} for number in range(1 + restarts)]


def heights(model: MarkovSwitching, series: list[Data]) -> Float[np.ndarray, " K"]:
    """What orders the regimes: the first series' prediction from average lags and regressors.

    Where no level switches it is the variance, or failing that the sum of the lags' coefficients.
    """
    if not {model.constant, "coefficients"} & set(model.switching):
        if "variance" in model.switching:
            return np.asarray(model.variance).reshape(model.regimes, -1)[:, 0]
        return _coefficients(model, "ar")[:, 0, :: model.series].sum(axis=1)
    y, columns = _Table.of(model, series)
    if model.order and model.mean is None:
        columns["ar"] = np.tile(y, (model.order, 1))
    effects = (_coefficients(model, k)[:, 0] @ [*map(typical_value, x)] for k, x in columns.items())
    return sum(effects, np.zeros(model.regimes))
