"""Making modules as JAX remakes them: without `__init__`, and so without its checks."""

import dataclasses
from typing import Any


def assembled(cls: Any, fields: dict[str, Any]) -> Any:
    """A `cls` that takes each of its fields from `fields`."""
    made = object.__new__(cls)
    for field in dataclasses.fields(cls):
        object.__setattr__(made, field.name, fields[field.name])
    return made


def with_fields(source: Any, cls: Any = None, /, **changed: Any) -> Any:
    """A copy of a module with some fields changed, or as another class.

    `equinox.tree_at` finds a field by identity, and one array may be two fields.
    """
    return assembled(cls or type(source), vars(source) | changed)
