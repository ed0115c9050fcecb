"""What a dataclass sends to other processes."""

from dataclasses import fields
from typing import Any


def fields_alone(instance: Any) -> dict[str, Any]:
    """A `__getstate__` that leaves out cached values, which each worker derives once."""
    return {field.name: getattr(instance, field.name) for field in fields(instance)}
