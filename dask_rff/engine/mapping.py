"""The one row mapper: NumPy out for rows in memory, a lazy Dask array otherwise."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.passes import counted
from dask_rff.engine.rows import RowFunction, Rows, call_shared
from dask_rff.engine.runner import Runner
from dask_rff.engine.spans import Span, TaskSize
from dask_rff.inputs.opening import Input, is_lazy
from dask_rff.utils.arrays import Array, Matrix, row_slices
from dask_rff.utils.keys import task_name

_LARGEST_CHUNK_BYTES = 2**27
# For so few rows, setting up a task would take longer than its work.
_FEW_ROWS = 32


def needs_no_task(given: Input) -> bool:
    """Whether these are a few finite numbers, to which a function can be applied as they are."""
    X = given.values
    is_plain = type(X) is np.ndarray and X.dtype.kind == "f" and given.encoding is None
    return is_plain and 0 < len(X) <= _FEW_ROWS and bool(np.isfinite(X).all())


def map_rows(
    given: Input,
    function: Callable[[Matrix], Array],
    row_shape: tuple[int, ...],
    dtype: Any,
    task_size: TaskSize,
    step: str,
) -> Any:
    """`function` of every row of X, where a row of the result has `row_shape` and `dtype`."""
    X = given.values
    if needs_no_task(given):
        return function(X)
    meta = np.empty((0, *row_shape), dtype=dtype)
    if X.shape[0] == 0:
        return da.from_array(meta)
    dataset = Dataset.of(given)
    checked = dataset.mapper(function, task_size)
    most_rows = _LARGEST_CHUNK_BYTES // max(1, meta.itemsize * math.prod(row_shape))
    spans = _spans(dataset, task_size, max(1, min(most_rows, 4 * task_size.longest)))
    return _mapped(dataset, checked, spans, meta, step)


def map_dataset(
    dataset: Dataset, function: Callable[[Rows], Array], width: int, size: TaskSize
) -> Any:
    """As `map_rows`, for a function of several inputs whose rows have `width` numbers."""
    dataset = counted(dataset, Runner())
    checked = RowFunction(function, tuple(dataset.sources), dataset.names, False, dataset.encoding)
    most_rows = max(1, min(_LARGEST_CHUNK_BYTES // (8 * width), size.longest))
    spans = row_slices(dataset.n_rows or 0, most_rows)
    return _mapped(dataset, checked, spans, np.empty((0, width)), "transform")


def _mapped(dataset: Dataset, checked: Any, spans: Sequence[Span], meta: Array, step: str) -> Any:
    lazy, row_shape = list(filter(is_lazy, dataset.sources.values())), meta.shape[1:]
    if not lazy and len(spans) == 1:
        return checked(spans[0], list(dataset.sources.values()))
    name, shared, rest = task_name(step), DataNode(task_name("map"), checked), (0,) * len(row_shape)
    tasks = [
        Task((name, index, *rest), call_shared, TaskRef(shared.key), span, dataset.read(span))
        for index, span in enumerate(spans)
    ]
    lengths = tuple(s.stop - s.start if isinstance(s, slice) else math.nan for s in spans)
    chunks = (lengths, *((size,) for size in row_shape))
    # Left unfused, X can share its reads with whatever else the user computes from it.
    layer: dict[Any, Any] = {task.key: task for task in (shared, *tasks)}
    graph = HighLevelGraph.from_collections(name, layer, lazy)
    result = da.Array(graph, name, chunks, meta=meta)
    return result if lazy else result.compute()


def _spans(dataset: Dataset, task_size: TaskSize, most_rows: int) -> Sequence[Span]:
    """The chunks of a lazy X, unless they are too long; then equal ones, which Zarr can store."""
    if not (is_lazy(dataset.X) and dataset.is_counted):
        return dataset.spans(task_size)
    if max(dataset.lengths) > most_rows:
        return row_slices(dataset.X.shape[0], min(most_rows, task_size.longest))
    stops = np.cumsum(dataset.lengths).tolist()
    return [slice(stop - n, stop) for stop, n in zip(stops, dataset.lengths, strict=True) if n]
