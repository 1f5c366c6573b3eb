"""Conditional sequential Monte Carlo with ancestor sampling (Lindsten, Jordan and Schön 2014).

One particle is made to follow a given path. A path drawn from the resulting filter has the
smoothing distribution if the given one had, however few the particles. Drawing the given
path's ancestor anew at each step lets its early states change as readily as its last.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.precision import cast
from dynax.inference.looping import Setting, first_setting, over_time, run_steps
from dynax.inference.particle import steps
from dynax.inference.particle.cloud import Particles, select
from dynax.inference.particle.drawing import has_density, log_density
from dynax.inference.particle.resampling import pick
from dynax.inference.particle.smoothing import History, trace_back
from dynax.inference.stepper import check_inputs_are_read
from dynax.models.base import StateSpaceModel
from dynax.numerics.algebra import indices
from dynax.numerics.noise import Noise

_RESAMPLING, _REPARENTING = 8, 9
"""The streams of a step's noise, past those of the filter and the smoother."""


def blank_path(model: StateSpaceModel, data: Data) -> PyTree:
    """Zeros in the form of a path, for a model whose states have densities."""
    check_inputs_are_read(model, jax.tree.map(lambda rows: rows[0], data.inputs), data.y.dtype)
    model, u = first_setting(model, data)
    one = jax.eval_shape(lambda: cast(model.initial().sample(jax.random.key(0)), data.y.dtype))
    sources = {"initial": lambda _: model.initial(), "transition": lambda x: model.transition(x, u)}
    for name, source in sources.items():
        if not has_density(source, one):
            raise InputError(
                f"ParticleGibbs needs the log_prob of {name}, which can only be sampled. Leave "
                "out method=, and pass inference=dx.ParticleFilter(particles)."
            )
    return jax.tree.map(lambda x: jnp.zeros((len(data.y), *x.shape), x.dtype), one)


def path_log_density(model: StateSpaceModel, data: Data, path: PyTree) -> Float[Array, ""]:
    """The joint log-density of a path and the observed entries of `y`."""
    setting, varying = over_time(model, data)

    def terms(row: PyTree, before: PyTree, x: PyTree, y: Array) -> tuple[Array, Array]:
        model, u = setting(row)
        return log_density(model.transition(before, u), x), steps.emission_term(model, x, y, u)

    before = jax.tree.map(lambda x: jnp.roll(x, 1, axis=0), path)
    moving, seeing = jax.vmap(terms)(varying, before, path, data.y)
    first = jax.tree.map(lambda x: x[0], path)
    starting, t = (
        log_density(first_setting(model, data).model.initial(), first),
        indices(len(seeing)),
    )
    return jnp.sum(jnp.where(t < data.end, jnp.where(t == 0, starting, moving) + seeing, 0))


def conditional_sweep(
    model: StateSpaceModel,
    data: Data,
    path: PyTree,
    follow: Bool[Array, ""],
    particles: int,
    key: PRNGKeyArray,
) -> tuple[PyTree, Bool[Array, " T"]]:
    """The next path, and the steps at which it has left the given one or is only padding.

    Unless it is to `follow` the path, this is a plain filter, from which a chain can start.
    """
    is_held = (indices(particles) == 0) & follow

    def given(step: Array) -> PyTree:
        return select(path, jnp.minimum(step, len(data.y) - 1))

    def on_path(cloud: Particles) -> Particles:
        def hold(drawn: Array, x: Array) -> Array:
            return jax.vmap(jnp.where, (0, None, 0))(is_held, x, drawn)

        return cloud.replace(values=jax.tree.map(hold, cloud.values, given(cloud.step)))

    def parents(cloud: Particles, then: Setting, noise: Noise) -> Array:
        child = given(cloud.step + 1)
        fits = jax.vmap(lambda x: log_density(then.model.transition(x, then.u), child))(
            cloud.values
        )
        odds = jnp.where(cloud.log_weights > -jnp.inf, cloud.log_weights + fits, -jnp.inf)
        own = pick(jnp.exp(odds - odds.max()), noise.stream(_REPARENTING), 1)
        return jnp.where(is_held, own, pick(cloud.weights, noise.stream(_RESAMPLING), particles))

    def advance(predicted: Particles, y: Array, now: Setting, then: Setting) -> tuple:
        cloud, increment = steps.weighed(now.model, predicted, y, now.u)
        noise = Noise.of(key, cloud.step + 1)
        moved = steps.moved(
            then.model, steps.copied(cloud, parents(cloud, then, noise)), then.u, noise
        )
        kept = History(cloud.values, cloud.log_weights, cloud.ancestors)
        return on_path(moved.replace(step=cloud.step + 1)), increment, kept

    first = steps.start(first_setting(model, data).model, particles, Noise.of(key, 0), data.y.dtype)
    _, history, found = run_steps(advance, model, data, on_path(first))
    chosen = trace_back(model, data, history, key, 1, backward=False)[:, 0]
    # Weights that have failed choose nothing, so the path stays as it is.
    chosen = jnp.where(jnp.isfinite(found.log_likelihood), chosen, 0)
    renewed = (chosen != 0) | (indices(len(chosen)) >= data.end)
    return jax.vmap(select)(history.values, chosen), renewed
