"""Renumbering the states of a concrete, wrapped model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float, Int

from dynax.core.distributions.mixture import Mixture
from dynax.core.distributions.stacks import member
from dynax.core.parameters.base import ArrayParameter
from dynax.core.parameters.bounded import Simplex
from dynax.core.parameters.moving import moved_to
from dynax.core.precision import call_compiled
from dynax.models.discrete.hmm import HMM
from dynax.models.discrete.members import Members, shape_of, with_field
from dynax.numerics.algebra import indices

Order = Int[np.ndarray, " K"]


def _is_wrapper(node: Any) -> bool:
    return isinstance(node, ArrayParameter)


def _rearranged(parameter: Any, move: Callable[[np.ndarray], np.ndarray]) -> Any:
    if not _is_wrapper(parameter):
        return move(np.asarray(parameter))
    arrays = {
        name: move(value)
        for name in ("raw", "held", "lower", "upper")
        if (value := getattr(parameter, name, None)) is not None
    }
    mask = parameter.fixed.of(move(parameter.fixed.array))
    moved = dataclasses.replace(parameter, fixed=mask, **arrays)
    # The stored numbers of probabilities depend on their order.
    return moved_to(moved, move(parameter.value)) if isinstance(moved, Simplex) else moved


def permuted(parameter: Any, order: Order, axes: tuple[int, ...] = (0,)) -> Any:
    """An array, or a wrapper with its mask, in which entry `order[k]` of some axes is now k.

    An axis that is absent, or of length 1, is shared by the states and stays.
    """
    shape = shape_of(parameter)
    if not (axes := tuple(axis for axis in axes if axis < len(shape) and shape[axis] > 1)):
        return parameter

    def move(array: np.ndarray) -> np.ndarray:
        for axis in axes:
            array = np.take(array, order, axis)
        return array

    return _rearranged(parameter, move)


def renumbered(model: HMM, order: Order) -> HMM:
    """The same model, in which state `order[k]` is now k. It must not vary with time."""
    emissions = jax.tree.map(lambda x: permuted(x, order), model.emissions, is_leaf=_is_wrapper)
    model = with_field(model, "initial_probs", permuted(model.initial_probs, order))
    model = with_field(model, "transition_matrix", permuted(model.transition_matrix, order, (0, 1)))
    return with_field(model, "emissions", emissions)


def _alike(one: Any, other: Any) -> bool:
    if not _is_wrapper(one):
        return np.array_equal(one, other)
    if one.fixed != other.fixed:
        return False
    if one.prior is not None and not np.isclose(one.log_prior(), other.log_prior()):
        return False
    fixed = one.fixed.array
    same_bounds = all(
        np.array_equal(getattr(one, name, 0), getattr(other, name, 0))
        for name in ("lower", "upper")
    )
    return same_bounds and (not fixed.any() or np.array_equal(one.held[fixed], other.held[fixed]))


def same_structure(one: HMM, other: HMM) -> bool:
    """Whether two numberings of a model differ in nothing but their learned values."""
    return all(
        map(_alike, *(jax.tree.leaves(x, is_leaf=_is_wrapper) for x in (one, other)), strict=False)
    )


def _profile(stack: Any, shape: tuple[int, ...]) -> Float[Array, "*members 2 m"]:
    if shape:
        return jax.vmap(lambda k: _profile(member(stack, k), shape[1:]))(indices(shape[0]))
    if hasattr(stack, "mean") and hasattr(stack, "variance"):
        # A Student-t may have a centre and no mean.
        centre = stack.loc if hasattr(stack, "df") else stack.mean
        return jnp.stack(jnp.broadcast_arrays(jnp.ravel(centre), jnp.ravel(stack.variance)))
    numbers = jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(stack)])
    return jnp.stack([numbers, jnp.zeros_like(numbers)])


def profiles(stack: Any, members: Members) -> Float[np.ndarray, "*members 2 m"]:
    """Each member's means and variances, or its parameters if it does not know them."""
    return np.asarray(call_compiled(_profile, paramax.unwrap(stack), members.shape))


def _ranking(stack: Any, members: Members) -> Int[np.ndarray, " *members"]:
    """The order along the last of the members' axes: by each mean in turn, then each variance."""
    keys = profiles(stack, members).reshape(*members.shape, -1)
    return np.lexsort(np.moveaxis(keys, -1, 0)[::-1])


def by_mean(model: HMM) -> Order:
    """The states from the lowest mean of the first sensor to the highest."""
    return _ranking(model.emissions, Members((model.size,)))


def nearest_to(model: HMM, like: HMM) -> Order:
    """The states in the order that best matches the means and spreads of another model's."""
    from scipy.optimize import linear_sum_assignment  # Slow to import.

    own, wanted = (profiles(x.emissions, Members((x.size,))) for x in (model, like))
    spreads = np.sqrt(own[None, :, 1]), np.sqrt(wanted[:, None, 1])
    squares = (own[None, :, 0] - wanted[:, None, 0]) ** 2, np.subtract(*spreads) ** 2
    unit = own[:, 0].var(axis=0) + np.nan_to_num(own[:, 1], posinf=0).mean(axis=0)
    costs = sum(np.nan_to_num(each / unit, posinf=0).sum(axis=-1) for each in squares)
    return linear_sum_assignment(costs)[1]


def with_sorted_components(mixture: Mixture, states: int) -> Mixture:
    """Each state's components from the lowest mean to the highest."""
    shape = (states, shape_of(mixture.weights)[-1])
    places = np.arange(states)[:, None], _ranking(mixture.components, Members(shape))

    def sort(node: Any) -> Any:
        return _rearranged(node, lambda x: x[places]) if shape_of(node)[:2] == shape else node

    return jax.tree.map(sort, mixture, is_leaf=_is_wrapper)
