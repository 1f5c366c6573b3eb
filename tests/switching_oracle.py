"""Exact inference in a switching model, by dense conditioning on each of the K^T regime paths.

A model here is a dict of NumPy arrays in full shape, with the keyword names of
`dx.SwitchingLinearGaussian`: all of F, Q, b, H, R, d, m0 and P0 lead with K.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.special import logsumexp


class Exact(NamedTuple):
    log_likelihood: float
    probs: np.ndarray  # (T, K)
    mean: np.ndarray  # (T, n)
    cov: np.ndarray  # (T, n, n)


def random_arrays(seed, regimes=2, states=2, sensors=2):
    """A model in which everything switches."""
    rng = np.random.default_rng(seed)

    def covariances(size):
        roots = rng.normal(size=(regimes, size, size))
        return roots @ roots.mT / size + 0.2 * np.eye(size)

    return {
        "initial_probs": rng.dirichlet(np.full(regimes, 5.0)),
        "transition_matrix": 0.6 * np.eye(regimes) + 0.4 * rng.dirichlet(np.ones(regimes), regimes),
        "F": 0.6 * rng.normal(size=(regimes, states, states)) / states**0.5,
        "Q": covariances(states),
        "b": rng.normal(size=(regimes, states)),
        "H": rng.normal(size=(regimes, sensors, states)),
        "R": covariances(sensors),
        "d": rng.normal(size=(regimes, sensors)),
        "m0": rng.normal(size=(regimes, states)),
        "P0": covariances(states),
    }


def draw(arrays, steps, seed):
    """Regimes (T,), states (T, n) and observations (T, m)."""
    rng, rows = np.random.default_rng(seed), []
    probs, x = arrays["initial_probs"], None
    for _ in range(steps):
        k = rng.choice(len(probs), p=probs)
        F, Q, b, H, R, d, m0, P0 = (
            arrays[name][k] for name in ("F", "Q", "b", "H", "R", "d", "m0", "P0")
        )
        x = rng.multivariate_normal(*((m0, P0) if x is None else (F @ x + b, Q)))
        rows.append((k, x, rng.multivariate_normal(H @ x + d, R)))
        probs = arrays["transition_matrix"][k]
    return tuple(map(np.array, zip(*rows, strict=True)))


def given_path(arrays, path, y):
    """log p(y | path), and the means (T, n) and covariances (T, n, n) given both."""
    path, steps, n = list(path), len(y), arrays["F"].shape[-1]
    differences = np.eye(steps * n)
    for t in range(1, steps):
        differences[t * n : (t + 1) * n, (t - 1) * n : t * n] = -arrays["F"][path[t]]
    sums = np.linalg.inv(differences)
    mean = sums @ np.concatenate([arrays["m0"][path[0]], *arrays["b"][path[1:]]])
    cov = sums @ block_diag(arrays["P0"][path[0]], *arrays["Q"][path[1:]]) @ sums.T

    seen = ~np.isnan(y.ravel())
    H = block_diag(*arrays["H"][path])[seen]
    S = H @ cov @ H.T + block_diag(*arrays["R"][path])[np.ix_(seen, seen)]
    miss = (y - arrays["d"][path]).ravel()[seen] - H @ mean
    gain = np.linalg.solve(S, H @ cov).T
    misfit = miss @ np.linalg.solve(S, miss) + np.linalg.slogdet(2 * np.pi * S)[1]
    blocks = (cov - gain @ H @ cov).reshape(steps, n, steps, n)
    return -misfit / 2, (mean + gain @ miss).reshape(steps, n), np.einsum("titj->tij", blocks)


def smoothed(arrays, y):
    """Everything given all of `y` (T, m), in which NaN is missing."""
    count = len(arrays["initial_probs"])
    paths = np.array(list(itertools.product(range(count), repeat=len(y))))
    moves = arrays["transition_matrix"][paths[:, :-1], paths[:, 1:]]
    priors = arrays["initial_probs"][paths[:, 0]] * moves.prod(axis=1)
    paths, priors = paths[priors > 0], priors[priors > 0]
    found = (given_path(arrays, path, y) for path in paths)
    densities, means, covs = map(np.array, zip(*found, strict=True))
    total = logsumexp(densities, b=priors)
    weights = priors * np.exp(densities - total)
    mean = np.tensordot(weights, means, 1)
    between = np.einsum("pti,ptj->ptij", means - mean, means - mean)
    probs = np.tensordot(weights, np.eye(count)[paths], 1)
    return Exact(float(total), probs, mean, np.tensordot(weights, covs + between, 1))


def filtered(arrays, y):
    """Each step given the observations up to it."""
    prefixes = [smoothed(arrays, y[: t + 1]) for t in range(len(y))]
    lasts = (np.array([prefix[field][-1] for prefix in prefixes]) for field in (1, 2, 3))
    return Exact(prefixes[-1].log_likelihood, *lasts)
