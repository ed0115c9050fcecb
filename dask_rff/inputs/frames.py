"""Take the values out of pandas and Dask frames and series.

The values are either numbers, or *raw*: `RawRows` that keep their text, dates and missing values
for an encoder. A Dask frame becomes a Dask array, by `lazy_frames.py`.
"""

from collections.abc import Hashable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_rff.inputs.lazy_table import is_dask_frame, table_format_of
from dask_rff.inputs.raw import TEXT, RawRows
from dask_rff.utils.arrays import ENCODER_REMEDY, Array, Data, Matrix

if TYPE_CHECKING:
    import dask.dataframe as dd

Frame: TypeAlias = "pd.DataFrame | pd.Series | dd.DataFrame | dd.Series"
ColumnDtype: TypeAlias = "np.dtype[np.generic] | pd.api.extensions.ExtensionDtype"


def is_frame(data: Data) -> bool:
    """Whether this is a pandas or Dask DataFrame."""
    return hasattr(type(data), "iloc") and data.ndim == 2


def is_frame_array(values: Matrix) -> bool:
    """Whether these are the lazy values of a Dask frame: a `FrameArray` of `lazy_frames.py`."""
    return hasattr(values, "frame")


def raw_values(frame: Frame) -> Matrix:
    """Return a frame's columns unencoded: as `RawRows`, or as a Dask array of such chunks."""
    if is_dask_frame(frame):
        return _lazy_values(frame, raw=True)
    return RawRows.of(frame)


def frame_values(frame: Frame, name: str, *, numeric: bool) -> Matrix:
    """Return the values of a frame or a series as an array, with NaN for missing values.

    With `numeric`, columns of other types are an error, in which `name` is the argument's name. A
    frame of sparse columns gives a sparse matrix.
    """
    dtypes = _column_dtypes(frame)
    if numeric:
        _require_numeric(frame, dtypes, name)
    if is_dask_frame(frame):
        return _lazy_values(frame, raw=False)
    # pandas offers the accessor only if every column is sparse.
    is_sparse = frame.ndim == 2 and dtypes and hasattr(frame, "sparse")
    if is_sparse and all(dtype.fill_value == 0 for dtype in frame.dtypes):
        return frame.sparse.to_coo()
    return to_numpy(frame)


def count_text_columns(values: Matrix) -> int:
    """Return how many columns of a raw X have a type that may hold categories."""
    if isinstance(values, RawRows):
        return sum(
            column.type == TEXT or pa.types.is_dictionary(column.type) for column in values.columns
        )
    if is_frame_array(values):
        return sum(dtype.kind in "OUST" for dtype in values.frame.dtypes)
    return values.shape[1] if values.dtype.kind in "OUST" else 0


def has_date_columns(values: Matrix) -> bool:
    """Return whether a raw X has a column whose type is that of dates."""
    if isinstance(values, RawRows):
        return any(pa.types.is_temporal(column.type) for column in values.columns)
    return is_frame_array(values) and any(dtype.kind == "M" for dtype in values.frame.dtypes)


def mask_missing_markers(frame: Frame, markers: tuple[str, ...]) -> Frame:
    """Return a frame with missing values in place of the markers, such as "-999", of a model's fit.

    A marker that is a number also matches that number. The frame that was given is not changed.
    """
    if is_dask_frame(frame):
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


def _lazy_values(frame: Frame, *, raw: bool) -> Matrix:
    from dask_rff.inputs.lazy_frames import frames_to_arrays

    return frames_to_arrays([frame], raw=[raw])[0]


def _require_numeric(frame: Frame, dtypes: list[tuple[Hashable, ColumnDtype]], name: str) -> None:
    """Raise `TypeError` if a column's type is not numeric, or if one in memory holds strings."""
    offending = {label: str(dtype) for label, dtype in dtypes if not _may_hold_numbers(dtype)}
    if frame.ndim == 2 and not is_dask_frame(frame):
        for position, (label, dtype) in enumerate(dtypes):
            if dtype == "O" and any(isinstance(value, str) for value in frame.iloc[:, position]):
                offending[label] = "text"
    if offending:
        raise TypeError(
            f"{name} has columns that are not numbers: {offending}. Convert, encode or drop them. "
            + ENCODER_REMEDY
        )


def to_numpy(frame: pd.DataFrame | pd.Series) -> Array:
    """Return the values in their common NumPy type, with NaN for each of pandas' missing values."""
    dtype = common_dtype(frame)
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


def common_dtype(frame: Frame) -> np.dtype[np.generic]:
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
