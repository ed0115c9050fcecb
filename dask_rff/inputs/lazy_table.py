"""An open table file of any format, and the Dask DataFrame that reads it.

`read_table` builds a `Table` from a *reader*, which knows the columns and their types, and a list
of *parts*, which are runs of rows that any worker can read. Each part becomes one partition.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import TYPE_CHECKING, Self, TypeAlias, cast

import pandas as pd
import pyarrow as pa

from dask_rff.inputs.delimited.options import TableFormat
from dask_rff.inputs.delimited.reader import TextReader
from dask_rff.inputs.delimited.scan import Block
from dask_rff.inputs.grammar.column_format import ColumnFormat
from dask_rff.inputs.names import match_names
from dask_rff.inputs.raw import TEXT, decode_dictionary
from dask_rff.inputs.typed import UNNAMED_INDEX, TypedPart, TypedReader
from dask_rff.storage.location import Location
from dask_rff.utils.arrays import Array, Data

if TYPE_CHECKING:
    import dask.dataframe as dd
    from dask.dataframe.dask_expr._expr import Expr

# A `TextReader` reads a `Block`, and a `TypedReader` reads a `TypedPart`.
Part: TypeAlias = Block | TypedPart


@dataclass(frozen=True, eq=False)
class Table:
    """A table whose columns and parts are known. Its rows are read on demand."""

    location: Location
    reader: TextReader | TypedReader
    parts: Sequence[Part]
    # The columns that are read as text, exactly as they are written.
    verbatim: frozenset[str] = frozenset()
    # A row with a missing value in one of these columns is left out.
    required: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        """The names of all the columns, including the levels of the index."""
        return self.reader.schema.names

    @property
    def columns(self) -> list[str]:
        """The names without the levels of the index, which are features only if asked for."""
        index_names = self.reader.index_names
        return [name for name in self.names if name not in index_names]

    @property
    def files(self) -> list[str]:
        """The addresses of the files, in the order of their rows."""
        addresses = (
            self.location.address if isinstance(part, Block) else part.file.address
            for part in self.parts
        )
        return list(dict.fromkeys(addresses))

    @property
    def table_format(self) -> TableFormat:
        """How the table is read, for a fitted model to keep."""
        inferred = self.reader.table_format
        verbatim_formats = dict.fromkeys(self.verbatim, ColumnFormat("verbatim"))
        return replace(inferred, column_formats=inferred.column_formats | verbatim_formats)

    def resolve(self, names: Iterable[str]) -> list[str]:
        """Return the table's own names for these, which may differ in case. Raise if one lacks."""
        names = list(names)
        if not names:
            return []
        matches = match_names(names, self.names)
        absent = sorted(set(names) - matches.keys())
        if absent:
            raise ValueError(
                f"{self.location} has no column {absent[:50]}. {self.describe_columns()}"
            )
        return [matches[name] for name in names]

    def describe_columns(self) -> str:
        """Return sentences that list the columns, for an error about one that is absent."""
        description = f"It has {self.names[:50]}."
        if isinstance(self.reader, TextReader):
            description += (
                " If that is not its header, skip the lines above the header, as with "
                "skip_rows=1, or name the separator, as with separator=';'."
            )
        return description

    def dropna(self, names: Iterable[str]) -> Self:
        """Return the table without the rows that have a missing value in any of these columns."""
        return replace(self, required=tuple(names))

    def without_parts(self) -> Self:
        """Return a copy to put in a task. It can read any part, and does not carry them all."""
        return replace(self, parts=())

    def to_dask(self, names: Sequence[str] | None = None) -> "dd.DataFrame":
        """Return these columns, indexed by row number; or else all, with any stored index."""
        # This is imported here so that a process that opens no table is spared its memory.
        import dask.dataframe as dd

        if names is None:
            columns = self.columns
            index_names = [
                name for name in self.reader.index_names if not UNNAMED_INDEX.fullmatch(name)
            ]
        else:
            columns = list(names)
            index_names = []
        read = _PartitionReader(self.without_parts(), tuple(index_names))
        first_rows = list(accumulate((part.n_rows for part in self.parts[:-1]), initial=0))
        meta = dd.utils.clear_known_categories(read(part=None, first_row=0, columns=columns))
        frame = dd.from_map(
            read, self.parts, first_rows, meta=meta, label="read-table", enforce_metadata=False
        )
        # Dask may add a step that would turn decimals and lists into text. This takes it off.
        read_step = next(iter(frame.expr.dependencies()), frame.expr)
        return dd.dask_expr.new_collection(read_step)

    def read_for_copying(
        self, part: Part, names: Sequence[str], *, for_text_output: bool = False
    ) -> pa.Table:
        """Return these columns of a part as the file holds them, to be copied to another file.

        A column stays text if parsing would lose something, such as its unit or, for
        `for_text_output`, the way its numbers are written.
        """
        lossy_names = {
            name
            for name in names
            if self.reader.parsing_is_lossy(name, for_text_output=for_text_output)
        }
        columns = self._read_arrow(part, names, verbatim=self.verbatim | lossy_names)
        rows = pa.table(list(map(decode_dictionary, columns)), names=list(names))
        if not self.required:
            return rows
        is_complete = self.read_pandas(part, self.required).notna().all(axis=1)
        return rows.filter(is_complete.to_numpy())

    def read_pandas(self, part: Part | None, names: Iterable[str]) -> pd.DataFrame:
        """Return these columns of all a part's rows. With no part, return an empty such frame."""
        names = list(dict.fromkeys(names))
        fields = [
            pa.field(name, TEXT) if name in self.verbatim else self.reader.schema.field(name)
            for name in names
        ]
        if part is None or not names:
            columns = [pa.nulls(0, field.type) for field in fields]
        else:
            columns = self._read_arrow(part, names, verbatim=self.verbatim)
        converted = dict(zip(names, map(_to_pandas, columns, fields), strict=True))
        return pd.DataFrame(converted, index=pd.RangeIndex(0 if part is None else part.n_rows))

    def _read_arrow(
        self, part: Part, names: Sequence[str], verbatim: Collection[str]
    ) -> list[pa.Array]:
        """Call the reader. The parts are always of its own kind, which the types do not express."""
        if isinstance(self.reader, TextReader):
            return self.reader.read(cast(Block, part), names, verbatim)
        return self.reader.read(cast(TypedPart, part), names, verbatim)


