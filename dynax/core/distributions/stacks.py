"""A stack of distributions, one for each state of a chain or each component of a mixture.

Every array parameter of a stack leads with the same axis. A scalar, or an array that leads
with 1, is shared by all members.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Int, PRNGKeyArray

from dynax.core.distributions.base import Distribution, with_rank
from dynax.core.distributions.domains import Axes
from dynax.core.distributions.gaussian import MultivariateNormal
from dynax.core.errors import InputError
from dynax.core.time_variation import is_per_step
from dynax.numerics.algebra import take

Index = Int[Array, ""] | int


def draw_like(distribution: Any) -> jax.ShapeDtypeStruct:
    """The shape and type of a draw."""
    if not hasattr(distribution, "sample"):
        raise InputError(f"A {type(distribution).__name__} needs a sample(key) to be used here.")
    return jax.eval_shape(lambda key: distribution.sample(key), jax.random.key(0))


def simplest(distribution: Any, stacked: bool = False) -> Any:
    """Another library's Gaussian vector as ours, and NumPyro's `to_event` undone.

    If it is `stacked`, the Gaussian may have one vector for each member.
    """
    kind = type(distribution).__name__
    if kind == "Independent" and hasattr(distribution, "base_dist"):
        return simplest(distribution.base_dist, stacked)
    is_other = not isinstance(distribution, MultivariateNormal)
    if is_other and kind.endswith("MultivariateNormal") and distribution.mean.ndim <= 1 + stacked:
        mean = distribution.mean
        cov = jnp.broadcast_to(distribution.covariance_matrix, mean.shape + mean.shape[-1:])
        return MultivariateNormal(mean, cov)
    return distribution


def _row(array: Any, index: Index) -> Any:
    return array if not np.ndim(array) else array[0] if len(array) == 1 else take(array, index)


class Member(eqx.Module):
    """One member of a stack that cannot be taken apart, such as one of NumPyro's.

    It asks the whole stack, and keeps its own row of the answer.
    """

    stack: Any
    index: Index

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """As in NumPyro: the shape of `log_prob`."""
        return _batch_shape(self.stack)[1:]

    def sample(self, key: PRNGKeyArray) -> Array:
        """One draw."""
        return _row(self.stack.sample(key), self.index)

    def log_prob(self, value: Array) -> Array:
        """The log-density."""
        return self._at("log_prob", value)

    def _at(self, method: str, value: Array) -> Array:
        value = with_rank(jnp.asarray(value), draw_like(self.stack).ndim)
        return _row(getattr(self.stack, method)(value), self.index)

    def __getattr__(self, name: str) -> Any:
        """What the stack has of the optional methods and properties."""
        if name in ("mean", "variance", "covariance_matrix"):
            return _row(getattr(self.stack, name), self.index)
        if name in ("support", "is_discrete", "is_circular", "event_shape"):
            return getattr(self.stack, name)
        if name in ("cdf", "sf") and hasattr(self.stack, name):
            return lambda value: self._at(name, value)
        raise AttributeError(name)


def is_foreign(node: Any) -> bool:
    """Whether it is a distribution that records its own shape, or has no leaves to index."""
    if not hasattr(node, "log_prob"):
        return False
    return hasattr(node, "batch_shape") or jax.tree_util.all_leaves([node])


def _batch_shape(foreign: Any) -> tuple[int, ...]:
    return foreign.batch_shape if hasattr(foreign, "batch_shape") else draw_like(foreign).shape


def member(stack: Any, index: Index) -> Any:
    """The distribution at `index`, which may be traced. Unwrap the stack first."""

    def pick(node: Any) -> Any:
        if not is_foreign(node):
            return _row(node, index) if eqx.is_array(node) else node
        is_stacked = bool(_batch_shape(node))
        if not is_foreign(node := simplest(node, is_stacked)):
            return member(node, index) if is_stacked else node
        return Member(node, index) if _batch_shape(node) else node

    return jax.tree.map(pick, stack, is_leaf=is_foreign)


def is_whole_parameter(node: Any) -> bool:
    """Whether it stands for one array, or is a distribution, and is not to be looked into."""
    is_wrapped = is_per_step(node) or isinstance(node, paramax.AbstractUnwrappable)
    return is_wrapped or is_foreign(node) or (callable(node) and hasattr(node, "shape"))


def _step_shape(node: Any) -> tuple[int, ...]:
    if is_foreign(node):
        return _batch_shape(node)
    return node.values.shape[1:] if is_per_step(node) else getattr(node, "shape", ())


def stack_size(stack: Any) -> int | None:
    """The longest axis that a parameter leads with; None if all are scalars."""
    shapes = map(_step_shape, jax.tree.leaves(stack, is_leaf=is_whole_parameter))
    return max((shape[0] for shape in shapes if shape), default=None)


def check_stack(stack: Any, count: int, name: str, what: str) -> None:
    """Refuse a stack whose parameters do not lead with the `count` of `what`."""
    if not hasattr(stack, "log_prob"):
        raise InputError(f"{name} must be a distribution, not a {type(stack).__name__}.")
    for path, node in jax.tree.leaves_with_path(stack, is_leaf=is_whole_parameter):
        if (shape := _step_shape(node))[:1] not in ((), (1,), (count,)):
            raise InputError(
                f"{name}{jax.tree_util.keystr(path)} has shape {shape}, but must lead with the "
                f"{count} {what}. What they share is a scalar, or leads with 1."
            )


def check_any(distribution: Any, name: str, axes: Axes) -> None:
    """Refuse concrete parameters that are invalid, if the distribution is one of ours."""
    if isinstance(distribution, Distribution):
        distribution.check_values(name, axes)
