"""Rows of a table as they came, with text, dates and gaps, held as Arrow columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dask_rff.utils.arrays import Matrix, dense

TEXT = pa.large_string()


@dataclass(frozen=True, eq=False)
class RawRows:
    """Columns by position, which the engine slices, picks and joins as it does a matrix.

    Text has the type `TEXT`, and a categorical column is a dictionary of text.
    """

    columns: tuple[pa.Array, ...]
    n_rows: int

    ndim = 2
    dtype = np.dtype(object)

    @classmethod
    def of(cls, rows: Matrix) -> Self:
        """Convert a pandas frame, or a matrix of any type."""
        if isinstance(rows, cls):
            return rows
        if isinstance(rows, pd.DataFrame):
            return cls(tuple(_from_pandas(column) for _, column in rows.items()), len(rows))
        matrix = dense(rows)
        matrix = matrix.astype(object) if matrix.dtype.kind == "T" else matrix
        native = matrix.dtype.newbyteorder("=")
        return cls(tuple(map(_from_values, np.ascontiguousarray(matrix.T, native))), len(matrix))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        columns = zip(*(part.columns for part in parts), strict=True)
        return cls(tuple(map(_joined, columns)), sum(part.n_rows for part in parts))

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_rows, len(self.columns)

    def __getitem__(self, rows: Any) -> "RawRows":
        """Return a slice of the rows or those with these numbers, or `[:, positions]`."""
        if isinstance(rows, tuple):
            return RawRows(tuple(self.columns[i] for i in rows[1]), self.n_rows)[rows[0]]
        if isinstance(rows, slice):
            taken, n_rows = [c[rows] for c in self.columns], len(range(self.n_rows)[rows])
        else:
            numbers = pa.array(rows, pa.int64())
            taken, n_rows = [column.take(numbers) for column in self.columns], len(numbers)
        return RawRows(tuple(map(_without_unused_levels, taken)), n_rows)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled slice would carry the whole of the buffers that it looks into.
        return RawRows, (tuple(pa.concat_arrays([c]) for c in self.columns), self.n_rows)

    def __sizeof__(self) -> int:
        return sum(column.nbytes for column in self.columns)


def decoded(column: pa.Array) -> pa.Array:
    """Return the values of a categorical column, and any other as it is."""
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def as_text(column: pa.Array) -> pa.Array:
    """Write values as text, with a whole number the same whether it is an integer or a float."""
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float32()) if column.type == pa.float16() else column
        whole = pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), 2.0**63))
        integers = pc.if_else(whole, column, None).cast(pa.int64(), safe=False)
        return pc.coalesce(integers.cast(TEXT), column.cast(TEXT))
    if isinstance(column.type, pa.BaseExtensionType) or pa.types.is_nested(column.type):
        return _written(column.to_pandas())
    try:
        return column.cast(TEXT)
    except pa.ArrowInvalid:
        # Bytes that are not UTF-8, such as hashes.
        return _written(column.to_pylist())


def _written(values: Any) -> pa.Array:
    cells = pd.Series(values, dtype=object)
    return pa.array(list(map(str, cells)), TEXT, mask=cells.isna().to_numpy())


def _from_pandas(column: pd.Series) -> pa.Array:
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes = column.cat.codes.to_numpy()
        levels = _from_pandas(column.cat.categories.to_series())
        return _categorical(pa.array(codes, pa.int32(), mask=codes < 0), levels)
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    return _from_values(column)


def _from_values(values: Any) -> pa.Array:
    if values.dtype.kind == "c":
        raise ValueError("Complex data not supported: split X into its two real parts.")
    try:
        column = pa.array(values, from_pandas=True)
    except OverflowError:
        return _long_integers(values)
    except pa.ArrowException:
        # Objects of several types, such as numbers beside "n/a".
        return _written(values)
    is_date = pa.types.is_date(column.type) or pa.types.is_timestamp(column.type)
    if is_date and values.dtype == object:
        # Arrow goes by the first object, and would drop the others' hours or invent their zones.
        return _written(values)
    if column.type in (pa.string(), pa.binary(), pa.large_binary()):
        # Before its chunks are joined, as a plain string column cannot hold more than 2 GB.
        column = as_text(column)
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if pa.types.is_dictionary(column.type):
        return _categorical(column.indices.cast(pa.int32()), column.dictionary)
    if pa.types.is_floating(column.type) and not isinstance(values.dtype, np.dtype):
        # Arrow has NaN beside its own missing value.
        return pc.if_else(pc.is_nan(column), None, column)
    return as_text(column) if isinstance(column.type, pa.BaseExtensionType) else column


def _categorical(codes: pa.Array, levels: pa.Array) -> pa.Array:
    """Dates stay dates. As levels, every later one would be unseen."""
    if pa.types.is_timestamp(levels.type) or pa.types.is_date(levels.type):
        return levels.take(codes)
    return pa.DictionaryArray.from_arrays(codes, as_text(levels))


def _long_integers(values: Any) -> pa.Array:
    """Integers too long for int64 stay numbers, where their text would be taken for codes."""
    try:
        return pa.array(values, pa.decimal256(76), from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        return _written(values)


def _without_unused_levels(column: pa.Array) -> pa.Array:
    """A few rows of a categorical column should not carry, or work through, a million levels."""
    if pa.types.is_dictionary(column.type) and len(column.dictionary) > len(column):
        return column.dictionary_decode().dictionary_encode()
    return column


def _joined(parts: Sequence[pa.Array]) -> pa.Array:
    """Join parts of a column. They may differ in type, as integers do once one has a gap."""
    types = {part.type for part in parts if part.null_count < len(part)} or {parts[0].type}
    try:
        schemas = [pa.schema([("column", kind)]) for kind in types]
        common = pa.unify_schemas(schemas, promote_options="permissive")[0].type
        return pa.concat_arrays(
            [p.cast(common) if p.null_count < len(p) else pa.nulls(len(p), common) for p in parts]
        )
    except pa.ArrowException:
        return pa.concat_arrays([as_text(part) for part in parts])
