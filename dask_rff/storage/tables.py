"""Writing a table as one Parquet, CSV or TSV file."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from decimal import Decimal
from functools import partial
from itertools import chain
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from dask_rff.storage.location import Location
from dask_rff.storage.staging import Output, check_file_target
from dask_rff.utils.warning import warn

_PARQUET_NAME = re.compile(r"\.(parquet|parq|pq)$", re.IGNORECASE)
_TEXT_NAME = re.compile(r"\.(csv|tsv)(?:\.(gz|bz2|zst|lz4|xz|zip))?$", re.IGNORECASE)
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}
_FORMULA, _NUMBER = r"^(\s*[-+=@]|[\t\r])", r"^\s*[-+]([\d.,]*([eE][-+]?\d+)?|inf)\s*$"


def is_table_name(location: Location) -> bool:
    """Whether the name of this output asks for a table, and not for a Zarr array."""
    return is_text_name(location) or bool(_PARQUET_NAME.search(location.name))


def is_text_name(location: Location) -> bool:
    return bool(_TEXT_NAME.search(location.name))


def check_table_target(location: Location, overwrite: bool) -> None:
    if (name := _TEXT_NAME.search(location.name)) and name[2] and name[2].lower() not in _CODECS:
        raise ValueError(f"{location} cannot be written. End it in one of {list(_CODECS)} instead.")
    check_file_target(location, overwrite)


def table_output(location: Location, overwrite: bool) -> Output:
    return Output(location, partial(check_table_target, location, overwrite))


def write_draft(output: Output, batches: Iterable[pa.Table]) -> None:
    """Write one or more batches of rows, in the format that the output's name asks for."""
    files, path = output.draft.files()
    with files.open(path, "wb") as file:
        if name := _TEXT_NAME.search(output.location.name.lower()):
            _write_text(
                file, iter(batches), "\t" if name[1] == "tsv" else ",", _CODECS.get(name[2])
            )
        else:
            first = next(rest := iter(batches))
            with pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
                for batch in chain([first], rest):
                    writer.write_table(batch)


def _write_text(
    file: IO[bytes], batches: Iterator[pa.Table], separator: str, codec: str | None
) -> None:
    escaped: dict[str, None] = {}
    with ExitStack() as stack:
        sink = stack.enter_context(pa.CompressedOutputStream(file, codec)) if codec else file
        for number, batch in enumerate(batches):
            names, has_formula = _escape(pa.array(batch.column_names))
            escaped |= {"the header": None} if has_formula else {}
            columns = []
            for name, column in zip(batch.column_names, batch.columns, strict=True):
                if not _is_plain(column.type):
                    column, has_formula = _escape(as_text(column))
                    escaped |= {repr(name): None} if has_formula else {}
                columns.append(column)
            options = pyarrow.csv.WriteOptions(include_header=number == 0, delimiter=separator)
            pyarrow.csv.write_csv(pa.table(columns, names=names.to_pylist()), sink, options)
    if escaped:
        warn(
            f"Text in {', '.join(escaped)} begins like a formula, so ' was put before it to keep "
            "spreadsheets from running it. Parquet output keeps it exact."
        )


def _is_plain(kind: pa.DataType) -> bool:
    """Whether Arrow writes this type exactly, and never as a formula."""
    return pa.types.is_integer(kind) or kind in (pa.float32(), pa.float64(), pa.bool_())


def _escape(text: Any) -> tuple[Any, bool]:
    """Return the text with an apostrophe before each formula, and whether there was one."""
    is_formula = pc.and_not(*(pc.match_substring_regex(text, p) for p in (_FORMULA, _NUMBER)))
    if not pc.any(is_formula).as_py():
        return text, False
    return pc.if_else(is_formula, pc.utf8_replace_slice(text, 0, 0, "'"), text), True


def as_text(values: Any) -> Any:
    """Return a column of any type as text, in which distinct values stay distinct."""
    kind, types = values.type, pa.types
    is_date = types.is_temporal(kind) and not types.is_duration(kind)
    if is_date or _is_plain(kind) or kind in (pa.string(), pa.large_string(), pa.null()):
        return values.cast(pa.large_string())
    return pa.array(map(_text_of, values.to_pylist()), pa.large_string(), size=len(values))


def _text_of(value: Any) -> str | None:
    if isinstance(value, bytes):
        return value.replace(b"\\", b"\\\\").decode(errors="backslashreplace")
    if isinstance(value, list | dict):
        return json.dumps(value, default=_text_of, ensure_ascii=False)
    if isinstance(value, Decimal):
        return f"{value:f}"
    return None if value is None else str(value)
