"""A distribution for each state, held as one whose parameters lead with the states."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from dynax.core.arrays import as_own_array, is_pandas, is_traced
from dynax.core.distributions import MultivariateNormal
from dynax.core.distributions.repeated import repeated_log_prob
from dynax.core.distributions.stacks import check_any, check_stack, is_whole_parameter, member
from dynax.core.errors import InputError
from dynax.core.parameters.covariance import Covariance
from dynax.numerics.algebra import indices


def _is_numbers(node: Any) -> bool:
    if type(node) is list:
        return all(np.isscalar(leaf) or hasattr(leaf, "dtype") for leaf in node) or all(
            map(_is_numbers, node)
        )
    return isinstance(node, np.ndarray | float) or is_pandas(node)


def as_emissions(emissions: Any) -> Any:
    """What a model stores for a user's distribution: its lists and arrays as its own arrays."""

    def own(node: Any) -> Any:
        return as_own_array(node, "A parameter of emissions") if _is_numbers(node) else node

    return jax.tree.map(own, emissions, is_leaf=lambda x: _is_numbers(x) or is_whole_parameter(x))


def _may_be_one_matrix(cov: Any, count: int) -> bool:
    """Whether what leads with the states, as their diagonals, would also pass for a covariance."""
    if count == 1 or getattr(cov, "shape", ()) != (count, count):
        return False
    if not isinstance(cov, np.ndarray | jax.Array) or is_traced(cov):
        return isinstance(cov, Covariance)
    cov = np.asarray(cov)
    return np.allclose(cov, cov.T, atol=0) and np.linalg.eigvalsh(cov)[0] > 1e-12 * cov.max()


def check_states(emissions: Any, count: int) -> None:
    """Refuse a parameter that neither leads with `count` states nor is shared by them."""
    check_stack(emissions, count, "emissions", "states")
    if isinstance(emissions, MultivariateNormal) and _may_be_one_matrix(emissions.cov, count):
        raise InputError(
            f"emissions.cov has shape {(count, count)} and there are {count} states, so it may be "
            "one matrix or a diagonal for each. To share a matrix, pass cov[None]. For diagonals, "
            "use dx.Normal(loc, cov**0.5)."
        )


def check_emissions(emissions: Any) -> None:
    """Refuse concrete parameters that are invalid, and name the state."""
    check_any(emissions, "emissions", ("state",))


def of_state(emissions: Any, state: Int[Array, ""]) -> Any:
    """One state's distribution."""
    return member(emissions, state)


def log_probs(emissions: Any, y: Float[Array, " m"], count: int) -> Float[Array, " K"]:
    """The log-density of `y`, in which NaN is missing, in each of `count` states."""
    return jax.vmap(lambda state: repeated_log_prob(member(emissions, state), y))(indices(count))
