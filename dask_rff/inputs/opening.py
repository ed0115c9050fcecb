"""Open any argument as an `Input`: an array of rows, with its column names and its index.

Every X, y and vector of weights comes through here. Its values become a NumPy array, a CSR array,
or a Dask array if they are *lazy*. An X for an encoder is opened *raw*, which keeps its text, dates
and missing values. Only shapes and types are checked here. The engine checks the values later, as
it reads them.

N is the number of rows.
"""

import math
import sys
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.utils import check_array

from dask_rff.inputs.annotated import (
    is_annotated,
    is_backed_matrix,
    open_annotated,
    open_backed_matrix,
)
from dask_rff.inputs.arrow_frames import (
    arrow_column_to_pandas,
    arrow_table_to_pandas,
    is_arrow_column,
    is_arrow_table,
)
from dask_rff.inputs.delimited.options import TableFormat
from dask_rff.inputs.frames import frame_values, is_frame, raw_values
from dask_rff.inputs.lazy_table import is_dask_frame, table_format_of
from dask_rff.inputs.names import match_names
from dask_rff.inputs.raw import RawRows
from dask_rff.inputs.tables import is_table, read_table
from dask_rff.storage.location import Location
from dask_rff.storage.reading import (
    check_chunks_behind,
    is_stored,
    open_array,
    open_transposed,
    stored_names,
)
from dask_rff.utils.arrays import (
    ENCODER_REMEDY,
    Data,
    Matrix,
    Names,
    RowEncoding,
    is_on_gpu,
    stacked,
)
from dask_rff.utils.imports import is_instance

# Rows in memory (a NumPy array, a CSR array or `RawRows`), or a Dask array with such chunks.
Source: TypeAlias = Any

# Values of NumPy's `dtype.kind`. Booleans, integers, floats, and objects, which may be numbers:
_NUMERIC_KINDS = "biufO"
# The three types of string:
_STRING_KINDS = "UST"
# Durations and dates:
_TIME_KINDS = "mM"
_RAW_KINDS = _NUMERIC_KINDS + _STRING_KINDS + _TIME_KINDS


@dataclass(frozen=True, eq=False)
class Input:
    """An opened array, with what is known about where it came from."""

    values: Source
    # The labels of the columns as they were given, which need not be strings.
    columns: Collection[Any] | None = None
    # The index of a pandas object in memory. It serves only to check that inputs are aligned.
    index: pd.Index | None = None
    # The fitted encoder that makes numbers of raw values as they are read.
    encoding: RowEncoding | None = None
    # How the file was read, if the values come from a table file.
    table_format: TableFormat | None = None
    # Whether y was named as a column of this table, and has been taken out of it.
    contained_y: bool = False

    @property
    def names(self) -> Names:
        return column_names(self.columns)


def column_names(labels: Collection[Any] | None) -> Names:
    """Return column labels as strings, or None if they are only pandas' default of 0, 1, 2..."""
    if labels is None or list(labels) == list(range(len(labels))):
        return None
    return tuple(map(str, labels))


def is_lazy(source: Source) -> bool:
    return is_instance(source, "dask.array", "Array")


def holds_text(y: Source) -> bool:
    """Whether an array has strings. A lazy array of objects is assumed to, without being read."""
    if y.dtype.kind != "O":
        return y.dtype.kind in _STRING_KINDS
    return is_lazy(y) or any(isinstance(value, str | bytes) for value in y.flat)


def open_input(X: Data, *, raw: bool = False, allow_no_columns: bool = False) -> Input:
    """Open X as an N × p matrix of numbers or, if `raw`, of anything that an encoder takes.

    An X of more dimensions, such as a stack of images, is flattened to a row for each sample.
    """
    opened = _unwrap_raw(X) if raw else unwrap(X, "X", numeric=True)
    values = _flatten_samples(opened.values)
    min_columns = 0 if allow_no_columns else 1
    kinds = _RAW_KINDS if raw else _NUMERIC_KINDS

    if isinstance(values, RawRows):
        if values.n_rows == 0:
            raise ValueError("X has no rows (0 samples); at least 1 is needed.")
        return opened

    if is_lazy(values):
        # An unknown width is NaN, which fails the comparison.
        if not (values.ndim == 2 and values.shape[1] >= min_columns):
            raise ValueError(
                f"X must have a row for each sample and a known number of columns, got shape "
                f"{values.shape}. For a single column, pass X[:, None]."
            )
        _require_kind(values, "X", kinds)
        return replace(opened, values=values)

    # scikit-learn's check lets dates and durations through.
    if hasattr(values, "dtype") and np.dtype(values.dtype).kind in _TIME_KINDS:
        _require_kind(values, "X", kinds)
    return replace(opened, values=_check_in_memory(values, raw=raw, min_columns=min_columns))


