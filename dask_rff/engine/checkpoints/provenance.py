"""Fingerprints that tell whether a resumed job has the same inputs as the one that was interrupted.

`tree.py` uses three, from the cheapest to the most certain:

- `input_fingerprint` covers an input's shape, its first and last rows, and its files' versions.
- `Provenance` covers how the Dask inputs are computed, without computing them.
- `rows_digest` covers the values themselves, and so needs the rows to be read.

Dask's own names for arrays cannot serve as provenance. Those of stores are random, so that stale
chunks are never served for a rewritten store, and every array derived from a store inherits that.

A *span* is the consecutive rows that one task processes.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self
from uuid import uuid4

import numpy as np
import pandas as pd
import scipy.sparse

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.rows import Rows
from dask_rff.inputs.frames import is_frame_array
from dask_rff.inputs.opening import Source, is_lazy
from dask_rff.inputs.raw import RawRows, as_text
from dask_rff.storage.location import Location
from dask_rff.storage.reading import location_of, locations_read_by
from dask_rff.utils.arrays import Matrix, on_host, row_slices

if TYPE_CHECKING:
    from dask.typing import Key

# The functions of these modules and their submodules depend on their arguments alone.
_PURE_MODULES = (
    "_operator.",
    "dask._task_spec.",
    "dask.array.",
    "dask.utils.",
    "dask_rff.",
    "numpy.ma.",
    "numpy.random.",
    "xarray.coding.",
)
# Plain data, and NumPy's functions of arrays. Those functions have their own types (ufuncs, and the
# type of `np.clip`), which NumPy's functions that read files do not share.
_PURE_TYPES = (np.ufunc, type(np.clip), np.ndarray, np.generic, np.dtype, range, type(Ellipsis))
# Values whose `repr` describes them fully.
_LITERAL_TYPES = (bool, int, float, complex, str, bytes, slice, type(None))
# Classes that are pure when they are called as functions, as `np.float32` or `list` are.
_PURE_CONSTRUCTORS = (np.generic, list, tuple, dict, *_LITERAL_TYPES)

# A Dask array that only wraps an array-like object has one layer for it, and one for its slices.
_N_LAYERS_OF_WRAPPED_ARRAY = 2
# A span's digest keeps this many hexadecimal digits of its SHA-256, which is 128 bits.
_N_DIGEST_DIGITS = 32
# The values of an array that are hashed at a time, to bound temporary copies. A heuristic.
_VALUES_PER_HASH_UPDATE = 2**20
# The same for the cells of a raw table, which are converted to text first. A heuristic.
_CELLS_PER_HASH_UPDATE = 2**18


@dataclass(frozen=True)
class Provenance:
    """How a dataset's Dask inputs are computed, in a form that is the same in every process."""

    # A hash of the tasks, the values in them and the versions of the stores that they read. It is
    # None if rows come straight from an object that cannot be inspected, such as an HDF5 dataset.
    token: str | None
    # Whether the same token guarantees the same rows. It does not if a task calls an unknown
    # function, which might read a file.
    is_deterministic: bool

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        """Return the provenance of the dataset's Dask arrays, without computing any of them."""
        lazy_sources = list(filter(is_lazy, dataset.sources.values()))
        describer = _GraphDescriber()
        token = _hash_description([describer.describe_array(source) for source in lazy_sources])
        only_wraps_arrays = all(
            len(source.dask.layers) <= _N_LAYERS_OF_WRAPPED_ARRAY for source in lazy_sources
        )
        is_opaque = describer.found_opaque_array and only_wraps_arrays
        return cls(token=None if is_opaque else token, is_deterministic=describer.is_pure)


class _GraphDescriber:
    """Describes Dask arrays by the functions and arguments of their tasks, without their keys.

    A reference to another task is replaced by the hash of that task's description, as in a Merkle
    tree. Whatever cannot be identified gets a random token, so that it never matches.
    """

    def __init__(self) -> None:
        # Whether everything so far is known to depend on its arguments alone.
        self.is_pure = True
        # Whether any task reads an array-like object of an unknown kind.
        self.found_opaque_array = False
        self._task_tokens: dict[Key, str] = {}
        # Tasks share most of their objects, so tokens are memoised by `id`. Each object is kept
        # beside its token, so that its id cannot be reused.
        self._object_tokens: dict[int, tuple[object, str]] = {}

    def describe_array(self, source: Source) -> object:
        """Return the token of each chunk of a Dask array."""
        from dask._task_spec import convert_legacy_graph
        from dask.core import flatten, toposort

        if is_frame_array(source):
            # A dataframe's tasks differ from process to process, so it never counts as the same.
            return _unique_token()
        graph = convert_legacy_graph(dict(source.dask))
        dependencies = {key: task.dependencies & graph.keys() for key, task in graph.items()}
        for key in toposort(graph, dependencies=dependencies):
            self._task_tokens[key] = _hash_description(self._describe(graph[key]))
        return [self._describe_reference(key) for key in flatten(source.__dask_keys__())]

    def _describe(self, value: object) -> object:
        """Return a task, or one of its arguments, as nested literals and tokens."""
        from dask.task_spec import Alias, DataNode, Task, TaskRef

        if isinstance(value, _LITERAL_TYPES):
            return value
        if isinstance(value, Alias):
            return self._describe_reference(value.target)
        if isinstance(value, TaskRef):
            return self._describe_reference(value.key)
        if isinstance(value, DataNode):
            return self._describe(value.value)
        if isinstance(value, Task):
            return self._describe(("call", value.func, value.args, value.kwargs))
        if isinstance(value, partial):
            return self._describe(("partial", value.func, value.args, value.keywords))
        # Only the exact types are taken apart, since a subclass may hold more than its items.
        if type(value) is dict:
            return "dict", [self._describe(item) for item in value.items()]
        if type(value) is list or type(value) is tuple:
            return type(value).__name__, [self._describe(item) for item in value]

        if id(value) not in self._object_tokens:
            self._object_tokens[id(value)] = (value, self._tokenize_object(value))
        _, token = self._object_tokens[id(value)]
        return token

    def _describe_reference(self, key: Key) -> object:
        """Return the token of the task with this key."""
        if key in self._task_tokens:
            return self._task_tokens[key]
        # A key outside the graph is a result that a cluster holds, whose origin is unknown.
        self.is_pure = False
        return key

    def _tokenize_object(self, value: object) -> str:
        """Return the token of a store, a function or any other object, and note if it is impure."""
        from dask.tokenize import tokenize

        location = location_of(value)
        if location is not None:
            return _tokenize_store(location)
        if not _is_pure(value):
            self.is_pure = False
            if hasattr(type(value), "__getitem__") and hasattr(value, "shape"):
                self.found_opaque_array = True
                return _unique_token()
        return tokenize(value, ensure_deterministic=False)


