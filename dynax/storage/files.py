"""`save` and `load`."""

import os
from pathlib import Path
from typing import Any

import equinox as eqx
import jax

from dynax.core.arrays import is_traced
from dynax.core.errors import InputError
from dynax.learning.layout import named_arrays
from dynax.learning.mcmc.result import Chains
from dynax.storage import archive
from dynax.storage.arrays import is_array
from dynax.storage.reading import ABSENT, Place, Reader
from dynax.storage.writing import describe, is_plain


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(
            f"path must be a file's name, not a {type(path).__name__}. "
            "The calls are dx.save(model, path) and dx.load(path)."
        )
    return Path(path).expanduser()


def _check_savable(value: Any) -> None:
    if is_traced(value):
        raise InputError("save cannot be called under jit, vmap or grad. Save their result.")
    for leaf in jax.tree.leaves(value, is_leaf=lambda node: isinstance(node, eqx.Module)):
        if not (isinstance(leaf, eqx.Module | Chains) or is_array(leaf) or is_plain(leaf)):
            raise InputError(
                "save takes models, filter states, results, arrays, and lists or dicts of them, "
                f"not a {type(leaf).__name__}. Of a fit, save fit.model; of an Online, its state."
            )


def _batch(value: Any) -> tuple[int, ...]:
    """The axes that lead a stack of models, as `fit_each` makes."""
    arrays = named_arrays(value).values()
    return max((p.shape[: len(p.shape) - len(p.fixed.shape)] for p in arrays), default=())


def save(value: Any, path: str | os.PathLike) -> None:
    """Write a model, a filter state, a result, or a list or dict of them, to the file at `path`.

    A file that is already there stays whole until the new one is.
    """
    path, arrays = _as_path(path), []
    _check_savable(value)
    content = {"batch": _batch(value), "value": describe(value, arrays)}
    archive.write(archive.Archive(content, arrays), path)


def load(path: str | os.PathLike, *, like: Any = None) -> Any:
    """Read what `save` wrote. Nothing that the file names is imported or run.

    Args:
        path: The file.
        like: A value of the same form, needed if the saved one held classes or functions
            that are not dynax's. It supplies that code, and the file supplies all else.
            For `Chains`, their model will do.
    """
    path = _as_path(path)
    try:
        content, arrays = archive.read(path)
        try:
            reader = Reader(arrays, tuple(content["batch"]))
            return reader.value(content["value"], Place((), ABSENT if like is None else like))
        except (LookupError, TypeError, AttributeError, RecursionError) as error:
            raise archive.damaged(error) from error
    except InputError as error:
        raise InputError(f"Cannot load {path}. {error}") from error.__cause__
