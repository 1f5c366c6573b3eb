"""S4D and Mamba against plain associative scans of the same layers, and against discretax.

`python -m benchmarks.layers` measures how a gradient's time and memory grow with the length.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from discretax.sequence_mixers.s4d import S4DSequenceMixer
from jax import lax
from jaxtyping import Array

from benchmarks.race import Race, Runner, in_new_process, peak_megabytes
from dynax.core.precision import cast
from dynax.nn import S4D, Mamba

Apply = Callable[[Any, Array], Array]


def _states(decay: Array, drive: Array) -> Array:
    return lax.associative_scan(lambda a, b: (b[0] * a[0], b[0] * a[1] + b[1]), (decay, drive))[1]


def _readout(layer: S4D) -> Array:
    return lax.complex(*jnp.split(layer.readout, 2, axis=1))


def _plain_s4d(layer: S4D, u: Array) -> Array:
    pole = lax.complex(-jnp.exp(layer.log_rate), layer.frequency)
    decay = jnp.exp(jnp.exp(layer.log_step)[:, None] * pole)
    drive = (decay - 1) / pole * u[..., None]
    states = _states(jnp.broadcast_to(decay, drive.shape), drive)
    return 2 * (_readout(layer) * states).real.sum(-1) + layer.skip * u


def _plain_mamba(layer: Mamba, u: Array) -> Array:
    size, width = len(layer.log_rate), len(layer.conv_weight)
    wide = jnp.pad(u @ layer.in_weight, ((width - 1, 0), (0, 0)))
    x = sum(layer.conv_weight[lag] * wide[lag : lag + len(u)] for lag in range(width))
    x = jax.nn.silu(x + layer.conv_bias)
    B, C, low_rank = jnp.split(x @ layer.select_weight, [size, 2 * size], axis=1)
    step = jax.nn.softplus(low_rank @ layer.step_weight + layer.step_bias)
    decay = jnp.exp(-step[:, None] * jnp.exp(layer.log_rate))
    states = _states(decay, B[..., None] * (step * x)[:, None])
    y = jnp.einsum("tn,tnd->td", C, states) + layer.skip * x
    return (y * jax.nn.silu(u @ layer.gate_weight)) @ layer.out_weight


def _discretax_s4d() -> Apply:
    """Its convolution by FFT, given our parameters and the skip term that it leaves out."""

    def apply(layer: S4D, u: Array) -> Array:
        key = jax.random.key(0)
        mixer = eqx.tree_at(
            lambda m: (m.kernel.C, m.kernel.log_dt, m.kernel.log_a_real, m.kernel.A_imag),
            S4DSequenceMixer(layer.in_features, key, state_dim=layer.readout.shape[1]),
            (_readout(layer), layer.log_step, layer.log_rate, layer.frequency),
        )
        return mixer(u, key) + layer.skip * u

    return apply


def _with_gradient(apply: Apply) -> Callable[[Any, Array], Any]:
    return jax.value_and_grad(lambda layer, u: jnp.sum(apply(layer, u) ** 2), argnums=(0, 1))


def _contenders(
    kind: type, size: int, shape: tuple[int, ...], dtype: str, backward: bool, peer: str
) -> dict[str, Runner]:
    layer = cast(kind(shape[-1], size, key=jax.random.key(0)), dtype)
    u = jax.random.normal(jax.random.key(1), shape, dtype)

    def runner(apply: Apply) -> Runner:
        apply = jax.vmap(apply, (None, 0)) if u.ndim == 3 else apply
        return partial(jax.jit(_with_gradient(apply) if backward else apply), layer, u)

    theirs = _discretax_s4d() if peer == "discretax" else _PLAIN[kind]
    return {"dynax": runner(kind.__call__), peer: runner(theirs)}


_PLAIN: dict[type, Apply] = {S4D: _plain_s4d, Mamba: _plain_mamba}

_WORKLOADS = [
    ((4096, 64), "float32", "64 features T=4,096"),
    ((4096, 64), "float64", "64 features T=4,096"),
    ((4099, 8), "float32", "8 features T=4,099"),
    ((16, 256, 32), "float32", "32 features, 16 series of T=256"),
]

RACES = [
    Race(
        f"{kind.__name__} {'gradient' if backward else 'forward'}, {size} states, {words}, "
        f"{dtype}, against {peer}",
        2,
        partial(_contenders, kind, size, shape, dtype, backward, peer),
        tolerance=5e-3 if dtype == "float32" else 1e-8,
    )
    for kind, size, peer, workloads in (
        (S4D, 32, "associative_scan", _WORKLOADS),
        (S4D, 32, "discretax", _WORKLOADS[:2]),
        (Mamba, 16, "associative_scan", _WORKLOADS),
    )
    for shape, dtype, words in workloads
    for backward in (False, True)
]


def _long_gradient(kind: type, length: int) -> str:
    layer = kind(64, 16, key=jax.random.key(0))
    u = jax.random.normal(jax.random.key(1), (length, 64))
    program = jax.jit(_with_gradient(kind.__call__)).lower(layer, u).compile()
    before, start = peak_megabytes(), time.perf_counter()
    found = jax.block_until_ready(program(layer, u))
    seconds, added = time.perf_counter() - start, peak_megabytes() - before
    finite = all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(found))
    return f"| {kind.__name__} | {length:,} | {seconds:.2f} | {added:.0f} | {finite} |"


def main() -> None:
    """Measure each length in a process of its own: 64 features, 16 states, float32."""
    print("| Layer | T | Seconds | MB added to the peak | Finite |\n" + "|---" * 5 + "|")
    for kind in (S4D, Mamba):
        for length in (2**16, 2**18):
            print(in_new_process(_long_gradient, kind, length), flush=True)


if __name__ == "__main__":
    main()
