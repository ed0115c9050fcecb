"""Take the values out of pandas and Dask frames and series.

The values are either numbers, or *raw*: `RawRows` that keep their text, dates and missing values
for an encoder. A Dask frame becomes a `FrameArray`. The callers are `opening.py`, and the engine,
which converts all the frames of a job again on one graph.
"""

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
from dask.base import collections_to_expr
from dask.task_spec import Task, TaskRef

from dask_rff.inputs.lazy_table import partition_lengths, table_format_of
from dask_rff.inputs.raw import TEXT, RawRows
from dask_rff.utils.arrays import ENCODER_REMEDY, Array, Data, Matrix
from dask_rff.utils.keys import task_name

if TYPE_CHECKING:
    import dask.dataframe as dd

DaskFrame: TypeAlias = "dd.DataFrame | dd.Series"
Frame: TypeAlias = "pd.DataFrame | pd.Series | dd.DataFrame | dd.Series"
ColumnDtype: TypeAlias = "np.dtype[np.generic] | pd.api.extensions.ExtensionDtype"


class FrameArray(da.Array):
    """The values of a Dask frame. It keeps the frame, so that it can be converted with others."""

    frame: DaskFrame
    # Whether the chunks are `RawRows`, and not NumPy arrays.
    raw: bool


def is_frame(data: Data) -> bool:
    """Whether this is a pandas or Dask DataFrame."""
    return hasattr(type(data), "iloc") and data.ndim == 2


def raw_values(frame: Frame) -> RawRows | FrameArray:
    """Return a frame's columns unencoded: as `RawRows`, or as a Dask array of such chunks."""
    if dask.is_dask_collection(frame):
        return frames_to_arrays([frame], raw=[True])[0]
    return RawRows.of(frame)


def frame_values(frame: Frame, name: str, *, numeric: bool) -> Matrix | FrameArray:
    """Return the values of a frame or a series as an array, with NaN for missing values.

    With `numeric`, columns of other types are an error, in which `name` is the argument's name. A
    frame of sparse columns gives a sparse matrix.
    """
    dtypes = _column_dtypes(frame)
    if numeric:
        _require_numeric(frame, dtypes, name)
    if dask.is_dask_collection(frame):
        return frames_to_arrays([frame], raw=[False])[0]
    # pandas offers the accessor only if every column is sparse.
    is_sparse = frame.ndim == 2 and dtypes and hasattr(frame, "sparse")
    if is_sparse and all(dtype.fill_value == 0 for dtype in frame.dtypes):
        return frame.sparse.to_coo()
    return _to_numpy(frame)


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
        convert = RawRows.of if is_raw else _to_numpy
        for number, partition_key in enumerate(keys):
            chunk_key = (name, number) if frame.ndim == 1 else (name, number, 0)
            graph[chunk_key] = Task(chunk_key, convert, TaskRef(partition_key))

    arrays = []
    for frame, is_raw, name, keys in zip(frames, raw, names, partition_keys, strict=True):
        row_chunks = (math.nan,) * len(keys)
        chunks = [row_chunks] if frame.ndim == 1 else [row_chunks, (len(frame.columns),)]
        dtype = RawRows.dtype if is_raw else _common_dtype(frame)
        array = FrameArray(graph, name, chunks, dtype=dtype)  # type: ignore[no-untyped-call]
        array.frame = frame
        array.raw = is_raw
        arrays.append(array)
    return arrays


def stored_lengths(array: FrameArray) -> Sequence[int]:
    """Return the length of each chunk if that is known without reading rows, and otherwise ()."""
    from dask.dataframe.dask_expr._expr import Lengths, Literal

    # Dask moves this question past any steps that keep the rows, and answers it from the footers
    # if it reaches Dask's own Parquet reader. Otherwise it may have reached our reader.
    query = Lengths(array.frame.expr).simplify()
    lengths = query.value if isinstance(query, Literal) else partition_lengths(query.frame)
    return lengths if len(lengths) == array.numblocks[0] else ()


def count_text_columns(values: RawRows | da.Array | Matrix) -> int:
    """Return how many columns of a raw X have a type that may hold categories."""
    if isinstance(values, RawRows):
        return sum(
            column.type == TEXT or pa.types.is_dictionary(column.type) for column in values.columns
        )
    if isinstance(values, FrameArray):
        return sum(dtype.kind in "OUST" for dtype in values.frame.dtypes)
    return values.shape[1] if values.dtype.kind in "OUST" else 0


def has_date_columns(values: RawRows | da.Array | Matrix) -> bool:
    """Return whether a raw X has a column whose type is that of dates."""
    if isinstance(values, RawRows):
        return any(pa.types.is_temporal(column.type) for column in values.columns)
    return isinstance(values, FrameArray) and any(
        dtype.kind == "M" for dtype in values.frame.dtypes
    )


