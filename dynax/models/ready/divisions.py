"""Rough divisions of a regression's steps into regimes, for fits to start from.

Each division is sharpened by EM on the likelihood of neighbouring pairs of steps, which is a
plain mixture and needs no pass over time. The divisions go side by side on a leading axis,
and time is the last. Nothing depends on the units.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

Shares = Float[np.ndarray, "c K T"]
"""How much of each step each division gives to each regime."""

_ROUNDS = 8
_DOUBT = 0.1
"""The share of each step that goes at first to all the regimes alike."""
_RIDGE = 1e-13
"""Relative to each column's size. It only keeps a regression on idle columns solvable."""


class Term(NamedTuple):
    """Columns that explain the series, and their coefficients if those are given."""

    columns: Float[np.ndarray, "*c d T"]
    switches: bool
    given: Float[np.ndarray, "K m d"] | None = None


class Estimates(NamedTuple):
    """The coefficients of each term by name, and what they leave unexplained in each regime."""

    coefficients: dict[str, Float[np.ndarray, "c K m d"]]
    residuals: Float[np.ndarray, "c K m T"]


class Regression:
    """Weighted least squares on terms that switch or are shared. NaN is missing."""

    def __init__(
        self, y: Float[np.ndarray, "*c m T"], terms: dict[str, Term], regimes: int
    ) -> None:
        self.terms = {name: term for name, term in terms.items() if term.given is None}
        target = y[..., None, :, :] + np.zeros((regimes, 1, 1))
        for term in terms.values():
            if term.given is not None:
                target = target - term.given @ term.columns[..., None, :, :]
        X = np.concatenate([y[..., :0, :], *(x.columns for x in self.terms.values())], axis=-2)
        X = X[..., None, :, :]
        usable = np.isfinite(target).all(axis=-2) & np.isfinite(X).all(axis=-2)
        self.usable: Bool[np.ndarray, " T"] = usable.reshape(-1, y.shape[-1]).all(axis=0)
        self.target, self.X = np.where(self.usable, target, 0), np.where(self.usable, X, 0)
        self.sizes = np.array([term.columns.shape[-2] for term in self.terms.values()], int)
        switches = np.repeat([term.switches for term in self.terms.values()], self.sizes)
        # A shared column has the same unknown in every regime.
        labels = np.arange(len(switches)) + len(switches) * np.outer(range(regimes), switches)
        self.unknowns = 1.0 * (labels[..., None] == np.unique(labels))

    def solve(self, weights: Shares) -> Estimates:
        """The best coefficients for each division."""
        weighted = weights[..., None, :] * self.X
        gram = (self.unknowns.mT @ (weighted @ self.X.mT) @ self.unknowns).sum(axis=1)
        products = (self.unknowns.mT @ (weighted @ self.target.mT)).sum(axis=1)
        sizes = gram.diagonal(axis1=1, axis2=2)
        gram = gram + np.where(sizes > 0, _RIDGE * sizes, 1)[:, None] * np.eye(gram.shape[1])
        coefficients = (self.unknowns @ np.linalg.solve(gram, products)[:, None]).mT
        each = np.split(coefficients, np.cumsum(self.sizes), axis=-1)
        named = dict(zip(self.terms, each, strict=False))
        return Estimates(named, self.target - coefficients @ self.X)


def covariances(
    residuals: Float[np.ndarray, "c K m T"], shares: Shares, switches: bool
) -> Float[np.ndarray, "c K m m"]:
    """Those of the residuals, with one step's worth of the pooled variances against collapse."""
    own = (residuals * shares[:, :, None]) @ residuals.mT, shares.sum(axis=-1)[..., None, None]
    pooled = [x.sum(axis=1, keepdims=True) for x in own]
    variances = pooled[0] / np.maximum(pooled[1], 1)
    ballast = np.eye(variances.shape[-1]) * np.where(variances > 0, variances, 1)
    squares, counts = own if switches else pooled
    return np.broadcast_to((squares + ballast) / (counts + 1), own[0].shape)


