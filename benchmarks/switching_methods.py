"""The accuracy and the cost of each method for switching models, as tables in Markdown.

python -m benchmarks.switching_methods [methods] [variance] [learning]
"""

import sys
import time
import warnings
from functools import partial
from typing import Any

import jax
import numpy as np

import dynax as dx
from benchmarks.race import Runner
from benchmarks.switching_problems import drawn, rotations, share_right, target

METHODS = {
    "GPB(1)": dx.GPB(1),
    "IMM()": dx.IMM(),
    "GPB(2)": dx.GPB(2),
    "Variational()": dx.Variational(),
    "RBPF(100)": dx.RBPF(100),
}
REFERENCE = dx.RBPF(2000)
STEPS, SERIES, KEYS = 300, 3, 30


def _row(*cells: Any) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _header(*names: str) -> None:
    print()
    _row(*names)
    _row(*["---"] * len(names))


def _milliseconds(runner: Runner) -> float:
    """The least of a few calls, of which the first compiles."""
    spent = []
    for _ in range(4):
        start = time.perf_counter()
        runner()
        spent.append(time.perf_counter() - start)
    return 1e3 * min(spent)


def _errors(post: Any, best: Any) -> tuple[float, float, float]:
    value = post.lower_bound if hasattr(post, "lower_bound") else post.log_likelihood
    distance = np.abs(post.probs - best.probs).sum(axis=1).mean() / 2
    misses = np.sqrt(np.mean(((post.mean - best.mean) / best.std) ** 2))
    return value - best.log_likelihood, distance, misses


def methods() -> None:
    """Each smoother against a large RBPF's, on a target seen through little or much noise."""
    _header("Noise", "Method", "Log-likelihood", "Probabilities", "Means", "ms")
    smooth = partial(dx.smooth, key=jax.random.key(0))
    for noise in (1.0, 5.0):
        model = target(noise)
        ys = [drawn(model, STEPS, seed)[1] for seed in range(SERIES)]
        best = [smooth(model, y, method=REFERENCE) for y in ys]
        for name, method in METHODS.items():
            posts = [smooth(model, y, method=method) for y in ys]
            value, distance, misses = np.mean(list(map(_errors, posts, best, strict=False)), axis=0)
            spent = _milliseconds(partial(smooth, model, ys[0], method=method))
            cells = f"{value:+.1f}", f"{distance:.3f}", f"{misses:.2f}", f"{spent:.0f}"
            _row(f"{noise:g}", f"`{name}`", *cells)


def variance() -> None:
    """The spread of the log-likelihood over keys, where both filters take the same time."""
    _header("Filter", "ms", "Mean", "Variance")
    model = target()
    estimate = partial(dx.log_likelihood, model, drawn(model, STEPS)[1])

    def cost(method: Any) -> float:
        return _milliseconds(partial(estimate, method=method, key=jax.random.key(0)))

    ours = dx.RBPF(100)
    equal = dx.ParticleFilter(round(1000 * cost(ours) / cost(dx.ParticleFilter(1000))))
    for method in (ours, equal, dx.ParticleFilter(10_000)):
        found = [estimate(method=method, key=jax.random.key(seed)) for seed in range(KEYS)]
        cells = f"{cost(method):.0f}", f"{np.mean(found):.1f}", f"{np.var(found, ddof=1):.3g}"
        _row(f"`{type(method).__name__}({method.particles})`", *cells)


def learning() -> None:
    """The steps that are labelled correctly, with 3 regimes, 4 states and 10 sensors."""
    _header("Seed", "Start", "Fitted", "True model", "Iterations", "Status")
    unstarted, inference = dx.switching(3, 4, 10), dx.Variational()
    for seed in range(5):
        truth = rotations(seed)
        (regimes, _), y = drawn(truth, 1000, seed)
        fit = dx.fit(unstarted, y, method=dx.EM(), inference=inference)
        models = unstarted.started_from(y), fit.model, truth
        shares = [share_right(dx.smooth(own, y, method=dx.IMM()).probs, regimes) for own in models]
        _row(seed, *(f"{share:.1%}" for share in shares), fit.iterations, fit.status)


if __name__ == "__main__":
    warnings.simplefilter("ignore", dx.CollapseWarning)
    studies = {study.__name__: study for study in (methods, variance, learning)}
    for name in sys.argv[1:] or studies:
        studies[name]()
