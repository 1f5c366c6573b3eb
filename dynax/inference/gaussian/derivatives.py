"""The tuned passes over a series, made differentiable to any order.

The log-likelihood's derivative is its score, from one tuned backward pass. All other
derivatives are those of the scans in `plain`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from dynax.core.results import Moments
from dynax.core.system import System
from dynax.inference.evidence import Evidence
from dynax.inference.gaussian import filtering, parallel, shortcut, smoothing
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.filtering import Series
from dynax.inference.gaussian.flat import widened_if_diffuse
from dynax.inference.gaussian.plain import plain_filter, plain_pass, plain_smooth
from dynax.inference.gaussian.score import Gradients, score
from dynax.numerics.algebra import diagonal
from dynax.numerics.batches import Driver
from dynax.numerics.derivatives import is_perturbed, with_derivatives_of
from dynax.numerics.round_trip import run_round_trip

_FEW_SENSORS = 8
_FIELDS = ("F", "Q", "b", "H", "R", "m0", "P0")


def sparing_diagonal_noise(run: Callable[[System, Series], Any]) -> Callable[..., Any]:
    """`run`, in time linear in the sensors whenever a full matrix `R` is in fact diagonal."""

    def choose(system: System, series: Series) -> Any:
        R: Any = system.R
        if getattr(R, "ndim", 0) != 2 or len(R) <= _FEW_SENSORS:
            return run(system, series)
        cheap = eqx.tree_at(lambda s: s.R, system, diagonal(R))
        is_diagonal = jnp.all(jnp.diag(diagonal(R)) == R)
        return lax.cond(is_diagonal, lambda: run(cheap, series), lambda: run(system, series))

    return choose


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
        return jnp.sum(plain_pass(moved, series._replace(y=values.get("y", series.y)))[1][1])

    values = {name: series.y if name == "y" else getattr(system, name) for name in wanted}
    value, gradients = jax.value_and_grad(log_likelihood)(values)
    return Evidence(value, jnp.int32(len(series.y))), gradients


def _evidence_jvp(
    round_trip: Driver, primals: Sequence[Any], tangents: Sequence[PyTree]
) -> tuple[Evidence, Evidence]:
    slopes = {name: getattr(tangents[0], name) for name in _FIELDS} | {"y": tangents[1].y}
    slopes = {name: t for name, t in slopes.items() if any(map(is_perturbed, jax.tree.leaves(t)))}
    wanted = tuple(slopes)
    tuned = functools.partial(score, wanted, run=round_trip)
    tuned = tuned if "R" in wanted else sparing_diagonal_noise(tuned)
    scored = with_derivatives_of(functools.partial(_plain_score, wanted), tuned)
    found, gradients = widened_if_diffuse(scored)(*primals)
    return found, found.tangent(gradients, slopes)


class Passes(NamedTuple):
    """The passes over a `System` and a `Series`."""

    evidence: Callable[..., Evidence]
    predict_next: Callable[..., tuple[Belief, Evidence]]
    filter_moments: Callable[..., tuple[Moments, Evidence]]
    smooth_moments: Callable[..., tuple[Moments, Evidence]]
    sample_paths: Callable[..., tuple[Float[Array, "count T n"], Evidence]]


def _passes(forward: Driver, round_trip: Driver) -> Passes:
    predict_next = functools.partial(filtering.predict_next, run=forward)

    @jax.custom_jvp
    def evidence(system: System, series: Series) -> Evidence:
        return widened_if_diffuse(sparing_diagonal_noise(predict_next))(system, series)[1]

    evidence.defjvp(functools.partial(_evidence_jvp, round_trip), symbolic_zeros=True)

    def differentiable(tuned: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
        def with_evidence(system: System, series: Series) -> tuple[Any, Evidence]:
            return plain(system, series), evidence(system, series)

        return widened_if_diffuse(with_derivatives_of(with_evidence, sparing_diagonal_noise(tuned)))

    return Passes(
        evidence,
        differentiable(predict_next, lambda *given: plain_pass(*given)[0]),
        differentiable(functools.partial(filtering.filter_moments, run=forward), plain_filter),
        differentiable(functools.partial(smoothing.smooth_moments, run=round_trip), plain_smooth),
        widened_if_diffuse(functools.partial(smoothing.sample_paths, run=round_trip)),
    )


SEQUENTIAL = _passes(shortcut.run_forward, shortcut.run_round_trip)
# Lanes lose the custom derivatives of the steps, so draws take those of the plain scan.
PARALLEL = _passes(
    parallel.run_forward, with_derivatives_of(run_round_trip, parallel.run_round_trip)
)
