"""A Feather or Arrow IPC file as typed columns, a few record batches at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa

from dask_rff.inputs.typed import PART_BYTES, TypedReader, plain_field, require_distinct_columns
from dask_rff.storage.files import Snapshot

# A file with a footer begins with these bytes, and a stream does not.
_FILE_MAGIC = b"ARROW1"


@dataclass(frozen=True)
class RecordBatches:
    """Some consecutive record batches of a file."""

    file: Snapshot
    batches: range
    n_rows: int

    def read(self, names: Sequence[str]) -> list[pa.ChunkedArray]:
        with _opened(self.file) as reader:
            batches = _batches(reader, self.batches.start, self.batches.stop)
            return pa.Table.from_batches(batches, reader.schema).select(list(names)).columns


def open_feather(file: Snapshot) -> tuple[TypedReader, list[RecordBatches]]:
    """Read the file once, since its footer has neither the batches' lengths nor their gaps."""
    parts: list[RecordBatches] = []
    with_gaps: set[str] = set()
    start = stop = n_rows = n_bytes = 0
    with _opened(file) as reader:
        schema = reader.schema
        require_distinct_columns(file, schema)
        for stop, batch in enumerate(_batches(reader, 0, None), 1):
            with_gaps.update(name for name in schema.names if batch[name].null_count)
            n_rows += batch.num_rows
            n_bytes += batch.nbytes
            if n_bytes >= PART_BYTES:
                parts.append(RecordBatches(file, range(start, stop), n_rows))
                start, n_rows, n_bytes = stop, 0, 0
    if n_rows or not parts:
        parts.append(RecordBatches(file, range(start, stop), n_rows))
    fields = [_table_field(field).with_nullable(field.name in with_gaps) for field in schema]
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    index_names = tuple(level for level in index if isinstance(level, str))
    return TypedReader(pa.schema(fields), index_names), parts


def _table_field(field: pa.Field) -> pa.Field:
    plain = plain_field(field)
    if pa.types.is_dictionary(field.type) and plain.type != pa.null():
        return plain.with_type(pa.dictionary(pa.int32(), plain.type))
    return plain


@contextmanager
def _opened(file: Snapshot) -> Iterator[pa.RecordBatchFileReader | pa.RecordBatchStreamReader]:
    with file.open() as stream:
        has_footer = stream.read(len(_FILE_MAGIC)) == _FILE_MAGIC
        stream.seek(0)
        try:
            with pa.OSFile(file.address) if file.location.is_local else stream as source:
                options = pa.ipc.IpcReadOptions(use_threads=False)
                open_reader = pa.ipc.open_file if has_footer else pa.ipc.open_stream
                yield open_reader(source, options=options)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
            raise ValueError(f"{file} cannot be read as Feather 2 or Arrow IPC: {error}") from None


def _batches(
    reader: pa.RecordBatchFileReader | pa.RecordBatchStreamReader, start: int, stop: int | None
) -> Iterator[pa.RecordBatch]:
    """A stream has no index of its batches, so the earlier ones are read too."""
    if isinstance(reader, pa.RecordBatchStreamReader):
        return islice(reader, start, stop)
    return map(reader.get_batch, range(reader.num_record_batches)[start:stop])
