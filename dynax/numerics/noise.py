"""Random numbers for loops, as elementwise code (Salmon et al. 2011).

`jax.random` runs its cipher as a loop of its own on the CPU, and takes another pass of it
to derive each step's key. Here the same cipher, Threefry, is written out so that it fuses
with what uses it, and the step is simply part of the counter.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from dynax.numerics.dispatch import by_platform, side_by_side
from dynax.numerics.fusion import call_as_kernel

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
_STREAMS = 16

_ONE_THREAD = 4096
"""XLA shares even this few normals between threads, at a loss, unless they are one kernel."""


@jax.jit
def threefry(seed: UInt32[Array, " 2"], a: UInt32[Array, "..."], b: UInt32[Array, "..."]) -> Any:
    """Two random words for each pair of counters."""
    keys = seed[0], seed[1], seed[0] ^ seed[1] ^ _PARITY
    a, b = a + keys[0], b + keys[1]
    for block in range(1, 6):
        for bits in _ROTATIONS[(block - 1) % 2]:
            a = lax.add(a, b)
            left, right = np.uint32(bits), np.uint32(32 - bits)
            b = lax.bitwise_or(lax.shift_left(b, left), lax.shift_right_logical(b, right))
            b = lax.bitwise_xor(a, b)
        a, b = a + keys[block % 3], b + (keys[(block + 1) % 3] + np.uint32(block))
    return a, b


def _whole(words: UInt32[Array, "..."], dtype: Any) -> Float[Array, "..."]:
    """Numbers below 2**31 as floats. Processors convert signed ones faster."""
    return words.astype(np.int32).astype(dtype)


def _sine(angle: Float[Array, "..."]) -> Float[Array, "..."]:
    """Taylor's series, which vectorises, and is exact to rounding within a quarter turn of 0."""
    square, total = angle * angle, jnp.zeros_like(angle)
    for k in reversed(range(11)):
        total = (-1) ** k / math.factorial(2 * k + 1) + square * total
    return angle * total


class Noise(NamedTuple):
    """The random numbers of one step. Each `stream` of them is for one use."""

    seed: UInt32[Array, " 2"]
    counter: UInt32[Array, ""]

    @classmethod
    def of(cls, key: PRNGKeyArray, step: Int[Array, ""] | int) -> Noise:
        """Those of `step`, which are independent of any other step's or key's."""
        counter = jnp.asarray(step).astype(np.uint32) * np.uint32(_STREAMS)
        return cls(jax.random.bits(key, (2,), np.uint32), counter)

    def stream(self, number: int) -> Noise:
        """Another 15 independent sources, numbered from 1."""
        return Noise(self.seed, self.counter + np.uint32(number))

    def words(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Two arrays of 32 random bits."""
        places = lax.iota(np.uint32, math.prod(shape)).reshape(shape)
        return threefry(self.seed, places, lax.broadcast(self.counter, shape))

    def keys(self, count: int) -> PRNGKeyArray:
        """JAX keys, for samplers that need them."""
        return jax.random.wrap_key_data(jnp.stack(self.words((count,)), 1), impl="threefry2x32")

    def uniform(self, shape: tuple[int, ...], dtype: Any) -> Float[Array, "..."]:
        """Uniform numbers that are never 0 or 1."""
        high, low = self.words(shape)
        if jnp.finfo(dtype).bits < 64:
            return (_whole(high >> 9, dtype) + 0.5) * 2.0**-23
        return (_whole(high >> 6, dtype) + (_whole(low >> 6, dtype) + 0.5) * 2.0**-26) * 2.0**-26

    def normal(self, shape: tuple[int, ...], dtype: Any) -> Float[Array, "..."]:
        """Standard normal numbers."""
        draw = functools.partial(_normal, shape, dtype)
        if math.prod(shape) > _ONE_THREAD:
            return draw(self)

        def in_batch(_: Any, *given: Any) -> Array:
            return side_by_side(draw, *given)

        return by_platform(draw, lambda x: call_as_kernel(draw, (x,)), cpu_batch=in_batch)(self)


def _normal(shape: tuple[int, ...], dtype: Any, noise: Noise) -> Float[Array, "..."]:
    """By Box and Muller's (1958) method, with 39 bits of radius and 24 of angle."""
    high, low = noise.words(shape)
    tail = (_whole(high >> 1, dtype) + (_whole(low & 255, dtype) + 0.5) * 2.0**-8) * 2.0**-31
    angle = (_whole(low >> 8, dtype) - 2**23 + 0.5) * (math.pi * 2.0**-24)
    return lax.sqrt(-2 * lax.log(tail)) * _sine(angle)
