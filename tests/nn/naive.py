"""The layers as loops over NumPy numbers in float64, written from their equations."""

import jax
import numpy as np

from dynax.nn import S4D, Mamba


def _sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def _s4d(layer, u):
    modes = layer.log_rate.shape[1]
    A = -np.exp(layer.log_rate) + 1j * layer.frequency
    C = layer.readout[:, :modes] + 1j * layer.readout[:, modes:]
    z = np.exp(layer.log_step)[:, None] * A
    decay, gain, h = np.exp(z), np.expm1(z) / A, np.zeros_like(A)
    for row in u:
        h = decay * h + gain * row[:, None]
        yield 2 * (C * h).sum(1).real + layer.skip * row


def _mamba(layer, u):
    n, h = len(layer.log_rate), np.zeros_like(layer.log_rate)
    window = np.zeros_like(layer.conv_weight)
    for row in u:
        window = np.vstack([window[1:], row @ layer.in_weight])
        x = (window * layer.conv_weight).sum(0) + layer.conv_bias
        x = x * _sigmoid(x)
        B, C, low_rank = np.split(x @ layer.select_weight, [n, 2 * n])
        step = np.logaddexp(0, low_rank @ layer.step_weight + layer.step_bias)
        h = np.exp(-step * np.exp(layer.log_rate)) * h + np.outer(B, step * x)
        gate = row @ layer.gate_weight
        yield ((C @ h + layer.skip * x) * gate * _sigmoid(gate)) @ layer.out_weight


def _stack(stack, u):
    x = u @ stack.encoder.weight + stack.encoder.bias
    for block in stack.blocks:
        y = naive(block.layer, block.scale * x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5))
        if block.mix is not None:
            y = y * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))) / 2
            value, gate = np.split(y @ block.mix.weight + block.mix.bias, 2, axis=1)
            y = value * _sigmoid(gate)
        x = x + y
    return x @ stack.decoder.weight + stack.decoder.bias


def in_float64(tree):
    return jax.tree.map(lambda x: np.array(x, np.float64), tree)


def naive(layer, u):
    loop = {S4D: _s4d, Mamba: _mamba}.get(type(layer), _stack)
    return np.array(list(loop(*in_float64((layer, u)))))


def naive_slopes(layer, u, weights, directions):
    """For each leaf of (layer, u), the slope of sum(weights * outputs) along its direction."""
    leaves, structure = jax.tree.flatten(in_float64((layer, u)))

    def moved(index, amount):
        changed = [
            x + amount * directions[index] if i == index else x for i, x in enumerate(leaves)
        ]
        return (weights * naive(*structure.unflatten(changed))).sum()

    h = 1e-4
    return [
        (8 * (moved(i, h) - moved(i, -h)) - (moved(i, 2 * h) - moved(i, -2 * h))) / (12 * h)
        for i in range(len(leaves))
    ]
