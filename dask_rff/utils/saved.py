"""The registry of the classes that can be saved, and of the names under which they are stored.

Each such class is decorated with `saved_as`, and `saving/objects.py` reads the registry to save and
load it. A *kind* is the stored name of a class, and a *field* is the stored name of an attribute.

Kinds and fields are part of the saved format, and never change. If a class or an attribute is
renamed, its declaration maps the stored name to the new one.
"""

from collections.abc import Callable
from typing import Any, TypeVar

ClassT = TypeVar("ClassT", bound=type)

# Each class by its kind. These are the only classes that `load` will construct.
CLASSES: dict[str, Any] = {}
# For each declared class, the attribute that holds each of its own fields.
_ATTRIBUTES_BY_FIELD: dict[type, dict[str, str]] = {}
# For a class that has one, the field that is read from old stores but no longer written.
_READ_ONLY_FIELD: dict[type, str] = {}


def saved_as(kind: str | None, fields: str = "", **attributes: str) -> Callable[[ClassT], ClassT]:
    """Return a class decorator that declares how the class is saved.

    Parameters
    ----------
    kind : str or None
        The name under which the class is stored. None is for a base class, which only passes its
        fields on to its subclasses.
    fields : str
        The attributes to store under their own names, separated by spaces. A dataclass lists its
        fields in the order of its constructor. An estimator lists only what `fit` sets, and
        inherits the fields of its base classes.
    **attributes : str
        Fields whose attribute has another name, as `stored_name="attribute_name"`.
    """

    def register(cls: ClassT) -> ClassT:
        _ATTRIBUTES_BY_FIELD[cls] = {name: name for name in fields.split()} | attributes
        if kind is not None:
            CLASSES[kind] = cls
        return cls

    return register


def never_written(field: str) -> Callable[[ClassT], ClassT]:
    """Return a class decorator for a field that is read from earlier formats, but not written."""

    def register(cls: ClassT) -> ClassT:
        _READ_ONLY_FIELD[cls] = field
        return cls

    return register


def saved_fields(cls: type) -> dict[str, str]:
    """Return the attribute that holds each field of a class, with those of its bases first."""
    attributes_by_field: dict[str, str] = {}
    for base in reversed(cls.__mro__):
        attributes_by_field.update(_ATTRIBUTES_BY_FIELD.get(base, {}))
    return attributes_by_field


def written_fields(cls: type) -> dict[str, str]:
    """Return those of the `saved_fields` that a new store holds."""
    read_only = {_READ_ONLY_FIELD.get(base) for base in cls.__mro__}
    return {
        field: attribute for field, attribute in saved_fields(cls).items() if field not in read_only
    }
