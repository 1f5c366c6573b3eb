"""The numbers that a fit learns, as one vector, and the way back to a model."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import paramax
from jaxtyping import Array, Float, Int, PyTree

from dynax.core.arrays import AnyArray
from dynax.core.errors import InputError
from dynax.core.parameters import Parameter
from dynax.core.parameters.backend import namespace
from dynax.core.parameters.base import ArrayParameter, Kind
from dynax.core.time_variation import PerStep
from dynax.models.parametric import Parametric
from dynax.models.starts import Start

_UNNAMED_FIELDS = ((PerStep, "values"), (Start, "rest"), (Parametric, "params"))
"""Fields of containers that users never spell out, and so are left out of names."""

_NOTHING_TO_LEARN = """\
The model has nothing to learn. fit learns the values that are wrapped and not fixed:

    dx.LinearGaussian(F=1.0, H=1.0, Q=dx.positive(1.0), R=dx.positive(1.0), ...)

The wrappers are dx.free, dx.positive, dx.interval, dx.covariance, dx.simplex and dx.stable."""


def _walk(node: PyTree, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Parameter]]:
    """Every parameter with its dotted name, each before those nested in it."""
    if isinstance(node, paramax.NonTrainable):
        return
    if isinstance(node, Parameter):
        yield ".".join(path), node
    for keys, child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
        if keys:
            key = jax.tree_util.keystr(keys, simple=True)
            hidden = isinstance(node, Parameter) or any(
                isinstance(node, cls) and key == field for cls, field in _UNNAMED_FIELDS
            )
            yield from _walk(child, path if hidden else (*path, key))


def named_parameters(model: PyTree) -> dict[str, Parameter]:
    """The wrappers that the user made, by name. A free pytree is one of them."""
    found: dict[str, Parameter] = {}
    for name, parameter in _walk(model):
        if not any(name.startswith(f"{outer}.") for outer in found):
            found[name] = parameter
    return found


def named_arrays(model: PyTree) -> dict[str, ArrayParameter]:
    """Each wrapped array by name, in the order of the vector."""
    return {name: node for name, node in _walk(model) if isinstance(node, ArrayParameter)}


def priors(model: PyTree) -> dict[str, Parameter]:
    """The parameters that have a prior, by name."""
    return {name: node for name, node in _walk(model) if node.prior is not None}


def _learned(parameter: ArrayParameter) -> Int[np.ndarray, " k"]:
    return np.flatnonzero(parameter.kinds() != Kind.UNUSED)


class Layout(NamedTuple):
    """What there is to know about each number of the vector."""

    start: Float[np.ndarray, " p"]
    kinds: Int[np.ndarray, " p"]
    owners: Int[np.ndarray, " p"]
    """Which wrapped array each is part of."""
    signed_by: Int[np.ndarray, "2 p"]
    """For an angle in a covariance, the places of its two variances. Otherwise -1."""

    @classmethod
    def of(cls, model: PyTree) -> "Layout":
        """The layout of a model, which must have something to learn."""
        parts, count = [], 0
        for owner, (name, parameter) in enumerate(named_arrays(model).items()):
            if parameter.shape != parameter.fixed.shape:
                raise InputError(f"{name} is a stack of parameters, but a fit starts from one.")
            learned = _learned(parameter)
            places = np.full(parameter.shape, -1)
            places.flat[learned] = count + np.arange(len(learned))
            start, kinds = np.asarray(parameter.raw, np.float64), parameter.kinds()
            signed_by = parameter.signed_by(places).reshape(2, -1)
            fields = start.ravel(), kinds.ravel(), np.full(start.size, owner), signed_by
            parts.append([field[..., learned] for field in fields])
            count += len(learned)
        if not count:
            raise InputError(_NOTHING_TO_LEARN)
        return cls(*(np.concatenate(field, axis=-1) for field in zip(*parts, strict=True)))


def split(model: PyTree, vector: Float[AnyArray, "*batch p"]) -> dict[str, AnyArray]:
    """The vector's piece for each wrapped array, in the array's shape if all is learned."""
    pieces, start = {}, 0
    for name, parameter in named_arrays(model).items():
        count = len(_learned(parameter))
        shape = parameter.fixed.shape if count == parameter.fixed.array.size else (count,)
        pieces[name] = vector[..., start : start + count].reshape(vector.shape[:-1] + shape)
        start += count
    return pieces


def join(model: PyTree, pieces: dict[str, AnyArray]) -> Float[AnyArray, " p"]:
    """The vector that `split` made `pieces` of."""
    return namespace(pieces).concatenate([pieces[name].ravel() for name in named_arrays(model)])


def _raw_from(parameter: ArrayParameter, piece: AnyArray, batch: tuple[int, ...]) -> AnyArray:
    xp, shape = namespace(piece), parameter.fixed.shape
    learned = parameter.kinds().ravel() != Kind.UNUSED
    if learned.all():
        return piece
    padded = xp.concatenate([xp.zeros((*batch, 1), piece.dtype), piece], axis=-1)
    return padded[..., np.cumsum(learned) * learned].reshape(batch + shape)


def with_vector(model: PyTree, vector: Float[AnyArray, "*batch p"]) -> PyTree:
    """`model` with its learned numbers taken from `vector`."""
    pairs = zip(named_arrays(model).values(), split(model, vector).values(), strict=True)
    raws = [_raw_from(parameter, piece, vector.shape[:-1]) for parameter, piece in pairs]
    return eqx.tree_at(lambda tree: [p.raw for p in named_arrays(tree).values()], model, raws)


def with_vectors(model: PyTree, vectors: Float[AnyArray, "*batch p"]) -> PyTree:
    """`with_vector`, with the batch leading every array, so that `jax.vmap` can map over it."""

    def stack(leaf: Any) -> Any:
        numeric = eqx.is_array(leaf) or isinstance(leaf, float)
        return np.broadcast_to(leaf, vectors.shape[:-1] + np.shape(leaf)) if numeric else leaf

    return with_vector(jax.tree.map(stack, model) if vectors.ndim > 1 else model, vectors)


def log_prior(model: PyTree) -> Float[Array, ""] | Any:
    """The sum of the log-densities of all priors, on the natural scale."""
    return sum(parameter.log_prior() for parameter in priors(model).values())
