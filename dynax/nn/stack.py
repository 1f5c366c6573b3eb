"""A sequence model: an encoder, residual blocks of state-space layers, and a decoder."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from dynax.core.checks import check_count, check_key
from dynax.core.errors import InputError
from dynax.nn.layer import SequenceLayer
from dynax.nn.mamba import Mamba
from dynax.nn.weights import Affine

_NORM_FLOOR = 1e-5
"""Keeps the normalisation smooth at zero. The encoder, which is learned, sets the units."""


class Block(eqx.Module):
    """`x + mix(layer(normalise(x)))`."""

    scale: Float[Array, " features"]
    layer: SequenceLayer
    mix: Affine | None
    """A gated linear unit. Mamba gates and mixes its features itself, and has none."""

    def __init__(self, layer: SequenceLayer, *, key: PRNGKeyArray) -> None:
        features = layer.in_features
        self.scale, self.layer = jnp.ones(features), layer
        self.mix = None if isinstance(layer, Mamba) else Affine(features, 2 * features, key=key)

    def __call__(self, state: PyTree, x: Float[Array, "T features"]) -> tuple[PyTree, Array]:
        """The layer's new state, and the block's outputs."""
        normalised = x * lax.rsqrt(jnp.mean(x**2, axis=1, keepdims=True) + _NORM_FLOOR)
        state, y = self.layer.forward(state, self.scale[None] * normalised)
        return state, x + (y if self.mix is None else jax.nn.glu(self.mix(jax.nn.gelu(y))))


class Stack(SequenceLayer):
    """Maps (T, in_features) to (T, out_features) through `depth` residual blocks.

    `layer(features, state_size, key=)` makes each block's layer: `S4D`, `Mamba`, or a
    `functools.partial` of one.
    """

    encoder: Affine
    blocks: tuple[Block, ...]
    decoder: Affine

    def __init__(
        self,
        layer: Callable[..., SequenceLayer],
        in_features: int,
        out_features: int,
        *,
        key: PRNGKeyArray,
        features: int = 32,
        state_size: int = 16,
        depth: int = 2,
    ) -> None:
        if isinstance(layer, SequenceLayer) or not callable(layer):
            raise InputError(
                "layer must make the layers, as the classes dx.nn.S4D and dx.nn.Mamba do, but is "
                f"an object of type {type(layer).__name__}."
            )
        features = check_count(features, "features")
        keys = jax.random.split(check_key(key), (check_count(depth, "depth") + 1, 2))
        self.encoder = Affine(check_count(in_features, "in_features"), features, key=keys[0, 0])
        self.blocks = tuple(Block(layer(features, state_size, key=a), key=b) for a, b in keys[1:])
        self.decoder = Affine(features, check_count(out_features, "out_features"), key=keys[0, 1])

    @property
    def in_features(self) -> int:
        """The size of one step of the input."""
        return self.encoder.weight.shape[-2]

    def init_state(self) -> tuple[PyTree, ...]:
        """The state of each block's layer."""
        return tuple(block.layer.init_state() for block in self.blocks)

    def forward(self, state: tuple[PyTree, ...], u: Array) -> tuple[tuple[PyTree, ...], Array]:
        """The new state and the outputs."""
        x, ends = self.encoder(u), []
        for block, start in zip(self.blocks, state, strict=True):
            end, x = block(start, x)
            ends.append(end)
        return tuple(ends), self.decoder(x)