def _tokenize_store(location: Location) -> str:
    """Return a token of a store's address and file versions, or a unique one if it has none."""
    versions = location.versions()
    # Each file has its size, followed by any time stamp or ETag. A size alone does not show that a
    # file was rewritten.
    detects_rewrites = bool(versions) and all(any(stamps) for _size, *stamps in versions)
    if not detects_rewrites:
        return _unique_token()
    return _hash_description([location.address, versions])


def _is_pure(value: object) -> bool:
    """Whether this is plain data, or a function that is known to depend on its arguments alone."""
    if isinstance(value, _PURE_TYPES) or scipy.sparse.issparse(value):
        return True
    if isinstance(value, type) and issubclass(value, _PURE_CONSTRUCTORS):
        return True
    module = getattr(value, "__module__", None)
    return f"{module}.".startswith(_PURE_MODULES)


def _hash_description(description: object) -> str:
    from dask.tokenize import tokenize

    return tokenize(repr(description))


def _unique_token() -> str:
    return uuid4().hex


def input_fingerprint(original: Source, source: Source, end_rows: Matrix) -> list[object]:
    """Return a JSON description of one input that is cheap to compute.

    It has the shape and dtype. For an input in memory it adds a digest of all values, and for a
    Dask array digests of its `end_rows` (the first and last few) and of the versions of its files.
    `source` is the input with its chunk lengths known, and `original` is the same before counting.
    """
    shape = [int(size) for size in source.shape]
    dtype = str(source.dtype)
    if not is_lazy(source):
        return [shape, dtype, digest(source)]

    file_digests = sorted(digest(repr(store.versions())) for store in locations_read_by(source))
    if is_frame_array(original):
        # Dask keeps a checksum of Parquet files. A dataframe's own token cannot be used, as it
        # differs from process to process.
        expressions = original.frame.expr.walk()
        file_digests += sorted(
            expr.checksum for expr in expressions if hasattr(type(expr), "checksum")
        )
    return [shape, dtype, digest(end_rows), file_digests]


def rows_digest(input_names: list[str], rows: Rows) -> int:
    """Return the `additive_digest` of one span's position and its values of the named inputs."""
    inputs = {"X": rows.X, "y": rows.y, "sample_weight": rows.weights}
    return additive_digest(rows.start, *(on_host(inputs[name]) for name in input_names))


def additive_digest(*values: object) -> int:
    """Return a `digest` as an integer, so that those of several spans add up in any grouping."""
    return int(digest(*values)[:_N_DIGEST_DIGITS], base=16)


def digest(*values: object) -> str:
    """Return the SHA-256 of some scalars, arrays, CSR matrices or raw rows, in hexadecimal."""
    hasher = hashlib.sha256()
    for value in values:
        for piece in _as_bytes(value):
            hasher.update(piece)
    return hasher.hexdigest()


def _as_bytes(value: Any) -> Iterator[bytes]:
    """Yield the contents of a value as bytes, in pieces of bounded size."""
    if scipy.sparse.issparse(value):
        for array in (value.data, value.indices, value.indptr):
            yield from _as_bytes(array)
        return

    if isinstance(value, RawRows):
        for column in value.columns:
            for rows in row_slices(len(column), _CELLS_PER_HASH_UPDATE):
                cells = as_text(column[rows]).to_numpy(zero_copy_only=False)
                yield pd.util.hash_array(cells).tobytes()
        return

    array = np.atleast_1d(value)
    values_per_row = max(1, array[:1].size)
    rows_per_piece = max(1, _VALUES_PER_HASH_UPDATE // values_per_row)
    for rows in row_slices(len(array), rows_per_piece):
        if array.dtype.kind in "biuf":
            yield array[rows].tobytes()
        else:
            # The bytes of an array of objects are addresses, which differ between processes.
            yield repr(array[rows].tolist()).encode()
