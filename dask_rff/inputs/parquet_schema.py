"""Work out one schema for a table from the footers of its Parquet files. Called by `parquet.py`.

Files may have different columns, and different types for one column. The table has all the
columns, each in a type that holds its values in every file.

A field's `nullable` flag is reliable only for integers and booleans, whose pandas type depends on
it. A column of floats or strings may have missing values and still get `nullable=False`.
"""

import base64
from typing import NamedTuple

import pyarrow as pa
from pyarrow.parquet import FileMetaData, RowGroupMetaData

from dask_rff.inputs.delta import TableFiles
from dask_rff.inputs.typed import TypedReader, plain_field, require_distinct_columns
from dask_rff.storage.files import Snapshot


class SchemaBuilder:
    """Collects what each footer says of the columns. Call `add` for each file, then `reader`."""

    def __init__(self, table: TableFiles) -> None:
        self._table = table
        # Each distinct schema, with the first file that has it.
        self._schemas: dict[pa.Schema, Snapshot] = {}
        # Integers and booleans that may have nulls, and floats that are all null in some file.
        self._names_to_mark_nullable: set[str] = set()
        self._categorical_names: set[str] = set()
        # The levels of a pandas index. The dictionary serves as an ordered set.
        self._index_names: dict[str, None] = {}

    def add(self, file: Snapshot, schema: pa.Schema, metadata: FileMetaData) -> None:
        """Take one file's footer into account."""
        range_names = list(find_range_indexes(schema, metadata.num_rows))
        stored_levels = [level for level in _index_levels(schema) if isinstance(level, str)]
        self._index_names |= dict.fromkeys(stored_levels + range_names)

        # pandas writes a column without values as floats, whatever its type in other files.
        has_other_files = len(self._table.locations) > 1
        empty_names = _empty_float_columns(metadata) if has_other_files else set()
        fields = [
            pa.field(field.name, pa.null()) if field.name in empty_names else plain_field(field)
            for field in schema
        ]
        fields += [pa.field(name, pa.int64()) for name in range_names]
        self._schemas.setdefault(pa.schema(fields), file)
        self._names_to_mark_nullable |= _maybe_null_integers_and_booleans(metadata) | empty_names
        self._categorical_names |= _categorical_columns(metadata)

    def reader(self) -> TypedReader:
        """Return the reader with the table's schema, or raise if the files do not fit together."""
        in_every_file = set.intersection(*(set(schema.names) for schema in self._schemas))
        fields = {}
        for name, arrow_type in _common_types(self._schemas).items():
            if name in self._categorical_names and arrow_type != pa.null():
                arrow_type = pa.dictionary(pa.int32(), arrow_type)
            is_marked_nullable = name in self._names_to_mark_nullable or name not in in_every_file
            fields[name] = pa.field(name, arrow_type, nullable=is_marked_nullable)

        if self._table.stored_names is not None:
            fields = self._apply_delta_names(fields, self._table.stored_names)
        for name, values in self._table.partition_values.items():
            # A partition column that is also in the files is read from them.
            if name not in fields:
                field = plain_field(pa.field(name, values.type))
                fields[name] = field.with_nullable(values.null_count > 0)
        return TypedReader(pa.schema(fields.values()), tuple(self._index_names))

    def _apply_delta_names(
        self, stored_fields: dict[str, pa.Field], stored_names: dict[str, str]
    ) -> dict[str, pa.Field]:
        """Rename a Delta table's columns, leave out dropped ones, and add any that no file has."""
        current_names = {stored_name: name for name, stored_name in stored_names.items()}
        fields = {}
        for stored_name, field in stored_fields.items():
            if stored_name in current_names:
                name = current_names[stored_name]
                fields[name] = field.with_name(name)
        for name in stored_names:
            if name not in fields and name not in self._table.partition_values:
                fields[name] = pa.field(name, pa.null())
        return fields


class _MergedField(NamedTuple):
    """A column's type in the files so far, and the file that last changed it."""

    field: pa.Field
    source: Snapshot


