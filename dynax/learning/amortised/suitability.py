"""Saying why a model's states cannot be drawn in a way that gradients can follow."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from dynax.core.errors import InputError
from dynax.core.precision import Precision, cast
from dynax.inference.particle.cloud import flatten
from dynax.inference.particle.drawing import has_density
from dynax.learning.amortised.moves import is_gaussian
from dynax.models.base import StateSpaceModel
from dynax.models.conditionals import declared_angles
from dynax.numerics.jumps import may_jump

_DRAWS = 64


def _refusal(reason: str) -> InputError:
    return InputError(
        f"Amortised cannot learn this model: {reason}. dx.ParticleFilter(1000), as inference=, "
        "has no such limit."
    )


def _whole_entries(distribution: Any, dtype: Any) -> Bool[Array, " n"]:
    """Which entries take only whole numbers, or only one value. Counts may be held as floats."""
    keys = jax.random.split(jax.random.key(0), _DRAWS)
    draws = flatten(jax.vmap(lambda key: distribution.sample(key))(keys), dtype)
    return (draws == jnp.round(draws)).all(axis=0) | (draws == draws[:1]).all(axis=0)


def _inspect(model: StateSpaceModel, u: PyTree | None, dtype: Any) -> dict[str, Array]:
    """Refuse what shows in the model's code, and draw from what is not Gaussian."""
    model, u = cast((model.at(0), u), dtype)
    if declared_angles(model)[0]:
        raise _refusal("its state has angles, and the network's Gaussians do not wrap round")
    x = cast(model.initial().sample(jax.random.key(0)), dtype)
    for name in ("transition", "emission"):
        if may_jump(lambda x, name=name: eqx.filter(getattr(model, name)(x, u), eqx.is_array), x):
            raise _refusal(
                f"its {name} compares or rounds the state, so it may jump where no gradient can "
                "see. If it is continuous, write it with jnp.maximum, jnp.abs or jax.nn.relu"
            )
    sources = {"initial": model.initial(), "transition": model.transition(x, u)}
    others = {name: source for name, source in sources.items() if not is_gaussian(source)}
    for name, source in others.items():
        if not has_density(lambda _, source=source: source, None):
            raise _refusal(f"the bound needs a log_prob, which the distribution of {name} lacks")
    return {name: _whole_entries(source, dtype) for name, source in others.items()}


def check_suitable(model: StateSpaceModel, u: PyTree | None, precision: Precision) -> None:
    """Refuse a model whose bound would be wrong, or have a biased gradient. `u` is any input."""
    for name, whole in precision.run(_inspect, model, u, precision.dtype).items():
        if len(entries := np.flatnonzero(np.asarray(whole))):
            raise _refusal(
                f"entries {entries.tolist()} of the states from {name} are discrete or constant, "
                "and so cannot be reparameterised"
            )
