"""Targets and weights that a frame holds as text, read by the grammar of its other columns."""

from dataclasses import replace
from operator import methodcaller

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_rff.inputs.frames import FrameArray, together
from dask_rff.inputs.grammar.spelling import Grammar, Spelling
from dask_rff.inputs.grammar.survey import Survey, Unreadable, read_like
from dask_rff.inputs.opening import Input, holds_text, is_lazy
from dask_rff.inputs.raw import RawRows, as_text, decoded
from dask_rff.utils.arrays import Array, Matrix

# The first rows of a lazy column show how all of it is written.
_SURVEYED_ROWS = 10_000


def parse_numbers(opened: Input, name: str, remedy: str) -> Input:
    """Return a vector or matrix in which any text has become float64, with NaN for gaps.

    `remedy` ends the error for text that is not numbers at all.
    """
    values = opened.values
    if not holds_text(values):
        return opened
    if not is_lazy(values):
        return replace(opened, values=_parsed(values, None, name, remedy))
    if not isinstance(values, FrameArray):
        return opened
    frame = values.frame
    first_rows = frame.partitions[0].map_partitions(methodcaller("head", _SURVEYED_ROWS))
    meta = frame._meta.astype(object).astype(float)
    numbers = frame.map_partitions(_parsed_partition, first_rows, name, remedy, meta=meta)
    return replace(opened, values=together([numbers], [False])[0])


def _parsed_partition(
    partition: pd.DataFrame | pd.Series,
    first_rows: pd.DataFrame | pd.Series,
    name: str,
    remedy: str,
) -> pd.DataFrame | pd.Series:
    numbers = _parsed(partition.to_numpy(object), first_rows.to_numpy(object), name, remedy)
    if partition.ndim == 1:
        return pd.Series(numbers, partition.index, name=partition.name)
    return pd.DataFrame(numbers, partition.index, partition.columns)


def _parsed(values: Matrix, model: Matrix, name: str, remedy: str) -> Array:
    """Read each column in the spelling of the `model` rows, or else in its own."""
    columns = _text_columns(values)
    try:
        if model is None:
            parsed = [_spelling(cells, name, remedy).read(cells) for cells in columns]
        else:
            spellings = (_spelling(cells, name, remedy) for cells in _text_columns(model))
            parsed = list(map(read_like, spellings, columns))
    except Unreadable as error:
        row, value = error.cell
        place = f" in row {row}" if model is None else ""
        raise ValueError(
            f"{name} contains {value[:80]!r}{place}, which {error.fault}. {error.remedy} Keywords "
            "go to open_table; in a frame, convert the column with pandas."
        ) from None
    floats = [column.cast(pa.float64(), safe=False) for column in parsed]
    return np.column_stack([np.asarray(column) for column in floats]).reshape(values.shape)


def _text_columns(values: Matrix) -> list[pa.Array]:
    matrix = values[:, None] if values.ndim == 1 else values
    return [as_text(decoded(column)) for column in RawRows.of(matrix).columns]


def _spelling(cells: pa.Array, name: str, remedy: str) -> Spelling:
    survey = Survey(Grammar())
    survey.add(cells)
    spelling = survey.spelling()
    if spelling.family != "number" or spelling.kind == "duration":
        raise ValueError(f"{name} holds text, {remedy}")
    return spelling
