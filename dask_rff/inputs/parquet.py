"""A Parquet file or folder as typed columns, a few row groups at a time."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from dask_rff.inputs.delimited.options import Reading
from dask_rff.inputs.delta import TableFiles
from dask_rff.inputs.folders import current_files
from dask_rff.inputs.grammar.spelling import Spelling
from dask_rff.inputs.typed import PART_BYTES, TypedReader, plain_field, require_distinct_columns
from dask_rff.storage import files
from dask_rff.storage.files import Snapshot
from dask_rff.storage.location import READABLE_FORMATS, Location


@dataclass(frozen=True)
class RowGroups:
    """Some consecutive row groups of one file."""

    file: Snapshot
    groups: range
    n_stored_rows: int
    # The file's value in each partition column.
    keys: dict[str, pa.Scalar]
    # The first value and the step of each index that pandas stored as a range.
    ranges: dict[str, tuple[int, int]]
    # What a Delta log says: the file's name for each column, and the rows here that are deleted.
    stored_names: dict[str, str]
    deleted_rows: tuple[int, ...]

    @property
    def n_rows(self) -> int:
        return self.n_stored_rows - len(self.deleted_rows)

    def read(self, names: Sequence[str]) -> list[pa.Array | pa.ChunkedArray]:
        stored_names = {name: self.stored_names.get(name, name) for name in names}
        with _opened(self.file) as file:
            in_file = set(file.schema_arrow.names)
            wanted = [stored for stored in stored_names.values() if stored in in_file]
            table = file.read_row_groups(self.groups, wanted, use_threads=False)
        columns = [
            table[stored_names[name]] if stored_names[name] in in_file else self._implied(name)
            for name in names
        ]
        if not self.deleted_rows:
            return columns
        kept = np.delete(np.arange(self.n_stored_rows), self.deleted_rows)
        return [column.take(kept) for column in columns]

    def _implied(self, name: str) -> pa.Array:
        """Return a column that the file does not store."""
        if name in self.ranges:
            first, step = self.ranges[name]
            return pa.array(first + step * np.arange(self.n_stored_rows))
        return pa.repeat(self.keys.get(name), self.n_stored_rows)


def open_parquet(
    location: Location, known: Reading, text: Iterable[str]
) -> tuple[TypedReader, list[RowGroups]]:
    """Read the footer of each file, to find its row groups and the type of each column."""
    table = current_files(location, known.spellings | dict.fromkeys(text, Spelling("text")))
    places, keys = table.places, table.keys
    parts: list[RowGroups] = []
    # Each distinct schema, with the first file that has it.
    schemas: dict[pa.Schema, Snapshot] = {}
    with_gaps: set[str] = set()
    levels: set[str] = set()
    index: dict[str, None] = {}
    for number, place in enumerate(places):
        with _opened(file := Snapshot.of(place)) as opened:
            schema, metadata = opened.schema_arrow, opened.metadata
        labels = (schema.pandas_metadata or {}).get("index_columns", [])
        ranges = _index_ranges(labels, schema.names, metadata.num_rows)
        index |= dict.fromkeys([*(name for name in labels if isinstance(name, str)), *ranges])
        fields = [*map(plain_field, schema), *(pa.field(name, pa.int64()) for name in ranges)]
        # pandas writes a column without values as floats, whatever its type in other files.
        empty = _empty_floats(metadata) if len(places) > 1 else set()
        fields = [own.with_type(pa.null()) if own.name in empty else own for own in fields]
        schemas.setdefault(pa.schema(fields), file)
        with_gaps |= _columns_with_gaps(metadata) | empty
        levels |= _categorical_columns(metadata)
        parts += _parts(file, metadata, ranges, table, number)
    if not parts and not location.is_on_web and files.contents(location):
        raise ValueError(f"There is no Parquet file at {location}. {READABLE_FORMATS}")
    if not parts:
        raise FileNotFoundError(f"There is no Parquet file at {location}.")
    everywhere = set.intersection(*(set(schema.names) for schema in schemas)) - with_gaps
    columns = {
        name: pa.field(
            name,
            pa.dictionary(pa.int32(), kind) if name in levels and kind != pa.null() else kind,
            nullable=name not in everywhere,
        )
        for name, kind in _common_types(schemas).items()
    }
    if table.stored_names is not None:
        columns = _under_current_names(columns, table)
    for name, values in keys.items():
        columns.setdefault(
            name, plain_field(pa.field(name, values.type)).with_nullable(values.null_count)
        )
    reader = TypedReader(pa.schema(columns.values()), tuple(index))
    return reader, [part for part in parts if part.n_rows] or parts[:1]


def _under_current_names(columns: dict[str, pa.Field], table: TableFiles) -> dict[str, pa.Field]:
    """Rename a Delta table's columns, leave out the dropped ones, and add any that no file has."""
    assert table.stored_names is not None
    names = {stored: name for name, stored in table.stored_names.items()}
    current = {names[s]: field.with_name(names[s]) for s, field in columns.items() if s in names}
    unwritten = [name for name in table.stored_names if name not in {*current, *table.keys}]
    return current | {name: pa.field(name, pa.null()) for name in unwritten}


