"""Read a Feather or Arrow IPC file, a few record batches at a time. Called by `read_table`.

Both of Arrow's IPC formats are read: the file format (Feather 2), and the streaming format.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa

from dask_rff.inputs.typed import PART_BYTES, TypedReader, plain_field, require_distinct_columns
from dask_rff.storage.files import Snapshot

# The file format begins with these bytes, and the streaming format does not.
_FILE_MAGIC = b"ARROW1"


@dataclass(frozen=True)
class RecordBatches:
    """Consecutive record batches of a file, which become one partition."""

    file: Snapshot
    batches: range
    n_rows: int

    def read(self, names: Sequence[str]) -> list[pa.ChunkedArray]:
        """Return these columns, in the types that the file has for them."""
        with _open_ipc(self.file) as reader:
            batches = _read_batches(reader, self.batches.start, self.batches.stop)
            return pa.Table.from_batches(batches, reader.schema).select(list(names)).columns


def open_feather(file: Snapshot) -> tuple[TypedReader, list[RecordBatches]]:
    """Return the reader of a file, and its parts.

    This reads the file once, since its footer has neither the batches' lengths nor their counts of
    missing values.
    """
    with _open_ipc(file) as reader:
        schema = reader.schema
        require_distinct_columns(file, schema)
        parts, incomplete_names = _scan_batches(file, reader)
    fields = [_table_field(field).with_nullable(field.name in incomplete_names) for field in schema]
    index_levels = (schema.pandas_metadata or {}).get("index_columns", [])
    # A level that is not a column's name describes a range, which is not stored.
    index_names = tuple(level for level in index_levels if isinstance(level, str))
    return TypedReader(pa.schema(fields), index_names), parts


def _scan_batches(
    file: Snapshot, reader: pa.RecordBatchFileReader | pa.RecordBatchStreamReader
) -> tuple[list[RecordBatches], set[str]]:
    """Return parts of about `PART_BYTES`, and the names of the columns with missing values."""
    names = reader.schema.names
    parts: list[RecordBatches] = []
    incomplete_names: set[str] = set()
    # The part that is being filled has the batches from `start` to `stop`.
    start = stop = 0
    n_rows = n_bytes = 0
    for batch in _read_batches(reader, start=0, stop=None):
        incomplete_names.update(name for name in names if batch[name].null_count)
        stop += 1
        n_rows += batch.num_rows
        n_bytes += batch.nbytes
        if n_bytes >= PART_BYTES:
            parts.append(RecordBatches(file, range(start, stop), n_rows))
            start = stop
            n_rows = n_bytes = 0
    if n_rows or not parts:
        parts.append(RecordBatches(file, range(start, stop), n_rows))
    return parts, incomplete_names


def _table_field(stored: pa.Field) -> pa.Field:
    """Return a stored field as the table has it. A categorical one gets int32 codes."""
    plain = plain_field(stored)
    if pa.types.is_dictionary(stored.type) and plain.type != pa.null():
        return plain.with_type(pa.dictionary(pa.int32(), plain.type))
    return plain


@contextmanager
def _open_ipc(file: Snapshot) -> Iterator[pa.RecordBatchFileReader | pa.RecordBatchStreamReader]:
    """Open either IPC format. Arrow's errors within the context become a `ValueError`."""
    with file.open() as stream:
        is_file_format = stream.read(len(_FILE_MAGIC)) == _FILE_MAGIC
        stream.seek(0)
        open_reader = pa.ipc.open_file if is_file_format else pa.ipc.open_stream
        try:
            # Arrow reads a local file by itself, without holding the GIL.
            source = pa.OSFile(file.address) if file.location.is_local else stream
            with source:
                yield open_reader(source, options=pa.ipc.IpcReadOptions(use_threads=False))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
            raise ValueError(f"{file} cannot be read as Feather 2 or Arrow IPC: {error}") from None


def _read_batches(
    reader: pa.RecordBatchFileReader | pa.RecordBatchStreamReader, start: int, stop: int | None
) -> Iterator[pa.RecordBatch]:
    """Yield a range of batches. A stream has no index, so its earlier batches are read too."""
    if isinstance(reader, pa.RecordBatchStreamReader):
        return islice(reader, start, stop)
    return map(reader.get_batch, range(reader.num_record_batches)[start:stop])
