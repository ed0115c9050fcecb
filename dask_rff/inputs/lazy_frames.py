"""Dask frames and series as Dask arrays, with a chunk for each partition.

`frames.py` converts each frame that a user passes. The engine then converts all the frames of a job
again, on one graph.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import dask.array as da
from dask.base import collections_to_expr
from dask.task_spec import Task, TaskRef

from dask_rff.inputs.frames import common_dtype, to_numpy
from dask_rff.inputs.lazy_table import partition_lengths
from dask_rff.inputs.raw import RawRows
from dask_rff.utils.keys import task_name

if TYPE_CHECKING:
    import dask.dataframe as dd

DaskFrame: TypeAlias = "dd.DataFrame | dd.Series"


class FrameArray(da.Array):
    """The values of a Dask frame. It keeps the frame, so that it can be converted with others."""

    frame: DaskFrame
    # Whether the chunks are `RawRows`, and not NumPy arrays.
    raw: bool

    def stored_lengths(self) -> Sequence[int]:
        """Return the length of each chunk if it is known without reading rows, or else ()."""
        from dask.dataframe.dask_expr._expr import Lengths, Literal

        # Dask moves this question past any steps that keep the rows, and answers it from the
        # footers if it reaches Dask's own Parquet reader. Otherwise it may have reached ours.
        query = Lengths(self.frame.expr).simplify()
        lengths = query.value if isinstance(query, Literal) else partition_lengths(query.frame)
        return lengths if len(lengths) == self.numblocks[0] else ()


def frames_to_arrays(frames: Sequence[DaskFrame], raw: Sequence[bool]) -> list[FrameArray]:
    """Convert Dask frames and series to arrays on one shared graph, with a chunk per partition.

    Converted one by one, the columns of one frame would each read its source and each run its
    shuffles, whose rows come out in another order every time. `raw` says, for each frame, whether
    its chunks are to be `RawRows`. The lengths of the chunks are unknown.
    """
    # These are the steps of Dask's `optimize` except its tuning, which would merge small
    # partitions. Results could then not be assigned to the frame.
    expression = collections_to_expr(list(frames)).simplify().lower_completely().simplify()
    graph = dict(expression.__dask_graph__())
    partition_keys = expression.__dask_keys__()
    names = [task_name("values") for _ in frames]

    # The graph is completed first, so that every array holds all of it.
    for frame, is_raw, name, keys in zip(frames, raw, names, partition_keys, strict=True):
        convert = RawRows.of if is_raw else to_numpy
        for number, partition_key in enumerate(keys):
            chunk_key = (name, number) if frame.ndim == 1 else (name, number, 0)
            graph[chunk_key] = Task(chunk_key, convert, TaskRef(partition_key))

    arrays = []
    for frame, is_raw, name, keys in zip(frames, raw, names, partition_keys, strict=True):
        row_chunks = (math.nan,) * len(keys)
        chunks = [row_chunks] if frame.ndim == 1 else [row_chunks, (len(frame.columns),)]
        dtype = RawRows.dtype if is_raw else common_dtype(frame)
        array = FrameArray(graph, name, chunks, dtype=dtype)  # type: ignore[no-untyped-call]
        array.frame = frame
        array.raw = is_raw
        arrays.append(array)
    return arrays
