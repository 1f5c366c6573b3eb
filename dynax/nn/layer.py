"""What all sequence layers share: checked input, precision, and three ways to run."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from dynax.core.arrays import AnyArray, as_array, is_traced
from dynax.core.errors import InputError
from dynax.core.precision import Precision, cast


def _hashable(method: Callable[..., Any]) -> Any:
    """A method that `lax.scan` and `jax.jit` accept. Equinox's own hash and compare the arrays."""
    return property(lambda self: jax.tree_util.Partial(method, self), doc=method.__doc__)


class SequenceLayer(eqx.Module):
    """A causal map from one sequence to another, with a state of fixed size."""

    __hash__ = object.__hash__  # For `jax.jit(layer)`.

    @property
    @abc.abstractmethod
    def in_features(self) -> int:
        """The size of one step of the input."""

    @abc.abstractmethod
    def init_state(self) -> PyTree:
        """The state before any input: NumPy zeros, which suit data of any precision."""

    @abc.abstractmethod
    def forward(self, state: PyTree, u: Float[Array, "T inputs"]) -> tuple[PyTree, Array]:
        """`run`, given at least one step, and JAX arrays of one dtype throughout."""

    def __call__(self, u: AnyArray, *, key: Any = None) -> AnyArray:
        """The outputs for a whole sequence (T, features).

        Nothing is random: `key` is there because `equinox.nn.Sequential` passes one.
        """
        u = _checked(self, u, is_sequence=True)
        return Precision.of(u).run(_outputs, self, u)

    @_hashable
    def run(self, state: PyTree, u: AnyArray) -> tuple[PyTree, AnyArray]:
        """Carry on from `state` over a sequence (T, features): the new state and the outputs."""
        u = _checked(self, u, is_sequence=True)
        return Precision.of(u).run(_run, self, state, u)

    @_hashable
    def step(self, state: PyTree, u_t: AnyArray) -> tuple[PyTree, AnyArray]:
        """Carry on from `state` over one step (features,): the new state and the output."""
        u_t = _checked(self, u_t, is_sequence=False)
        return Precision.of(u_t).run(_step, self, state, u_t)


def _checked(layer: SequenceLayer, value: Any, is_sequence: bool) -> AnyArray:
    name, size = "u" if is_sequence else "u_t", layer.in_features
    u = as_array(value, name)
    if size == 1 and u.ndim == is_sequence:
        u = u[..., None]
    if u.ndim != 1 + is_sequence or u.shape[-1] != size:
        wanted = f"a sequence (T, {size})" if is_sequence else f"one step ({size},)"
        raise InputError(
            f"{name} has shape {u.shape}, but this {type(layer).__name__} takes {wanted}. "
            "Call the layer on a sequence, its step on one row, and jax.vmap either for a batch."
        )
    if not is_traced(u) and not (finite := np.isfinite(u)).all():
        where = f" at step {np.argwhere(~finite)[0, 0]}" if is_sequence else ""
        raise InputError(
            f"{name}{where} has a missing or infinite entry, which a layer cannot skip. Fill "
            "the gaps with zeros, and add a feature that marks them."
        )
    return u


def _check_state(layer: SequenceLayer, state: PyTree) -> None:
    given, wanted = (jax.tree.map(np.shape, tree) for tree in (state, layer.init_state()))
    if given != wanted:
        raise InputError(
            f"state has the shapes {given}, but this {type(layer).__name__} needs {wanted}. Pass "
            "what init_state(), step() or run() returned."
        )


def _run(layer: SequenceLayer, state: PyTree, u: Array) -> tuple[PyTree, Array]:
    _check_state(layer, state)
    layer, start = cast((layer, state), u.dtype)
    if len(u):
        with jax.default_matmul_precision("highest"):
            end, y = layer.forward(start, u)
    else:
        end, y = start, layer.forward(start, jnp.zeros((1, u.shape[1]), u.dtype))[1][:0]
    # A state never narrows, so that it can be the carry of a `lax.scan` over float32 data.
    return jax.tree.map(lambda new, old: new.astype(jnp.result_type(new, old)), end, state), y


def _outputs(layer: SequenceLayer, u: Array) -> Array:
    return _run(layer, cast(layer.init_state(), u.dtype), u)[1]


def _step(layer: SequenceLayer, state: PyTree, u_t: Array) -> tuple[PyTree, Array]:
    state, y = _run(layer, state, u_t[None])
    return state, y[0]
