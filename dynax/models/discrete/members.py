"""The parameters of a stack of distributions, seen as tables with a row for each member.

A member is a state, or one component of one state's mixture. Members and sensors may share
a number, and what is known of each is then pooled. Everything serves NumPy and traced code.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax

from dynax.core.arrays import AnyArray
from dynax.core.distributions.independent import Independent
from dynax.core.distributions.stacks import draw_like, member
from dynax.core.parameters.backend import namespace, ratio
from dynax.core.time_variation import is_per_step
from dynax.models.discrete.hmm import is_function


def shape_of(parameter: Any) -> tuple[int, ...]:
    """The shape of a number, an array or a wrapper."""
    return getattr(parameter, "shape", ())


def varies(tree: Any) -> bool:
    """Whether any part is given per step, or is a function of the input."""

    def is_varying(node: Any) -> bool:
        return is_per_step(node) or is_function(node)

    return any(map(is_varying, jax.tree.leaves(tree, is_leaf=is_varying)))


def with_field(module: Any, name: str, value: Any) -> Any:
    """A distribution or a model with one field replaced, and no checks run."""
    return eqx.tree_at(lambda own: getattr(own, name), module, value)


class Members(NamedTuple):
    """The axes with which the parameters lead: (K,), or (K, C) inside a mixture."""

    shape: tuple[int, ...]

    def view(self, shape: tuple[int, ...], rank: int = 0) -> tuple[int, ...]:
        """A parameter's shape as the members' axes, one of sensors, and its own last `rank`."""
        depth, (outer, own) = len(self.shape), np.split(np.array(shape, int), [len(shape) - rank])
        leading = (*outer.tolist(), *(1,) * depth)[:depth]
        return (*leading, int(outer[depth:].prod()), *own.tolist())

    def table(self, parameter: Any, rank: int = 0) -> AnyArray:
        """The value as (M, sensors, ...), in which sensors is 1 if they share it."""
        value = paramax.unwrap(parameter)
        xp, view = namespace(value), self.view(np.shape(value), rank)
        rest = view[len(self.shape) :]
        return xp.broadcast_to(xp.reshape(value, view), self.shape + rest).reshape(-1, *rest)

    def pooled(self, table: AnyArray, shape: tuple[int, ...], rank: int = 0) -> AnyArray:
        """The sums of an (M, sensors, ...) table over all that share each number of `shape`."""
        shared = tuple(axis for axis, size in enumerate(self.view(shape, rank)) if size == 1)
        return table.reshape(self.shape + table.shape[1:]).sum(axis=shared).reshape(shape)

    def mean(
        self, sums: AnyArray, weights: AnyArray, shape: tuple[int, ...], rank: int = 0
    ) -> tuple[AnyArray, AnyArray]:
        """The pooled sums over the pooled weights, and where there are any weights."""
        sums, weights = namespace(sums, weights).broadcast_arrays(sums, weights)
        weights = self.pooled(weights, shape, rank)
        return ratio(self.pooled(sums, shape, rank), weights), weights != 0

    def fits(self, parameter: Any, sensors: int, rank: int = 0) -> bool:
        """Whether the parameter has a number for each sensor, or one for all."""
        return self.view(shape_of(parameter), rank)[len(self.shape)] in (1, sensors)

    def columns(self, product: Independent) -> list[slice]:
        """The sensors of each part."""

        def first(stack: Any) -> Any:
            stack = paramax.unwrap(stack)
            for _ in self.shape:
                stack = member(stack, 0)
            return jnp.zeros(draw_like(stack).size)

        ends = np.cumsum([0, *(eqx.filter_eval_shape(first, part).size for part in product.parts)])
        return [slice(*pair) for pair in zip(ends[:-1].tolist(), ends[1:].tolist(), strict=True)]
