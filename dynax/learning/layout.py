"""The numbers that a fit learns, as one vector, and the way back to a model."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import paramax
from jaxtyping import Array, Bool, Float, Int, PyTree

from dynax.core.arrays import AnyArray
from dynax.core.errors import InputError
from dynax.core.parameters import Parameter
from dynax.core.parameters.backend import namespace
from dynax.core.parameters.base import ArrayParameter, Kind
from dynax.core.time_variation import PerStep
from dynax.models.parametric import Parametric
from dynax.models.starts import Start

_HOLDERS = {PerStep: "values", Start: "rest", Parametric: "params"}
"""Containers, with the field of each that users never spell out, and that names leave out."""

_NOTHING_TO_LEARN = """\
The model has nothing to learn. fit learns the values that are wrapped and not fixed:

    dx.LinearGaussian(F=1.0, H=1.0, Q=dx.positive(1.0), R=dx.positive(1.0), ...)

The wrappers are dx.free, dx.positive, dx.interval, dx.covariance, dx.simplex and dx.stable."""


def _is_landmark(node: PyTree) -> bool:
    return isinstance(node, (Parameter, paramax.NonTrainable, *_HOLDERS))


def _walk(node: PyTree, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Parameter]]:
    """Every parameter with its dotted name, each before those nested in it."""
    if isinstance(node, Parameter):
        yield ".".join(path), node
    if isinstance(node, ArrayParameter | paramax.NonTrainable):
        return
    unnamed = [field for cls, field in _HOLDERS.items() if isinstance(node, cls)]
    for keys, child in jax.tree.leaves_with_path(node, lambda x: x is not node and _is_landmark(x)):
        if keys and _is_landmark(child):
            names = [jax.tree_util.keystr((key,), simple=True) for key in keys]
            hidden = isinstance(node, Parameter) or names[0] in unnamed
            yield from _walk(child, (*path, *names[hidden:]))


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


def outline(model: PyTree) -> Any:
    """The model, or for a parametric one what it builds, with shapes in place of arrays."""
    return eqx.filter_eval_shape(paramax.unwrap, model) if isinstance(model, Parametric) else model


def priors(model: PyTree) -> dict[str, Parameter]:
    """The parameters that have a prior, by name."""
    return {name: node for name, node in _walk(model) if node.prior is not None}


class _Slot(NamedTuple):
    """A wrapped array's share of the vector."""

    name: str
    leaf: int
    """Which leaf of the model holds its raw numbers."""
    shape: tuple[int, ...]
    learned: Int[np.ndarray, " k"]
    """Which of those, once flattened, are in the vector."""
    span: slice
    kinds: Int[np.ndarray, " k"]
    signed_by: Int[np.ndarray, "2 k"]


@functools.lru_cache(maxsize=64)
def _slots(structure: Any) -> tuple[_Slot, ...]:
    """Those of any model of this structure. Finding them costs as much as a short search."""
    slots, count = [], 0
    numbered = structure.unflatten(range(structure.num_leaves))
    for name, parameter in named_arrays(numbered).items():
        kinds = parameter.kinds()
        # JAX remembers how it converted an array, so int64 would not outlive a change of x64.
        learned = np.flatnonzero(kinds != Kind.UNUSED).astype(np.int32)
        places = np.full(kinds.shape, -1)
        places.flat[learned] = count + np.arange(len(learned))
        signed_by = parameter.signed_by(places).reshape(2, -1)[:, learned]
        span, leaf = slice(count, count + len(learned)), int(parameter.raw)
        slots.append(_Slot(name, leaf, kinds.shape, learned, span, kinds.flat[learned], signed_by))
        count = span.stop
    return tuple(slots)


@functools.lru_cache(maxsize=64)
def _has_priors(structure: Any) -> bool:
    return bool(priors(structure.unflatten(range(structure.num_leaves))))


class Layout(NamedTuple):
    """What there is to know about each number of the vector."""

    start: Float[np.ndarray, " p"]
    kinds: Int[np.ndarray, " p"]
    owners: Int[np.ndarray, " p"]
    """Which wrapped array each is part of."""
    signed_by: Int[np.ndarray, "2 p"]
    """For an angle in a covariance, the places of its two variances. Otherwise -1."""
    has_priors: bool

    @classmethod
    def of(cls, model: PyTree) -> Layout:
        """The layout of a model, which must have something to learn."""
        leaves, structure = jax.tree.flatten(model)
        slots = _slots(structure)
        for slot in slots:
            if np.shape(leaves[slot.leaf]) != slot.shape:
                raise InputError(
                    f"{slot.name} is a stack of parameters, but a fit starts from one."
                )
        counts = [len(slot.learned) for slot in slots]
        if not sum(counts):
            raise InputError(_NOTHING_TO_LEARN)
        return cls(
            np.concatenate([np.ravel(leaves[s.leaf])[s.learned] for s in slots], dtype=np.float64),
            np.concatenate([slot.kinds for slot in slots]),
            np.repeat(np.arange(len(slots)), counts),
            np.concatenate([slot.signed_by for slot in slots], axis=1),
            _has_priors(structure),
        )


