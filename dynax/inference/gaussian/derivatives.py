"""The tuned passes over a series, made differentiable to any order.

The log-likelihood's derivative is its score, from one tuned backward pass. All other
derivatives are those of a plain scan over the steps in `belief`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import zero_from_primal
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float, PyTree

from dynax.core.results import Moments
from dynax.core.system import System
from dynax.inference.evidence import Evidence
from dynax.inference.gaussian import belief, filtering, smoothing
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.covariance_form import (
    Adjoint,
    before_readings,
    in_blocks,
    pulled_back,
)
from dynax.inference.gaussian.filtering import Quantities, Series, split_by_time, transition
from dynax.inference.gaussian.score import Gradients, score
from dynax.numerics.algebra import diagonal, dot, sandwich
from dynax.numerics.derivatives import is_perturbed, with_derivatives_of

_FEW_SENSORS = 8
_FIELDS = ("F", "Q", "b", "H", "R", "m0", "P0")


def _sparing_diagonal_noise(run: Callable[[System, Series], Any]) -> Callable[..., Any]:
    """`run`, in time linear in the sensors whenever a full matrix `R` is in fact diagonal."""

    def choose(system: System, series: Series) -> Any:
        R: Any = system.R
        if getattr(R, "ndim", 0) != 2 or len(R) <= _FEW_SENSORS:
            return run(system, series)
        cheap = eqx.tree_at(lambda s: s.R, system, diagonal(R))
        is_diagonal = jnp.all(jnp.diag(diagonal(R)) == R)
        return lax.cond(is_diagonal, lambda: run(cheap, series), lambda: run(system, series))

    return choose


def _plain_pass(system: System, series: Series) -> tuple[Belief, Any]:
    """The prediction past the series, and each step's update."""
    constants, rows = split_by_time(system, series)

    def step(predicted: Belief, row: Quantities) -> tuple[Belief, Any]:
        now = constants | row
        updated = belief.update(
            predicted, now["H"], now["R"], now["y"], now["present"], system.slack
        )
        return belief.predict(updated[0], transition(now), system.slack), updated

    return lax.scan(step, belief.start(system.prior, system.slack), rows)


def _plain_filter(system: System, series: Series) -> Moments:
    filtered = _plain_pass(system, series)[1][0]
    return Moments(filtered.mean, filtered.finite)


def _plain_smooth(system: System, series: Series) -> Moments:
    constants, rows = split_by_time(system, series)
    filtered, _, readings = _plain_pass(system, series)[1]
    n, blocks = len(system.m0), 1 + bool(system.diffuse)

    def step(adjoint: Adjoint, given: Any) -> tuple[Adjoint, Moments]:
        row, state, readings = given
        adjoint = pulled_back(adjoint, block_diag(*[(constants | row)["F"]] * blocks))
        reach = in_blocks(state.finite, state.infinite)[:n]
        moments = Moments(
            state.mean + dot(reach, adjoint.r), state.finite - sandwich(reach, adjoint.N)
        )
        return before_readings(adjoint, readings), moments

    zeros = jnp.zeros((blocks * n, blocks * n), system.m0.dtype)
    return lax.scan(step, Adjoint(zeros[0], zeros), (rows, filtered, readings), reverse=True)[1]


def _plain_score(
    wanted: tuple[str, ...], system: System, series: Series
) -> tuple[Evidence, Gradients]:
    def log_likelihood(values: Gradients) -> Float[Array, ""]:
        fields = [values.get(name, getattr(system, name)) for name in _FIELDS]
        moved = eqx.tree_at(
            lambda s: [getattr(s, name) for name in _FIELDS],
            system,
            fields,
            is_leaf=lambda x: x is None,
        )
        return jnp.sum(_plain_pass(moved, series._replace(y=values.get("y", series.y)))[1][1])

    values = {name: series.y if name == "y" else getattr(system, name) for name in wanted}
    value, gradients = jax.value_and_grad(log_likelihood)(values)
    return Evidence(value, jnp.int32(len(series.y))), gradients


@jax.custom_jvp
def evidence(system: System, series: Series) -> Evidence:
    """The log-likelihood, with no moments kept."""
    return _sparing_diagonal_noise(filtering.predict_next)(system, series)[1]


def _evidence_jvp(primals: Sequence[Any], tangents: Sequence[PyTree]) -> tuple[Evidence, Evidence]:
    slopes = {name: getattr(tangents[0], name) for name in _FIELDS} | {"y": tangents[1].y}
    slopes = {name: t for name, t in slopes.items() if any(map(is_perturbed, jax.tree.leaves(t)))}
    wanted = tuple(slopes)
    tuned = functools.partial(score, wanted)
    tuned = tuned if "R" in wanted else _sparing_diagonal_noise(tuned)
    found, gradients = with_derivatives_of(functools.partial(_plain_score, wanted), tuned)(*primals)
    terms = jax.tree.leaves(jax.tree.map(lambda g, t: jnp.sum(g * t), gradients, slopes))
    slope = sum(terms, jnp.zeros_like(found.log_likelihood))
    return found, Evidence(slope, zero_from_primal(found.sound_steps, symbolic_zeros=True))


evidence.defjvp(_evidence_jvp, symbolic_zeros=True)


def _differentiable(tuned: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    return with_derivatives_of(
        lambda system, series: (plain(system, series), evidence(system, series)),
        _sparing_diagonal_noise(tuned),
    )


predict_next = _differentiable(filtering.predict_next, lambda *given: _plain_pass(*given)[0])
filter_moments = _differentiable(filtering.filter_moments, _plain_filter)
smooth_moments = _differentiable(smoothing.smooth_moments, _plain_smooth)
