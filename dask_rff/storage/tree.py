"""A tree of plain values and arrays as JSON, in which each array is only described."""

import hashlib
import json
import math
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

import numpy as np

from dask_rff.utils.arrays import Array, Shape

# The subgroup of one save's arrays.
GENERATION = "arrays-[0-9a-f]{32}"
_NUMERIC_DTYPE = r"[<|][biuf]\d\d?"


@dataclass(frozen=True)
class ArrayDescription:
    """Where an array is stored, flat and little-endian, and how it gets its shape back."""

    path: str
    shape: Shape
    order: Literal["C", "F"]
    dtype: str
    sha256: str

    @classmethod
    def parse(cls, entries: dict[str, Any]) -> Self:
        description = cls(**{**entries, "shape": tuple(entries["shape"])})
        is_valid = (
            re.fullmatch(rf"{GENERATION}/\d+", description.path)
            and all(type(size) is int and size >= 0 for size in description.shape)
            and description.order in ("C", "F")
            and re.fullmatch(_NUMERIC_DTYPE, description.dtype)
        )
        if not is_valid:
            raise ValueError(f"{str(entries)[:200]} does not describe an array of numbers")
        return description

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def placeholder(self) -> Array:
        """Return zeros of this shape and type, which take no memory."""
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)


def encode(value: Any, arrays: dict[str, Array], generation: str) -> Any:
    """Return JSON for a tree, and add its flattened arrays to `arrays` by their paths.

    Whatever JSON lacks becomes an object with one key, which names its type.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": str(value)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        # BLAS may round differently for another order in memory.
        order: Literal["C", "F"] = "F" if np.isfortran(value) else "C"
        flat = value.ravel(order).astype(value.dtype.newbyteorder("<"), copy=False)
        path = f"{generation}/{len(arrays)}"
        arrays[path] = flat
        checksum = hashlib.sha256(flat.data).hexdigest()
        description = ArrayDescription(path, value.shape, order, flat.dtype.str, checksum)
        return {"array": asdict(description)}
    if isinstance(value, list):
        return [encode(item, arrays, generation) for item in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value), arrays, generation)}
    if isinstance(value, dict):
        return {"map": {key: encode(item, arrays, generation) for key, item in value.items()}}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    raise TypeError(f"A value of type {type(value).__name__} cannot be saved: {value!r}.")


def decode(value: Any, read_array: Callable[[ArrayDescription], Array]) -> Any:
    """Return the tree that `encode` was given."""
    if isinstance(value, list):
        # Most lists hold only numbers, for which a call each would be most of a load.
        return [decode(v, read_array) if isinstance(v, list | dict) else v for v in value]
    match value:
        case {"array": dict(entries)}:
            return read_array(ArrayDescription.parse(entries))
        case {"tuple": list(items)}:
            return tuple(decode(items, read_array))
        case {"map": dict(entries)}:
            return {key: decode(item, read_array) for key, item in entries.items()}
        case {"bytes": str(digits)}:
            return bytes.fromhex(digits)
        case {"float": str(text)}:
            return float(text)
        case dict():
            raise ValueError(f"{str(value)[:80]} is no value of the saved format")
    return value


def digest(content: Any) -> str:
    """Return the checksum of an encoded tree."""
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
