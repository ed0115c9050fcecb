"""How lazy inputs are computed, as a token that is the same in every process.

Dask's own names will not do. Those of stores are random, so that old chunks are never served for a
rewritten store, and the name of every array computed from a store inherits that.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self
from uuid import uuid4

import numpy as np
import pandas as pd
import scipy.sparse
from dask._task_spec import convert_legacy_graph
from dask.core import flatten, toposort
from dask.task_spec import Alias, DataNode, Task, TaskRef
from dask.tokenize import tokenize

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.rows import Rows
from dask_rff.inputs.frames import FrameArray
from dask_rff.inputs.opening import Source, is_lazy
from dask_rff.inputs.raw import RawRows, as_text
from dask_rff.storage.reading import location_of, locations_read_by
from dask_rff.utils.arrays import Matrix, on_host, row_slices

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
# NumPy's functions of arrays have types of their own, which those that read files do not share.
_PLAIN_TYPES = (np.ufunc, type(np.clip), np.ndarray, np.generic, np.dtype, range, type(Ellipsis))
_SCALARS = (bool, int, float, complex, str, bytes, slice, type(None))


@dataclass(frozen=True)
class Provenance:
    """The tasks behind the lazy inputs, the values in them, and the versions of their stores."""

    # None where rows come straight from an object that cannot be looked into, such as a dataset
    # of HDF5.
    token: str | None
    # False where the same tasks might give other rows, as a function that reads a file would.
    decides_rows: bool

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        walk, lazy = _GraphWalk(), list(filter(is_lazy, dataset.sources.values()))
        token = _token([walk.array(source) for source in lazy])
        # An array that was only opened has a layer for the object, and one for its slices.
        is_opaque = walk.met_foreign_array and all(len(s.dask.layers) <= 2 for s in lazy)
        return cls(None if is_opaque else token, walk.is_pure)


class _GraphWalk:
    """Describes each task by its function and arguments, with no reference to any key."""

    def __init__(self) -> None:
        self.is_pure, self.met_foreign_array = True, False
        self._tasks: dict[Any, str] = {}
        # Tasks share most of their objects. Each is kept here, so that its id is not used again.
        self._objects: dict[int, tuple[Any, str]] = {}

    def array(self, source: Source) -> Any:
        if isinstance(source, FrameArray):
            # A frame's tasks differ from process to process, so it never counts as the same.
            return uuid4().hex
        graph = convert_legacy_graph(dict(source.dask))
        needs = {key: task.dependencies & graph.keys() for key, task in graph.items()}
        for key in toposort(graph, dependencies=needs):
            self._tasks[key] = _token(self._describe(graph[key]))
        return [self._describe(TaskRef(key)) for key in flatten(source.__dask_keys__())]

    def _describe(self, value: Any) -> Any:
        if isinstance(value, _SCALARS):
            return value
        if isinstance(value, TaskRef | Alias):
            key = value.target if isinstance(value, Alias) else value.key
            # A key outside the graph is a result that a cluster holds.
            self.is_pure &= key in self._tasks
            return self._tasks.get(key, key)
        if isinstance(value, DataNode):
            return self._describe(value.value)
        if isinstance(value, Task):
            return self._describe(("call", value.func, value.args, value.kwargs))
        if isinstance(value, partial):
            return self._describe(("partial", value.func, value.args, value.keywords))
        if type(value) in (list, tuple, dict):
            items = value.items() if isinstance(value, dict) else value
            return type(value).__name__, [self._describe(item) for item in items]
        if id(value) not in self._objects:
            self._objects[id(value)] = value, self._identify(value)
        return self._objects[id(value)][1]

    def _identify(self, value: Any) -> str:
        if (location := location_of(value)) is not None:
            versions = location.versions()
            # A size alone does not show that a file was written again.
            known = versions and all(any(marks[1:]) for marks in versions)
            return _token([location.address, versions]) if known else uuid4().hex
        if not _is_plain(value):
            self.is_pure = False
            if hasattr(type(value), "__getitem__") and hasattr(value, "shape"):
                self.met_foreign_array = True
                return uuid4().hex
        return tokenize(value, ensure_deterministic=False)


def _is_plain(value: Any) -> bool:
    if isinstance(value, _PLAIN_TYPES) or scipy.sparse.issparse(value):
        return True
    if isinstance(value, type) and issubclass(value, (np.generic, list, tuple, dict, *_SCALARS)):
        return True
    return f"{getattr(value, '__module__', None)}.".startswith(_PURE_MODULES)


def _token(description: Any) -> str:
    return tokenize(repr(description))


def identity(original: Source, source: Source, probe: Matrix) -> list[Any]:
    """All values of an input in memory; of a lazy one, its ends and the state of its files."""
    described = [[int(size) for size in source.shape], str(source.dtype)]
    if not is_lazy(source):
        return [*described, digest(source)]
    versions = (p.versions() for p in locations_read_by(source))
    files = sorted(digest(repr(found)) for found in versions)
    # Dask keeps a checksum of Parquet files. A frame's own token differs from process to process.
    steps = original.frame.expr.walk() if isinstance(original, FrameArray) else ()
    files += sorted(step.checksum for step in steps if hasattr(type(step), "checksum"))
    return [*described, digest(probe), files]


def rows_digest(names: list[str], rows: Rows) -> int:
    """A digest of one span's place and its rows of these inputs. Those of several spans add up."""
    values = {"X": rows.X, "y": rows.y, "sample_weight": rows.weights}
    return int(digest(rows.start, *(on_host(values[name]) for name in names))[:32], 16)


def digest(*values: Any) -> str:
    state = hashlib.sha256()
    for value in values:
        for piece in _pieces(value):
            state.update(piece)
    return state.hexdigest()


def _pieces(value: Any) -> Iterator[bytes]:
    if scipy.sparse.issparse(value):
        for part in (value.data, value.indices, value.indptr):
            yield from _pieces(part)
        return
    if isinstance(value, RawRows):
        for column in value.columns:
            for rows in row_slices(len(column), 2**18):
                cells = as_text(column[rows]).to_numpy(zero_copy_only=False)
                yield pd.util.hash_array(cells).tobytes()
        return
    array = np.atleast_1d(value)
    for rows in row_slices(len(array), max(1, 2**20 // max(1, array[:1].size))):
        yield (
            array[rows].tobytes()
            if array.dtype.kind in "biuf"
            else repr(array[rows].tolist()).encode()
        )
