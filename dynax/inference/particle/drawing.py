"""Drawing every particle from its own distribution, in a way that gradients can follow.

A draw passes on its dependence on the parameters in one of two ways. A *pathwise* draw is
a continuous function of them and of fixed noise, which is the less noisy way, and is right
only if nothing after it jumps. Any other draw is held still, and its weight takes on the
derivative of its log-density.
"""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from dynax.core.angles import wrap
from dynax.core.checks import covariance_slack
from dynax.core.distributions import MultivariateNormal, Normal
from dynax.core.errors import InputError
from dynax.core.masking import gaussian_log_density, masked_log_prob
from dynax.core.precision import cast
from dynax.models.base import StateSpaceModel, as_distribution
from dynax.numerics.algebra import dot
from dynax.numerics.derivatives import batched_like, is_perturbed, pin
from dynax.numerics.jumps import may_jump
from dynax.numerics.noise import Noise
from dynax.numerics.programs import Program
from dynax.numerics.roots import covariance_root, standard_deviations
from dynax.numerics.windows import row_shapes

Source = Callable[[PyTree], Any]
"""From one particle to the distribution of what comes of it."""

_SOURCES = "Each of initial, transition, emission and a proposal"


def _abstractly(question: Callable[[Any], Any], source: Source, one: PyTree) -> Any:
    """What `question` says of a particle's distribution, from its types and shapes alone."""
    answers = []
    jax.eval_shape(lambda x: answers.append(question(as_distribution(source(x), _SOURCES))), one)
    return answers[0]


def _draw_like(distribution: Any) -> PyTree:
    return jax.eval_shape(lambda key: distribution.sample(key), jax.random.key(0))


def _any_draw(distribution: Any) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), _draw_like(distribution))


def gaussian_shape(source: Source, one: PyTree) -> tuple[int, ...] | None:
    """The shape of a draw, if it is Gaussian."""
    kinds = Normal | MultivariateNormal
    return _abstractly(lambda d: d.mean.shape if isinstance(d, kinds) else None, source, one)


def has_density(source: Source, one: PyTree) -> bool:
    """Whether the distribution can do more than be sampled."""
    try:
        _abstractly(lambda d: log_density(d, _any_draw(d)), source, one)
    except AttributeError, NotImplementedError:
        return False
    return True


def log_density(distribution: Any, value: PyTree) -> Float[Array, ""]:
    """The log-density of a whole state."""
    if isinstance(distribution, MultivariateNormal):
        return gaussian_log_density(distribution, value.ravel(), jnp.ones(value.size, bool))
    return jnp.sum(distribution.log_prob(value))


def spread(cov: Array, normals: Float[Array, " n"]) -> Float[Array, " n"]:
    """Gaussian noise with this covariance, or with this diagonal of one."""
    if cov.ndim == 1:
        return normals * standard_deviations(cov)
    return dot(normals, covariance_root(cov, covariance_slack(jnp.float32)))


def _gaussian_draw(gaussian: Normal | MultivariateNormal, normals: Array) -> Array:
    if isinstance(gaussian, MultivariateNormal):
        mean, cov = gaussian.moments()
        return wrap(mean + spread(cov, normals), gaussian.angles)
    scale = jnp.broadcast_to(gaussian.scale, normals.shape)
    return gaussian.mean + jnp.where(scale < 0, jnp.nan, scale) * normals


def sample(source: Source, given: PyTree, noise: Noise, dtype: Any) -> PyTree:
    """A draw for each particle. Gaussians share one array of normals, which is faster."""
    count, shape = len(jax.tree.leaves(given)[0]), gaussian_shape(source, row_shapes(given))
    if shape is None:
        drawn = jax.vmap(lambda x, key: source(x).sample(key))(given, noise.keys(count))
    else:
        normals = noise.normal((count, *shape), dtype)
        drawn = jax.vmap(lambda x, z: _gaussian_draw(source(x), z))(given, normals)
    return cast(drawn, dtype)


def _samples_smoothly(source: Callable[..., Any], model: StateSpaceModel, one: PyTree) -> bool:
    """Whether `source(model, x)` is best drawn from pathwise, and can be."""
    shape = gaussian_shape(lambda x: source(model, x), one)
    if shape is not None:
        return not may_jump(lambda x: _gaussian_draw(source(model, x), jnp.ones(shape)), one)
    if has_density(lambda x: source(model, x), one):
        return False
    arrays, rest = eqx.partition(model, eqx.is_array)
    key = jax.random.key(0)
    return not may_jump(lambda a, x: source(eqx.combine(a, rest), x).sample(key), arrays, one)


def is_continuous(model: StateSpaceModel, one: PyTree, u: PyTree | None) -> bool:
    """Whether all that follows from a state is continuous in it, so that draws may be pathwise."""

    def seen(x: PyTree) -> Array:
        emission = model.emission(x, u)
        return masked_log_prob(emission, _any_draw(emission).ravel().astype(float))

    return (
        _samples_smoothly(lambda model, x: model.transition(x, u), model, one)
        and _abstractly(lambda d: hasattr(d, "sample"), lambda x: model.emission(x, u), one)
        and not may_jump(seen, one)
    )


@jax.custom_jvp
def _without_derivative(parameters: PyTree, zeros: Array) -> Array:
    return zeros


def _refuse_derivative(primals: Sequence[PyTree], tangents: Sequence[PyTree]) -> Any:
    if any(map(is_perturbed, jax.tree.leaves(tangents[0]))):
        raise InputError(
            "The gradient in a parameter of initial or transition needs that distribution's "
            "log_prob, as its draws, or what follows from them, are not continuous. Define "
            "log_prob, hold the parameter fixed, or use particle MCMC."
        )
    return primals[1], jnp.zeros_like(primals[1])


_without_derivative.defjvp(_refuse_derivative, symbolic_zeros=True)


def draw(
    source: Callable[[StateSpaceModel, PyTree], Any],
    model: StateSpaceModel,
    given: PyTree,
    noise: Noise,
    dtype: Any,
    continuous: bool,
) -> tuple[PyTree, Float[Array, " N"]]:
    """Draws from `source(model, x)`, and zeros whose derivatives belong in their log-weights."""

    def own(x: PyTree) -> Any:
        return source(model, x)

    one, drawn = row_shapes(given), sample(own, given, noise, dtype)
    zeros = jnp.zeros(len(jax.tree.leaves(given)[0]), dtype)
    if continuous and _samples_smoothly(source, model, one):
        return drawn, zeros
    drawn = lax.stop_gradient(drawn)
    if has_density(own, one):
        scores = jax.vmap(lambda x, value: log_density(own(x), value))(given, drawn)
        return drawn, pin(batched_like(zeros, drawn), scores.astype(dtype))
    sampler = Program.of(lambda x: own(x).sample(jax.random.key(0)), one)
    return drawn, _without_derivative(sampler.constants, zeros)


def conformed(drawn: PyTree, like: PyTree, name: str) -> PyTree:
    """Draws of a state in the shapes and types of the states before them."""

    def described(tree: PyTree) -> Any:
        return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape[1:])}", tree)

    def fits(new: Array, old: Array) -> bool:
        return new.size == old.size and eqx.is_inexact_array(new) <= eqx.is_inexact_array(old)

    alike = jax.tree.structure(drawn) == jax.tree.structure(like)
    if not (alike and jax.tree.all(jax.tree.map(fits, drawn, like))):
        raise InputError(f"{name} draws {described(drawn)}, but initial {described(like)}.")
    return jax.tree.map(lambda new, old: new.reshape(old.shape).astype(old.dtype), drawn, like)
