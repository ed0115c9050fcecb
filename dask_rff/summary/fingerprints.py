"""Digests of values, by which a checkpoint knows its inputs."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from dask_rff.arrays import Matrix, on_host, row_slices
from dask_rff.engine.frames import FrameArray
from dask_rff.engine.inputs import Source, is_lazy
from dask_rff.engine.rows import Rows
from dask_rff.storage.reading import locations_read_by


def identity(original: Source, source: Source, probe: Matrix) -> list[Any]:
    """All values of an input in memory; of a lazy one, its ends and the state of its files."""
    described = [[int(size) for size in source.shape], str(source.dtype)]
    if not is_lazy(source):
        return [*described, digest(source)]
    # Stored descriptions have no versions for a store that was given open. Its recipe has them.
    versions = (p.versions() if p.store is None else [] for p in locations_read_by(source))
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
    array = np.atleast_1d(value)
    for rows in row_slices(len(array), max(1, 2**20 // max(1, array[:1].size))):
        yield (
            array[rows].tobytes()
            if array.dtype.kind in "biuf"
            else repr(array[rows].tolist()).encode()
        )
