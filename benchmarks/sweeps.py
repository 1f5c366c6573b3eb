"""The Kalman passes across sizes, to find cliffs. A tenth of the entries are missing."""

from functools import partial

from benchmarks.batches import different_models
from benchmarks.linear_gaussian import gradients, log_likelihoods, moments
from benchmarks.race import Race

_VERBS = {
    "log-likelihood": partial(log_likelihoods, missing=0.1),
    "smoother": partial(moments, "smooth", missing=0.1),
    "gradient, none missing": gradients,
}

_SIZES = [(n, max(n // 4, 1), 503) for n in (1, 3, 7, 13, 25, 47, 128)]
_SIZES += [(4, 2, 10**power + 1) for power in (1, 2, 3, 5, 6)]

RACES = [
    Race(f"sweep: {verb}, n={n} m={m} T={T:,}", 2, partial(contenders, n, m, T))
    for verb, contenders in _VERBS.items()
    for n, m, T in _SIZES
]
RACES += [
    Race(f"sweep: {count:,} models, n=4 m=2 T=53", 2, partial(different_models, count, 4, 2, 53))
    for count in (1, 11, 101, 10_007, 100_003)
]
