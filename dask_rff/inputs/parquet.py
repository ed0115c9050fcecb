"""Read a Parquet file, a Parquet folder or a Delta table, a few row groups at a time.

`read_table` calls `open_parquet`, which reads only the files' footers. `folders.py` lists the
files, and `parquet_schema.py` merges their schemas.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyarrow.parquet import FileMetaData, ParquetFile

from dask_rff.inputs.delimited.options import TableFormat
from dask_rff.inputs.delta import TableFiles
from dask_rff.inputs.folders import list_table_files
from dask_rff.inputs.grammar.column_format import ColumnFormat
from dask_rff.inputs.parquet_schema import SchemaBuilder, find_range_indexes
from dask_rff.inputs.typed import PART_BYTES, TypedReader
from dask_rff.storage import files
from dask_rff.storage.files import Snapshot
from dask_rff.storage.location import READABLE_FORMATS, Location

# An encoded row group can be tiny, so each value is taken to need at least a float64 in memory.
_MIN_BYTES_PER_VALUE = 8


@dataclass(frozen=True)
class RowGroups:
    """Consecutive row groups of one file, which become one partition."""

    file: Snapshot
    groups: range
    # This includes any deleted rows.
    n_stored_rows: int
    # The file's value in each partition column.
    partition_values: dict[str, pa.Scalar]
    # These rows' values in each index that pandas stored as a range.
    range_indexes: dict[str, range]
    # From a Delta log: the file's name for each column that has another in the table.
    stored_names: dict[str, str]
    # From a Delta log: the positions of the deleted rows, counted from the first row here.
    deleted_rows: tuple[int, ...]

    @property
    def n_rows(self) -> int:
        return self.n_stored_rows - len(self.deleted_rows)

    def read(self, names: Sequence[str]) -> list[pa.Array | pa.ChunkedArray]:
        """Return these columns, without deleted rows, in the types that this file has for them."""
        stored_names = {name: self.stored_names.get(name, name) for name in names}
        with _open_file(self.file) as parquet_file:
            names_in_file = set(parquet_file.schema_arrow.names)
            names_to_read = [name for name in stored_names.values() if name in names_in_file]
            table = parquet_file.read_row_groups(self.groups, names_to_read, use_threads=False)

        columns = []
        for name in names:
            if stored_names[name] in names_in_file:
                columns.append(table[stored_names[name]])
            else:
                columns.append(self._unstored_column(name))
        if not self.deleted_rows:
            return columns
        current_rows = np.delete(np.arange(self.n_stored_rows), self.deleted_rows)
        return [column.take(current_rows) for column in columns]

    def _unstored_column(self, name: str) -> pa.Array:
        """Return a range index, a partition column, or nulls for a column only in other files."""
        if name in self.range_indexes:
            index = self.range_indexes[name]
            return pa.array(index.start + index.step * np.arange(self.n_stored_rows))
        return pa.repeat(self.partition_values.get(name), self.n_stored_rows)


def open_parquet(
    location: Location, fitted_format: TableFormat, text_names: Iterable[str]
) -> tuple[TypedReader, list[RowGroups]]:
    """Return the reader of a table, and its parts. There is always one part, even without rows.

    The values of partition columns are text in the files' paths. They are parsed as they were in a
    model's `fitted_format`, or left as text if they are among `text_names`.
    """
    expected = fitted_format.column_formats | dict.fromkeys(text_names, ColumnFormat("text"))
    table = list_table_files(location, expected)
    if not table.locations:
        if not location.is_on_web and files.contents(location):
            raise ValueError(f"There is no Parquet file at {location}. {READABLE_FORMATS}")
        raise FileNotFoundError(f"There is no Parquet file at {location}.")

    builder = SchemaBuilder(table)
    parts: list[RowGroups] = []
    for position, file_location in enumerate(table.locations):
        file = Snapshot.of(file_location)
        with _open_file(file) as parquet_file:
            schema = parquet_file.schema_arrow
            metadata = parquet_file.metadata
        builder.add(file, schema, metadata)
        parts += _parts_of_file(file, schema, metadata, table, position)
    filled_parts = [part for part in parts if part.n_rows]
    return builder.reader(), filled_parts or parts[:1]


@contextmanager
def _open_file(file: Snapshot) -> Iterator[ParquetFile]:
    """Open a Parquet file. Arrow's errors within the context become a `ValueError`."""
    with file.open() as stream:
        try:
            # Arrow reads a local file by itself, without holding the GIL.
            source = pa.OSFile(file.address) if file.location.is_local else stream
            # In nanoseconds, Spark's INT96 dates such as 9999-12-31 would overflow.
            with (
                source,
                ParquetFile(source, pre_buffer=False, coerce_int96_timestamp_unit="us") as reader,
            ):
                yield reader
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
            raise ValueError(f"{file} cannot be read as Parquet: {error}") from None


def _parts_of_file(
    file: Snapshot, schema: pa.Schema, metadata: FileMetaData, table: TableFiles, position: int
) -> Iterator[RowGroups]:
    """Yield the parts of the file at this position in the table."""
    partition_values = {name: values[position] for name, values in table.partition_values.items()}
    range_indexes = find_range_indexes(schema, metadata.num_rows)
    stored_names = {
        name: stored_name
        for name, stored_name in (table.stored_names or {}).items()
        if stored_name != name
    }
    deleted = table.deleted_rows.get(position, np.empty(0, int))

    start = 0
    for groups, n_rows in _batch_row_groups(metadata):
        stop = start + n_rows
        deleted_here = deleted[(start <= deleted) & (deleted < stop)] - start
        yield RowGroups(
            file,
            groups,
            n_stored_rows=n_rows,
            partition_values=partition_values,
            range_indexes={name: index[start:stop] for name, index in range_indexes.items()},
            stored_names=stored_names,
            deleted_rows=tuple(deleted_here.tolist()),
        )
        start = stop


def _batch_row_groups(metadata: FileMetaData) -> Iterator[tuple[range, int]]:
    """Yield runs of row groups of about `PART_BYTES`, each with its number of rows.

    A file without row groups gives one empty run.
    """
    if metadata.num_row_groups == 0:
        yield range(0), 0
    first_group = 0
    n_rows = n_bytes = 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        n_rows += group.num_rows
        n_values = group.num_rows * group.num_columns
        n_bytes += max(group.total_byte_size, _MIN_BYTES_PER_VALUE * n_values)
        if n_bytes >= PART_BYTES or number == metadata.num_row_groups - 1:
            yield range(first_group, number + 1), n_rows
            first_group = number + 1
            n_rows = n_bytes = 0
