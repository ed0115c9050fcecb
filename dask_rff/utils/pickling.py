"""Pickling dataclasses without their cached properties, to keep what is sent to workers small."""

from dataclasses import fields
from typing import Any


def state_without_caches(instance: Any) -> dict[str, Any]:
    """Return the declared fields of a dataclass instance, for use as its `__getstate__`.

    Cached values in the instance's `__dict__` are left out. Each worker derives them again, once.
    """
    return {field.name: getattr(instance, field.name) for field in fields(instance)}
