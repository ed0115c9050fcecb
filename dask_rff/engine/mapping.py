"""Applying a function to every row, as `predict` and `transform` do.

Rows are processed a *span* of consecutive ones at a time. For inputs in memory, threads of this
process take the spans, without Dask. Dask inputs give a lazy array with a chunk for each span.

The estimators and transformers of every family call this. N is the number of rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.graph import NodesByKey
from dask_rff.engine.passes import count_rows
from dask_rff.engine.rows import RowFunction, Rows, call_shared
from dask_rff.engine.runner import Runner
from dask_rff.engine.spans import Span, TaskSize
from dask_rff.engine.threads import map_in_threads, n_task_threads
from dask_rff.inputs.opening import Input, is_lazy
from dask_rff.inputs.record import Record
from dask_rff.utils.arrays import (
    FLOAT64_BYTES,
    Array,
    Matrix,
    RowError,
    Shape,
    chunk_slices,
    row_slices,
)
from dask_rff.utils.keys import task_name

if TYPE_CHECKING:
    import dask.array as da
    from dask.typing import Key

# The largest chunk of a result, 128 MiB. This is Dask's default chunk size.
_MAX_CHUNK_BYTES = 2**27
# The input's chunks are kept for the result if they are at most this many times as long as the
# longest usual span. A heuristic.
_MAX_SPANS_PER_CHUNK = 4
# For this many rows or fewer, setting up a task would take longer than its work. A heuristic.
_MAX_DIRECT_ROWS = 32


def few_encoded_rows(given: Input) -> Array | None:
    """Return X as finite floats if it has so few rows that a function is best called directly."""
    X = given.values
    if isinstance(X, Record) and given.encoding is not None:
        try:
            return given.encoding(X)
        except RowError as error:
            raise error.at("row 0") from None
    is_float_array = type(X) is np.ndarray and X.dtype.kind == "f" and given.encoding is None
    if is_float_array and 0 < len(X) <= _MAX_DIRECT_ROWS and np.isfinite(X).all():
        return X
    return None


def map_rows(
    given: Input,
    function: Callable[[Matrix], Array],
    row_shape: Shape,
    dtype: DTypeLike,
    task_size: TaskSize,
    step: str,
) -> Any:
    """Apply a function to the N rows of X, after encoding and checking them.

    `function` takes any n rows, and returns an array of shape `(n, *row_shape)` and this `dtype`.
    `step` names the tasks on the dashboard. The result has shape `(N, *row_shape)`, and is a Dask
    array if X is one, and otherwise a NumPy array.
    """
    X = given.values
    few_rows = few_encoded_rows(given)
    if few_rows is not None:
        return function(few_rows)
    empty_result = np.empty((0, *row_shape), dtype=dtype)
    if X.shape[0] == 0:
        import dask.array as da

        return da.from_array(empty_result)

    dataset = Dataset.of(given)
    result_row_bytes = max(1, empty_result.itemsize * math.prod(row_shape))
    spans = _result_spans(dataset, task_size, result_row_bytes)
    return _map_spans(dataset, dataset.row_mapper(function, task_size), spans, empty_result, step)


def map_dataset(
    dataset: Dataset, function: Callable[[Rows], Array], width: int, size: TaskSize
) -> Any:
    """Like `map_rows`, for a function of several inputs that gives `width` floats for each row."""
    dataset = count_rows(dataset, Runner())
    row_function = RowFunction(
        function,
        input_names=tuple(dataset.sources),
        column_names=dataset.names,
        encoding=dataset.encoding,
    )
    rows_that_fit = _MAX_CHUNK_BYTES // (FLOAT64_BYTES * width)
    rows_per_span = max(1, min(rows_that_fit, size.max_rows))
    spans = row_slices(dataset.n_rows or 0, rows_per_span)
    return _map_spans(dataset, row_function, spans, np.empty((0, width)), step="transform")


def _result_spans(dataset: Dataset, task_size: TaskSize, result_row_bytes: int) -> Sequence[Span]:
    """Return the spans, which become the chunks of the result.

    A Dask array with known lengths keeps its own chunks, unless they are too long. They are then
    replaced by chunks of equal length, which Zarr can store.
    """
    if not (is_lazy(dataset.X) and dataset.is_counted):
        return dataset.spans(task_size)
    rows_that_fit = _MAX_CHUNK_BYTES // result_row_bytes
    max_chunk_rows = max(1, min(rows_that_fit, _MAX_SPANS_PER_CHUNK * task_size.max_rows))
    if max(dataset.lengths) > max_chunk_rows:
        return row_slices(dataset.X.shape[0], min(max_chunk_rows, task_size.max_rows))
    return [rows for rows in chunk_slices(dataset.lengths) if rows.stop > rows.start]


def _map_spans(
    dataset: Dataset,
    row_function: RowFunction[Array],
    spans: Sequence[Span],
    empty_result: Array,
    step: str,
) -> Array | da.Array:
    """Return the results of all spans as one array, which is lazy if any source is.

    `empty_result` has no rows, but the dtype and the other dimensions of the result.
    """
    if any(map(is_lazy, dataset.sources.values())):
        return _map_lazily(dataset, row_function, spans, empty_result, step)

    def map_span(span: Span) -> Array:
        return row_function(span, [source[span] for source in dataset.sources.values()])

    if len(spans) == 1:
        return row_function(spans[0], list(dataset.sources.values()))
    return np.concatenate(map_in_threads(map_span, spans, n_task_threads()))


def _map_lazily(
    dataset: Dataset,
    row_function: RowFunction[Array],
    spans: Sequence[Span],
    empty_result: Array,
    step: str,
) -> da.Array:
    """Return a Dask array with a chunk for each span."""
    import dask.array as da
    from dask.highlevelgraph import HighLevelGraph
    from dask.task_spec import DataNode, Task, TaskRef

    lazy_sources = list(filter(is_lazy, dataset.sources.values()))
    name = task_name(step)
    row_shape = empty_result.shape[1:]
    shared_function = DataNode(task_name("map"), row_function)
    layer: NodesByKey = {shared_function.key: shared_function}
    # The result has a single chunk along every axis but the first.
    other_indices = (0,) * len(row_shape)
    for index, span in enumerate(spans):
        key: Key = (name, index, *other_indices)
        layer[key] = Task(key, call_shared, TaskRef(shared_function.key), span, dataset.read(span))

    lengths = tuple(
        span.stop - span.start if isinstance(span, slice) else math.nan for span in spans
    )
    chunks = (lengths, *((size,) for size in row_shape))
    # The graph is left unfused, so that X can share its reads with whatever else the user computes.
    graph = HighLevelGraph.from_collections(name, layer, lazy_sources)
    return da.Array(graph, name, chunks, meta=empty_result)
