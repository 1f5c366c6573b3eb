"""Freeing a distribution of its bounds, and finding roughly where it then lies.

Any middle and any positive spread give a bound. But they must be continuous in the
distribution's parameters, or the gradient misses the share of the bound's change that jumps.
"""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from dynax.core.distributions.continuous import Gamma
from dynax.core.distributions.mixture import Mixture
from dynax.core.distributions.moments import mean_of, variance_of
from dynax.core.distributions.stacks import draw_like
from dynax.core.errors import InputError
from dynax.numerics.algebra import dot
from dynax.numerics.derivatives import is_perturbed, perturbed_jvp
from dynax.numerics.jumps import may_jump
from dynax.numerics.programs import Program

_PROBES = 32
"""How many fixed draws locate a distribution of an unknown family."""

_GAMMAS: dict[str | None, int] = {"Gamma": 1, "InverseGamma": -1}
"""The power of a gamma that each is. An inverse one may have no moments to be located by."""

Place = tuple[Float[Array, " k"], Float[Array, " k"]]
"""A middle and a spread."""


def refusal(reason: str) -> InputError:
    """The error for a model whose bound would be wrong, or have a biased gradient."""
    return InputError(
        f"Amortised cannot learn this model: {reason}. dx.ParticleFilter(1000), as inference=, "
        "has no such limit."
    )


def entrywise(distribution: Any) -> Any:
    """NumPyro's `to_event` undone."""
    is_wrapped = type(distribution).__name__ == "Independent" and hasattr(distribution, "base_dist")
    return entrywise(distribution.base_dist) if is_wrapped else distribution


def family(distribution: Any) -> str | None:
    """The name of its class, if that is ours or NumPyro's, which name their parameters alike."""
    cls = type(entrywise(distribution))
    return cls.__name__ if cls.__module__.startswith(("dynax.", "numpyro.")) else None


class _Anywhere:
    """The map from free numbers to a support that has no bounds, with NumPyro's names."""

    def __call__(self, free: PyTree) -> PyTree:
        return free

    inv = __call__

    def log_abs_det_jacobian(self, free: PyTree, value: PyTree) -> float:
        return 0.0


class _AboveZero:
    """The same, for positive numbers."""

    __call__, inv = staticmethod(jnp.exp), staticmethod(jnp.log)

    def log_abs_det_jacobian(self, free: Array, value: Array) -> Array:
        return free


def onto_support(distribution: Any) -> Any:
    """The map from free numbers to the values that the distribution can take."""
    if isinstance(distribution, Gamma):
        return _AboveZero()
    support = getattr(distribution, "support", None)
    if not type(support).__module__.startswith("numpyro."):
        return _Anywhere()
    from numpyro.distributions import biject_to  # The user's model has imported it.

    return biject_to(support)


def _flat(distribution: Any, *fields: str) -> list[Array]:
    like, own = draw_like(distribution), entrywise(distribution)
    return [jnp.full(like.shape, getattr(own, field), like.dtype).ravel() for field in fields]


def _by_moments(distribution: Any, onto: Any) -> Place:
    """The freed mean, and the spread that the variances give it to first order."""
    mean, shaped = ravel_pytree(mean_of(distribution))
    variance = variance_of(distribution).ravel()
    slopes, middle = jax.jacfwd(lambda x: (onto.inv(shaped(x)).ravel(),) * 2, has_aux=True)(mean)
    return middle, jnp.sqrt(dot(slopes**2, variance))


def _run(program: Program) -> Place:
    return program()


_run_unless_biased = jax.custom_jvp(_run)


def _checked_jvp(primals: Sequence[Program], tangents: Sequence[Program]) -> tuple[Place, Place]:
    moving, held = eqx.partition(primals[0], jax.tree.map(is_perturbed, tangents[0]))
    if may_jump(lambda moving: eqx.combine(moving, held)(), moving):
        raise refusal(
            "a distribution of its states draws by rejecting or choosing, under a parameter that "
            "moves, so it needs a `mean` and a `variance`"
        )
    return perturbed_jvp(_run, primals, tangents)


_run_unless_biased.defjvp(_checked_jvp, symbolic_zeros=True)


def located(distribution: Any, onto: Any) -> Place:
    """Roughly the middle and the spread of the state, freed by the inverse of `onto`."""
    if family(distribution) == "StudentT":
        loc, scale = _flat(distribution, "loc", "scale")
        return loc, scale
    if family(distribution) in _GAMMAS and not isinstance(onto, _Anywhere):
        # The logarithm's mean and variance, by the recurrences of digamma and its derivative.
        shape, rate = _flat(distribution, "concentration", "rate")
        middle = jnp.log((shape + 0.5) / rate) - 1 / shape
        return _GAMMAS[family(distribution)] * middle, jnp.sqrt(1 / (shape + 0.5) + shape**-2)
    if isinstance(distribution, Mixture):
        weights = distribution.parts()[0]
        middles, spreads = distribution.each(lambda component: located(component, onto))
        middle = dot(weights, middles)
        return middle, jnp.sqrt(dot(weights, spreads**2 + (middles - middle[None]) ** 2))

    def by_draws() -> Place:
        keys = jax.random.split(jax.random.key(0), _PROBES)
        rows = jax.vmap(lambda key: ravel_pytree(onto.inv(distribution.sample(key)))[0])(keys)
        return rows.mean(axis=0), rows.std(axis=0)

    # Fixed draws serve any family, but those that choose or reject jump as the parameters move.
    # NumPyro's truncations choose only between two formulas for one quantile.
    program = Program.of(by_draws)
    if str(family(distribution)).endswith("TruncatedDistribution") or not may_jump(_run, program):
        return program()
    try:
        return _by_moments(distribution, onto)
    except InputError:
        return _run_unless_biased(program)
