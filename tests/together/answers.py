"""The table's independent answers, by listing every path of regimes and conditioning densely.

Each kind of model sees `D u`, plus one or two independent parts, plus noise of variance r. A
part is a scalar autoregression or a chain of two regimes. The last part is the hidden value.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal, norm

F, Q, P0, D, R = 0.7, 0.5, 1.0, 0.5, 0.8
FIRST, MATRIX, LEVELS = np.array([0.6, 0.4]), np.array([[0.8, 0.2], [0.3, 0.7]]), np.array([0, 1.0])
Y, U = np.array([0.3, 1.4, np.nan, 0.9, -0.2]), np.array([0.2, -0.5, 1.0, 0.4, 0.1, -0.3])
STEPS = np.arange(len(U))


class Part(NamedTuple):
    """A mixture over paths, of Gaussians with one covariance."""

    log_priors: np.ndarray
    paths: np.ndarray  # (paths, chains, steps)
    means: np.ndarray
    cov: np.ndarray


def autoregression():
    spread = np.tril(F ** np.abs(STEPS[:, None] - STEPS))
    cov = spread @ np.diag([P0] + [Q] * len(Y)) @ spread.T
    return Part(np.zeros(1), np.zeros((1, 0, len(U)), int), np.zeros((1, len(U))), cov)


def chain(levels):
    paths = np.array(list(itertools.product([0, 1], repeat=len(U))))
    priors = FIRST[paths[:, 0]] * MATRIX[paths[:, :-1], paths[:, 1:]].prod(axis=1)
    return Part(np.log(priors), paths[:, None], levels[paths], np.zeros((len(U), len(U))))


def added(one, other):
    i, j = np.indices((len(one.paths), len(other.paths))).reshape(2, -1)
    return Part(
        one.log_priors[i] + other.log_priors[j],
        np.concatenate([one.paths[i], other.paths[j]], axis=1),
        one.means[i] + other.means[j],
        one.cov + other.cov,
    )


PARTS = {
    "linear": [autoregression()],
    "discrete": [chain(LEVELS)],
    "switching": [chain(LEVELS), autoregression()],
    "factorial": [chain(LEVELS / -2), chain(LEVELS)],
}


class Posterior(NamedTuple):
    log_likelihood: float
    hidden: np.ndarray
    signal: np.ndarray
    """The mean of what the parts add to y."""
    paths: np.ndarray
    weights: np.ndarray


def conditioned(part, y, r):
    seen = ~np.isnan(y)
    cov, misses = (part.cov + np.diag(r))[np.ix_(seen, seen)], (y - part.means)[:, seen]
    logs = part.log_priors + multivariate_normal.logpdf(misses, cov=cov)
    weights, x = softmax(logs), misses @ np.linalg.solve(cov, part.cov[seen])
    hidden = weights @ (x if part.cov.any() else part.paths[:, -1])
    return Posterior(logsumexp(logs), hidden, weights @ (part.means + x), part.paths, weights)


def mean_field(parts, y, r):
    """The best posterior in which two parts are independent, with its bound as the likelihood."""
    signal, change = np.zeros(len(U)), np.inf
    while change > 1e-13:
        one = conditioned(parts[0], y - signal, r)
        other = conditioned(parts[1], y - one.signal, r)
        signal, change = other.signal, np.abs(other.signal - signal).max()
    signal = signal + one.signal
    counted_twice = np.nansum(norm.logpdf(y, signal, np.sqrt(r)))
    bound = one.log_likelihood + other.log_likelihood - counted_twice
    return other._replace(log_likelihood=bound, signal=signal)


class Question(NamedTuple):
    """A kind of model, on `scale * Y[first:steps]`. The rows before were seen with variance R."""

    kind: str
    is_mean_field: bool = False
    scale: float = 1.0
    first: int = 0
    steps: int = len(Y)
    r: float = R

    @property
    def effects(self):
        return D * U * (self.kind != "factorial")

    def posterior(self, steps):
        y = np.where(steps > STEPS, self.scale * np.append(Y, 0), np.nan) - self.effects
        parts, r = PARTS[self.kind], np.where(self.first > STEPS, R, self.r)
        if self.is_mean_field:
            return mean_field(parts, y, r)
        return conditioned(functools.reduce(added, parts), y, r)

    def log_likelihood(self):
        before = self.posterior(self.first).log_likelihood if self.first else 0
        return self.posterior(self.steps).log_likelihood - before

    def filter(self):
        return np.array([self.posterior(t + 1).hidden[t] for t in range(self.first, self.steps)])

    def smooth(self):
        return self.posterior(self.steps).hidden[self.first : self.steps]

    def forecast(self):
        return (self.posterior(self.steps).signal + self.effects)[self.steps]

    def viterbi(self):
        *_, paths, weights = self.posterior(self.steps)
        paths, places = np.unique(paths[..., self.first : self.steps], axis=0, return_inverse=True)
        return paths[np.bincount(places.ravel(), weights).argmax(), -1]

    lower_bound, sample_posterior = log_likelihood, smooth


def mean_log_likelihood(questions, r):
    return np.mean([question._replace(r=r).log_likelihood() for question in questions])


@functools.cache
def maximum(questions):
    """That of `mean_log_likelihood`, over r."""
    found = minimize_scalar(lambda r: -mean_log_likelihood(questions, r), bounds=(0.1, 20))
    assert 0.2 < found.x < 10
    return -found.fun
