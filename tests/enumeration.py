"""Sums over every path of a finite chain, in plain NumPy."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp


class Enumerated(NamedTuple):
    paths: np.ndarray  # (K ** T, T)
    weights: np.ndarray  # each path's posterior probability
    log_likelihood: float
    probs: np.ndarray  # (T, K)
    pairs: np.ndarray  # (T - 1, K, K)
    best: np.ndarray


def over_paths(count, steps, log_joint):
    """`log_joint(path)` is the log-density of a path of regimes together with the data."""
    paths = np.array(list(itertools.product(range(count), repeat=steps)))
    with np.errstate(divide="ignore"):
        logs = np.array([log_joint(path) for path in paths])
    total = logsumexp(logs)
    weights, hot = np.exp(logs - total), np.eye(count)[paths]
    probs = np.einsum("p,ptk->tk", weights, hot)
    pairs = np.einsum("p,pti,ptj->tij", weights, hot[:, :-1], hot[:, 1:])
    return Enumerated(paths, weights, total, probs, pairs, paths[logs.argmax()])


def of_chain(first, matrix, log_emissions):
    """`matrix` is (K, K), or (T, K, K) with entry t leading into step t."""
    steps, count = np.shape(log_emissions)
    matrix, t = np.broadcast_to(matrix, (steps, count, count)), np.arange(steps)

    def log_joint(path):
        moves = np.log(matrix[t[1:], path[:-1], path[1:]]).sum()
        return np.log(first[path[0]]) + moves + log_emissions[t, path].sum()

    return over_paths(count, steps, log_joint)
