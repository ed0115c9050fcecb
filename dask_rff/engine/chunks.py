"""Assembling the rows of a span from the chunks of Dask arrays, for `Dataset.read`.

A *span* is the consecutive rows that one task processes. It may cover several chunks of an input or
only part of one, and each input has its own chunks. On the driver, a `ChunkLayout` works out which
chunks a span needs. In the task, `assemble_span` slices and joins them.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate, islice
from typing import TYPE_CHECKING, NamedTuple

from dask_rff.engine.spans import Span
from dask_rff.inputs.opening import as_matrix, join
from dask_rff.utils.arrays import Matrix, Shape

if TYPE_CHECKING:
    import dask.array as da
    from dask.typing import Key


class ChunkSlice(NamedTuple):
    """The rows that a span takes from one chunk."""

    # The position of the chunk along the rows.
    chunk_index: int
    # Counted from the chunk's first row. `stop` may lie beyond its last, and is None for all rows.
    start: int
    stop: int | None
    # The number of rows that the Dask array declares for the chunk, or NaN if that is unknown.
    declared_length: float


class ChunkedRead(NamedTuple):
    """How to assemble one input's rows of one span."""

    # What errors call the input, such as "X".
    input_name: str
    # The shape of one row: () for a vector, and (n_columns,) for a matrix.
    row_shape: Shape
    # The number of chunks that lie side by side along the columns.
    n_column_chunks: int
    slices: list[ChunkSlice]


class ChunkLayout:
    """An index from the rows of one Dask array to its chunks."""

    def __init__(self, input_name: str, array: da.Array) -> None:
        self._input_name = input_name
        self._dask_name = array.name
        self._row_shape = array.shape[1:]
        self._lengths = array.chunks[0]
        self._first_rows = [0, *accumulate(self._lengths)]
        # What follows the row index in the key of each chunk. A vector's keys have nothing more.
        self._column_indices: list[tuple[int, ...]] = [()]
        if array.ndim == 2:
            self._column_indices = [(index,) for index in range(array.numblocks[1])]

    def plan_read(self, span: Span) -> tuple[ChunkedRead, list[Key]]:
        """Return how to assemble a span, and the keys of its chunks in the order of their use."""
        slices = self._slices(span)
        keys: list[Key] = [
            (self._dask_name, chunk_slice.chunk_index, *column_index)
            for chunk_slice in slices
            for column_index in self._column_indices
        ]
        read = ChunkedRead(self._input_name, self._row_shape, len(self._column_indices), slices)
        return read, keys

    def _slices(self, span: Span) -> list[ChunkSlice]:
        """Return the slice of each chunk that overlaps the span."""
        if isinstance(span, int):
            return [ChunkSlice(span, start=0, stop=None, declared_length=self._lengths[span])]
        first_chunk = bisect_right(self._first_rows, span.start) - 1
        stop_chunk = bisect_left(self._first_rows, span.stop)
        slices = []
        for index in range(first_chunk, stop_chunk):
            start = max(span.start - self._first_rows[index], 0)
            stop = span.stop - self._first_rows[index]
            slices.append(ChunkSlice(index, start, stop, self._lengths[index]))
        return slices


def assemble_span(reads: list[ChunkedRead | Matrix], *chunks: Matrix) -> list[Matrix]:
    """Return each input's rows of one span. This runs in the span's task.

    `reads` has one item for each input: a `ChunkedRead` for a Dask array, and otherwise the rows
    themselves. `chunks` are the computed chunks of all the Dask arrays, in the same order.
    """
    remaining_chunks = iter(chunks)
    return [
        _assemble_input(read, remaining_chunks) if isinstance(read, ChunkedRead) else read
        for read in reads
    ]


def _assemble_input(read: ChunkedRead, chunks: Iterator[Matrix]) -> Matrix:
    """Return one input's rows, taking as many of the chunks as belong to it."""
    pieces = []
    for chunk_slice in read.slices:
        column_chunks = [as_matrix(chunk) for chunk in islice(chunks, read.n_column_chunks)]
        rows = slice(chunk_slice.start, chunk_slice.stop)
        piece = join([chunk[rows] for chunk in column_chunks], axis=1)
        _check_shape(read, chunk_slice, shape=(column_chunks[0].shape[0], *piece.shape[1:]))
        pieces.append(piece)
    # An empty chunk may have the wrong dtype, so it is used only if there is nothing else.
    non_empty_pieces = [piece for piece in pieces if piece.shape[0]]
    return join(non_empty_pieces or pieces[:1])


def _check_shape(read: ChunkedRead, chunk_slice: ChunkSlice, shape: Shape) -> None:
    """Raise if a computed chunk does not have the shape that its Dask array declares."""
    length = chunk_slice.declared_length
    has_wrong_length = shape[0] != length and not math.isnan(length)
    if has_wrong_length or shape[1:] != read.row_shape:
        raise ValueError(
            f"Chunk {chunk_slice.chunk_index} of {read.input_name} has shape {shape}, but its Dask "
            f"array declares {(length, *read.row_shape)}. Correct the chunks= given to map_blocks "
            "or from_delayed."
        )