def open_targets(y: Data) -> Input:
    """Open y as a vector or a matrix, of numbers or labels."""
    if y is None:
        raise ValueError("This call requires y to be passed, but the target y is None.")
    opened = open_any(y, "y")
    values = opened.values
    if values.ndim not in (1, 2) or not all(width > 0 for width in values.shape[1:]):
        raise ValueError(f"y must have shape (N,) or (N, P), got {values.shape}.")
    _require_kind(values, "y", _NUMERIC_KINDS + _STRING_KINDS)
    return opened


def open_vector(data: Data, name: str, kinds: str = _NUMERIC_KINDS) -> Input:
    """Open the argument `name`, which has one value for each row, of one of these NumPy kinds."""
    opened = open_any(data, name)
    if opened.values.ndim != 1:
        raise ValueError(
            f"{name} must have one entry for each row, got shape {opened.values.shape}."
        )
    _require_kind(opened.values, name, kinds)
    return opened


def open_any(data: Data, name: str) -> Input:
    """Open the argument `name` as an array of any shape and type."""
    opened = unwrap(data, name, numeric=False)
    if is_lazy(opened.values):
        return opened
    values = as_matrix(opened.values)
    if isinstance(opened.values, list | tuple) and values.dtype.kind in "US":
        # NumPy has turned any NaN or number among the strings into one more string.
        values = np.array(opened.values, dtype=object)
    return replace(opened, values=values)


def open_stored(location: Location, samples_in_columns: bool = False) -> Input:
    """Open a Zarr array with its column names, transposed if its samples are its columns."""
    values = open_transposed(location) if samples_in_columns else open_array(location)
    if values.ndim != 2:
        return Input(values)
    feature_axis = 0 if samples_in_columns else 1
    return Input(values, stored_names(location, feature_axis))


def unwrap(data: Data, name: str, *, numeric: bool) -> Input:
    """Take the array out of a file, a store, a frame, an AnnData or an xarray.

    Anything else, such as a list, is left as it is. With `numeric`, a frame's columns must hold
    numbers. `name` is the argument's name, for errors.
    """
    if "dask.array" in sys.modules or is_stored(data):
        _refuse_query_planning()
    if isinstance(data, Input):
        return data
    # This comes first, since conversion gives a Polars or Arrow table an index that it never had.
    index = _pandas_index(data)
    data = as_frame(data)

    if is_annotated(data):
        annotated = open_annotated(data)
        return Input(annotated.values, annotated.names)
    if is_backed_matrix(data):
        return Input(open_backed_matrix(data))
    if is_stored(data):
        return open_stored(Location.of(data))
    if is_lazy(data):
        check_chunks_behind(data)
    if is_on_gpu(data):
        import dask.array as da

        return Input(da.from_array(data, chunks=-1, name=False, asarray=False))

    # xarray and dask.dataframe are recognised by their attributes, to avoid importing them.
    if hasattr(data, "data_vars"):
        raise TypeError(f"{name} is an xarray Dataset. Pass one of {list(data.data_vars)}.")
    if hasattr(data, "coords") and hasattr(data, "dims"):
        columns = data.indexes.get(data.dims[1]) if data.ndim == 2 else None
        return Input(data.data, columns)
    if hasattr(data, "iloc") or hasattr(data, "to_dask_array"):
        values = frame_values(data, name, numeric=numeric)
        columns = data.columns if data.ndim == 2 else None
        return Input(values, columns, index, table_format=table_format_of(data))
    return Input(as_matrix(data) if np.ma.isMaskedArray(data) else data)


def as_frame(
    data: Data, fitted_format: TableFormat | None = None, fitted_names: Collection[str] = ()
) -> Data:
    """Return a table file as a Dask frame, and Arrow or Polars data in pandas. Leave the rest.

    A file is read in a model's `fitted_format`, if one is given. Its columns are renamed to the
    `fitted_names` from which they differ only in letter case or padding.
    """
    if is_stored(data):
        location = Location.of(data)
        if is_table(location):
            frame = read_table(location, None, fitted_format, fitted_names).to_dask()
            matches = match_names(fitted_names, frame.columns)
            new_names = {name: fitted for fitted, name in matches.items() if name != fitted}
            return frame.rename(columns=new_names) if new_names else frame
    if is_arrow_column(data):
        return arrow_column_to_pandas(data)
    if is_arrow_table(data):
        return arrow_table_to_pandas(data)
    return data