@dataclass(frozen=True)
class _PartitionReader:
    """The task that reads one partition. Dask passes it only the `columns` that are needed."""

    table: Table
    index_names: tuple[str, ...]

    def __call__(self, part: Part | None, first_row: int, columns: list[str]) -> pd.DataFrame:
        required = list(self.table.required)
        frame = self.table.read_pandas(part, [*self.index_names, *columns, *required])
        frame.index += first_row
        if required:
            frame = frame.dropna(subset=required)
        if self.index_names:
            frame = frame.set_index(list(self.index_names))
        return frame[columns]


def is_dask_frame(data: Data) -> bool:
    """Whether this is a Dask frame or series. It is known by a method, to avoid importing Dask."""
    return hasattr(type(data), "to_dask_array")


def table_format_of(frame: Data) -> TableFormat | None:
    """Return how the file behind a Dask frame was read, or None if it has no `Table` behind it."""
    if not is_dask_frame(frame):
        return None
    for step in frame.expr.walk():
        table = _table_read_by(step)
        if table is not None:
            return table.table_format
    return None


def partition_lengths(step: "Expr") -> list[int]:
    """Return the lengths of the partitions if this step reads whole parts of a `Table`, else []."""
    table = _table_read_by(step)
    if table is None or table.required:
        return []
    # The task's table has no parts. They are the first of the iterables that `from_map` was given.
    parts = step.operand("iterables")[0]
    return [parts[number].n_rows for number in step._partitions]


def _table_read_by(step: "Expr") -> Table | None:
    """Return the table that a step of a Dask expression reads, if it came from `Table.to_dask`."""
    task = step.operand("func") if "func" in step._parameters else None
    return task.table if isinstance(task, _PartitionReader) else None


def _to_pandas(values: pa.Array, field: pa.Field) -> Array | pd.api.extensions.ExtensionArray:
    """Convert a column to a type that depends on its field alone, so that partitions all agree."""
    if pa.types.is_null(field.type):
        return values.cast(pa.float64()).to_numpy(zero_copy_only=False)
    is_integer_or_boolean = pa.types.is_integer(field.type) or pa.types.is_boolean(field.type)
    if pa.types.is_floating(field.type) or (is_integer_or_boolean and not field.nullable):
        return values.to_numpy(zero_copy_only=False)
    return values.to_pandas(date_as_object=False, types_mapper=_nullable_dtype).array


@cache
def _nullable_dtype(arrow_type: pa.DataType) -> pd.api.extensions.ExtensionDtype | None:
    """Return the pandas type of a column that may have missing values, or None for the default."""
    if pa.types.is_integer(arrow_type) or pa.types.is_boolean(arrow_type):
        return pd.Series(dtype=arrow_type.to_pandas_dtype()).convert_dtypes().dtype
    if getattr(arrow_type, "extension_name", "") == "pandas.period":
        return arrow_type.to_pandas_dtype()
    if arrow_type == TEXT:
        return pd.StringDtype("pyarrow")
    # Dask takes the unknown categories of a pandas categorical for text, so only text may be one.
    is_text_categorical = pa.types.is_dictionary(arrow_type) and arrow_type.value_type == TEXT
    is_date_or_duration = pa.types.is_temporal(arrow_type) and not pa.types.is_time(arrow_type)
    return None if is_text_categorical or is_date_or_duration else pd.ArrowDtype(arrow_type)
