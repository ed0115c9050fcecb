"""Validation of the arguments that users give to estimators and functions.

Each check takes the argument's `name` and `value`, and returns the value as a plain Python or NumPy
type. Its error gives the name, the value and what is allowed. Callers import the module and write,
for example, `arguments.integer("n_components", self.n_components)`.
"""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from dask_rff.utils.arrays import Array

# A seed that is drawn from a random generator has 64 bits.
_SEED_BYTES = 8


def integer(name: str, value: object, minimum: int = 1) -> int:
    """Return an integer that is at least `minimum`. True and False are refused."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    return int(value)


def number(name: str, value: object, *, positive: bool = False) -> float:
    """Return a finite number that is at least 0 or, with `positive`, above 0."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    result = float(value)
    is_in_range = result > 0 if positive else result >= 0
    if not (math.isfinite(result) and is_in_range):
        bound = "above 0" if positive else "at least 0"
        raise ValueError(f"{name} must be finite and {bound}, got {value}.")
    return result


def number_or_auto(name: str, value: object, *, positive: bool = False) -> float | None:
    """Return None for "auto", and otherwise the value as `number` checks it."""
    if isinstance(value, str) and value == "auto":
        return None
    return number(name, value, positive=positive)


def flag(name: str, value: object) -> bool:
    """Return a boolean. Other values that Python treats as true or false are refused."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def choice(name: str, value: Any, options: Collection[object]) -> Any:
    """Return the value unchanged if it equals one of the options."""
    # Searching a list, unlike a set or a dict, works for a value that is not hashable.
    if value not in list(options):
        listed = ", ".join(map(repr, options))
        raise ValueError(f"{name} must be one of {listed}; got {value!r}.")
    return value


def finite_array(name: str, value: object, shape: tuple[int | None, ...]) -> Array:
    """Return a finite, C-ordered float64 copy with this shape, where None is any length above 0."""
    array = np.array(value, dtype=np.float64, order="C")
    has_shape = array.ndim == len(shape) and all(
        expected in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)
    )
    if not has_shape or array.size == 0:
        expected_shape = str(shape).replace("None", "any")
        raise ValueError(f"{name} must have shape {expected_shape}, got {array.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} contains NaN or infinity; every entry must be finite.")
    return array


def seed(random_state: object) -> int:
    """Return a non-negative integer seed for any `random_state` that scikit-learn accepts.

    An integer is its own seed, and a generator is advanced to draw one. None takes fresh entropy
    from the operating system, so NumPy's global generator is neither read nor changed.
    """
    if random_state is None:
        random_state = np.random.default_rng()
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(_SEED_BYTES), "little")
    return integer("random_state", random_state, minimum=0)
