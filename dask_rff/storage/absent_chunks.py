"""Detecting a Zarr array that was only partly written or copied, when `reading.py` opens it.

By default Zarr does not store a chunk that holds only the fill value, so an absent chunk may be
real data or may be lost. The stored chunks are the evidence: a column that almost never holds the
fill value in them is unlikely to hold it for a whole chunk.

In a sharded array, "chunk" here means a shard. A band is the set of chunks that cover the same
columns.
"""

import math
import re
from itertools import islice, product
from typing import TypeAlias

import numpy as np

from dask_rff.storage import conventions
from dask_rff.storage.location import Location, ZarrArray
from dask_rff.utils.arrays import Array, Shape
from dask_rff.utils.warning import warn

# The position of a chunk in the grid of chunks, along each axis.
ChunkIndex: TypeAlias = tuple[int, ...]

# A chunk's key is like "c/3/0" in format 3, or just "c" for a scalar, and like "3.0" in format 2.
_CHUNK_KEY = re.compile(r"c|(?:c[/.])?(\d+(?:[/.]\d+)*)")

# The limits below are heuristics. The first three bound how much is read as evidence.
_MAX_BANDS = 4
_MAX_CHUNKS_PER_BAND = 8
_MAX_ENTRIES_PER_CHUNK = 2**20
# Fewer stored rows than this say too little about a column.
_MIN_ROWS = 20
# The fill value is an ordinary value of a column if it has at least this share of its entries.
_MIN_FILL_SHARE = 0.01
# A column whose value changes in at most this share of its rows comes in runs, as sorted labels do.
# Whole chunks of one value are normal there.
_MAX_CHANGE_RATE_OF_RUNS = 0.1


def check_chunks(location: Location, array: ZarrArray, *, all_were_written: bool) -> None:
    """Refuse an array whose absent chunks cannot be data, and warn of any other absent chunks.

    `all_were_written` says that the array's writer stores every chunk, as `write_array` does.
    Nothing is checked in a store whose keys cannot be listed.
    """
    if not array.store.supports_listing or location.is_on_web:
        return
    stored_chunks = _list_stored_chunks(array)
    n_chunks = math.prod(_grid_shape(array))
    n_absent = n_chunks - len(stored_chunks)
    if n_absent <= 0:
        return

    absent = f"{n_absent:,} of its {n_chunks:,} chunks"
    if all_were_written:
        raise ValueError(f"{location} is incomplete: {absent} are gone.")
    if conventions.is_nullable_mask(location, array):
        return
    if _fill_is_implausible(array, stored_chunks):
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


def _chunk_shape(array: ZarrArray) -> Shape:
    return array.shards or array.chunks


def _grid_shape(array: ZarrArray) -> Shape:
    """Return the number of chunks along each axis."""
    lengths = zip(array.shape, _chunk_shape(array), strict=True)
    return tuple(math.ceil(length / max(chunk_length, 1)) for length, chunk_length in lengths)


def _list_stored_chunks(array: ZarrArray) -> set[ChunkIndex]:
    """Return the chunks that exist. Zarr's own `nchunks_initialized` takes quadratic time."""
    from zarr.core.sync import collect_aiterator

    prefix = array.path + "/" if array.path else ""
    stored_chunks = set()
    for key in collect_aiterator(array.store.list_prefix(prefix)):
        match = _CHUNK_KEY.fullmatch(key.removeprefix(prefix))
        if match:
            coordinates = re.findall(r"\d+", match[1] or "")
            stored_chunks.add(tuple(map(int, coordinates)))
    return stored_chunks


def _fill_is_implausible(array: ZarrArray, stored_chunks: set[ChunkIndex]) -> bool:
    """Whether some column with absent chunks varies, yet almost never holds the fill value."""
    if array.ndim == 0 or array.dtype.kind not in "biuf":
        return False
    n_row_chunks, *column_grid = _grid_shape(array)
    row_chunks_by_band: dict[ChunkIndex, list[int]] = {}
    for index in sorted(stored_chunks):
        row_chunks_by_band.setdefault(index[1:], []).append(index[0])
    partly_stored_bands = (
        band
        for band in product(*map(range, column_grid))
        if 0 < len(row_chunks_by_band.get(band, ())) < n_row_chunks
    )

    for band in islice(partly_stored_bands, _MAX_BANDS):
        values = _read_stored_rows(array, band, row_chunks_by_band[band])
        if len(values) < _MIN_ROWS:
            continue
        fill_share = _is_fill(array, values).mean(axis=0)
        change_rate = (values[1:] != values[:-1]).mean(axis=0)
        is_implausible = (fill_share < _MIN_FILL_SHARE) & (change_rate > _MAX_CHANGE_RATE_OF_RUNS)
        if is_implausible.any():
            return True
    return False


def _read_stored_rows(array: ZarrArray, band: ChunkIndex, row_chunks: list[int]) -> Array:
    """Return rows × columns from the starts of a few evenly spaced stored chunks of one band."""
    height, *widths = _chunk_shape(array)
    column_slices = [
        slice(position * width, (position + 1) * width)
        for position, width in zip(band, widths, strict=True)
    ]
    max_rows = max(_MIN_ROWS, _MAX_ENTRIES_PER_CHUNK // math.prod(widths))
    n_rows = min(height, max_rows)
    stride = math.ceil(len(row_chunks) / _MAX_CHUNKS_PER_BAND)

    pieces = []
    for row_chunk in row_chunks[::stride]:
        start = row_chunk * height
        values = np.asarray(array[(slice(start, start + n_rows), *column_slices)])
        values = values.reshape(len(values), -1)
        if row_chunk + 1 not in row_chunks:
            # A writer that stopped within this chunk has left fill values at its end.
            holds_data = ~_is_fill(array, values).all(axis=1)
            n_trailing_fill_rows = int(np.flip(holds_data).argmax())
            values = values[: len(values) - n_trailing_fill_rows]
        pieces.append(values)
    return np.vstack(pieces)


def _is_fill(array: ZarrArray, values: Array) -> Array:
    """Return which of the values equal the array's fill value, which may be NaN."""
    # In format 2 the fill value may be None, and Zarr then reads zeros.
    fill_value = array.fill_value or 0
    return np.isnan(values) if np.isnan(fill_value) else values == fill_value
