"""Telling the chunks that a writer never wrote from those that Zarr left out on purpose.

By default Zarr stores no chunk that holds only the fill value, so both kinds are simply absent.
The written chunks decide: a column that all but never holds the fill value in them will not have
held it for a whole chunk.
"""

import math
import re
from itertools import islice, product
from typing import Any, TypeAlias

import numpy as np
import zarr
from zarr.core.sync import collect_aiterator

from dask_rff.storage import conventions
from dask_rff.storage.location import Location
from dask_rff.utils.arrays import Array
from dask_rff.utils.warning import warn

# The position of a stored chunk, or shard, along each axis.
ChunkIndex: TypeAlias = tuple[int, ...]

_CHUNK_KEY = re.compile(r"c|(?:c[/.])?(\d+(?:[/.]\d+)*)")
# The evidence is a few bands of columns, a few written chunks of each, and their first entries.
_MAX_BANDS = 4
_MAX_CHUNKS_PER_BAND = 8
_MAX_ENTRIES_PER_CHUNK = 2**20
# Fewer written rows than this say too little about a column.
_MIN_ROWS = 20
# Below this share of a column's entries, the fill value is no ordinary value of the column.
_MIN_FILL_SHARE = 0.01
# A column that changes in fewer than this share of its rows comes in runs, as sorted labels do.
# Whole chunks of one value are normal there.
_MAX_CHANGE_RATE_OF_RUNS = 0.1


def check_chunks(location: Location, array: zarr.Array[Any], *, all_were_written: bool) -> None:
    """Refuse an array whose absent chunks cannot be data, and warn of any other absent chunks.

    `all_were_written` says that the array's writer stores every chunk, as `write_array` does.
    """
    if not array.store.supports_listing or location.is_on_web:
        return
    written = _written_chunks(array)
    n_chunks = math.prod(_grid(array))
    if len(written) >= n_chunks:
        return
    absent = f"{n_chunks - len(written):,} of its {n_chunks:,} chunks"
    if all_were_written:
        raise ValueError(f"{location} is incomplete: {absent} are gone.")
    if conventions.is_often_empty(location, array):
        return
    if _fill_is_implausible(array, written):
        raise ValueError(
            f"{location} is incomplete: it lacks {absent}. They would read as its fill value "
            f"{array.fill_value}, which is no ordinary value in the written chunks. Write or copy "
            "the store again. If they really hold that value, pass "
            "open_array(path, fill_absent_chunks=True)."
        )
    warn(
        f"{location} lacks {absent}, which read as its fill value {array.fill_value}. Zarr omits "
        "chunks that hold only that value; otherwise the store was not fully written or copied."
    )


def _chunk_shape(array: zarr.Array[Any]) -> tuple[int, ...]:
    return array.shards or array.chunks


def _grid(array: zarr.Array[Any]) -> tuple[int, ...]:
    """Return the number of chunks along each axis."""
    sizes = zip(array.shape, _chunk_shape(array), strict=True)
    return tuple(math.ceil(size / max(step, 1)) for size, step in sizes)


def _written_chunks(array: zarr.Array[Any]) -> set[ChunkIndex]:
    # Zarr's own nchunks_initialized takes time quadratic in their number.
    prefix = array.path + "/" if array.path else ""
    written = set()
    for key in collect_aiterator(array.store.list_prefix(prefix)):
        match = _CHUNK_KEY.fullmatch(key.removeprefix(prefix))
        if match:
            written.add(tuple(map(int, re.findall(r"\d+", match[1] or ""))))
    return written


def _fill_is_implausible(array: zarr.Array[Any], written: set[ChunkIndex]) -> bool:
    """Whether some column with absent chunks all but never holds the fill value elsewhere."""
    if array.ndim == 0 or array.dtype.kind not in "biuf":
        return False
    n_row_chunks, *column_grid = _grid(array)
    rows_by_band: dict[ChunkIndex, list[int]] = {}
    for index in sorted(written):
        rows_by_band.setdefault(index[1:], []).append(index[0])
    partly_written = (
        band
        for band in product(*map(range, column_grid))
        if 0 < len(rows_by_band.get(band, ())) < n_row_chunks
    )
    for band in islice(partly_written, _MAX_BANDS):
        values = _written_rows(array, band, rows_by_band[band])
        if len(values) < _MIN_ROWS:
            continue
        fill_share = _is_fill(array, values).mean(axis=0)
        change_rate = (values[1:] != values[:-1]).mean(axis=0)
        if ((fill_share < _MIN_FILL_SHARE) & (change_rate > _MAX_CHANGE_RATE_OF_RUNS)).any():
            return True
    return False


def _written_rows(array: zarr.Array[Any], band: ChunkIndex, row_chunks: list[int]) -> Array:
    """Return rows × columns from a few of the written chunks of one band of columns."""
    height, *widths = _chunk_shape(array)
    columns = [slice(i * width, (i + 1) * width) for i, width in zip(band, widths, strict=True)]
    n_rows = min(height, max(_MIN_ROWS, _MAX_ENTRIES_PER_CHUNK // math.prod(widths)))
    pieces = []
    for row_chunk in row_chunks[:: math.ceil(len(row_chunks) / _MAX_CHUNKS_PER_BAND)]:
        start = row_chunk * height
        values = np.asarray(array[(slice(start, start + n_rows), *columns)])
        values = values.reshape(len(values), -1)
        if row_chunk + 1 not in row_chunks:
            # A writer that stopped within this chunk has left fill values at its end.
            holds_data = ~_is_fill(array, values).all(axis=1)
            values = values[: len(values) - int(np.flip(holds_data).argmax())]
        pieces.append(values)
    return np.vstack(pieces)


def _is_fill(array: zarr.Array[Any], values: Array) -> Array:
    # Format 2 allows no fill value, and Zarr then reads zeros.
    fill = array.fill_value or 0
    return np.isnan(values) if np.isnan(fill) else values == fill
