"""Reading the tables whose files record their own types: Parquet, Arrow and JSON Lines."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import pyarrow as pa

from dask_rff.inputs.delimited.options import Reading
from dask_rff.inputs.raw import TEXT, decoded
from dask_rff.storage.files import Snapshot

# A part of a table takes about this much memory.
PART_BYTES = 2**26
# pandas and Dask store an index that has no name under these.
UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


class Part(Protocol):
    """Consecutive rows of one file, which any worker can read."""

    @property
    def file(self) -> Snapshot: ...

    @property
    def n_rows(self) -> int: ...

    def read(self, names: Sequence[str]) -> Iterable[pa.Array | pa.ChunkedArray]:
        """Return these columns, in the types that this file has for them."""


@dataclass(frozen=True)
class TypedReader:
    """Gives the columns of any part the types that they have in the whole table."""

    schema: pa.Schema
    # The columns that the file's metadata declares to be a pandas index.
    declared_index: tuple[str, ...] = ()
    reading: Reading = field(default_factory=Reading)

    @property
    def index(self) -> tuple[str, ...]:
        """Delta, Spark and Polars drop pandas' metadata, so an unnamed index is found by name."""
        names = self.schema.names
        declared = (name for name in self.declared_index if name in names)
        return tuple(dict.fromkeys([*declared, *filter(UNNAMED_INDEX.fullmatch, names)]))

    def read(self, part: Part, names: Sequence[str], verbatim: Collection[str]) -> list[pa.Array]:
        """Return the values of these columns, with those in `verbatim` as text."""
        columns = []
        for name, values in zip(names, part.read(names), strict=True):
            kind = TEXT if name in verbatim else self.schema.field(name).type
            try:
                columns.append(_cast(values, kind))
            except pa.ArrowException as error:
                raise ValueError(
                    f"The column {name!r} of {part.file} cannot be read as {kind}, which is its "
                    f"type in the whole table: {error}."
                ) from None
        return columns

    def changed_by_reading(self, name: str, *, as_text: bool) -> bool:
        return False


def plain_field(field: pa.Field) -> pa.Field:
    """Return the field without a dictionary, and with one type for all kinds of text."""
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    return pa.field(field.name, TEXT if kind in (pa.string(), pa.string_view()) else kind)


def require_distinct_columns(file: Snapshot, schema: pa.Schema) -> None:
    if len(set(schema.names)) < len(schema):
        raise ValueError(f"{file} has several columns of one name: {schema.names[:50]}.")


def _cast(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if pa.types.is_dictionary(kind) and not pa.types.is_dictionary(values.type):
        return values.cast(kind.value_type).dictionary_encode()
    return values.cast(kind) if pa.types.is_dictionary(kind) else decoded(values).cast(kind)
