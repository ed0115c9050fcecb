"""Hold the rows of a table *raw*: before encoding, with their text, dates and missing values.

A model with a `TableEncoder` reads X in this form. The engine slices, samples and concatenates
`RawRows` as it does a matrix, and the encoder turns them into numbers inside each task.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dask_rff.utils.arrays import Array, Matrix, dense

# The one Arrow type of all text. Its 64-bit offsets let a column hold more than 2 GB.
TEXT = pa.large_string()
# The greatest precision of Arrow's decimal256.
_MAX_DECIMAL_DIGITS = 76


@dataclass(frozen=True, eq=False)
class RawRows:
    """Rows held as Arrow columns, which are known by position and not by name.

    Text has the type `TEXT`, and a categorical column is a dictionary of `TEXT`. A missing value is
    null, and never NaN.
    """

    columns: tuple[pa.Array, ...]
    n_rows: int

    # With these and `shape`, the rows can be a chunk of a Dask array.
    ndim = 2
    dtype = np.dtype(object)

    @classmethod
    def of(cls, rows: Matrix) -> Self:
        """Convert a pandas frame, or a dense or sparse matrix of any type."""
        if isinstance(rows, cls):
            return rows
        if isinstance(rows, pd.DataFrame):
            return cls(tuple(_from_series(column) for _, column in rows.items()), len(rows))
        matrix = dense(rows)
        # Arrow takes neither NumPy's variable-width strings nor a foreign byte order.
        if matrix.dtype.kind == "T":
            matrix = matrix.astype(object)
        columns = np.ascontiguousarray(matrix.T, dtype=matrix.dtype.newbyteorder("="))
        return cls(tuple(map(_from_values, columns)), len(matrix))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Stack the parts vertically. A column whose type differs among them gets a common one."""
        pieces_of_columns = zip(*(part.columns for part in parts), strict=True)
        columns = tuple(map(_concatenate_column, pieces_of_columns))
        return cls(columns, sum(part.n_rows for part in parts))

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_rows, len(self.columns)

    def __getitem__(
        self, key: slice | Array | Sequence[int] | tuple[slice | Array, Array | Sequence[int]]
    ) -> "RawRows":
        """Select as in NumPy: `[start:stop]`, `[row_numbers]` or `[rows, column_positions]`."""
        if isinstance(key, tuple):
            rows, positions = key
            selected = RawRows(tuple(self.columns[position] for position in positions), self.n_rows)
            return selected[rows]
        if isinstance(key, slice):
            columns = [column[key] for column in self.columns]
            n_rows = len(range(self.n_rows)[key])
        else:
            row_numbers = pa.array(key, pa.int64())
            columns = [column.take(row_numbers) for column in self.columns]
            n_rows = len(row_numbers)
        return RawRows(tuple(map(_drop_unused_categories, columns)), n_rows)

    def __reduce__(self) -> tuple[type["RawRows"], tuple[tuple[pa.Array, ...], int]]:
        # A pickled slice would carry the whole buffers of which it is a view, so it is copied.
        copies = tuple(pa.concat_arrays([column]) for column in self.columns)
        return RawRows, (copies, self.n_rows)

    def __sizeof__(self) -> int:
        return sum(column.nbytes for column in self.columns)


def column_of(value: object) -> pa.Array:
    """Return a column of one row, in the type that the value would have in a pandas frame."""
    return _from_series(pd.Series([value]))


def decode_dictionary(column: pa.Array) -> pa.Array:
    """Return the plain values of a dictionary-encoded column, and any other column unchanged."""
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def as_text(column: pa.Array) -> pa.Array:
    """Convert a column of any type to `TEXT`. The integer 3 and the float 3.0 both become "3"."""
    if pa.types.is_floating(column.type):
        return _floats_as_text(column)
    if isinstance(column.type, pa.BaseExtensionType) or pa.types.is_nested(column.type):
        return _objects_as_text(column.to_pandas())
    try:
        return column.cast(TEXT)
    except pa.ArrowInvalid:
        # Bytes that are not UTF-8, such as hashes.
        return _objects_as_text(column.to_pylist())


