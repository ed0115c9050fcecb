"""Checks of scalar arguments, with errors that give the name, the value and what is allowed."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from dask_rff.utils.arrays import Array


def integer(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    return int(value)


def number(name: str, value: Any, *, positive: bool = False) -> float:
    """Return a finite number that is not negative, and with `positive` not zero either."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    result = float(value)
    if not math.isfinite(result) or result < 0 or (positive and result == 0):
        bound = "above 0" if positive else "at least 0"
        raise ValueError(f"{name} must be finite and {bound}, got {value}.")
    return result


def number_or_auto(name: str, value: Any, *, positive: bool = False) -> float | None:
    """Return None for "auto"."""
    is_auto = isinstance(value, str) and value == "auto"
    return None if is_auto else number(name, value, positive=positive)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def choice(name: str, value: Any, options: Collection[Any]) -> Any:
    if value not in list(options):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}.")
    return value


def finite_array(name: str, value: Any, shape: tuple[int | None, ...]) -> Array:
    """Return a float64 copy, which must have `shape`. None stands for any length above 0."""
    array = np.array(value, dtype=np.float64, order="C")
    fits = array.ndim == len(shape) and all(
        wanted in (None, actual) for wanted, actual in zip(shape, array.shape, strict=True)
    )
    if not fits or array.size == 0:
        expected = str(shape).replace("None", "any")
        raise ValueError(f"{name} must have shape {expected}, got {array.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} contains NaN or infinity; every entry must be finite.")
    return array


def seed(random_state: Any) -> int:
    """Return an integer seed for any scikit-learn `random_state`, leaving global state alone."""
    if random_state is None:
        random_state = np.random.default_rng()
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(8), "little")
    return integer("random_state", random_state, minimum=0)
