"""A switching autoregression in plain NumPy, one path of regimes at a time.

Parameters are a dict of arrays that lead with time: `matrix` (T, K, K), `mean` and `intercept`
(T, K, m); and `first` (K,), `ar` (K, p, m, m) and `variance` (K, m, m).
"""

import itertools

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import brentq
from scipy.special import softmax
from scipy.stats import norm

from tests.enumeration import over_paths


def log_normal(miss, cov):
    seen = ~np.isnan(miss)
    miss, cov = miss[seen], cov[np.ix_(seen, seen)]
    return -(miss @ np.linalg.solve(cov, miss) + np.linalg.slogdet(2 * np.pi * cov)[1]) / 2


def log_prior(given, path):
    moves = given["matrix"][np.arange(1, len(path)), path[:-1], path[1:]]
    return np.log(given["first"][path[0]]) + np.log(moves).sum()


def enumerated(given, y):
    """Steps whose lags have a gap are left out."""
    count, order = given["ar"].shape[:2]

    def log_joint(path):
        x, total = y - given["mean"][np.arange(len(y)), path], log_prior(given, path)
        for t in range(order, len(y)):
            if not np.isnan(lags := x[t - order : t][::-1]).any():
                k = path[t]
                mean = given["intercept"][t, k] + np.einsum("lij,lj->i", given["ar"][k], lags)
                total += log_normal(x[t] - mean, given["variance"][k])
        return total

    return over_paths(count, len(y), log_joint)


def joint_gaussian(given, y, path):
    """The moments of all of `y` after its first p rows, flattened."""
    order, m = given["ar"].shape[1:3]
    level = given["mean"][np.arange(len(path)), path]
    system, known = np.eye(len(path) * m), given["intercept"][np.arange(len(path)), path]
    known[:order] = y[:order] - level[:order]
    for t, lag in itertools.product(range(order, len(path)), range(1, order + 1)):
        system[t * m :, (t - lag) * m :][:m, :m] = -given["ar"][path[t], lag - 1]
    noise = block_diag(np.zeros((order * m,) * 2), *given["variance"][path[order:]])
    inverse, later = np.linalg.inv(system), slice(order * m, None)
    mean = level.ravel() + inverse @ known.ravel()
    return mean[later], (inverse @ noise @ inverse.T)[later, later]


def forecast(given, y, steps, level):
    """Means, covariances, regime probabilities and one quantile, from every observed value."""
    (count, order, m), each = given["ar"].shape[:3], []
    values = np.append(y[order:], np.full(steps * m, np.nan))
    seen, ahead = ~np.isnan(values), slice(-steps * m, None)
    for path in map(np.array, itertools.product(range(count), repeat=len(y) + steps)):
        mean, cov = joint_gaussian(given, y, path)
        gain = np.linalg.solve(cov[np.ix_(seen, seen)], cov[seen, ahead]).T
        spread = (cov[ahead, ahead] - gain @ cov[seen, ahead]).reshape(steps, m, steps, m)
        centre = (mean[ahead] + gain @ (values - mean)[seen]).reshape(steps, m)
        log_joint = log_prior(given, path) + log_normal(values - mean, cov)
        each.append((log_joint, centre, np.einsum("titj->tij", spread), path[-steps:]))
    logs, means, covs, paths = map(np.array, zip(*each, strict=True))
    weights, sds = softmax(logs), np.sqrt(np.einsum("ptii->pti", covs))
    mean = np.tensordot(weights, means, 1)
    cov = np.tensordot(weights, covs + np.einsum("pti,ptj->ptij", *[means - mean] * 2), 1)

    def miss(x, t, i):
        return weights @ norm.cdf(x, means[:, t, i], sds[:, t, i]) - level

    quantiles = [brentq(miss, -99, 99, place, xtol=1e-13) for place in np.ndindex(steps, m)]
    probs = np.tensordot(weights, np.eye(count)[paths], 1)
    return mean, cov, probs, np.reshape(quantiles, (steps, m))


def stationary(matrix):
    return np.linalg.matrix_power(matrix, 4096)[0]