def _leading_component(x: Float[np.ndarray, "m T"], usable: np.ndarray) -> Float[np.ndarray, " T"]:
    """The standardised combination of the series that varies most, or 0 where it is unknown."""
    x = np.where(usable, x - x[:, usable].sum(axis=1, keepdims=True) / max(usable.sum(), 1), 0)
    sizes = np.linalg.norm(x, axis=1, keepdims=True)
    x = x / np.where(sizes > 0, sizes, 1)
    direction = np.linalg.eigh(x @ x.T)[1][:, -1]
    return np.copysign(1, direction[0]) * direction @ x


def features(y: Float[np.ndarray, "m T"], regression: Regression) -> Float[np.ndarray, "f T"]:
    """What may tell regimes apart: level, surprise, its size, slope, runs of those, and time."""
    usable, (regimes, _, length) = regression.usable, regression.target.shape
    residuals = regression.solve(np.ones((1, regimes, length))).residuals[0].mean(axis=0)
    level, surprise = (_leading_component(x, usable) for x in (y, residuals))
    slopes = [x.columns for x in regression.terms.values() if x.switches]
    lever = _leading_component(np.vstack([np.ones(length), *slopes]), usable)
    sharp = [level, surprise, abs(surprise), surprise * lever]
    runs = [np.convolve(x, np.ones(7))[3:-3] for x in sharp]
    return np.array([*sharp, *runs, np.arange(length)])


class Division(NamedTuple):
    """Shares of the steps, and how often each regime follows each."""

    shares: Shares
    pairs: Float[np.ndarray, "c K K"]

    @classmethod
    def by_rank(
        cls, features: Float[np.ndarray, "c T"], skews: np.ndarray, regression: Regression
    ) -> Division:
        """The steps in order of each feature. A skew above 1 gives the first regime more."""
        usable, regimes = regression.usable, len(regression.unknowns)
        ranks = np.where(usable, features, np.inf).argsort(axis=1, kind="stable").argsort(axis=1)
        labels = np.floor(regimes * (ranks / max(usable.sum(), 1)) ** skews[:, None])
        members = labels[:, None] == np.arange(regimes)[:, None]
        shares = usable * ((1 - _DOUBT) * members + _DOUBT / regimes)
        return cls(shares, shares[..., :-1] @ shares[..., 1:].mT + 1)


def _log_densities(regression: Regression, shares: Shares, variance_switches: bool) -> Shares:
    residuals = regression.solve(shares).residuals
    roots = np.linalg.cholesky(covariances(residuals, shares, variance_switches))
    log_sizes = np.log(roots.diagonal(axis1=2, axis2=3)).sum(axis=-1, keepdims=True)
    misfits = np.square(np.linalg.inv(roots) @ residuals).sum(axis=2)
    return regression.usable * (-misfits / 2 - log_sizes)


def sharpened(
    division: Division, regression: Regression, variance_switches: bool
) -> tuple[Division, Float[np.ndarray, " c"]]:
    """The divisions after some rounds of EM, and their pairs' log-likelihoods less a constant."""
    (shares, pairs), scores = division, np.zeros(len(division.shares))
    for _ in range(_ROUNDS):
        logs = _log_densities(regression, shares, variance_switches)
        peaks = logs.max(axis=1, keepdims=True)
        densities, pairs = np.exp(logs - peaks), pairs / pairs.sum(axis=(1, 2), keepdims=True)
        before, after = densities[..., :-1], densities[..., 1:]
        onward = pairs @ after
        chances = (before * onward).sum(axis=1, keepdims=True)
        scores = np.log(chances).sum(axis=(1, 2)) + 2 * peaks.sum(axis=(1, 2))
        before = before / chances
        # A step is the first of one pair and the second of another.
        shares = np.zeros_like(densities)
        shares[..., :-1] += before * onward
        shares[..., 1:] += after * (pairs.mT @ before)
        shares *= regression.usable / 2
        pairs = pairs * (before @ after.mT) + 1
    return Division(shares, pairs), scores
