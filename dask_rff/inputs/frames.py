"""The values of pandas and Dask frames and series. Polars and Arrow tables go through pandas."""

import math
from collections.abc import Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
from dask.base import collections_to_expr
from dask.task_spec import Task, TaskRef

from dask_rff.inputs.raw import TEXT, RawRows, decoded
from dask_rff.inputs.tables import lengths_of, reading_of
from dask_rff.utils.arrays import ENCODER_REMEDY, Array
from dask_rff.utils.keys import task_name


class FrameArray(da.Array):
    """The values of a Dask frame, which remember it so that they can be converted with others."""

    frame: Any
    # Whether the chunks are `RawRows` and not NumPy arrays.
    raw: bool


def is_frame(data: Any) -> bool:
    """Whether this is a pandas or Dask DataFrame."""
    return hasattr(type(data), "iloc") and data.ndim == 2


def is_arrow_table(data: Any) -> bool:
    """Whether this is a table of Arrow or Polars, or another that exports itself to Arrow."""
    if hasattr(type(data), "sink_parquet"):
        raise TypeError(
            "A Polars LazyFrame cannot be read a part at a time. Pass its collect(), or write it "
            "with sink_parquet(path) and pass that path."
        )
    return hasattr(type(data), "__arrow_c_stream__") and hasattr(type(data), "schema")


def is_arrow_column(data: Any) -> bool:
    """Whether this is a column of Arrow or Polars, which NumPy would read without its gaps."""
    is_series = hasattr(type(data), "to_arrow") and hasattr(type(data), "to_frame")
    return is_series or isinstance(data, pa.Array | pa.ChunkedArray)


def from_arrow_column(data: Any) -> pd.Series:
    table = data.to_frame() if hasattr(data, "to_frame") else pa.table({"": data})
    return decoded(pa.array(from_arrow(table).iloc[:, 0])).to_pandas()


def _arrow_table(data: Any) -> pa.Table:
    """Arrow has no integers of 128 bits, so those of Polars come by way of text as decimals."""
    types = data.schema.items() if hasattr(type(data), "with_columns") else ()
    wide = [name for name, kind in types if str(kind) in ("Int128", "UInt128")]
    table = pa.table(data.cast(dict.fromkeys(wide, str)) if wide else data)
    for name in wide:
        decimals = table[name].cast(TEXT).cast(pa.decimal256(39))
        table = table.set_column(table.schema.get_field_index(name), name, decimals)
    return table


def from_arrow(data: Any) -> pd.DataFrame:
    """Return a pandas frame that shares the Arrow table's memory and keeps its types."""
    table = _arrow_table(data)
    # pandas does not know the views in which Polars holds text.
    plain = {pa.string_view(): TEXT, pa.binary_view(): pa.large_binary()}
    for position, field in enumerate(table.schema):
        if field.type in plain:
            table = table.set_column(position, field.name, table[position].cast(plain[field.type]))
        elif pa.types.is_dictionary(field.type) and field.type.value_type in plain:
            kind = pa.dictionary(pa.int32(), plain[field.type.value_type])
            table = table.set_column(position, field.name, table[position].cast(kind))
    return table.to_pandas(types_mapper=pd.ArrowDtype)


def without_marks(frame: Any, marks: tuple[str, ...]) -> Any:
    """Return the frame with gaps for the values that marked a gap in a model's own table."""
    if dask.is_dask_collection(frame):
        is_done = (reading := reading_of(frame)) and {*marks} <= {*reading.options.missing}
        return frame if is_done else frame.map_partitions(without_marks, marks, meta=frame)
    numbers = pd.to_numeric(pd.Series(marks), errors="coerce").dropna().tolist()
    frame = frame.copy(deep=False)
    for position, (_, column) in enumerate(frame.items()):
        if column.dtype.kind in "iuf":
            is_mark = column.astype(float).isin(numbers)
        else:
            is_mark = column.astype(object).isin([*marks, *numbers])
        if is_mark.any():
            frame.isetitem(position, column.mask(is_mark))
    return frame


def raw_values(frame: Any) -> Any:
    """Return the columns of a frame unconverted: `RawRows`, or a Dask array of such chunks."""
    return together([frame], [True])[0] if dask.is_dask_collection(frame) else RawRows.of(frame)


def count_text_columns(values: Any) -> int:
    """Return how many columns of a raw X have a type that may hold levels."""
    if isinstance(values, RawRows):
        return sum(c.type == TEXT or pa.types.is_dictionary(c.type) for c in values.columns)
    types = (
        values.frame.dtypes if isinstance(values, FrameArray) else [values.dtype] * values.shape[1]
    )
    return sum(kind.kind in "OUST" for kind in types)


