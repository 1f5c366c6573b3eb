"""Coordinates in which a sampler can roam, and the volume that each gives to the parameters.

They are a fit's raw numbers, but for the angles of a covariance. Those go round and round,
so each is replaced by the inverse hyperbolic tangent of its sine, a partial correlation.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from dynax.core.arrays import AnyArray
from dynax.core.parameters import covariance
from dynax.core.parameters.backend import namespace
from dynax.core.parameters.base import ArrayParameter, Kind
from dynax.core.parameters.bounded import Interval, Positive
from dynax.core.parameters.covariance import Covariance
from dynax.core.parameters.free import Free
from dynax.learning.layout import Layout, log_prior, named_arrays, with_vector


def _is_angle(model: PyTree) -> np.ndarray:
    kinds = np.concatenate([array.kinds().ravel() for array in named_arrays(model).values()])
    return kinds[kinds != Kind.UNUSED] == Kind.ANGLE


def position_of(model: PyTree) -> Float[np.ndarray, " p"]:
    """The position of a model's wrapped values."""

    def in_first_turn(node: PyTree) -> PyTree:
        if not isinstance(node, Covariance) or (np.cos(np.asarray(node.raw)) > 0).all():
            return node
        return covariance(np.asarray(node), fixed=node.fixed.array)

    model = jax.tree.map(in_first_turn, model, is_leaf=lambda x: isinstance(x, ArrayParameter))
    raw = Layout.of(model).start
    return np.where(_is_angle(model), np.arcsinh(np.tan(raw)), raw)


def raw_at(model: PyTree, position: Float[AnyArray, "*batch p"]) -> Float[AnyArray, "*batch p"]:
    """The raw numbers at some positions."""
    xp, is_angle = namespace(position), np.broadcast_to(_is_angle(model), position.shape)
    return xp.where(is_angle, 2 * xp.arctan(xp.tanh(position / 2)), position)


def _log_volume(parameter: ArrayParameter) -> Float[Array, ""] | float:
    """The log-determinant of the map from the raw numbers to the entries that are free.

    Those are the lower triangle of a covariance, and all but the last of a row of a simplex.
    """
    learned, raw = np.flatnonzero(parameter.kinds() != Kind.UNUSED), jnp.ravel(parameter.raw)
    if isinstance(parameter, Free) or not len(learned):
        return 0.0
    if isinstance(parameter, Positive):
        return raw[learned].sum()
    if isinstance(parameter, Interval):
        width = jnp.ravel(parameter.upper - parameter.lower)
        return (jnp.log(width) + jax.nn.log_sigmoid(raw) + jax.nn.log_sigmoid(-raw))[learned].sum()

    def free_entries(numbers: Float[Array, " k"]) -> Float[Array, " k"]:
        changed = raw.at[learned].set(numbers).reshape(parameter.shape)
        return eqx.tree_at(lambda p: p.raw, parameter, changed).value.ravel()[learned]

    return jnp.linalg.slogdet(jax.jacfwd(free_entries)(raw[learned]))[1]


def with_log_prior(model: PyTree, position: Float[Array, " p"]) -> tuple[PyTree, Float[Array, ""]]:
    """The model at a position, and the log-density that its priors give that position."""
    angles = position[np.flatnonzero(_is_angle(model))]
    model = with_vector(model, raw_at(model, position))
    volume = sum(map(_log_volume, named_arrays(model).values()))
    return model, log_prior(model) + volume - jnp.sum(jnp.logaddexp(angles, -angles) - np.log(2))
