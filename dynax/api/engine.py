"""An online step as one call, with few buffers: the model and the state are each packed."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from dynax.core.precision import cast, to_host
from dynax.inference.gaussian.kalman import Kalman
from dynax.inference.gaussian.stepper import KalmanStepper
from dynax.inference.method import Method
from dynax.inference.resumed import check_state
from dynax.inference.stepper import Position, Stepper, check_inputs_are_read
from dynax.models.base import StateSpaceModel
from dynax.numerics.dispatch import fused
from dynax.numerics.inline import in_this_thread
from dynax.numerics.packing import Packed, Packing


def as_arrays[Tree](tree: Tree) -> Tree:
    """`tree` with its Python floats as arrays, whose new values compile nothing."""
    return jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, float) else leaf, tree)


class _Form(eqx.Module):
    """All about a step that is no array, and decides its compiled code."""

    leaves: tuple = eqx.field(static=True)
    structure: Any = eqx.field(static=True)
    fixed: Packing = eqx.field(static=True)
    moving: Packing = eqx.field(static=True)
    without_memo: Packing = eqx.field(static=True)

    def stepper(self, constants: Packed) -> Stepper:
        return eqx.combine(self.fixed.unpack(constants), self.structure.unflatten(self.leaves))


@functools.lru_cache(maxsize=64)
def _compiled(form: _Form, name: str) -> Callable[..., Packed]:
    """The stepper's method of this name, with no static argument to hash at each call."""

    def kernel(constants: Packed, packed: Packed, y: Array, u: PyTree | None) -> Packed:
        after = getattr(form.stepper(constants), name)(form.moving.unpack(packed), y, u)
        return form.moving.pack(after.vouched(y, u))

    @jax.jit
    def step(constants: Packed, packed: Packed, y: Array, u: PyTree | None) -> Packed:
        check_inputs_are_read(form.stepper(constants).model, u, y.dtype)
        return fused(kernel)(constants, packed, in_this_thread(y), cast(u, y.dtype))

    return step


@eqx.filter_jit
def _set_up(
    method: Method, model: StateSpaceModel, state: Any, t: Any, dtype: np.dtype
) -> tuple[_Form, Packed, Packed]:
    check_state(method, model, state)
    state = cast(state, dtype)
    stepper = (
        KalmanStepper(method, model, dtype) if type(method) is Kalman else Stepper(method, model)
    )
    first = Position(
        jnp.zeros((), dtype), jnp.bool_(False), state.mean, t, state, stepper.first_memo(state)
    )
    arrays, rest = eqx.partition(stepper, eqx.is_array)
    fixed, moving = Packing.of(arrays, dtype), Packing.of(first, dtype)
    leaves, structure = jax.tree.flatten(rest)
    without_memo = Packing.of(first._replace(memo=None), dtype)
    return (
        _Form(tuple(leaves), structure, fixed, moving, without_memo),
        fixed.pack(arrays),
        moving.pack(first),
    )


class Mark(NamedTuple):
    """A packed `Position`, and its flat array as NumPy sees it."""

    packed: Packed
    flat: np.ndarray

    @property
    def log_density(self) -> float:
        """That of the last observation."""
        return self.flat.item(0)


class Engine:
    """Takes steps from one `Mark` to the next. Use it within the scope of its precision."""

    def __init__(
        self, method: Method, model: StateSpaceModel, state: Any, t: int, dtype: np.dtype
    ) -> None:
        """Make the engine, with its `first` mark at the filtered `state` of step `t`."""
        form, self._constants, packed = _set_up(
            *as_arrays((method, model, state)), np.int32(t), dtype
        )
        self._advance, self._coast = _compiled(form, "advance"), _compiled(form, "coast")
        self._packing, self.first = form.without_memo, Mark(packed, np.asarray(packed[0]))
        self._compile_coast = form.moving != form.without_memo

    def step(self, mark: Mark, y: np.ndarray, u: PyTree | None) -> Mark:
        """The mark one step later. It is sound only if its `log_density` is finite."""
        if mark.flat.item(1):
            packed = self._coast(self._constants, mark.packed, y, u)
            flat = np.asarray(packed[0])
            if math.isfinite(flat.item(0)):
                return Mark(packed, flat)
        packed = self._advance(self._constants, mark.packed, y, u)
        if self._compile_coast:
            # Now, so that no later step stalls.
            self._coast(self._constants, mark.packed, y, u)
            self._compile_coast = False
        return Mark(packed, np.asarray(packed[0]))

    def mean(self, mark: Mark) -> Float[np.ndarray, " n"]:
        """The state's mean."""
        slot = self._packing.slots[2]
        return np.array(mark.packed[1][0]) if slot is None else slot.read(mark.flat)

    def state(self, mark: Mark) -> Any:
        """The method's state, in NumPy arrays."""
        return self._packing.unpack((mark.flat, tuple(map(to_host, mark.packed[1])))).state
