"""A JSON Lines file as typed columns, a block of lines at a time. Arrow parses each block."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.json

from dask_rff.inputs.delimited.content import Content
from dask_rff.inputs.delimited.records import LONGEST_RECORD
from dask_rff.inputs.raw import TEXT
from dask_rff.inputs.typed import TypedReader, plain_field
from dask_rff.storage.files import Snapshot

BLOCK_BYTES = 2**24


@dataclass(frozen=True)
class Lines:
    """A run of whole lines in the text."""

    text: Content
    start: int
    size: int
    n_rows: int
    # The types of the whole table, which one block alone might infer otherwise.
    schema: pa.Schema | None = None

    @property
    def file(self) -> Snapshot:
        return self.text.file

    def read(self, names: Sequence[str]) -> list[pa.ChunkedArray]:
        assert self.schema is not None
        wanted = pa.schema([self.schema.field(name) for name in names])
        options = pyarrow.json.ParseOptions(wanted, unexpected_field_behavior="ignore")
        return _parse(self.file, self.text.read(self.start, self.size), options).columns


def open_json_lines(file: Snapshot) -> tuple[TypedReader, list[Lines]]:
    """Read the file once, so that each column's type is that of all its rows."""
    text = Content.of(file, None)
    blocks: list[Lines] = []
    schema = pa.schema([])
    n_present: dict[str, int] = {}
    for start, data in _blocks(text):
        table = _parse(file, data, None)
        try:
            block_schema = pa.schema(map(_text_for_dates, table.schema))
            schema = pa.unify_schemas([schema, block_schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise _unreadable(file, error) from None
        for name, column in zip(table.column_names, table.columns, strict=True):
            n_present[name] = n_present.get(name, 0) + len(column) - column.null_count
        blocks.append(Lines(text, start, len(data), table.num_rows))
    if not len(schema):
        raise ValueError(f"{file} is empty: it has no line with a key and a value.")
    n_rows = sum(block.n_rows for block in blocks)
    fields = [field.with_nullable(n_present[field.name] < n_rows) for field in schema]
    return TypedReader(pa.schema(fields)), [replace(block, schema=schema) for block in blocks]


def _blocks(text: Content) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and the bytes of each run of whole lines that is not blank."""
    start, size = 0, BLOCK_BYTES
    while True:
        data = text.read(start, size)
        is_last = len(data) < size
        if not is_last:
            data = data[: data.rfind(b"\n") + 1]
        if data.strip():
            yield start, data
        if is_last:
            return
        if not data and size >= LONGEST_RECORD:
            raise ValueError(f"{text} has a line of over {LONGEST_RECORD // 2**20} MiB.")
        start += len(data)
        size = BLOCK_BYTES if data else 2 * size


def _text_for_dates(field: pa.Field) -> pa.Field:
    """Arrow would drop the time zones of dates, so they stay text, which an encoder reads."""
    return field.with_type(TEXT) if pa.types.is_timestamp(field.type) else plain_field(field)


def _parse(file: Snapshot, data: bytes, options: pyarrow.json.ParseOptions | None) -> pa.Table:
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    # Arrow's threads may outlive the call, and must not be left holding Python's memory.
    copy = pa.BufferOutputStream()
    copy.write(data)
    try:
        return pyarrow.json.read_json(pa.BufferReader(copy.getvalue()), reading, options)
    except pa.ArrowException as error:
        raise _unreadable(file, error) from None


def _unreadable(file: Snapshot, error: Exception) -> ValueError:
    return ValueError(
        f"{file} cannot be read as JSON Lines: {str(error).rstrip('.')}. Each line must be one "
        "object, and each key must have one type of value throughout."
    )