def _floats_as_text(column: pa.Array) -> pa.Array:
    """Write floats as text, and those that are whole and fit in int64 as integers."""
    if column.type == pa.float16():
        column = column.cast(pa.float32())
    is_whole = pc.equal(pc.floor(column), column)
    fits_int64 = pc.less(pc.abs(column), 2.0**63)
    integers = pc.if_else(pc.and_(is_whole, fits_int64), column, None).cast(pa.int64(), safe=False)
    return pc.coalesce(integers.cast(TEXT), column.cast(TEXT))


def _objects_as_text(values: pd.Series | Array | list[object]) -> pa.Array:
    """Write each value with Python's `str`. Those that pandas considers missing become null."""
    objects = pd.Series(values, dtype=object)
    return pa.array(list(map(str, objects)), TEXT, mask=objects.isna().to_numpy())


def _from_series(column: pd.Series) -> pa.Array:
    """Convert a pandas column. A period becomes the timestamp of its start."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes = column.cat.codes.to_numpy()
        categories = _from_series(column.cat.categories.to_series())
        return _from_codes(pa.array(codes, pa.int32(), mask=codes < 0), categories)
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    return _from_values(column)


def _from_values(values: pd.Series | Array) -> pa.Array:
    """Convert a vector with Arrow's type inference, or to text where that fails or misleads."""
    if values.dtype.kind == "c":
        raise ValueError("Complex data not supported: split X into its two real parts.")
    try:
        column = pa.array(values, from_pandas=True)
    except OverflowError:
        return _from_long_integers(values)
    except pa.ArrowException:
        # Objects of several types, such as numbers beside "n/a".
        return _objects_as_text(values)

    is_date = pa.types.is_date(column.type) or pa.types.is_timestamp(column.type)
    if is_date and values.dtype == object:
        # Arrow goes by the first object, and would drop the others' hours or invent their zones.
        return _objects_as_text(values)
    if column.type in (pa.string(), pa.binary(), pa.large_binary()):
        # This comes before the chunks are combined, since a plain string column holds only 2 GB.
        column = as_text(column)
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()

    if pa.types.is_dictionary(column.type):
        return _from_codes(column.indices.cast(pa.int32()), column.dictionary)
    if pa.types.is_floating(column.type) and not isinstance(values.dtype, np.dtype):
        # A nullable or Arrow-backed column can hold NaN as well as its own missing value.
        return pc.if_else(pc.is_nan(column), None, column)
    if isinstance(column.type, pa.BaseExtensionType):
        return as_text(column)
    return column


def _from_codes(codes: pa.Array, categories: pa.Array) -> pa.Array:
    """Return a categorical column as a dictionary of text, unless its categories are dates.

    Those stay dates, since as categories every later date would be unseen.
    """
    if pa.types.is_timestamp(categories.type) or pa.types.is_date(categories.type):
        return categories.take(codes)
    return pa.DictionaryArray.from_arrays(codes, as_text(categories))


def _from_long_integers(values: pd.Series | Array) -> pa.Array:
    """Convert integers beyond int64 to decimals. As text they would be taken for identifiers."""
    try:
        return pa.array(values, pa.decimal256(_MAX_DECIMAL_DIGITS), from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        return _objects_as_text(values)


def _drop_unused_categories(column: pa.Array) -> pa.Array:
    """Shrink a dictionary that is longer than its column.

    A few rows of a categorical column should not carry, or work through, a million categories.
    """
    if pa.types.is_dictionary(column.type) and len(column.dictionary) > len(column):
        return column.dictionary_decode().dictionary_encode()
    return column


def _concatenate_column(pieces: Sequence[pa.Array]) -> pa.Array:
    """Concatenate the pieces of a column in their common type, or as text if they have none.

    Types differ when, for example, a missing value has made floats of the integers in one piece. A
    piece with only missing values has no say in the type.
    """
    types = {piece.type for piece in pieces if piece.null_count < len(piece)} or {pieces[0].type}
    try:
        schemas = [pa.schema([("column", arrow_type)]) for arrow_type in types]
        common_type = pa.unify_schemas(schemas, promote_options="permissive")[0].type
        return pa.concat_arrays([_cast_piece(piece, common_type) for piece in pieces])
    except pa.ArrowException:
        return pa.concat_arrays([as_text(piece) for piece in pieces])


def _cast_piece(piece: pa.Array, arrow_type: pa.DataType) -> pa.Array:
    if piece.null_count == len(piece):
        return pa.nulls(len(piece), arrow_type)
    return piece.cast(arrow_type)
