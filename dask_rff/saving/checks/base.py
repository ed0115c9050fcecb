"""The registry of load-time checks, and the assertions in which they are written.

`load` builds an object twice, and checks every part of it each time:

1. Layout checks see placeholders of zeros in place of the arrays. They check types, shapes and
   scalars, before any memory is spent on the arrays.
2. Entry checks see the real arrays. They check values such as indices.

Every failure is a ValueError whose text continues "<path> is damaged: ...". In the assertions,
`name` is the phrase by which that text refers to the value.
"""

import dataclasses
import types
import typing
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache
from importlib import import_module
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from dask_rff.utils.arrays import Shape
from dask_rff.utils.saved import saved_fields

Check: TypeAlias = Callable[[Any], None]
CheckT = TypeVar("CheckT", bound=Check)
# None stands for an axis of any length.
ExpectedShape: TypeAlias = tuple[int | None, ...]

_LAYOUT_CHECKS: dict[type, list[Check]] = defaultdict(list)
_ENTRY_CHECKS: dict[type, list[Check]] = defaultdict(list)
# For each package whose classes only some models hold, the module with their checks.
_FAMILY_CHECKS = {
    "diffusion": "diffusion",
    "factors": "factors",
    "linear.gram": "linear",
    "linear.ridge": "linear",
    "linear.search": "linear",
    "tabular": "tabular",
}
# How messages name sets of NumPy's type codes (`dtype.kind`).
_KIND_NAMES = {"f": "floats", "iu": "integers", "b": "booleans"}
# Integers beyond int64 would overflow on their way into NumPy, except that seeds are uint64.
_MIN_INTEGER = -(2**63)
_MAX_INTEGER = 2**64 - 1


def layout_check(cls: type) -> Callable[[CheckT], CheckT]:
    """Return a decorator that registers a layout check for a class and its subclasses.

    The check runs before any array is read, so it must not look at the entries of arrays.
    """
    return _registering_in(_LAYOUT_CHECKS[cls])


def entry_check(cls: type) -> Callable[[CheckT], CheckT]:
    """Return a decorator that registers an entry check, which runs once the arrays are read."""
    return _registering_in(_ENTRY_CHECKS[cls])


def _registering_in(checks: list[Check]) -> Callable[[CheckT], CheckT]:
    def register(check: CheckT) -> CheckT:
        checks.append(check)
        return check

    return register


def check_layout(obj: object) -> None:
    """Check a dataclass's stored fields against their annotations. Then run the layout checks."""
    cls: type = type(obj)
    for attribute, annotation in _stored_field_annotations(cls).items():
        if not has_type(getattr(obj, attribute), annotation):
            raise ValueError(f"the {attribute} of a {cls.__name__} has the wrong type")
    _run_checks(_LAYOUT_CHECKS, obj)


def check_entries(obj: object) -> None:
    """Run the entry checks on an object whose layout has been checked already."""
    _run_checks(_ENTRY_CHECKS, obj)


def _run_checks(registry: dict[type, list[Check]], obj: object) -> None:
    """Run the checks of the object's classes. Those of base classes come first."""
    concrete_class: type = type(obj)
    _import_family_checks(concrete_class)
    for cls in reversed(concrete_class.__mro__):
        for check in registry.get(cls, ()):
            check(obj)


def import_all_checks() -> None:
    for module in _FAMILY_CHECKS.values():
        import_module(f"dask_rff.saving.checks.{module}")


@cache
def _import_family_checks(cls: type) -> None:
    """Register the checks of each family of models that this class or one of its bases is in."""
    for base in cls.__mro__:
        for package, module in _FAMILY_CHECKS.items():
            if base.__module__.startswith(f"dask_rff.{package}."):
                import_module(f"dask_rff.saving.checks.{module}")


@cache
def _stored_field_annotations(cls: type) -> dict[str, object]:
    """Return the annotation of each field that a dataclass stores, and none for another class."""
    if not dataclasses.is_dataclass(cls):
        return {}
    annotations = typing.get_type_hints(cls)
    # The stored fields are the first positional ones. Any others keep their defaults.
    positional_fields = [field for field in dataclasses.fields(cls) if not field.kw_only]
    stored_fields = positional_fields[: len(saved_fields(cls))]
    return {field.name: annotations[field.name] for field in stored_fields}


