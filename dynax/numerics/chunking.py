"""A long series taken a chunk at a time, so that work arrays stay in the cache."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, PyTree

from dynax.numerics.algebra import indices, sweep
from dynax.numerics.windows import window, with_window

_ENTRIES = 2**14

Visit = Callable[[Any, Bool[Array, " size"], PyTree, PyTree], tuple[Any, PyTree]]
"""`visit(carry, fresh, rows, table)` gives the next carry and the chunk's new rows of `table`.

Chunks overlap where the series does not divide evenly. Rows that are not `fresh` have been
seen, and must leave the carry as it is.
"""


def division(length: int, width: int) -> tuple[int, int]:
    """The number of chunks, and the rows in each."""
    count = math.ceil(length / max(_ENTRIES // width, 64))
    return count, math.ceil(length / count)


def cut(rows: PyTree, count: int, size: int, fill: Any = None) -> PyTree:
    """`count` chunks of `size` rows. Past the end is `fill`, or else false or the last row."""

    def of_leaf(x: Array) -> Array:
        repeats = fill is None and x.dtype != bool
        filler = x[-1] if repeats else jnp.full_like(x[-1], fill or 0)
        x = jnp.concatenate([x, lax.broadcast(filler, (count * size - len(x),))])
        return x.reshape(count, size, *x.shape[1:])

    return jax.tree.map(of_leaf, rows)


def joined(chunks: PyTree, length: int | None = None) -> PyTree:
    """The rows of all the chunks, as far as `length`."""
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:length], chunks)


def map_chunks(
    function: Callable[[PyTree], PyTree], rows: PyTree, count: int, unit: int = 1
) -> PyTree:
    """`function(rows)`, which takes each row on its own, from calls on `count` equal chunks.

    Their size is a multiple of `unit`.
    """
    length = len(jax.tree.leaves(rows)[0])
    chunks = cut(rows, count, unit * math.ceil(length / (count * unit)))
    return joined(sweep(lambda _, chunk: (None, function(chunk)), None, chunks)[1], length)


def map_in_chunks(function: Callable[[PyTree], Array], rows: PyTree, width: int) -> Array:
    """`vmap(function)(rows)`, whose gradient too holds one chunk's work at a time."""
    of_chunk = jax.vmap(lambda row: function(row))
    count = division(len(jax.tree.leaves(rows)[0]), width)[0]
    return of_chunk(rows) if count == 1 else map_chunks(jax.checkpoint(of_chunk), rows, count)  # pyright: ignore


def in_chunks(
    visit: Visit, carry: PyTree, rows: PyTree, table: PyTree, width: int
) -> tuple[Any, PyTree]:
    """The last carry, and `table` rewritten in place. A row takes `width` numbers to work on."""
    length = len(jax.tree.leaves(rows)[0])
    count, size = division(length, width)
    if count == 1:
        return visit(carry, jnp.ones(length, bool), rows, table)

    def step(state: tuple[Any, PyTree], start: Array) -> tuple[tuple[Any, PyTree], None]:
        carry, table = state
        origin = jnp.minimum(start, length - size)
        fresh = origin + indices(size) >= start
        old = window(table, origin, size)
        carry, new = visit(carry, fresh, window(rows, origin, size), old)
        new = jax.tree.map(lambda a, b: where_rows(fresh, a, b), new, old)
        return (carry, with_window(table, origin, new)), None

    return lax.scan(step, (carry, table), size * indices(count))[0]


def where_rows(chosen: Bool[Array, " T"], rows: Array, other: Array | float) -> Array:
    """The `chosen` rows, and `other` in place of the rest."""
    return jnp.where(jnp.expand_dims(chosen, range(1, rows.ndim)), rows, other)


@custom_vmap
def for_whole_batch(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """Whether `flag` holds for every member of any `vmap`, so that a `cond` stays a branch."""
    return flag


@for_whole_batch.def_vmap
def _(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return for_whole_batch(jnp.all(flags)), False
