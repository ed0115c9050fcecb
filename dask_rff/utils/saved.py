"""The declaration, beside each class, of the names under which it is saved.

These names are the saved format, and never change. If a class or an attribute is renamed, its
declaration maps the stored name to the new one.
"""

from collections.abc import Callable
from typing import Any, TypeVar

C = TypeVar("C", bound=type)

# The only classes that `load` builds, by their stored kinds.
CLASSES: dict[str, Any] = {}
_FIELDS: dict[type, dict[str, str]] = {}
_UNWRITTEN: dict[type, str] = {}


def saved_as(kind: str | None, fields: str = "", **attributes: str) -> Callable[[C], C]:
    """Declare a class's stored kind, or None for a base class, and its stored fields.

    A field is held in the attribute of the same name, unless `attributes` gives another. A
    dataclass lists its fields in the order of its constructor. An estimator lists only what
    `fit` sets, and inherits the fields of its base classes.
    """

    def declare(cls: C) -> C:
        _FIELDS[cls] = {name: name for name in fields.split()} | attributes
        if kind is not None:
            CLASSES[kind] = cls
        return cls

    return declare


def saved_fields(cls: type) -> dict[str, str]:
    """Return the attribute that holds each stored field of this class."""
    return {k: v for base in reversed(cls.__mro__) for k, v in _FIELDS.get(base, {}).items()}


def never_written(field: str) -> Callable[[C], C]:
    """Declare a stored field that is read from the stores of earlier formats, and not written."""

    def declare(cls: C) -> C:
        _UNWRITTEN[cls] = field
        return cls

    return declare


def written_fields(cls: type) -> dict[str, str]:
    """Return those of the `saved_fields` that a new store holds."""
    unwritten = {_UNWRITTEN.get(base) for base in cls.__mro__}
    return {name: held for name, held in saved_fields(cls).items() if name not in unwritten}
