"""Time and memory at a large size, and at ten times that: `python -m benchmarks.growth`."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import dynax as dx
from benchmarks.race import Runner, in_new_process, peak_megabytes


def _gradient(length: int) -> Runner:
    rng = np.random.default_rng(0)
    F, H = 0.9 * np.linalg.qr(rng.normal(size=(4, 4)))[0], rng.normal(size=(2, 4))
    model = dx.LinearGaussian(F=F, Q=np.eye(4), H=H, R=np.eye(2), P0=np.eye(4))
    y = rng.normal(size=(length, 2))
    y[rng.random(y.shape) < 0.1] = np.nan
    compiled = jax.jit(jax.grad(dx.log_likelihood)).lower(model, y).compile()
    return lambda: compiled(model, y)


def _fit_each(count: int) -> Runner:
    steps, noise = np.random.default_rng(0).normal(size=(2, count, 200))
    ys = steps.cumsum(axis=1) + noise
    model = dx.LinearGaussian(F=1.0, H=1.0, Q=dx.positive(2.0), R=dx.positive(2.0), P0=dx.diffuse())
    dx.fit_each(model, ys[:1000])
    return lambda: dx.fit_each(model, ys)


def _measure(prepare: Callable[[int], Runner], size: int) -> tuple[float, float]:
    jax.config.update("jax_enable_x64", True)
    runner = prepare(size)
    start = time.perf_counter()
    jax.block_until_ready(runner())
    return time.perf_counter() - start, peak_megabytes()


def main() -> None:
    """Measure each size in a process of its own."""
    workloads: list[Any] = [
        ("gradient, n=4 m=2, 10% missing, T={:,}", _gradient, 10**6),
        ("fit_each, {:,} local levels of T=200", _fit_each, 10**4),
    ]
    print("| Workload | Seconds | Peak of the process, MB |\n|---|---|---|")
    for name, prepare, least in workloads:
        for size in (least, 10 * least):
            seconds, megabytes = in_new_process(_measure, prepare, size)
            print(f"| {name.format(size)} | {seconds:.2f} | {megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    main()