@contextmanager
def _opened(file: Snapshot) -> Iterator[Any]:
    # Spark's INT96 dates, such as 9999-12-31, would wrap round in nanoseconds.
    options = {"pre_buffer": False, "coerce_int96_timestamp_unit": "us"}
    with file.open() as stream:
        try:
            # Arrow reads a file on the disk by itself, without holding Python's lock.
            source = pa.OSFile(file.address) if file.location.is_local else stream
            with source, pyarrow.parquet.ParquetFile(source, **options) as opened:
                yield opened
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
            raise ValueError(f"{file} cannot be read as Parquet: {error}") from None


def _categorical_columns(metadata: Any) -> set[str]:
    """Return those that were written as dictionaries, which Arrow restores only for text."""
    if not (written := (metadata.metadata or {}).get(b"ARROW:schema")):
        return set()
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(written)))
    return {field.name for field in schema if pa.types.is_dictionary(field.type)}


def _index_ranges(levels: list[Any], stored: list[str], n_rows: int) -> dict[str, Any]:
    """Return the named levels that pandas stored as a range, unless rows were cut out since."""
    return {
        str(level["name"]): level
        for level in levels
        if isinstance(level, dict)
        and level["name"] not in (None, *stored)
        and len(range(level["start"], level["stop"], level["step"])) == n_rows
    }


def _empty_floats(metadata: Any) -> set[str]:
    groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
    floats = {i: own.path for i, own in enumerate(metadata.schema) if own.physical_type == "DOUBLE"}

    def is_empty(group: Any, position: int) -> bool:
        counts = group.column(position).statistics
        return counts is not None and counts.null_count == group.num_rows

    return {name for i, name in floats.items() if groups and all(is_empty(g, i) for g in groups)}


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
    file: Snapshot, metadata: Any, ranges: dict[str, Any], table: TableFiles, number: int
) -> Iterator[RowGroups]:
    """Yield runs of row groups of the table's file of this number, of about `PART_BYTES` each."""
    keys = {name: values[number] for name, values in table.keys.items()}
    renamed = {name: s for name, s in (table.stored_names or {}).items() if s != name}
    deleted = table.deleted_rows.get(number, np.empty(0, int))
    start = first_row = n_rows = size = 0
    for stop in range(min(1, metadata.num_row_groups), metadata.num_row_groups + 1):
        if stop:
            group = metadata.row_group(stop - 1)
            n_rows += group.num_rows
            size += max(group.total_byte_size, 8 * group.num_rows * group.num_columns)
        if size >= PART_BYTES or stop == metadata.num_row_groups:
            own = {k: (r["start"] + first_row * r["step"], r["step"]) for k, r in ranges.items()}
            deleted_here = deleted[(first_row <= deleted) & (deleted < first_row + n_rows)]
            positions = tuple((deleted_here - first_row).tolist())
            yield RowGroups(file, range(start, stop), n_rows, keys, own, renamed, positions)
            start, first_row, n_rows, size = stop, first_row + n_rows, 0, 0


def _common_types(schemas: dict[pa.Schema, Snapshot]) -> dict[str, pa.DataType]:
    """Return a type for each column that holds its values in every file."""
    found: dict[str, tuple[pa.Field, Snapshot]] = {}
    for schema, file in schemas.items():
        require_distinct_columns(file, schema)
        own = set(schema.names)
        lacking = {name.strip().casefold(): name for name in found if name not in own}
        for new in schema:
            name = new.name if new.name in found else lacking.get(new.name.strip().casefold())
            old, source = found[name] if name is not None else (new, file)
            if (common := _unified(old, new)) is None:
                raise ValueError(
                    f"The files of the table do not fit together: {file} has the column "
                    f"{new.name!r} as {new.type}, but {source} has {old.name!r} as {old.type}."
                )
            found[new.name] = common, source if common == old else file
    return {name: field.type for name, (field, _) in found.items()}


def _unified(old: pa.Field, new: pa.Field) -> pa.Field | None:
    if old == new or old.name != new.name:
        return old if old == new else None
    try:
        schemas = [pa.schema([old]), pa.schema([new])]
        return pa.unify_schemas(schemas, promote_options="permissive")[0]
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return None
