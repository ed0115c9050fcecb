"""The one input path: whatever users pass becomes a NumPy, CSR or Dask array, or raw rows."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import dask.array as da
import numpy as np
import scipy.sparse
from dask.base import is_dask_collection
from sklearn.utils import check_array

from dask_rff.inputs.annotated import is_annotated, open_annotated
from dask_rff.inputs.delimited.options import Reading
from dask_rff.inputs.frames import (
    frame_values,
    from_arrow,
    from_arrow_column,
    is_arrow_column,
    is_arrow_table,
    is_frame,
    raw_values,
)
from dask_rff.inputs.names import own_names
from dask_rff.inputs.raw import RawRows
from dask_rff.inputs.tables import is_table, read_table, reading_of
from dask_rff.storage.location import Location
from dask_rff.storage.reading import (
    check_chunks_behind,
    is_stored,
    open_array,
    open_transposed,
    stored_names,
)
from dask_rff.utils.arrays import ENCODER_REMEDY, Data, Encode, Matrix, Names, is_on_gpu, stacked

# Rows in memory, or a Dask array of them.
Source: TypeAlias = Any


@dataclass(frozen=True, eq=False)
class Input:
    """An array that is open, with its column labels and its pandas index if it has them."""

    values: Source
    columns: Any = None
    index: Any = None
    # What makes numbers of the values as they are read, if they are raw and that is known.
    encoding: Encode | None = None
    # How the file was read from which the values come, if they come from a table file.
    reading: Reading | None = None
    # Whether y was named as one of the columns of this table.
    held_y: bool = False

    @property
    def names(self) -> Names:
        return column_names(self.columns)


def column_names(labels: Any) -> Names:
    """Return column labels as text. Labels that only count up from 0 are no names."""
    if labels is None or list(labels) == list(range(len(labels))):
        return None
    return tuple(map(str, labels))


def is_lazy(source: Source) -> bool:
    return isinstance(source, da.Array)


def open_input(X: Data, *, raw: bool = False, may_lack_columns: bool = False) -> Input:
    """Open X as a matrix of numbers, or if it is `raw`, of anything that an encoder takes.

    Its values are checked later, as they are read.
    """
    opened = _unwrap_raw(X) if raw else unwrap(X, "X", numeric=True)
    values, fewest = _flattened(opened.values), 0 if may_lack_columns else 1
    kinds = "biufOUSTmM" if raw else "biufO"
    if isinstance(values, RawRows):
        if values.n_rows == 0:
            raise ValueError("X has no rows (0 samples); at least 1 is needed.")
        return opened
    if is_lazy(values):
        if values.ndim != 2 or not values.shape[1] >= fewest:
            raise ValueError(
                f"X must have a row for each sample and a known number of columns, got shape "
                f"{values.shape}. For a single column, pass X[:, None]."
            )
        _require_kind(values, "X", kinds)
        return replace(opened, values=values)
    if hasattr(values, "dtype") and np.dtype(values.dtype).kind in "mM":
        _require_kind(values, "X", kinds)
    checks = {"ensure_all_finite": False, "ensure_min_features": fewest, "input_name": "X"}
    try:
        values = check_array(values, "csr", dtype=None if raw else "numeric", **checks)
    except ValueError as error:
        if "string" not in str(error):
            raise
        raise ValueError(f"{str(error).rstrip('.')}. {ENCODER_REMEDY}") from None
    return replace(opened, values=as_matrix(values))


def _unwrap_raw(X: Data) -> Input:
    if not is_frame(table := as_frame(X)):
        # NumPy would turn the numbers and gaps among strings into more strings.
        texts = isinstance(table, list | tuple) and np.array(table).dtype.kind in "US"
        return unwrap(np.array(table, dtype=object) if texts else table, "X", numeric=True)
    if len(table.columns) == 0:
        raise ValueError("X has no columns (0 features); at least 1 is needed.")
    require_distinct((names := column_names(table.columns)) or ())
    return Input(raw_values(table), names, _own_index(X), reading=reading_of(table))


def as_frame(data: Data, known: Reading | None = None, names: Collection[str] = ()) -> Any:
    """Return a pandas or Dask frame for any kind of table, and anything else as it is.

    A file is read as a model's own was, if that is `known`. Its columns take the model's `names`
    where they differ only in letter case.
    """
    if is_stored(data) and is_table(location := Location.of(data)):
        frame = read_table(location, None, known, names).frame()
        renamed = {
            own: name for name, own in own_names(names, frame.columns).items() if own != name
        }
        return frame.rename(columns=renamed) if renamed else frame
    if is_arrow_column(data):
        return from_arrow_column(data)
    return from_arrow(data) if is_arrow_table(data) else data


def _own_index(data: Data) -> Any:
    return data.index if hasattr(type(data), "iloc") and not is_dask_collection(data) else None


def require_distinct(names: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(
            f"X has duplicate feature names: {repeated[:10]}. Sum, rename or drop those columns."
        )


def open_targets(y: Data) -> Input:
    """Open y as a vector or matrix of numbers or labels."""
    if y is None:
        raise ValueError("This call requires y to be passed, but the target y is None.")
    values = (opened := open_any(y, "y")).values
    if values.ndim not in (1, 2) or not all(width > 0 for width in values.shape[1:]):
        raise ValueError(f"y must have shape (N,) or (N, P), got {values.shape}.")
    _require_kind(values, "y", "biufOUST")
    return opened


def open_vector(data: Data, name: str, kinds: str = "biufO") -> Input:
    """Open an input that has one value for each row, of one of these NumPy kinds."""
    values = (opened := open_any(data, name)).values
    if values.ndim != 1:
        raise ValueError(f"{name} must have one entry for each row, got shape {values.shape}.")
    _require_kind(values, name, kinds)
    return opened


def holds_text(y: Source) -> bool:
    if y.dtype.kind != "O":
        return y.dtype.kind in "UST"
    return is_lazy(y) or any(isinstance(value, str | bytes) for value in y.flat)


def as_matrix(chunk: Any) -> Matrix:
    """A plain NumPy or CSR array, with NaN for masked entries. CuPy and raw rows are kept."""
    if is_on_gpu(chunk) or isinstance(chunk, RawRows):
        return chunk
    if scipy.sparse.issparse(chunk):
        return scipy.sparse.csr_array(chunk)
    if np.ma.is_masked(chunk):
        return chunk.astype(float if chunk.dtype.kind in "biuf" else object).filled(np.nan)
    return np.asarray(chunk)


def open_any(data: Data, name: str) -> Input:
    """Open an array of any shape and type."""
    values = (opened := unwrap(data, name, numeric=False)).values
    if is_lazy(values):
        return opened
    matrix = as_matrix(values)
    if isinstance(values, list | tuple) and matrix.dtype.kind in "US":
        # NumPy would turn a NaN or a number among strings into one more string.
        matrix = np.array(values, dtype=object)
    return replace(opened, values=matrix)


def unwrap(data: Data, name: str, *, numeric: bool) -> Input:
    """Take the array out of a store, a frame or an xarray, and anything else as it is."""
    if da.array_expr_enabled():
        raise RuntimeError(
            "dask_rff does not support Dask's array.query-planning. Set it to False before "
            "importing dask.array."
        )
    if isinstance(data, Input):
        return data
    index, data = _own_index(data), as_frame(data)
    if is_annotated(data):
        annotated = open_annotated(data)
        return Input(annotated.values, annotated.names)
    if is_stored(data):
        return open_stored(Location.of(data))
    if is_lazy(data):
        check_chunks_behind(data)
    if is_on_gpu(data):
        return Input(da.from_array(data, chunks=-1, name=False, asarray=False))
    if hasattr(data, "data_vars"):
        raise TypeError(f"{name} is an xarray Dataset. Pass one of {list(data.data_vars)}.")
    if hasattr(data, "coords") and hasattr(data, "dims"):
        return Input(data.data, data.indexes.get(data.dims[1]) if data.ndim == 2 else None)
    if hasattr(data, "iloc") or hasattr(data, "to_dask_array"):
        values = frame_values(data, name, numeric=numeric)
        columns = data.columns if data.ndim == 2 else None
        return Input(values, columns, index, reading=reading_of(data))
    return Input(as_matrix(data) if np.ma.isMaskedArray(data) else data)


def open_stored(location: Location, samples_in_columns: bool = False) -> Input:
    """Open a stored array with its column names, transposed if its samples are its columns."""
    values = open_transposed(location) if samples_in_columns else open_array(location)
    axis = 0 if samples_in_columns else 1
    return Input(values, stored_names(location, axis) if values.ndim == 2 else None)


def join(parts: list[Matrix], axis: int = 0) -> Matrix:
    """Concatenate dense or sparse chunks."""
    if len(parts) == 1:
        return parts[0]
    return RawRows.joined(parts) if isinstance(parts[0], RawRows) else stacked(parts, axis)


def _flattened(values: Any) -> Any:
    """Images and other samples of several dimensions, each as one row in C order."""
    if getattr(values, "ndim", 0) <= 2:
        return values
    width = math.prod(values.shape[1:])
    if not is_lazy(values):
        return values.reshape(values.shape[0], width)
    if math.isnan(width):
        return values
    whole = values.rechunk(dict.fromkeys(range(1, values.ndim), -1))
    layout = {"drop_axis": list(range(2, values.ndim)), "chunks": (values.chunks[0], (width,))}
    return whole.map_blocks(np.reshape, (-1, width), dtype=values.dtype, **layout)


def _require_kind(values: Source, name: str, kinds: str) -> None:
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: split {name} into its two real parts.")
    if values.dtype.kind not in kinds:
        advice = f" {ENCODER_REMEDY}" if name == "X" else ""
        raise TypeError(f"{name} has type {values.dtype}. Convert it to numbers first.{advice}")