# Assertions.


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def require_type(name: str, value: object, annotation: object) -> None:
    require(has_type(value, annotation), f"{name} has the wrong type")


def require_array(name: str, value: object, shape: ExpectedShape, kinds: str = "f") -> Shape:
    """Require a plain array of this shape whose `dtype.kind` is in `kinds`. Return its shape."""
    if type(value) is not np.ndarray or value.dtype.kind not in kinds:
        raise ValueError(f"{name} is no array of {_KIND_NAMES.get(kinds, 'the right type')}")
    # LAPACK and the compiled loops take no other floating-point type.
    if kinds == "f" and value.dtype not in (np.float32, np.float64):
        raise ValueError(f"{name} is of {value.dtype}, and not of float32 or float64")
    has_shape = value.ndim == len(shape) and all(
        expected in (None, actual) for expected, actual in zip(shape, value.shape, strict=True)
    )
    if not has_shape:
        expected_shape = str(shape).replace("None", "any")
        raise ValueError(f"{name} has the shape {value.shape}, and not {expected_shape}")
    return value.shape


def require_optional_array(
    name: str, value: object, shape: ExpectedShape, kinds: str = "f"
) -> None:
    """Like `require_array`, but None passes too."""
    if value is not None:
        require_array(name, value, shape, kinds)


def require_per_output(name: str, value: object, n_outputs: int) -> None:
    """Require one number for all outputs, or an array with one for each."""
    if has_type(value, float):
        return
    is_scalar_array = isinstance(value, np.ndarray) and value.ndim == 0
    require_array(name, value, () if is_scalar_array else (n_outputs,))


def require_positive(name: str, value: float) -> None:
    """Require a finite number above zero."""
    require(0 < value < np.inf, f"{name} is {value}, and not a positive number")


def require_positions(name: str, positions: Sequence[int], length: int) -> None:
    """Require valid, non-negative indices into a sequence of this length."""
    is_in_range = len(positions) == 0 or (min(positions) >= 0 and max(positions) < length)
    require(is_in_range, f"{name} is out of range")


# Checking values against type annotations.


def has_type(value: object, annotation: object) -> bool:
    """Whether a value fits a type annotation, including the items of tuples, lists and dicts.

    NumPy's scalars count as Python's, and an int as a float. `Any`, a protocol, and any form of
    annotation that is unknown here accept every value.
    """
    if annotation is float:
        return isinstance(value, float | np.floating) or has_type(value, int)
    if annotation is int:
        if isinstance(value, bool) or not isinstance(value, int | np.integer):
            return False
        return _MIN_INTEGER <= int(value) <= _MAX_INTEGER
    if annotation is bool:
        return isinstance(value, bool | np.bool_)

    # For example, tuple[int, ...] has the origin `tuple` and the arguments (int, ...).
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is Literal:
        return isinstance(value, str) and value in arguments
    if origin in (types.UnionType, typing.Union):
        return any(has_type(value, option) for option in arguments)
    if origin is tuple:
        return isinstance(value, tuple) and _tuple_has_types(value, arguments)
    if origin is list:
        return isinstance(value, list) and _all_have_type(value, arguments[0])
    if origin is dict:
        key_type, value_type = arguments
        return (
            isinstance(value, dict)
            and _all_have_type(value.keys(), key_type)
            and _all_have_type(value.values(), value_type)
        )

    cls = origin or annotation
    if not isinstance(cls, type) or cls is Any or getattr(cls, "_is_protocol", False):
        return True
    return isinstance(value, cls)


def _tuple_has_types(items: tuple[object, ...], arguments: tuple[object, ...]) -> bool:
    """Whether a tuple fits `tuple[*arguments]`, which may be of fixed or of variable length."""
    if arguments[-1] is Ellipsis:
        return _all_have_type(items, arguments[0])
    return len(items) == len(arguments) and all(map(has_type, items, arguments))


def _all_have_type(values: Collection[object], annotation: object) -> bool:
    # A shortcut. A wide table's encoder has millions of floats, and a call for each takes seconds.
    if annotation in (float, str) and set(map(type, values)) <= {annotation}:
        return True
    if annotation is int and set(map(type, values)) == {int}:
        integers = typing.cast(Collection[int], values)
        return min(integers) >= _MIN_INTEGER and max(integers) <= _MAX_INTEGER
    return all(has_type(value, annotation) for value in values)