def group_numbers(
    owners: Int[np.ndarray, " p"], may_share: Bool[np.ndarray, " p"], most: int
) -> Int[np.ndarray, " p"]:
    """A group for each number. Past `most` that `may_share`, the largest arrays get one each."""
    labels = np.arange(len(owners), dtype=np.int32)
    if may_share.sum() <= most:
        return labels
    counts = np.bincount(owners, may_share)
    order = np.argsort(counts, kind="stable")
    shares = may_share & np.isin(owners, order[np.cumsum(counts[order]) > most])
    labels = np.where(shares, len(owners) + owners, labels)
    return np.unique(labels, return_inverse=True)[1].astype(np.int32)


def vector_of(model: PyTree, stack: PyTree = None) -> Float[AnyArray, "*batch p"]:
    """The learned numbers of `model`, or of a `stack` of it in which some lead with a batch."""
    arrays = named_arrays(model if stack is None else stack)
    xp, pieces = namespace(*(p.raw for p in arrays.values())), []
    for slot in _slots(jax.tree.structure(model)):
        raw = arrays[slot.name].raw
        pieces.append(raw.reshape(*raw.shape[: raw.ndim - len(slot.shape)], -1)[..., slot.learned])
    batch = np.broadcast_shapes(*(piece.shape[:-1] for piece in pieces))
    return xp.concatenate([xp.broadcast_to(x, batch + x.shape[-1:]) for x in pieces], axis=-1)


def _piece(slot: _Slot, vector: Float[AnyArray, "*batch p"]) -> AnyArray:
    piece, is_whole = vector[..., slot.span], len(slot.learned) == math.prod(slot.shape)
    return piece.reshape(vector.shape[:-1] + slot.shape) if is_whole else piece


def split(model: PyTree, vector: Float[AnyArray, "*batch p"]) -> dict[str, AnyArray]:
    """The vector's piece for each wrapped array, in the array's shape if all is learned."""
    return {slot.name: _piece(slot, vector) for slot in _slots(jax.tree.structure(model))}


def join(model: PyTree, pieces: dict[str, AnyArray]) -> Float[AnyArray, " p"]:
    """The vector that `split` made `pieces` of."""
    slots = _slots(jax.tree.structure(model))
    return namespace(pieces).concatenate([pieces[slot.name].ravel() for slot in slots])


def _raw_from(slot: _Slot, vector: Float[AnyArray, "*batch p"]) -> AnyArray:
    """The raw numbers, with zeros for those that are not learned."""
    xp, batch, piece = namespace(vector), vector.shape[:-1], _piece(slot, vector)
    sources = np.zeros(math.prod(slot.shape), int)
    sources[slot.learned] = 1 + np.arange(len(slot.learned))
    if sources.all():
        return piece
    padded = xp.concatenate([xp.zeros((*batch, 1), piece.dtype), piece], axis=-1)
    return padded[..., sources].reshape(batch + slot.shape)


def with_vector(model: PyTree, vector: Float[AnyArray, "*batch p"]) -> PyTree:
    """`model` with its learned numbers taken from `vector`."""
    leaves, structure = jax.tree.flatten(model)
    for slot in _slots(structure):
        leaves[slot.leaf] = _raw_from(slot, vector)
    return structure.unflatten(leaves)


def with_vectors(model: PyTree, vectors: Float[AnyArray, "*batch p"]) -> PyTree:
    """`with_vector`, with the batch leading every array, so that `jax.vmap` can map over it."""

    def stack(leaf: Any) -> Any:
        numeric = eqx.is_array(leaf) or isinstance(leaf, float)
        return np.broadcast_to(leaf, vectors.shape[:-1] + np.shape(leaf)) if numeric else leaf

    return with_vector(jax.tree.map(stack, model) if vectors.ndim > 1 else model, vectors)


def with_raws(model: PyTree, raws: dict[str, AnyArray]) -> PyTree:
    """`model` with new stored numbers in the wrapped arrays of these names."""
    leaves, structure = jax.tree.flatten(model)
    places = {slot.name: slot.leaf for slot in _slots(structure)}
    for name, raw in raws.items():
        leaves[places[name]] = raw
    return structure.unflatten(leaves)


def log_prior(model: PyTree) -> Float[Array, ""] | Any:
    """The sum of the log-densities of all priors, on the natural scale."""
    return sum(parameter.log_prior() for parameter in priors(model).values())
