"""A distribution for each state, held as one whose parameters lead with the states."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float, Int

from dynax.core.arrays import as_own_array
from dynax.core.errors import InputError
from dynax.core.masking import masked_log_prob
from dynax.core.time_variation import is_per_step
from dynax.numerics.algebra import take


def _is_parameter(node: Any) -> bool:
    return type(node) is list or is_per_step(node) or isinstance(node, paramax.AbstractUnwrappable)


def as_emissions(emissions: Any) -> Any:
    """What a model stores for a user's distribution: its lists and arrays as its own arrays."""

    def own(leaf: Any) -> Any:
        is_array = isinstance(leaf, list | np.ndarray | int | float)
        return as_own_array(leaf, "A parameter of emissions") if is_array else leaf

    return jax.tree.map(own, emissions, is_leaf=_is_parameter)


def check_states(emissions: Any, count: int) -> None:
    """Refuse a parameter that neither leads with `count` states nor is a shared scalar."""
    for path, leaf in jax.tree.leaves_with_path(emissions, is_leaf=_is_parameter):
        shape = leaf.values.shape[1:] if is_per_step(leaf) else getattr(leaf, "shape", ())
        if shape[:1] not in ((), (count,)):
            raise InputError(
                f"emissions{jax.tree_util.keystr(path)} has shape {shape}, but must lead with "
                f"the {count} states, or be a scalar that they share."
            )


def check_emissions(emissions: Any) -> None:
    """Refuse concrete parameters that the distribution's own `check_values` refuses."""
    getattr(emissions, "check_values", lambda: None)()


def of_state(emissions: Any, state: Int[Array, ""]) -> Any:
    """One state's distribution."""
    return jax.tree.map(lambda x: take(jnp.asarray(x), state) if np.ndim(x) else x, emissions)


def log_probs(emissions: Any, y: Float[Array, " m"], count: int) -> Float[Array, " K"]:
    """The log-density of `y`, in which NaN is missing, in each of `count` states."""
    axes = jax.tree.map(lambda x: 0 if np.ndim(x) else None, emissions)
    return jax.vmap(masked_log_prob, (axes, None), axis_size=count)(emissions, y)
