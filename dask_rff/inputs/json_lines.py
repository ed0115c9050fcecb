"""Read a JSON Lines file with Arrow's parser, a block of lines at a time. Called by `read_table`.

Each line is one object, and so one row. A key that a line lacks is a missing value.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.json

from dask_rff.inputs.delimited.content import FileText
from dask_rff.inputs.delimited.records import MAX_RECORD_BYTES, copy_to_arrow
from dask_rff.inputs.raw import TEXT
from dask_rff.inputs.typed import TypedReader, plain_field
from dask_rff.storage.files import Snapshot

# The usual size of a block, which becomes one partition. It is that of a CSV file's blocks.
BLOCK_BYTES = 2**24


@dataclass(frozen=True)
class LineBlock:
    """A range of bytes in the text that holds whole lines."""

    text: FileText
    start: int
    size: int
    n_rows: int
    # The types of the whole table. From this block alone, Arrow might infer others.
    schema: pa.Schema

    @property
    def file(self) -> Snapshot:
        return self.text.file

    def read(self, names: Sequence[str]) -> list[pa.ChunkedArray]:
        """Return these columns, in the types of the whole table."""
        selected = pa.schema([self.schema.field(name) for name in names])
        options = pyarrow.json.ParseOptions(selected, unexpected_field_behavior="ignore")
        return _parse(self.file, self.text.read(self.start, self.size), options).columns


def open_json_lines(file: Snapshot) -> tuple[TypedReader, list[LineBlock]]:
    """Return the reader of a file, and its blocks.

    This reads the file once, so that each column's type is that of all its rows.
    """
    text = FileText.of(file, encoding=None)
    blocks = []
    schema = pa.schema([])
    n_present: Counter[str] = Counter()
    for start, data in _read_blocks(text):
        table = _parse(file, data, options=None)
        try:
            block_schema = pa.schema(map(_table_field, table.schema))
            schema = pa.unify_schemas([schema, block_schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise _format_error(file, error) from None
        for name, column in zip(table.column_names, table.columns, strict=True):
            n_present[name] += len(column) - column.null_count
        blocks.append(LineBlock(text, start, len(data), table.num_rows, schema))
    if len(schema) == 0:
        raise ValueError(f"{file} is empty: it has no line with a key and a value.")

    n_rows = sum(block.n_rows for block in blocks)
    fields = [field.with_nullable(n_present[field.name] < n_rows) for field in schema]
    return TypedReader(pa.schema(fields)), [replace(block, schema=schema) for block in blocks]


def _read_blocks(text: FileText) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and the bytes of each block of whole lines that is not blank."""
    start = 0
    size = BLOCK_BYTES
    while True:
        data = text.read(start, size)
        is_last = len(data) < size
        if not is_last:
            data = data[: data.rfind(b"\n") + 1]
        if data.strip():
            yield start, data
        if is_last:
            return
        if not data and size >= MAX_RECORD_BYTES:
            raise ValueError(f"{text} has a line of over {MAX_RECORD_BYTES // 2**20} MiB.")
        start += len(data)
        # If no line ended within the read, try again with a longer one.
        size = BLOCK_BYTES if data else 2 * size


def _table_field(inferred: pa.Field) -> pa.Field:
    """Return a field as the table has it.

    Arrow would drop the time zones of dates, so they stay text, which an encoder parses.
    """
    if pa.types.is_timestamp(inferred.type):
        return inferred.with_type(TEXT)
    return plain_field(inferred)


def _parse(file: Snapshot, data: bytes, options: pyarrow.json.ParseOptions | None) -> pa.Table:
    """Parse a block on this thread. Without `options`, Arrow infers the types."""
    read_options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    source = pa.BufferReader(copy_to_arrow(data))
    try:
        return pyarrow.json.read_json(source, read_options, options)
    except pa.ArrowException as error:
        raise _format_error(file, error) from None


def _format_error(file: Snapshot, error: Exception) -> ValueError:
    return ValueError(
        f"{file} cannot be read as JSON Lines: {str(error).rstrip('.')}. Each line must be one "
        "object, and each key must have one type of value throughout."
    )
