"""What a race is, and how it is run."""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

Runner = Callable[[], Any]
"""Does the timed work, and returns arrays that every contender must agree on."""


class Race(NamedTuple):
    """One workload. `contenders` sets up the runners by name, with "dynax" among them."""

    name: str
    target: float
    contenders: Callable[[], dict[str, Runner]]
    tolerance: float = 1e-6


def _seconds(runner: Runner) -> float:
    start = time.perf_counter()
    jax.block_until_ready(runner())
    return time.perf_counter() - start


def median_times(race: Race, budget: float = 2.0) -> dict[str, float]:
    """Each contender's time after compilation, from interleaved runs whose answers agree."""
    runners = race.contenders()
    answers = {name: jax.tree.leaves(runner()) for name, runner in runners.items()}
    for name, answer in answers.items():
        for theirs, ours in zip(answer, answers["dynax"], strict=True):
            limit = race.tolerance * np.abs(ours).max()
            np.testing.assert_allclose(np.squeeze(theirs), np.squeeze(ours), 0, limit, err_msg=name)
    times = {name: [] for name in runners}
    deadline = time.perf_counter() + budget
    while len(times["dynax"]) < 3 or time.perf_counter() < deadline:
        for name, runner in runners.items():
            # A short run is repeated, so that it is not timed on its rival's cold cache.
            spent = [_seconds(runner)]
            while sum(spent) < 0.02:
                spent.append(_seconds(runner))
            times[name].append(statistics.median(spent))
    return {name: statistics.median(spent) for name, spent in times.items()}


def peak_megabytes() -> float:
    """The most memory that this process has held."""
    unit = 1 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`. A process that was spawned instead would inherit this one's peak."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


def first_call(race: Race, contender: str) -> tuple[float, float]:
    """The seconds that a first call takes, and the megabytes it adds to the process's peak."""
    runner = race.contenders()[contender]
    before = peak_megabytes()
    return _seconds(runner), peak_megabytes() - before
