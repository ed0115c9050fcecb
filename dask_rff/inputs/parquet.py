"""A Parquet file or folder as typed columns, a few row groups at a time."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
from dask.utils import natural_sort_key

from dask_rff.inputs.delimited.cells import TEXT, convert, type_of
from dask_rff.inputs.delimited.options import TextOptions
from dask_rff.storage.files import Snapshot, children
from dask_rff.storage.location import Location
from dask_rff.utils.warning import warn

_PART_BYTES = 2**26
_PARQUET_NAME = re.compile(r"\.(parquet|parq|pq)(\.(gz|gzip|brotli|snappy|zst|zstd|lz4))?$", re.I)
_UNFINISHED_NAME = re.compile(r"(\.(tmp|temp|bak|part|partial|inprogress|_COPYING_)|~)$", re.I)
_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class RowGroups:
    """Some consecutive row groups of one file."""

    file: Snapshot
    groups: range
    n_rows: int
    # The values that the names of the file's folders give.
    keys: dict[str, str | None]
    # The first value and the step of each index that pandas stored as a range.
    ranges: dict[str, tuple[int, int]]


@dataclass(frozen=True)
class ParquetReader:
    """Reads the columns of any row groups."""

    schema: pa.Schema
    index: tuple[str, ...]

    def read(self, part: RowGroups, names: Sequence[str], text: frozenset[str]) -> list[pa.Array]:
        """Return the values of these columns, reading those in `text` as text."""
        with _opened(part.file) as file:
            stored = set(file.schema_arrow.names)
            wanted = [name for name in names if name in stored]
            found = file.read_row_groups(part.groups, wanted, use_threads=False)
        columns = []
        for name in names:
            kind = TEXT if name in text else self.schema.field(name).type
            columns.append(found[name].cast(kind) if name in stored else _implied(part, name, kind))
        return columns

    # Parquet's values are exact as they are.
    exact = read


def _implied(part: RowGroups, name: str, kind: pa.DataType) -> pa.Array:
    """Return a column that the file does not store."""
    if name in part.ranges:
        first, step = part.ranges[name]
        return pa.array(first + step * np.arange(part.n_rows)).cast(kind)
    if (key := part.keys.get(name)) is None:
        return pa.nulls(part.n_rows, kind)
    value = pa.array([key])
    return pa.repeat(
        (value if kind == TEXT else convert(value, kind, TextOptions())).cast(kind)[0], part.n_rows
    )


def has_parquet_name(name: str) -> bool:
    return bool(_PARQUET_NAME.search(name))


def parquet_files(location: Location) -> Iterator[Location]:
    """Yield the Parquet files here or below, with part 2 before part 10."""
    files, path = location.files()
    if files.isfile(path):
        found = [path]
    elif files.isdir(path):
        # Arrow passes over the files and folders whose names begin with "." or "_".
        found = pyarrow.dataset.dataset(path, pa.schema([]), "parquet", files).files
    else:
        return
    for name in sorted(found, key=natural_sort_key):
        file = location / name.removeprefix(path).lstrip("/")
        if has_parquet_name(file.file_name):
            yield file
        elif name == path or not _UNFINISHED_NAME.search(name):
            with files.open(name, block_size=4) as opened:
                is_parquet = opened.read(4) == b"PAR1"
            if is_parquet:
                yield file


def open_parquet(location: Location) -> tuple[ParquetReader, list[RowGroups]]:
    """Read the footer of each file, to find its row groups and the type of each column."""
    parts: list[RowGroups] = []
    schemas: list[pa.Schema] = []
    with_gaps: set[str] = set()
    index: dict[str, None] = {}
    for place in parquet_files(location):
        with _opened(file := Snapshot.of(place)) as opened:
            schema, metadata = opened.schema_arrow, opened.metadata
        levels = (schema.pandas_metadata or {}).get("index_columns", [])
        ranges = _index_ranges(levels, schema.names, metadata.num_rows)
        index |= dict.fromkeys([*(name for name in levels if isinstance(name, str)), *ranges])
        fields = [*map(_plain, schema), *(pa.field(name, pa.int64()) for name in ranges)]
        if (schema := pa.schema(fields)) not in schemas[-1:]:
            schemas.append(schema)
        with_gaps |= _columns_with_gaps(metadata)
        parts += _parts(file, metadata, _keys(location, place), ranges)
    if not parts:
        raise FileNotFoundError(f"There is no Parquet file at {location}.")
    if not location.is_on_web and "_delta_log" in children(location):
        warn(f"{location} is a Delta table, whose files may hold deleted rows. All are read.")
    schema = _common_schema(location, schemas, with_gaps, parts)
    reader = ParquetReader(schema, tuple(name for name in index if name in schema.names))
    return reader, [part for part in parts if part.n_rows] or parts[:1]


@contextmanager
def _opened(file: Snapshot) -> Iterator[Any]:
    with file.open() as stream:
        try:
            # Arrow reads a file on the disk by itself, without holding Python's lock.
            source = pa.OSFile(file.address) if file.location.is_local else stream
            with source, pyarrow.parquet.ParquetFile(source, pre_buffer=False) as opened:
                yield opened
        except (pa.ArrowInvalid, OSError) as error:
            raise ValueError(f"{file} cannot be read as Parquet: {error}") from None


def _plain(field: pa.Field) -> pa.Field:
    """Return the field with one type for all kinds of text, so that files agree."""
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    return pa.field(field.name, TEXT if kind in (pa.string(), pa.string_view()) else kind)


def _index_ranges(levels: list[Any], stored: list[str], n_rows: int) -> dict[str, Any]:
    """Return the named levels that pandas stored as a range, unless rows were cut out since."""
    return {
        str(level["name"]): level
        for level in levels
        if isinstance(level, dict)
        and level["name"] not in (None, *stored)
        and len(range(level["start"], level["stop"], level["step"])) == n_rows
    }


def _keys(root: Location, file: Location) -> dict[str, str | None]:
    folders = posixpath.dirname(file.address.removeprefix(root.address)).split("/")
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    return {unquote(key): None if value == _NULL_KEY else unquote(value) for key, value in pairs}


def _columns_with_gaps(metadata: Any) -> set[str]:
    """Return the columns of integers or booleans that the statistics do not show to be full."""
    groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
    found = set()
    for position, column in enumerate(metadata.schema):
        if column.physical_type in ("INT32", "INT64", "BOOLEAN") and column.max_definition_level:
            counts = (group.column(position).statistics for group in groups if group.num_rows)
            if any(c is None or not c.has_null_count or c.null_count for c in counts):
                found.add(column.path)
    return found


def _parts(
    file: Snapshot, metadata: Any, keys: dict[str, str | None], ranges: dict[str, Any]
) -> Iterator[RowGroups]:
    """Yield runs of row groups that take about `_PART_BYTES` in memory."""
    start = first_row = n_rows = size = 0
    for stop in range(min(1, metadata.num_row_groups), metadata.num_row_groups + 1):
        if stop:
            group = metadata.row_group(stop - 1)
            n_rows += group.num_rows
            size += max(group.total_byte_size, 8 * group.num_rows * group.num_columns)
        if size >= _PART_BYTES or stop == metadata.num_row_groups:
            own = {k: (r["start"] + first_row * r["step"], r["step"]) for k, r in ranges.items()}
            yield RowGroups(file, range(start, stop), n_rows, keys, own)
            start, first_row, n_rows, size = stop, first_row + n_rows, 0, 0


def _common_schema(
    location: Location, schemas: list[pa.Schema], with_gaps: set[str], parts: list[RowGroups]
) -> pa.Schema:
    """Return the columns of all the files, and then those that only the folders' names give."""
    try:
        stored = pa.unify_schemas(schemas, promote_options="permissive")
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise ValueError(f"The columns of {location} do not fit together: {error}") from None
    everywhere = set.intersection(*(set(schema.names) for schema in schemas)) - with_gaps
    fields = {field.name: field.with_nullable(field.name not in everywhere) for field in stored}
    for name in dict.fromkeys(name for part in parts for name in part.keys if name not in fields):
        values = pa.array({part.keys.get(name) for part in parts}, pa.string())
        kind = type_of(values.drop_null(), TextOptions())
        if kind == pa.float64() and all(key.isdigit() for key in values.drop_null().to_pylist()):
            # These integers are too long for int64, and a float would round them.
            kind = TEXT
        fields[name] = pa.field(name, kind, nullable=values.null_count > 0)
    return pa.schema(fields.values())
