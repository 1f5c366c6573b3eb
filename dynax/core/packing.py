"""Packing series of any lengths into a few rectangular groups."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Int, PyTree

from dynax.core.arrays import AnyArray, as_array, is_traced, resized
from dynax.core.data import Data, as_input_tree, as_rows
from dynax.core.errors import InputError, naming_series
from dynax.core.precision import on_host
from dynax.numerics.sharding import indexable

_FREE_PADDING = 2**16
"""Padding of this many steps in all costs less than compiling for one more group."""


class Group(NamedTuple):
    """Series padded to one length. Every leaf leads with the rows."""

    data: Data
    series: Int[AnyArray, " rows"]
    """Each row's number in the `Sequences`, or -1 for a row that only pads the group."""

    @property
    def real_rows(self) -> Int[np.ndarray, " series"]:
        """The rows that hold a series. They come first."""
        return np.flatnonzero(on_host(self.series) >= 0)

    @property
    def has_bad_inputs(self) -> Bool[np.ndarray, " rows"]:
        """Which rows have a concrete input that is missing or infinite."""
        bad = np.zeros(len(self.series), bool)
        for leaf in jax.tree.leaves(on_host(self.data.inputs)):
            if not is_traced(leaf):
                bad |= ~np.isfinite(leaf).reshape(len(bad), -1).all(axis=1)
        return bad

    def with_rows(self, count: int) -> Group:
        """The group padded to `count` rows. They copy the last, and so share its gaps."""
        if count == len(self.series):
            return self
        data, series = jax.tree.map(lambda leaf: resized(leaf, count), indexable(self))
        where = series.__array_namespace__().where
        return Group(data, where(np.arange(count) < len(self.series), series, -1))


class Places(eqx.Module):
    """Where each series lies. It is static, so series can be picked out under `jit`."""

    packed: bytes = eqx.field(static=True, repr=False)

    @classmethod
    def of(cls, groups: list[Group]) -> Places:
        """Those of the series in `groups`."""
        table = np.empty((sum(np.count_nonzero(g.series >= 0) for g in groups), 3), np.int32)
        for number, (data, members) in enumerate(groups):
            rows = np.flatnonzero(members >= 0)
            length = data.y.shape[1] if data.length is None else data.length[rows]
            table[members[rows]] = np.stack(np.broadcast_arrays(number, rows, length), axis=1)
        return cls(table.tobytes())

    @property
    def table(self) -> Int[np.ndarray, "series 3"]:
        """Each series' group, row and length."""
        return np.frombuffer(self.packed, np.int32).reshape(-1, 3)

    @property
    def lengths(self) -> Int[np.ndarray, " series"]:
        """Each series' length."""
        return self.table[:, 2]

    def order(self, sizes: list[int]) -> Int[np.ndarray, " series"]:
        """Each series' row, once groups with `sizes` rows are laid end to end."""
        return np.cumsum([0, *sizes])[self.table[:, 0]] + self.table[:, 1]