def mask_missing_markers(frame: Frame, markers: tuple[str, ...]) -> Frame:
    """Return a frame with missing values in place of the markers, such as "-999", of a model's fit.

    A marker that is a number also matches that number. The frame that was given is not changed.
    """
    if dask.is_dask_collection(frame):
        table_format = table_format_of(frame)
        if table_format is not None and set(markers) <= set(table_format.options.missing):
            # The file's reader has applied them.
            return frame
        return frame.map_partitions(mask_missing_markers, markers, meta=frame)

    numeric_markers = pd.to_numeric(pd.Series(markers), errors="coerce").dropna().tolist()
    masked: pd.DataFrame = frame.copy(deep=False)
    for position, (_, column) in enumerate(masked.items()):
        if column.dtype.kind in "iuf":
            is_marker = column.astype(float).isin(numeric_markers)
        else:
            is_marker = column.astype(object).isin([*markers, *numeric_markers])
        if is_marker.any():
            masked.isetitem(position, column.mask(is_marker))
    return masked


def _require_numeric(frame: Frame, dtypes: list[tuple[Hashable, ColumnDtype]], name: str) -> None:
    """Raise `TypeError` if a column's type is not numeric, or if one in memory holds strings."""
    offending = {label: str(dtype) for label, dtype in dtypes if not _may_hold_numbers(dtype)}
    if frame.ndim == 2 and not dask.is_dask_collection(frame):
        for position, (label, dtype) in enumerate(dtypes):
            if dtype == "O" and any(isinstance(value, str) for value in frame.iloc[:, position]):
                offending[label] = "text"
    if offending:
        raise TypeError(
            f"{name} has columns that are not numbers: {offending}. Convert, encode or drop them. "
            + ENCODER_REMEDY
        )


def _to_numpy(frame: pd.DataFrame | pd.Series) -> Array:
    """Return the values in their common NumPy type, with NaN for each of pandas' missing values."""
    dtype = _common_dtype(frame)
    has_plain_numpy_columns = dtype.kind != "O" and all(
        isinstance(column_dtype, np.dtype) for _, column_dtype in _column_dtypes(frame)
    )
    if has_plain_numpy_columns or not frame.isna().to_numpy().any():
        return frame.to_numpy(dtype)
    # Integers and booleans cannot hold NaN.
    result_dtype = dtype if dtype.kind in "fO" else float
    return np.where(frame.isna(), np.nan, frame.astype(object)).astype(result_dtype)


def _column_dtypes(frame: Frame) -> list[tuple[Hashable, ColumnDtype]]:
    """Return the label and the dtype of each column. A series has one column."""
    return list(frame.dtypes.items()) if frame.ndim == 2 else [(frame.name, frame.dtype)]


def _common_dtype(frame: Frame) -> np.dtype[np.generic]:
    """Return the NumPy type that holds the numbers of all the columns, or else `object`.

    Nullable, sparse and categorical columns count by the type of their values. A series of another
    NumPy type, such as dates, keeps that.
    """
    numpy_dtypes = []
    for _, column_dtype in _column_dtypes(frame):
        if hasattr(column_dtype, "categories"):
            dtype = column_dtype.categories.dtype
        else:
            dtype = _without_dictionary(column_dtype)
        if dtype.kind not in "biuf":
            return dtype if isinstance(dtype, np.dtype) and frame.ndim == 1 else np.dtype(object)
        if hasattr(dtype, "numpy_dtype"):
            dtype = dtype.numpy_dtype
        elif hasattr(dtype, "subtype"):
            dtype = dtype.subtype
        numpy_dtypes.append(dtype)
    return np.result_type(*numpy_dtypes) if numpy_dtypes else np.dtype(float)


def _may_hold_numbers(dtype: ColumnDtype) -> bool:
    """Whether a column of this type is numeric, or of Python objects, which may be numbers."""
    dtype = _without_dictionary(dtype)
    is_decimal = isinstance(dtype, pd.ArrowDtype) and pa.types.is_decimal(dtype.pyarrow_dtype)
    return dtype.kind in "biuf" or dtype == "O" or is_decimal


def _without_dictionary(dtype: ColumnDtype) -> ColumnDtype:
    """Return the type of the values of an Arrow dictionary, and any other type unchanged."""
    if isinstance(dtype, pd.ArrowDtype) and pa.types.is_dictionary(dtype.pyarrow_dtype):
        return pd.ArrowDtype(dtype.pyarrow_dtype.value_type)
    return dtype
