"""Drawing states and observations from a model."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from dynax.core.errors import InputError
from dynax.core.precision import cast
from dynax.core.system import System
from dynax.core.time_variation import PerStep
from dynax.models.base import StateSpaceModel, as_distribution
from dynax.models.linear_gaussian import LinearGaussian
from dynax.numerics.algebra import dot
from dynax.numerics.roots import covariance_root, standard_deviations
from dynax.numerics.scan import fused_scan


def _like(state: PyTree, start: PyTree) -> PyTree:
    """`start` in the shapes and types of a `state`, in which a regime is a whole number."""

    def form(tree: PyTree) -> Any:
        return jax.tree.structure(tree), [x.shape or (1,) for x in jax.tree.leaves(tree)]

    if form(start) != form(state):
        given, needed = (jax.tree.map(jnp.shape, tree) for tree in (start, state))
        raise InputError(f"start has shape {given}, but the state has shape {needed}.")
    return jax.tree.map(lambda x, own: jnp.asarray(own, x.dtype).reshape(x.shape), state, start)


def _any_model(
    model: StateSpaceModel, steps: int, inputs: PyTree, start: PyTree, key: PRNGKeyArray, dtype: Any
) -> tuple[PyTree, PyTree]:
    first_key, state_key, sensor_key = jax.random.split(key, 3)
    first = cast(as_distribution(model.at(0).initial(), "initial").sample(first_key), dtype)
    first = first if start is None else _like(first, start)

    def move(x: PyTree, row: Any) -> tuple[PyTree, PyTree]:
        t, u, key = row
        x = cast(as_distribution(model.at(t).transition(x, u), "transition").sample(key), dtype)
        return x, x

    times = jnp.arange(steps)
    rows = jax.tree.map(lambda x: x[1:], (times, inputs, jax.random.split(state_key, steps)))
    later = lax.scan(move, first, rows)[1]
    xs = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first, later)

    @jax.vmap
    def emit(t: Array, x: PyTree, u: PyTree, key: PRNGKeyArray) -> PyTree:
        return as_distribution(model.at(t).emission(x, u), "emission").sample(key)

    return xs, cast(emit(times, xs, inputs, jax.random.split(sensor_key, steps)), dtype)


def _at_each_step(function: Any, *quantities: Any) -> Array:
    axes = [0 if isinstance(quantity, PerStep) else None for quantity in quantities]
    return jax.vmap(function, axes)(*(getattr(q, "values", q) for q in quantities))


def _linear(
    system: System, steps: int, start: Array | None, key: PRNGKeyArray
) -> tuple[Float[Array, "T n"], Float[Array, "T m"]]:
    """All noise is drawn at once, which leaves only `F x` in the loop."""
    m, n = jax.tree.leaves(system.H)[0].shape[-2:]
    if start is None and system.diffuse:
        raise InputError("P0 is diffuse, so no first state can be drawn. Pass one as start=.")
    if start is not None and start.shape not in ((n,), () if n == 1 else None):
        raise InputError(f"start has shape {start.shape}, but the state has shape ({n},).")

    def draw(offset: Array | None, cov: Array, normals: Array) -> Array:
        if cov.ndim == 1:
            noise = normals * standard_deviations(cov)
        else:
            noise = dot(normals, covariance_root(cov, system.slack))
        return noise if offset is None else offset + noise

    normals = jax.random.normal(key, (steps, n + m), system.m0.dtype)
    first = draw(system.m0, system.P0, normals[0, :n]) if start is None else start.reshape(n)
    pushes = _at_each_step(draw, system.b, system.Q, PerStep(normals[:, :n]))[1:]
    F: Any = system.F

    def move(x: Array, row: tuple[Any, Array]) -> tuple[Array, Array]:
        x = dot(F if row[0] is None else row[0], x) + row[1]
        return x, x

    varying = F.values[1:] if isinstance(F, PerStep) else None
    later = fused_scan(move, first, (varying, pushes))[1] if steps > 1 else pushes
    xs = jnp.concatenate([first[None], later])
    errors = _at_each_step(draw, system.d, system.R, PerStep(normals[:, n:]))
    return xs, _at_each_step(dot, system.H, PerStep(xs)) + errors


def simulate(
    model: StateSpaceModel, steps: int, inputs: PyTree, start: PyTree, key: PRNGKeyArray, dtype: Any
) -> tuple[PyTree, PyTree]:
    """The states and observations of `steps` steps, from `start` if that is not None."""
    if isinstance(model, LinearGaussian):
        return _linear(model.system(inputs, dtype), steps, cast(start, dtype), key)
    return _any_model(cast(model, dtype), steps, inputs, start, key, dtype)
