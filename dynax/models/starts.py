"""Starts that are not simply a known covariance: diffuse, stationary, or a mix."""

from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dynax.core.errors import InputError
from dynax.models.quantities import as_quantity
from dynax.numerics.algebra import as_matrix
from dynax.numerics.lyapunov import stationary_covariance


class Start(eqx.Module):
    """One rule for some states, and the `rest`. Make one with `diffuse` or `stationary`."""

    rule: Literal["diffuse", "stationary"] = eqx.field(static=True)
    states: tuple[int, ...] | None = eqx.field(static=True)
    mask_size: int | None = eqx.field(static=True)
    rest: Any


def _start(rule: Literal["diffuse", "stationary"], states: Any, rest: Any) -> Start:
    rest = rest if isinstance(rest, Start) else as_quantity(rest, "rest")
    if states is None:
        return Start(rule, None, None, rest)
    chosen = np.atleast_1d(states)
    if chosen.ndim == 1 and chosen.dtype == bool:
        return Start(rule, tuple(np.flatnonzero(chosen).tolist()), len(chosen), rest)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
        raise InputError(f"states must be a list of indices or of booleans, not {states!r}.")
    return Start(rule, tuple(chosen.tolist()), None, rest)


def diffuse(states: Any = None, *, rest: Any = None) -> Start:
    """A flat prior, treated exactly: the limit of a variance that grows without bound.

    `states` picks some states, by index or by a boolean mask; the default is all that
    are left. `rest` starts the others, independently: a covariance or `stationary()`.
    """
    return _start("diffuse", states, rest)


def stationary(states: Any = None, *, rest: Any = None) -> Start:
    """The distribution that the states would have reached after running forever.

    `states` and `rest` are as in `diffuse`. The chosen states may not depend on others.
    """
    return _start("stationary", states, rest)


class Partition(NamedTuple):
    """The states under each rule, and the covariance of the known ones."""

    diffuse: tuple[int, ...]
    stationary: tuple[int, ...]
    known: tuple[int, ...]
    known_cov: Any


def known_covariance(P0: Any) -> Any:
    """The covariance at the end of a chain of starts, or None."""
    return known_covariance(P0.rest) if isinstance(P0, Start) else P0


def partition(P0: Any, n: int) -> Partition:
    """Give each of the `n` states exactly one rule."""
    left, chosen = list(range(n)), {"diffuse": [], "stationary": []}
    while isinstance(P0, Start):
        if P0.mask_size not in (None, n):
            raise InputError(f"P0 has a mask of shape ({P0.mask_size},), but there are {n} states.")
        for state in list(left) if P0.states is None else P0.states:
            if not -n <= state < n or state % n not in left:
                raise InputError(f"P0 names state {state} twice, or beyond the {n} states.")
            left.remove(state % n)
            chosen[P0.rule].append(state % n)
        P0 = P0.rest
    if left and P0 is None:
        raise InputError(f"P0 does not say how states {left} start. Pass rest= for them.")
    if not left and P0 is not None:
        raise InputError("P0 has a rest=, but no state is left for it. Pass states= too.")
    flat, settled = (tuple(sorted(states)) for states in chosen.values())
    return Partition(flat, settled, tuple(left), P0)


def check_stationary(F: np.ndarray, states: tuple[int, ...]) -> None:
    """Refuse a transition under which `states` have no stationary distribution."""
    if np.any(np.delete(F[list(states)], states, axis=1)):
        raise InputError(f"P0 is stationary for states {states}, but F lets others drive them.")
    radius = np.abs(np.linalg.eigvals(F[np.ix_(states, states)])).max()
    if radius >= 1 - 32 * np.finfo(F.dtype).eps:
        raise InputError(
            f"P0 is stationary, but F has an eigenvalue of size {radius:.6g}, not below 1. "
            "Use dx.diffuse() for states that wander."
        )


def embed(block: Array, states: tuple[int, ...], n: int) -> Array:
    """A vector or matrix over `states`, with zeros for the rest of the `n`."""
    if len(states) == n:
        return block
    return jnp.zeros((n,) * block.ndim, block.dtype).at[select(states, block.ndim)].set(block)


def select(states: tuple[int, ...], ndim: int) -> tuple[np.ndarray, ...]:
    """The index of the block over `states` in a vector or matrix."""
    return np.ix_(*[np.array(states, np.int32)] * ndim)


def stationary_moments(
    F: Float[Array, "n n"], Q: Array, b: Float[Array, " n"] | None, states: tuple[int, ...]
) -> tuple[Float[Array, " n"] | None, Float[Array, "n n"]]:
    """The stationary mean and covariance of `states`, with zeros for the others."""
    n = len(F)
    inside = np.isin(np.arange(n), states)
    block = np.outer(inside, inside)
    driven = jnp.any(jnp.where(np.outer(inside, ~inside), F, 0) != 0)
    F = jnp.where(block, F, 0)
    cov = stationary_covariance(F, jnp.where(block, as_matrix(Q), 0))
    cov = jnp.where(driven, jnp.nan, cov)
    if b is None:
        return None, cov
    return jnp.linalg.solve(jnp.eye(n, dtype=F.dtype) - F, jnp.where(inside, b, 0)), cov
