"""A Parquet file or folder as typed columns, a few row groups at a time."""

import base64
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from dask_rff.inputs.delimited.options import Reading
from dask_rff.inputs.folders import current_files
from dask_rff.inputs.grammar.spelling import Spelling
from dask_rff.inputs.raw import TEXT, decoded
from dask_rff.storage.files import Snapshot
from dask_rff.storage.location import Location

_PART_BYTES = 2**26


@dataclass(frozen=True)
class RowGroups:
    """Some consecutive row groups of one file."""

    file: Snapshot
    groups: range
    n_rows: int
    # The file's value in each partition column.
    keys: dict[str, pa.Scalar]
    # The first value and the step of each index that pandas stored as a range.
    ranges: dict[str, tuple[int, int]]


@dataclass(frozen=True)
class ParquetReader:
    """Reads the columns of any row groups."""

    schema: pa.Schema
    index: tuple[str, ...]
    reading: Reading = field(default_factory=Reading)

    def read(
        self, part: RowGroups, names: Sequence[str], verbatim: Collection[str]
    ) -> list[pa.Array]:
        """Return the values of these columns, with those in `verbatim` as text."""
        with _opened(part.file) as file:
            stored = set(file.schema_arrow.names)
            wanted = [name for name in names if name in stored]
            found = file.read_row_groups(part.groups, wanted, use_threads=False)
        columns = []
        for name in names:
            kind = TEXT if name in verbatim else self.schema.field(name).type
            try:
                columns.append(_cast(found[name] if name in stored else _implied(part, name), kind))
            except pa.ArrowException as error:
                raise ValueError(
                    f"The column {name!r} of {part.file} cannot be read as {kind}, which is its "
                    f"type in the whole table: {error}."
                ) from None
        return columns

    def changed_by_reading(self, name: str, *, as_text: bool) -> bool:
        return False


def _implied(part: RowGroups, name: str) -> pa.Array:
    """Return a column that the file does not store."""
    if name in part.ranges:
        first, step = part.ranges[name]
        return pa.array(first + step * np.arange(part.n_rows))
    return pa.repeat(part.keys.get(name), part.n_rows)


def _cast(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if pa.types.is_dictionary(kind) and not pa.types.is_dictionary(values.type):
        return values.cast(kind.value_type).dictionary_encode()
    return values.cast(kind) if pa.types.is_dictionary(kind) else decoded(values).cast(kind)


def open_parquet(
    location: Location, known: Reading, text: Iterable[str]
) -> tuple[ParquetReader, list[RowGroups]]:
    """Read the footer of each file, to find its row groups and the type of each column."""
    places, keys = current_files(location, known.spellings | dict.fromkeys(text, Spelling("text")))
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
        fields = [*map(_plain, schema), *(pa.field(name, pa.int64()) for name in ranges)]
        # pandas writes a column without values as floats, whatever its type in other files.
        empty = _empty_floats(metadata) if len(places) > 1 else set()
        fields = [own.with_type(pa.null()) if own.name in empty else own for own in fields]
        schemas.setdefault(pa.schema(fields), file)
        with_gaps |= _columns_with_gaps(metadata) | empty
        levels |= _categorical_columns(metadata)
        parts += _parts(file, metadata, {name: keys[name][number] for name in keys}, ranges)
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
    for name, values in keys.items():
        columns.setdefault(
            name, _plain(pa.field(name, values.type)).with_nullable(values.null_count)
        )
    reader = ParquetReader(pa.schema(columns.values()), tuple(filter(columns.__contains__, index)))
    return reader, [part for part in parts if part.n_rows] or parts[:1]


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


def _plain(field: pa.Field) -> pa.Field:
    """Return the field with one type for all kinds of text, so that files agree."""
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    return pa.field(field.name, TEXT if kind in (pa.string(), pa.string_view()) else kind)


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
    file: Snapshot, metadata: Any, keys: dict[str, pa.Scalar], ranges: dict[str, Any]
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


def _common_types(schemas: dict[pa.Schema, Snapshot]) -> dict[str, pa.DataType]:
    """Return a type for each column that holds its values in every file."""
    found: dict[str, tuple[pa.Field, Snapshot]] = {}
    for schema, file in schemas.items():
        if len(own := set(schema.names)) < len(schema):
            raise ValueError(f"{file} has several columns of one name: {schema.names[:50]}.")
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
