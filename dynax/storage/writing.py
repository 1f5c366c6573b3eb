"""Describing a model or a state as plain data."""

import datetime
import math
from typing import Any

import equinox as eqx
import jax
import numpy as np

from dynax.core.arrays import is_pandas
from dynax.core.errors import InputError
from dynax.core.frames.labels import Labels
from dynax.storage.arrays import is_array, pack_array
from dynax.storage.codecs import Fields, by_fields
from dynax.storage.registry import NAMES, TYPES
from dynax.storage.wrappers import is_wrapper, wrapper_fields

_UNSAVED_DATA = (bytes, complex, set, frozenset, range, datetime.date, datetime.timedelta)
"""Were these taken for code, a load would give the template's values for the saved ones."""


def is_plain(value: Any) -> bool:
    """Whether JSON holds `value` as it is."""
    return type(value) in (type(None), bool, int, str) or (
        type(value) is float and math.isfinite(value)
    )


def code_name(value: Any) -> str:
    """What to call a function or an object, without the module that it may be moved from."""
    value = getattr(value, "func", value) if callable(value) else value
    name = None if isinstance(value, eqx.Module) else getattr(value, "__name__", None)
    return name if isinstance(name, str) else type(value).__name__


def _children(node: Any) -> tuple[Fields, Any]:
    children, structure = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    names = (jax.tree_util.keystr(path, simple=True) for path, _ in children)
    return dict(zip(names, (child for _, child in children), strict=True)), structure


def user_fields(node: Any) -> Fields:
    """The parts of a type that no file may name: a module, any other pytree, or none."""
    if isinstance(node, eqx.Module):
        return by_fields(type(node)).fields(node)
    return {} if jax.tree_util.all_leaves([node]) else _children(node)[0]


def with_user_fields(node: Any, fields: Fields) -> Any:
    """`node` with other `user_fields`, in the same order."""
    if isinstance(node, eqx.Module):
        return by_fields(type(node)).build(**fields)
    return _children(node)[1].unflatten(fields.values()) if fields else node


def name_and_fields(value: Any) -> tuple[str, Fields]:
    """The name under which a value that has parts is saved, and those parts."""
    if is_wrapper(value):
        return value.maker, wrapper_fields(value)
    if type(value) in (list, tuple):
        return type(value).__name__, {str(place): item for place, item in enumerate(value)}
    if type(value) is dict and all(type(key) is str for key in value):
        return "dict", value
    if name := NAMES.get(type(value)):
        return name, TYPES[name].fields(value)
    return "user", user_fields(value)


def describe(value: Any, arrays: list[np.ndarray]) -> Any:
    """`value` as data for JSON, with its arrays added to `arrays`."""
    if is_plain(value):
        return value
    if is_array(value):
        return pack_array(value, arrays)
    if is_pandas(value) or isinstance(value, Labels):
        raise InputError(
            "A file holds no pandas object, nor a result with pandas labels. Write tables such as "
            "result.mean with pandas, or save the result for y.to_numpy()."
        )
    if isinstance(value, _UNSAVED_DATA):
        raise InputError(
            f"A {type(value).__name__} holds data, but cannot be saved. Hold it as arrays, lists "
            "or dicts."
        )
    name, fields = name_and_fields(value)
    node: Fields = {"type": name, "name": code_name(value)} if name == "user" else {"type": name}
    return node | {"fields": {key: describe(field, arrays) for key, field in fields.items()}}
