"""A pytree as one flat array, because a call costs about a microsecond for each buffer."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PyTree

_LARGEST = 2**12
"""A leaf with more entries costs more to copy than to pass on its own."""

_HALF = 2**16
"""An int32 is held as two digits in this base, which float32 holds exactly."""

Packed = tuple[Any, tuple[Any, ...]]
"""The flat array, and the leaves that stay on their own."""


class Slot(NamedTuple):
    """Where one leaf lies in the flat array."""

    start: int
    end: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self, flat: Any) -> Any:
        """The leaf, from a NumPy or a JAX array."""
        part = flat[self.start : self.end].astype(self.dtype)
        if self.dtype == np.int32:
            part = part[: len(part) // 2] * _HALF + part[len(part) // 2 :]
        return part.reshape(self.shape)


class Packing(NamedTuple):
    """How to pack trees of arrays that have one structure, shapes and types."""

    structure: Any
    slots: tuple[Slot | None, ...]
    dtype: np.dtype

    @classmethod
    def of(cls, tree: PyTree, dtype: np.dtype) -> Packing:
        """That of `tree`, into an array of the floating-point `dtype`, in the leaves' order."""
        leaves, structure = jax.tree.flatten(tree)
        slots, end = [], 0
        for leaf in leaves:
            size = math.prod(leaf.shape)
            if size > _LARGEST or leaf.dtype not in (dtype, np.int32, np.bool_):
                slots.append(None)
                continue
            start, end = end, end + size * (2 if leaf.dtype == np.int32 else 1)
            slots.append(Slot(start, end, leaf.shape, np.dtype(leaf.dtype)))
        return cls(structure, tuple(slots), dtype)

    def pack(self, tree: PyTree) -> Packed:
        """`tree`, packed."""
        parts, others = [], []
        for leaf, slot in zip(self.structure.flatten_up_to(tree), self.slots, strict=True):
            if slot is None:
                others.append(leaf)
                continue
            leaf, base = (
                jnp.asarray(leaf, slot.dtype).reshape(math.prod(slot.shape)),
                np.int32(_HALF),
            )
            parts += (
                [lax.div(leaf, base), lax.rem(leaf, base)] if leaf.dtype == np.int32 else [leaf]
            )
        parts = [part.astype(self.dtype) for part in parts] or [jnp.zeros(0, self.dtype)]
        return lax.concatenate(parts, 0), tuple(others)

    def unpack(self, packed: Packed) -> PyTree:
        """The tree that was packed."""
        flat, others = packed[0], iter(packed[1])
        return self.structure.unflatten(
            next(others) if slot is None else slot.read(flat) for slot in self.slots
        )
