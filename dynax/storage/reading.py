"""Making a model or a state from its description, with code taken only from a template."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from dynax.core.arrays import as_array
from dynax.core.errors import InputError
from dynax.storage.arrays import is_array, unpack_array
from dynax.storage.codecs import Fields
from dynax.storage.registry import TYPES
from dynax.storage.wrappers import MAKERS, is_wrapper, wrapper
from dynax.storage.writing import (
    code_name,
    is_plain,
    name_and_fields,
    user_fields,
    with_user_fields,
)

ABSENT: Any = object()
"""The template of a value for which there is none. None is a value like any other."""

_CONTAINERS = {
    "list": lambda fields: list(fields.values()),
    "tuple": lambda fields: tuple(fields.values()),
    "dict": dict,
}


def _shape(value: Any) -> tuple[int, ...] | None:
    if is_wrapper(value):
        return value.shape
    if isinstance(value, numbers.Number):
        return ()
    return np.shape(value) if is_array(value) else None


def _in_words(value: Any) -> str:
    if (shape := _shape(value)) is not None:
        return f"numbers of shape {shape}"
    if is_plain(value):
        return repr(value)
    name = name_and_fields(value)[0]
    return code_name(value) if name == "user" else name


def _holds_code(node: Any) -> bool:
    if not isinstance(node, dict):
        return False
    return node["type"] == "user" or any(map(_holds_code, node.get("fields", {}).values()))


def _is_setting(node: Any) -> bool:
    """Whether `node` is a tuple of plain values, such as indices, whose length may vary."""
    if not isinstance(node, dict):
        return True
    return node["type"] == "tuple" and all(map(_is_setting, node["fields"].values()))


class Place(NamedTuple):
    """Where in the saved value a part lies, and what the template has there."""

    path: tuple[str, ...]
    like: Any

    def __str__(self) -> str:
        return ".".join(self.path) or "the top"

    def mismatch(self, saved: str, given: str | None = None) -> InputError:
        """The error for a template that differs here."""
        given = given or _in_words(self.like)
        return InputError(f"At {self} it has {saved}, but like= has {given}.")


class Reader(NamedTuple):
    """Makes the values of one file."""

    arrays: list[np.ndarray]
    batch: tuple[int, ...]
    """The axes that lead every array of a stack of models, and that a template may lack."""

    def value(self, node: Any, place: Place) -> Any:
        """The value that `node` describes, held to the template if there is one."""
        if _is_setting(node) and isinstance(node, dict):
            return self._composite(node, place._replace(like=ABSENT))
        if not isinstance(node, dict):
            return self._checked(node, place)
        if node["type"] == "array":
            return self._checked(unpack_array(node, self.arrays), place)
        if node["type"] == "list" and is_array(place.like):
            # A distribution now holds as an array what it once kept as a list.
            listed = self._composite(node, place._replace(like=ABSENT))
            return self._checked(as_array(listed, f"The list at {place}"), place)
        if node["type"] in MAKERS:
            fields = self._parts(node, place, {"prior": getattr(place.like, "prior", ABSENT)})
            return self._checked(wrapper(node["type"], **fields), place)
        return self._composite(node, place)

    def _checked(self, value: Any, place: Place) -> Any:
        if place.like is not ABSENT:
            saved, given = _shape(value), _shape(place.like)
            if given is None and saved is None:
                if type(value) is not type(place.like):
                    raise place.mismatch(_in_words(value))
            elif given is None or saved not in (given, self.batch + given):
                raise place.mismatch(_in_words(value))
        return value

    def _parts(self, node: Fields, place: Place, likes: Fields) -> Fields:
        def template(name: str, field: Any) -> Any:
            # A prior comes from the file, whatever the template has, unless it is code.
            return ABSENT if name == "prior" and not _holds_code(field) else likes.get(name, ABSENT)

        return {
            name: self.value(field, Place((*place.path, name), template(name, field)))
            for name, field in node["fields"].items()
        }

    def _template_fields(self, node: Fields, place: Place) -> Fields:
        saved = node["name"] if node["type"] == "user" else node["type"]
        if place.like is ABSENT:
            if node["type"] == "user":
                raise InputError(
                    f"At {place} it has {saved}, which is code, and no file holds that. Build a "
                    "model of the same form, with any values, and pass it as like=."
                )
            return {}
        if node["type"] == "user" and code_name(place.like) == saved:
            likes = user_fields(place.like)  # Its class may have been registered since.
        elif _in_words(place.like) == saved:
            likes = name_and_fields(place.like)[1]
        elif saved == "Chains":
            likes = {"model": place.like}  # Nobody has other chains of the same shapes.
        else:
            raise place.mismatch(saved)
        if node["type"] not in TYPES and likes.keys() != node["fields"].keys():
            raise place.mismatch(f"the fields {list(node['fields'])}", str(list(likes)))
        return likes

    def _composite(self, node: Fields, place: Place) -> Any:
        name = node["type"]
        if name != "user" and name not in _CONTAINERS and name not in TYPES:
            raise InputError(f"At {place} it has a {name!r}, which only a later dynax can make.")
        likes = self._template_fields(node, place)
        fields = self._parts(node, place, likes)
        if name == "user":
            return with_user_fields(place.like, {key: fields[key] for key in likes})
        return _CONTAINERS[name](fields) if name in _CONTAINERS else TYPES[name].build(**fields)
