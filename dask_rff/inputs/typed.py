"""What the readers of Parquet, Feather and JSON Lines share.

Their values arrive with types, so none is inferred from text as for CSV. Parquet and Feather store
a schema, and Arrow's parser derives one from JSON's syntax. `lazy_table.py` calls the reader.

Each format cuts its table into *parts*, which are runs of rows that become Dask partitions. A part
returns columns in the types that its own file has, and the `TypedReader` casts them to the types
of the whole table.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import pyarrow as pa

from dask_rff.inputs.delimited.options import TableFormat
from dask_rff.inputs.raw import TEXT, decode_dictionary
from dask_rff.storage.files import Snapshot

# A part takes about this much memory. A heuristic.
PART_BYTES = 2**26
# pandas and Dask store an index that has no name under these.
UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


class TypedPart(Protocol):
    """Consecutive rows of one file, which any worker can read."""

    @property
    def file(self) -> Snapshot: ...

    @property
    def n_rows(self) -> int: ...

    def read(self, names: Sequence[str]) -> Iterable[pa.Array | pa.ChunkedArray]:
        """Return these columns, in the types that this file has for them."""


@dataclass(frozen=True)
class TypedReader:
    """Reads the columns of any part, in the types that they have in the whole table."""

    # An integer or boolean field is nullable if its column may have missing values. For other
    # types the flag is not reliable, and does not affect the pandas type.
    schema: pa.Schema
    # The columns that the file's metadata declares to be a pandas index.
    declared_index: tuple[str, ...] = ()
    # This stays empty, since no text is parsed.
    table_format: TableFormat = field(default_factory=TableFormat)

    @property
    def index_names(self) -> tuple[str, ...]:
        """The columns that label the rows.

        Delta, Spark and Polars drop pandas' metadata, so an unnamed index is also found by name.
        """
        names = self.schema.names
        declared = [name for name in self.declared_index if name in names]
        unnamed = [name for name in names if UNNAMED_INDEX.fullmatch(name)]
        return tuple(dict.fromkeys(declared + unnamed))

    def read(
        self, part: TypedPart, names: Sequence[str], verbatim: Collection[str]
    ) -> list[pa.Array]:
        """Return these columns of a part.

        `verbatim` is the columns that the user named in `text=`, which are cast to text.
        """
        columns = []
        for name, values in zip(names, part.read(names), strict=True):
            arrow_type = TEXT if name in verbatim else self.schema.field(name).type
            try:
                columns.append(_cast(values, arrow_type))
            except pa.ArrowException as error:
                raise ValueError(
                    f"The column {name!r} of {part.file} cannot be read as {arrow_type}, which is "
                    f"its type in the whole table: {error}."
                ) from None
        return columns

    def parsing_is_lossy(self, name: str, *, for_text_output: bool) -> bool:
        """Return False: unlike those of a `TextReader`, the values are just what the file holds."""
        return False


def plain_field(original: pa.Field) -> pa.Field:
    """Return a nullable field without dictionary encoding, and with `TEXT` for any string type."""
    arrow_type = original.type
    if pa.types.is_dictionary(arrow_type):
        arrow_type = arrow_type.value_type
    if arrow_type in (pa.string(), pa.string_view()):
        arrow_type = TEXT
    return pa.field(original.name, arrow_type)


def require_distinct_columns(file: Snapshot, schema: pa.Schema) -> None:
    """Raise if a file has two columns of the same name."""
    if len(set(schema.names)) < len(schema):
        raise ValueError(f"{file} has several columns of one name: {schema.names[:50]}.")


def _cast(values: pa.Array, arrow_type: pa.DataType) -> pa.Array:
    """Cast a column, adding or removing dictionary encoding. A column of nulls takes any type."""
    if values.null_count == len(values):
        return pa.nulls(len(values), arrow_type)
    if not pa.types.is_dictionary(arrow_type):
        return decode_dictionary(values).cast(arrow_type)
    if pa.types.is_dictionary(values.type):
        return values.cast(arrow_type)
    return values.cast(arrow_type.value_type).dictionary_encode()