def _round_up(size: int) -> int:
    """The next of four sizes per doubling, so that similar data share compiled code."""
    unit = 2 ** max(size.bit_length() - 3, 0)
    return -(-size // unit) * unit


def _grouping(lengths: Int[np.ndarray, " series"]) -> Iterator[Int[np.ndarray, " rows"]]:
    """The series of each group, longest first, with padding at most half of any large group."""
    left = np.argsort(-lengths, kind="stable")
    while len(left):
        real = np.cumsum(lengths[left], dtype=np.int64)
        padding = np.int64(lengths[left[0]]) * np.arange(1, len(left) + 1) - real
        count = np.flatnonzero(padding <= real + _FREE_PADDING)[-1] + 1
        yield left[:count]
        left = left[count:]


def _stacked(arrays: list[AnyArray], length: int, filler: float | None = None) -> AnyArray:
    """Arrays padded to one length, with `filler` or else with their last rows."""
    if is_traced(arrays):
        xp, rows = jax.numpy, [resized(array, length) for array in arrays]
    else:
        xp, rows = np, [resized(np.asarray(array), length) for array in arrays]
    stack = xp.stack(rows)
    if filler is not None:
        real = np.arange(length) < np.array([len(array) for array in arrays])[:, None]
        stack = xp.where(real[..., None], stack, filler)
    return jax.device_put(stack) if all(isinstance(a, jax.Array) for a in arrays) else stack


def _surplus(inputs: PyTree, length: int, axis: int) -> int:
    """How many rows the inputs have past the data's end."""
    leaves = jax.tree.leaves(inputs)
    return max(leaves[0].shape[axis] - length, 0) if leaves and leaves[0].ndim > axis else 0


def packed_array(ys: AnyArray, inputs: Any) -> tuple[list[Group], int]:
    """The one group of an array of series, and how far the inputs reach past them."""
    if ys.ndim not in (2, 3) or ys.size == 0:
        raise InputError(
            f"series has shape {ys.shape}, but must be (B, T) or (B, T, m), and not empty."
        )
    inputs = as_input_tree(inputs)
    ahead = _surplus(inputs, ys.shape[1], axis=1)
    for leaf in jax.tree.leaves(inputs):
        if leaf.shape[:2] != (len(ys), ys.shape[1] + ahead):
            raise InputError(
                f"inputs has shape {leaf.shape}, but must lead with {ys.shape[:2]}, like the "
                "series. To share inputs between series, use numpy.broadcast_to."
            )
    data = Data(ys if ys.ndim == 3 else ys[..., None], inputs)
    return [Group(data, np.arange(len(ys), dtype=np.int32))], ahead


def _checked(ys: list[Any], inputs: Any) -> tuple[list[Data], int]:
    if not ys:
        raise InputError("series is empty.")
    if inputs is not None and (isinstance(inputs, dict) or len(inputs) != len(ys)):
        raise InputError(f"inputs must be a list with one entry for each of the {len(ys)} series.")
    each, ahead = [], 0
    for i, (y, u) in enumerate(
        zip(ys, [None] * len(ys) if inputs is None else inputs, strict=True)
    ):
        with naming_series(i):
            y, u = as_array(y, "y"), as_input_tree(u)
            ahead = ahead if each or not y.ndim else _surplus(u, len(y), axis=0)
            # The inputs' values are checked on use, as `fit_each` lets a bad series through.
            blank = jax.tree.map(lambda leaf: np.broadcast_to(0.0, leaf.shape), u)
            each.append(as_rows(y, blank, ahead)._replace(inputs=u))
            shapes = [
                jax.tree.map(lambda leaf: leaf.shape[1:], data[:2]) for data in (each[-1], each[0])
            ]
            if shapes[0] != shapes[1]:
                raise InputError(
                    "Each step's y and inputs have shapes {}, but {} in series 0.".format(*shapes)
                )
    return each, ahead


def packed_list(ys: list[Any], inputs: Any) -> tuple[list[Group], int]:
    """The groups of a list of series, and how far the inputs reach past them."""
    each, ahead = _checked(ys, inputs)
    lengths, groups = np.array([len(data.y) for data in each], np.int32), []
    for numbers in _grouping(lengths):
        members, length = [each[i] for i in numbers], _round_up(int(lengths[numbers[0]]))
        y = _stacked([data.y for data in members], length, np.nan)
        u = jax.tree.map(
            lambda *u, rows=length + ahead: _stacked(list(u), rows), *(d.inputs for d in members)
        )
        own_lengths: AnyArray = lengths[numbers]
        group = Group(Data(y, u, own_lengths), numbers.astype(np.int32))
        groups.append(group.with_rows(_round_up(len(numbers))))
    dtype = np.result_type(*(group.data.y.dtype for group in groups))
    return [g._replace(data=g.data._replace(y=g.data.y.astype(dtype))) for g in groups], ahead
