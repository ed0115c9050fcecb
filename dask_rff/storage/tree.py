"""Converting a tree of plain values and arrays to JSON and back, for the saved format.

A tree is any nesting of lists, tuples and dictionaries, whose leaves are None, booleans, numbers,
text, bytes and numeric arrays. In the JSON an array is only described. `archive.py` stores its
entries separately, in a subgroup that is new for every save, and `archive_reader.py` reads them.
"""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

import numpy as np

from dask_rff.utils.arrays import Array, Shape

# The name of the subgroup that holds the arrays of one save.
ARRAY_GROUP_PATTERN = "arrays-[0-9a-f]{32}"
# NumPy's codes, such as "<f8", for booleans and little-endian integers and floats.
_NUMERIC_DTYPE_PATTERN = r"[<|][biuf]\d\d?"
# Messages quote at most this many characters of malformed JSON, which may be of any length.
_MAX_QUOTED_CHARACTERS = 200


@dataclass(frozen=True)
class ArrayDescription:
    """Where an array is stored, flat and little-endian, and how it gets its shape back."""

    # Relative to the saved group.
    path: str
    shape: Shape
    order: Literal["C", "F"]
    dtype: str
    # The checksum of the flat array's bytes.
    sha256: str

    @classmethod
    def parse(cls, entries: dict[str, Any]) -> Self:
        """Validate untrusted JSON. The path must stay inside the store, and the type be numeric."""
        description = cls(**{**entries, "shape": tuple(entries["shape"])})
        is_valid = (
            re.fullmatch(rf"{ARRAY_GROUP_PATTERN}/\d+", description.path)
            and all(type(length) is int and length >= 0 for length in description.shape)
            and description.order in ("C", "F")
            and re.fullmatch(_NUMERIC_DTYPE_PATTERN, description.dtype)
        )
        if not is_valid:
            quoted = str(entries)[:_MAX_QUOTED_CHARACTERS]
            raise ValueError(f"{quoted} does not describe an array of numbers")
        return description

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def placeholder(self) -> Array:
        """Return read-only zeros of this shape and type, which take no memory."""
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)


def tree_to_json(value: object, arrays: dict[str, Array], array_group: str) -> object:
    """Return a tree as JSON values, and add its flattened arrays to `arrays` under their paths.

    A type that JSON lacks becomes an object whose single key names it, as in {"tuple": [1, 2]}. A
    dictionary becomes {"map": ...}, so that it cannot be mistaken for one of those.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": str(value)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": asdict(_add_array(value, arrays, array_group))}
    if isinstance(value, list):
        return [tree_to_json(item, arrays, array_group) for item in value]
    if isinstance(value, tuple):
        return {"tuple": tree_to_json(list(value), arrays, array_group)}
    if isinstance(value, dict):
        entries = {key: tree_to_json(item, arrays, array_group) for key, item in value.items()}
        return {"map": entries}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    raise TypeError(f"A value of type {type(value).__name__} cannot be saved: {value!r}.")


def _add_array(array: Array, arrays: dict[str, Array], array_group: str) -> ArrayDescription:
    """Add the flattened array to `arrays` under the next free path, and return its description."""
    # The memory order is kept, since BLAS may round differently for the other one.
    order: Literal["C", "F"] = "F" if np.isfortran(array) else "C"
    flat = array.ravel(order).astype(array.dtype.newbyteorder("<"), copy=False)
    path = f"{array_group}/{len(arrays)}"
    arrays[path] = flat
    checksum = hashlib.sha256(flat.data).hexdigest()
    return ArrayDescription(path, array.shape, order, flat.dtype.str, checksum)


def tree_from_json(value: object, read_array: Callable[[ArrayDescription], Array]) -> Any:
    """Invert `tree_to_json`. `read_array` supplies each array from its description."""
    if isinstance(value, list):
        if holds_only_leaves(value):
            return list(value)
        return [tree_from_json(item, read_array) for item in value]
    match value:
        case {"array": dict(entries)}:
            return read_array(ArrayDescription.parse(entries))
        case {"tuple": list(items)}:
            return tuple(tree_from_json(items, read_array))
        case {"map": dict(entries)}:
            return {key: tree_from_json(item, read_array) for key, item in entries.items()}
        case {"bytes": str(digits)}:
            return bytes.fromhex(digits)
        case {"float": str(text)}:
            return float(text)
        case dict():
            quoted = str(value)[:_MAX_QUOTED_CHARACTERS]
            raise ValueError(f"{quoted} is not a value of the saved format")
    return value


def holds_only_leaves(items: Iterable[object]) -> bool:
    """Whether no item nests others. A call for each number would be most of the time of a load."""
    return {list, tuple, dict}.isdisjoint(map(type, items))


def json_checksum(content: object) -> str:
    """Return the SHA-256 of JSON values, whatever the order of their keys and their spacing."""
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