def find_range_indexes(schema: pa.Schema, n_rows: int) -> dict[str, range]:
    """Return the values of each named `RangeIndex`, which pandas stores only in the metadata.

    A range of another length than the file is stale, as rows were cut out since, and is ignored.
    """
    ranges = {}
    for level in _index_levels(schema):
        if isinstance(level, dict) and level["name"] not in (None, *schema.names):
            values = range(level["start"], level["stop"], level["step"])
            if len(values) == n_rows:
                ranges[str(level["name"])] = values
    return ranges


def _index_levels(schema: pa.Schema) -> list[object]:
    """Return pandas' record of each level of the index: a column's name, or a dict for a range."""
    return (schema.pandas_metadata or {}).get("index_columns", [])


def _categorical_columns(metadata: FileMetaData) -> set[str]:
    """Return the columns that were written as dictionaries. Arrow restores only those of text."""
    encoded_schema = (metadata.metadata or {}).get(b"ARROW:schema")
    if not encoded_schema:
        return set()
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded_schema)))
    return {field.name for field in schema if pa.types.is_dictionary(field.type)}


def _empty_float_columns(metadata: FileMetaData) -> set[str]:
    """Return the float64 columns whose statistics show that every value is missing."""
    groups = _row_groups(metadata)
    if not groups:
        return set()
    return {
        column.path
        for position, column in enumerate(metadata.schema)
        if column.physical_type == "DOUBLE"
        and all(_null_count(group, position) == group.num_rows for group in groups)
    }


def _maybe_null_integers_and_booleans(metadata: FileMetaData) -> set[str]:
    """Return the integer and boolean columns that have nulls, or whose null count is unknown.

    Only for those types does a missing value change the pandas type.
    """
    groups = [group for group in _row_groups(metadata) if group.num_rows]
    names = set()
    for position, column in enumerate(metadata.schema):
        is_optional = column.max_definition_level > 0
        if not is_optional or column.physical_type not in ("INT32", "INT64", "BOOLEAN"):
            continue
        if any(_null_count(group, position) != 0 for group in groups):
            names.add(column.path)
    return names


def _row_groups(metadata: FileMetaData) -> list[RowGroupMetaData]:
    return [metadata.row_group(number) for number in range(metadata.num_row_groups)]


def _null_count(group: RowGroupMetaData, position: int) -> int | None:
    """Return a column's number of nulls in a row group, or None if the writer did not record it."""
    statistics = group.column(position).statistics
    if statistics is None or not statistics.has_null_count:
        return None
    return statistics.null_count


def _common_types(schemas: dict[pa.Schema, Snapshot]) -> dict[str, pa.DataType]:
    """Return a type for each column that holds its values in every file.

    Raises if there is none. It also raises if a file seems to have renamed a column in letter case
    or spacing alone, which would otherwise give two half-empty columns.
    """
    merged: dict[str, _MergedField] = {}
    for schema, file in schemas.items():
        require_distinct_columns(file, schema)
        names_here = set(schema.names)
        absent_by_key = {_name_key(name): name for name in merged if name not in names_here}
        for field in schema:
            if field.name in merged:
                earlier = merged[field.name]
            elif _name_key(field.name) in absent_by_key:
                earlier = merged[absent_by_key[_name_key(field.name)]]
            else:
                merged[field.name] = _MergedField(field, file)
                continue
            common = _unify_fields(earlier.field, field)
            if common is None:
                raise ValueError(
                    f"The files of the table do not fit together: {file} has the column "
                    f"{field.name!r} as {field.type}, but {earlier.source} has "
                    f"{earlier.field.name!r} as {earlier.field.type}."
                )
            if common != earlier.field:
                merged[field.name] = _MergedField(common, file)
    return {name: column.field.type for name, column in merged.items()}


def _name_key(name: str) -> str:
    return name.strip().casefold()


def _unify_fields(first: pa.Field, second: pa.Field) -> pa.Field | None:
    """Return a field that holds the values of both, or None if their names or types conflict."""
    if first == second:
        return first
    if first.name != second.name:
        return None
    try:
        schemas = [pa.schema([first]), pa.schema([second])]
        return pa.unify_schemas(schemas, promote_options="permissive")[0]
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return None