def as_matrix(chunk: Data) -> Matrix:
    """Return a plain NumPy or CSR array, with NaN for masked entries. CuPy and raw rows stay."""
    if is_on_gpu(chunk) or isinstance(chunk, RawRows):
        return chunk
    if scipy.sparse.issparse(chunk):
        return scipy.sparse.csr_array(chunk)
    if np.ma.is_masked(chunk):
        dtype_with_nan = float if chunk.dtype.kind in "biuf" else object
        return chunk.astype(dtype_with_nan).filled(np.nan)
    return np.asarray(chunk)


def join(parts: list[Matrix], axis: int = 0) -> Matrix:
    """Concatenate dense or sparse chunks along an axis, or `RawRows` along the rows."""
    if len(parts) == 1:
        return parts[0]
    return RawRows.concatenate(parts) if isinstance(parts[0], RawRows) else stacked(parts, axis)


def require_distinct(names: Iterable[str]) -> None:
    """Raise if the name of a column of X occurs more than once."""
    duplicates = [name for name, count in Counter(names).items() if count > 1]
    if duplicates:
        raise ValueError(
            f"X has duplicate feature names: {duplicates[:10]}. Sum, rename or drop those columns."
        )


def _refuse_query_planning() -> None:
    """Raise if Dask's arrays are its experimental expressions, which have no graph of layers."""
    import dask.array as da

    if da.array_expr_enabled():
        raise RuntimeError(
            "dask_rff does not support Dask's array.query-planning. Set it to False before "
            "importing dask.array."
        )


def _unwrap_raw(X: Data) -> Input:
    """Do as `unwrap`, but keep the columns of a table in their own types."""
    table = as_frame(X)
    if not is_frame(table):
        if isinstance(table, list | tuple) and np.array(table).dtype.kind in "US":
            # NumPy would turn the numbers and missing values among strings into more strings.
            table = np.array(table, dtype=object)
        return unwrap(table, "X", numeric=True)
    if len(table.columns) == 0:
        raise ValueError("X has no columns (0 features); at least 1 is needed.")
    names = column_names(table.columns)
    require_distinct(names or ())
    return Input(raw_values(table), names, _pandas_index(X), table_format=table_format_of(table))


def _pandas_index(data: Data) -> pd.Index | None:
    """Return the index of a pandas frame or series. That of a Dask one would have to be read."""
    return data.index if hasattr(type(data), "iloc") and not is_dask_frame(data) else None


def _check_in_memory(values: Data, *, raw: bool, min_columns: int) -> Matrix:
    """Apply scikit-learn's checks of shape and type, so that errors are in its usual words."""
    try:
        checked = check_array(
            values,
            accept_sparse="csr",
            dtype=None if raw else "numeric",
            ensure_all_finite=False,
            ensure_min_features=min_columns,
            input_name="X",
        )
    except ValueError as error:
        if "string" not in str(error):
            raise
        raise ValueError(f"{str(error).rstrip('.')}. {ENCODER_REMEDY}") from None
    return as_matrix(checked)


def _flatten_samples(values: Source) -> Source:
    """Reshape an array of more than two dimensions to one row for each sample, in C order."""
    if getattr(values, "ndim", 0) <= 2:
        return values
    width = math.prod(values.shape[1:])
    if not is_lazy(values):
        return values.reshape(values.shape[0], width)
    if math.isnan(width):
        # The caller refuses a sample of unknown size.
        return values
    whole_samples = values.rechunk(dict.fromkeys(range(1, values.ndim), -1))
    return whole_samples.map_blocks(
        np.reshape,
        (-1, width),
        dtype=values.dtype,
        drop_axis=list(range(2, values.ndim)),
        chunks=(values.chunks[0], (width,)),
    )


def _require_kind(values: Source, name: str, kinds: str) -> None:
    """Raise unless the argument `name` has one of these NumPy kinds."""
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: split {name} into its two real parts.")
    if values.dtype.kind not in kinds:
        advice = f" {ENCODER_REMEDY}" if name == "X" else ""
        raise TypeError(f"{name} has type {values.dtype}. Convert it to numbers first.{advice}")
