"""An optimizer with its state in one array.

A search takes the state to the host and back at every step, at a cost for each array, and
an optimizer keeps several for each layer of a network.
"""

from typing import Any

import jax
from jax.tree_util import Partial
from jaxtyping import Array

from dynax.numerics.packing import Packed, Packing

Params = dict[str, Array]


def _packing(optimizer: Any, params: Params) -> Packing:
    return Packing.of(jax.eval_shape(optimizer.init, params), next(iter(params.values())).dtype)


def _init(optimizer: Any, params: Params) -> Packed:
    return _packing(optimizer, params).pack(optimizer.init(params))


def _update(optimizer: Any, gradient: Params, state: Packed, params: Params, **extras: Any) -> Any:
    import optax  # Slow to import, and only fitting needs it.

    packing, optimizer = _packing(optimizer, params), optax.with_extra_args_support(optimizer)
    updates, after = optimizer.update(gradient, packing.unpack(state), params, **extras)
    return updates, packing.pack(after)


def with_packed_state(optimizer: Any) -> Any:
    """The optimizer that takes the same steps. Wrapping it again compiles nothing."""
    import optax

    steps: Any = Partial(_init, optimizer), Partial(_update, optimizer)
    return optax.GradientTransformationExtraArgs(*steps)
