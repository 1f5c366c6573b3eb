"""Methods that draw random numbers, and how they come by their keys."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Int, PRNGKeyArray

from dynax.core.checks import check_key
from dynax.core.errors import InputError


class Randomised(eqx.Module):
    """A method whose steps are pure functions of its `key`, which a verb's `key=` sets."""

    key: eqx.AbstractVar[PRNGKeyArray | None]

    def key_for(self, step: Int[Array, ""] | int) -> PRNGKeyArray:
        """The key of one step's draws."""
        if self.key is None:
            raise InputError(
                f"{type(self).__name__} draws random numbers, so it needs key=jax.random.key(0), "
                "given to the verb or to the method."
            )
        return jax.random.fold_in(self.key, step)


def _is_randomised(node: Any) -> bool:
    return isinstance(node, Randomised)


def _rekeyed(method: Any, new_key: Callable[[PRNGKeyArray | None], Any]) -> Any:
    def rekey(node: Any) -> Any:
        if not _is_randomised(node):
            return node
        return eqx.tree_at(lambda m: m.key, node, new_key(node.key), is_leaf=lambda x: x is None)

    return jax.tree.map(rekey, method, is_leaf=_is_randomised)


def with_key(method: Any, key: PRNGKeyArray | None) -> Any:
    """`method`, drawing from `key` if there is one and the method draws at all."""
    if key is None:
        return method
    check_key(key)
    return _rekeyed(method, lambda _: key)


def for_series(method: Any, number: Int[Array, ""]) -> Any:
    """`method`, with draws that are independent of those for other series."""
    return _rekeyed(method, lambda key: None if key is None else jax.random.fold_in(key, number))
