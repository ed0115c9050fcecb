"""Parse targets and weights that are held as text, such as "$1,200", as numbers.

They are parsed by the same rules as the cells of a CSV file. Regressors call this for y, and the
engine for `sample_weight`.
"""

from dataclasses import replace
from operator import methodcaller

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_rff.inputs.frames import is_frame_array
from dask_rff.inputs.grammar.column_format import CellOptions, ColumnFormat
from dask_rff.inputs.grammar.inference import CellParseError, FormatInferrer, parse_as_fitted
from dask_rff.inputs.opening import Input, holds_text, is_lazy
from dask_rff.inputs.raw import RawRows, as_text, decode_dictionary
from dask_rff.utils.arrays import Array

# The format of a lazy column is inferred from this many first rows. A heuristic.
_N_REFERENCE_ROWS = 10_000


def parse_numbers(opened: Input, name: str, remedy: str) -> Input:
    """Return a vector or a matrix in which any text has become float64, with NaN where missing.

    `name` is the argument's name, and `remedy` ends the error for text that is not numbers at all.
    A Dask frame is parsed lazily. Any other lazy array is returned unchanged.
    """
    from dask_rff.inputs.lazy_frames import frames_to_arrays

    values = opened.values
    if not holds_text(values):
        return opened
    if not is_lazy(values):
        return replace(opened, values=_parse_columns(values, None, name, remedy))
    if not is_frame_array(values):
        return opened
    # Every partition gets the same first rows, so that all resolve an ambiguous format alike.
    frame = values.frame
    reference_rows = frame.partitions[0].map_partitions(methodcaller("head", _N_REFERENCE_ROWS))
    meta = frame._meta.astype(object).astype(float)
    numbers = frame.map_partitions(_parse_partition, reference_rows, name, remedy, meta=meta)
    return replace(opened, values=frames_to_arrays([numbers], raw=[False])[0])


def _parse_partition(
    partition: pd.DataFrame | pd.Series,
    reference_rows: pd.DataFrame | pd.Series,
    name: str,
    remedy: str,
) -> pd.DataFrame | pd.Series:
    """Parse one partition of a Dask frame, keeping its index and labels."""
    reference = reference_rows.to_numpy(object)
    numbers = _parse_columns(partition.to_numpy(object), reference, name, remedy)
    if partition.ndim == 1:
        return pd.Series(numbers, index=partition.index, name=partition.name)
    return pd.DataFrame(numbers, index=partition.index, columns=partition.columns)


def _parse_columns(values: Array, reference: Array | None, name: str, remedy: str) -> Array:
    """Parse each column in the format that it has in the `reference` rows, or else in its own."""
    columns = _as_text_columns(values)
    try:
        if reference is None:
            parsed = [_infer_number_format(cells, name, remedy).read(cells) for cells in columns]
        else:
            parsed = [
                parse_as_fitted(_infer_number_format(reference_cells, name, remedy), cells)
                for reference_cells, cells in zip(_as_text_columns(reference), columns, strict=True)
            ]
    except CellParseError as error:
        row, value = error.cell
        # A row's number within a partition would not help to find it.
        place = f" in row {row}" if reference is None else ""
        raise ValueError(
            f"{name} contains {value[:80]!r}{place}, which {error.fault}. {error.remedy} Keywords "
            "go to open_table; in a frame, convert the column with pandas."
        ) from None
    floats = [np.asarray(column.cast(pa.float64(), safe=False)) for column in parsed]
    return np.column_stack(floats).reshape(values.shape)


def _as_text_columns(values: Array) -> list[pa.Array]:
    """Return each column of a vector or a matrix as Arrow text."""
    matrix = values[:, None] if values.ndim == 1 else values
    return [as_text(decode_dictionary(column)) for column in RawRows.of(matrix).columns]


def _infer_number_format(cells: pa.Array, name: str, remedy: str) -> ColumnFormat:
    """Return the format of a column, which must be one of numbers or booleans."""
    inferrer = FormatInferrer(CellOptions())
    inferrer.add(cells)
    column_format = inferrer.infer()
    if column_format.family != "number" or column_format.kind == "duration":
        raise ValueError(f"{name} holds text, {remedy}")
    return column_format
