"""The registry of checks, and the assertions that they are written in. Each raises ValueError."""

import dataclasses
import types
import typing
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from dask_rff.utils.arrays import Shape
from dask_rff.utils.saved import saved_fields

Check: TypeAlias = Callable[[Any], None]
C = TypeVar("C", bound=Check)
# None stands for an axis of any length.
ExpectedShape: TypeAlias = tuple[int | None, ...]

_LAYOUT_CHECKS: dict[type, list[Check]] = defaultdict(list)
_ENTRY_CHECKS: dict[type, list[Check]] = defaultdict(list)
_KIND_NAMES = {"f": "floats", "iu": "integers", "b": "booleans"}


def layout_of(cls: type) -> Callable[[C], C]:
    """Register a check of all but the entries of arrays, for a class and its subclasses.

    It runs before any array is read, when each is still a placeholder of zeros.
    """
    return _register(_LAYOUT_CHECKS[cls])


def entries_of(cls: type) -> Callable[[C], C]:
    """Register a check of the entries of arrays, which runs once they have been read."""
    return _register(_ENTRY_CHECKS[cls])


def check_layout(obj: Any) -> None:
    """Check the types of a dataclass's fields by their annotations, and then its own layout."""
    cls: type = type(obj)
    for attribute, annotation in _field_annotations(cls).items():
        if not has_type(getattr(obj, attribute), annotation):
            raise ValueError(f"the {attribute} of a {type(obj).__name__} has the wrong type")
    _run(_LAYOUT_CHECKS, obj)


def check_entries(obj: Any) -> None:
    _run(_ENTRY_CHECKS, obj)


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def require_type(name: str, value: Any, annotation: Any) -> None:
    require(has_type(value, annotation), f"{name} has the wrong type")


def require_array(name: str, value: Any, shape: ExpectedShape, kinds: str = "f") -> Shape:
    """Return the shape of an array, which must have this one and one of these NumPy kinds."""
    is_array = type(value) is np.ndarray and value.dtype.kind in kinds
    require(is_array, f"{name} is no array of {_KIND_NAMES.get(kinds, 'the right type')}")
    fits = value.ndim == len(shape) and all(
        expected in (None, actual) for expected, actual in zip(shape, value.shape, strict=True)
    )
    require(fits, f"{name} has the shape {value.shape}, and not {shape}".replace("None", "any"))
    return value.shape


def require_optional_array(name: str, value: Any, shape: ExpectedShape, kinds: str = "f") -> None:
    if value is not None:
        require_array(name, value, shape, kinds)


def require_per_output(name: str, value: Any, n_outputs: int) -> None:
    """Require one number for all outputs, or an array with one for each."""
    if not has_type(value, float):
        require_array(name, value, (n_outputs,) * min(np.ndim(value), 1))


def require_positive(name: str, value: float) -> None:
    require(0 < value < np.inf, f"{name} is {value}, and not a positive number")


def require_positions(name: str, positions: Sequence[int], length: int) -> None:
    require(all(0 <= position < length for position in positions), f"{name} is out of range")


def has_type(value: Any, annotation: Any) -> bool:
    """Whether a value fits an annotation. A form of annotation that is unknown here fits all."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is float:
        return isinstance(value, float | np.floating) or has_type(value, int)
    if annotation is int:
        # A larger one would overflow on its way into NumPy. Only seeds are unsigned.
        is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
        return is_integer and -(2**63) <= value < 2**64
    if annotation is bool:
        return isinstance(value, bool | np.bool_)
    if origin is Literal:
        return isinstance(value, str) and value in arguments
    if origin in (types.UnionType, typing.Union):
        return any(has_type(value, option) for option in arguments)
    if origin is tuple and arguments[-1] is not Ellipsis:
        is_as_long = isinstance(value, tuple) and len(value) == len(arguments)
        return is_as_long and all(map(has_type, value, arguments))
    if origin in (tuple, list):
        return isinstance(value, origin) and _all_have_type(value, arguments[0])
    if origin is dict:
        return isinstance(value, dict) and all(
            map(_all_have_type, (value.keys(), value.values()), arguments)
        )
    cls = origin or annotation
    if not isinstance(cls, type) or cls is Any or getattr(cls, "_is_protocol", False):
        return True
    return isinstance(value, cls)


def _all_have_type(values: Any, annotation: Any) -> bool:
    # A wide table has millions of knots, which a call for each would take seconds over.
    if annotation in (float, str) and set(map(type, values)) <= {annotation}:
        return True
    return all(has_type(value, annotation) for value in values)


@cache
def _field_annotations(cls: type) -> dict[str, Any]:
    if not dataclasses.is_dataclass(cls):
        return {}
    annotations = typing.get_type_hints(cls)
    stored = dataclasses.fields(cls)[: len(saved_fields(cls))]
    return {field.name: annotations[field.name] for field in stored}


def _register(checks: list[Check]) -> Callable[[C], C]:
    def register(check: C) -> C:
        checks.append(check)
        return check

    return register


def _run(registry: dict[type, list[Check]], obj: Any) -> None:
    for cls in reversed(type(obj).__mro__):
        for check in registry.get(cls, ()):
            check(obj)