def frame_values(frame: Any, name: str, *, numeric: bool) -> Any:
    """NaN stands for a missing value. With `numeric`, the columns must hold numbers."""
    types = _column_types(frame)
    refused = {key: str(kind) for key, kind in types if not _may_hold_numbers(kind)}
    if numeric and frame.ndim == 2 and not dask.is_dask_collection(frame):
        loose = (frame.iloc[:, i] for i, (_, kind) in enumerate(types) if kind == "O")
        refused |= {c.name: "text" for c in loose if any(isinstance(v, str) for v in c)}
    if numeric and refused:
        raise TypeError(
            f"{name} has columns that are not numbers: {refused}. Convert, encode or drop them. "
            + ENCODER_REMEDY
        )
    if dask.is_dask_collection(frame):
        return together([frame], [False])[0]
    sparse = frame.ndim == 2 and types and hasattr(frame, "sparse")
    if sparse and all(kind.fill_value == 0 for _, kind in types):
        return frame.sparse.to_coo()
    return _values(frame)


def together(frames: Sequence[Any], raw: Sequence[bool]) -> list[FrameArray]:
    """Dask frames as arrays on one graph.

    Converted one by one, columns of one frame would each read its source and each run its
    shuffles, whose rows come out in another order every time.
    """
    # These are the steps of `optimize` but for its tuning, which would join small partitions.
    # Results could then not be assigned to the frame.
    expression = collections_to_expr(list(frames)).simplify().lower_completely().simplify()
    graph, names = dict(expression.__dask_graph__()), [task_name("values") for _ in frames]
    layouts = list(zip(frames, raw, names, expression.__dask_keys__(), strict=True))
    for frame, is_raw, name, partitions in layouts:
        for index, partition in enumerate(partitions):
            key = (name, index, 0)[: frame.ndim + 1]
            graph[key] = Task(key, RawRows.of if is_raw else _values, TaskRef(partition))
    arrays = []
    for frame, is_raw, name, partitions in layouts:
        chunks = [(math.nan,) * len(partitions), (len(_column_types(frame)),)][: frame.ndim]
        dtype = RawRows.dtype if is_raw else _common_type(frame)
        array = FrameArray(graph, name, chunks, dtype=dtype)  # type: ignore[no-untyped-call]
        array.frame, array.raw = frame, is_raw
        arrays.append(array)
    return arrays


def stored_lengths(array: FrameArray) -> Sequence[int]:
    """Return the length of each chunk if that is known without a read, and otherwise nothing."""
    from dask.dataframe.dask_expr._expr import Lengths, Literal

    found = Lengths(array.frame.expr).simplify()
    lengths = found.value if isinstance(found, Literal) else lengths_of(found.frame)
    return lengths if len(lengths) == array.numblocks[0] else ()


def _values(frame: Any) -> Array:
    dtype = _common_type(frame)
    plain = dtype.kind != "O" and all(
        isinstance(kind, np.dtype) for _, kind in _column_types(frame)
    )
    if plain or not frame.isna().to_numpy().any():
        return frame.to_numpy(dtype)
    return np.where(frame.isna(), np.nan, frame.astype(object)).astype(
        dtype if dtype.kind in "fO" else float
    )


def _without_dictionary(kind: Any) -> Any:
    is_coded = isinstance(kind, pd.ArrowDtype) and pa.types.is_dictionary(kind.pyarrow_dtype)
    return pd.ArrowDtype(kind.pyarrow_dtype.value_type) if is_coded else kind


def _may_hold_numbers(kind: Any) -> bool:
    kind = _without_dictionary(kind)
    is_decimal = isinstance(kind, pd.ArrowDtype) and pa.types.is_decimal(kind.pyarrow_dtype)
    return kind.kind in "biuf" or kind == "O" or is_decimal


def _column_types(frame: Any) -> list[tuple[Any, Any]]:
    return list(frame.dtypes.items()) if frame.ndim == 2 else [(frame.name, frame.dtype)]


def _common_type(frame: Any) -> np.dtype[Any]:
    """The NumPy type of the numbers behind nullable, sparse or categorical columns; else object."""
    types = []
    for _, kind in _column_types(frame):
        kind = kind.categories.dtype if hasattr(kind, "categories") else _without_dictionary(kind)
        if kind.kind not in "biuf":
            return kind if isinstance(kind, np.dtype) and frame.ndim == 1 else np.dtype(object)
        types.append(getattr(kind, "numpy_dtype", getattr(kind, "subtype", kind)))
    return np.result_type(*types) if types else np.dtype(float)
