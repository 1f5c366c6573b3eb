"""Telling whether a function can jump, so that its derivative misses some of its change."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params
from jaxtyping import PyTree

from dynax.numerics.programs import CALLS

_STEPS = {"floor", "ceil", "round", "sign", "rem", "random_gamma"}
"""Operations that jump from float to float. So does any that makes a whole number or a truth."""

_BLIND = {"stop_gradient", "is_finite", "eq", "ne"}
"""Operations that ignore a continuous change, but for single points."""


class _Motion(enum.IntEnum):
    """How a value answers to the function's arguments."""

    NAN = 0
    FIXED = 1
    CONTINUOUS = 2
    JUMPS = 3


def _is_float(atom: Any) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.floating)


def _is_whole(atom: Any) -> bool:
    return not jnp.issubdtype(atom.aval.dtype, jnp.inexact)


def _after(equation: JaxprEqn, given: list[_Motion]) -> list[_Motion]:
    name, most = equation.primitive.name, max(given, default=_Motion.FIXED)
    if name in CALLS:
        return _motions(equation.params[CALLS[name]].jaxpr, given)
    if name == "select_n" and _Motion.NAN in given[1:]:  # A guard against bad values.
        most = max(given[1:])
    elif most == _Motion.CONTINUOUS:
        inners = list(jaxprs_in_params(equation.params))
        rounds = not inners and any(map(_is_whole, equation.outvars))
        for inner in inners:
            moving = [_Motion.CONTINUOUS if _is_float(v) else _Motion.FIXED for v in inner.invars]
            rounds |= _Motion.JUMPS in _motions(inner, moving)
        if name in _BLIND:
            most = _Motion.FIXED
        elif name in _STEPS or rounds:
            most = _Motion.JUMPS
    return [most] * len(equation.outvars)


def _motions(jaxpr: Any, given: Sequence[_Motion]) -> list[_Motion]:
    known = dict(zip(jaxpr.invars, given, strict=True))

    def read(atom: Any) -> _Motion:
        if isinstance(atom, Var):
            return known.get(atom, _Motion.FIXED)
        return _Motion.NAN if np.isnan(atom.val).all() else _Motion.FIXED

    for equation in jaxpr.eqns:
        after = _after(equation, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, after, strict=True))
    return list(map(read, jaxpr.outvars))


def may_jump(function: Callable[..., PyTree], *args: PyTree) -> bool:
    """Whether the result depends on a comparison or a rounding of the floats in `args`."""
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    given = [_Motion.CONTINUOUS if _is_float(v) else _Motion.FIXED for v in jaxpr.invars]
    return _Motion.JUMPS in _motions(jaxpr, given)
