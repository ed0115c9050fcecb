"""Writing a table as one Parquet, CSV or TSV file, for the results of the command line.

The ending of the output's name selects the format. The file is written as a draft, which
`staging.py` then moves into place.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from decimal import Decimal
from functools import partial
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from dask_rff.storage.location import Location
from dask_rff.storage.staging import Output, check_file_target
from dask_rff.utils.warning import warn

_PARQUET_NAME = re.compile(r"\.(parquet|parq|pq)$", re.IGNORECASE)
# xz and zip are recognised only in order to refuse them, as Arrow cannot write them.
_TEXT_NAME = re.compile(
    r"\.(?P<format>csv|tsv)(?:\.(?P<compression>gz|bz2|zst|lz4|xz|zip))?$", re.IGNORECASE
)
# Arrow's name of the codec for each ending that can be written.
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}
# A spreadsheet may run a cell that starts like this as a formula (CSV injection).
_FORMULA_PATTERN = r"^(\s*[-+=@]|[\t\r])"
# A signed number starts like a formula too, but is harmless.
_SIGNED_NUMBER_PATTERN = r"^\s*[-+]([\d.,]*([eE][-+]?\d+)?|inf)\s*$"


def is_table_name(location: Location) -> bool:
    """Whether the name of this output asks for a table, and not for a Zarr array."""
    return is_text_name(location) or bool(_PARQUET_NAME.search(location.name))


def is_text_name(location: Location) -> bool:
    """Whether the name of this output asks for CSV or TSV, compressed or not."""
    return bool(_TEXT_NAME.search(location.name))


def check_table_target(location: Location, overwrite: bool) -> None:
    """Raise unless a table may be written here, with the compression that its name asks for."""
    ending = _TEXT_NAME.search(location.name.lower())
    if ending and ending["compression"] and ending["compression"] not in _CODECS:
        raise ValueError(f"{location} cannot be written. End it in one of {list(_CODECS)} instead.")
    check_file_target(location, overwrite)


def table_output(location: Location, overwrite: bool) -> Output:
    """Return the `Output` through which a table is written to this location."""
    return Output(location, partial(check_table_target, location, overwrite))


def write_draft(output: Output, batches: Iterable[pa.Table]) -> None:
    """Write one or more batches of rows, in the format that the output's name asks for."""
    ending = _TEXT_NAME.search(output.location.name.lower())
    filesystem, path = output.draft.to_fsspec()
    with filesystem.open(path, "wb") as file:
        if ending:
            separator = "\t" if ending["format"] == "tsv" else ","
            _write_text(file, batches, separator, _CODECS.get(ending["compression"]))
        else:
            _write_parquet(file, iter(batches))


def _write_parquet(file: IO[bytes], batches: Iterator[pa.Table]) -> None:
    first_batch = next(batches)
    with pyarrow.parquet.ParquetWriter(file, first_batch.schema) as writer:
        writer.write_table(first_batch)
        for batch in batches:
            writer.write_table(batch)


def _write_text(
    file: IO[bytes], batches: Iterable[pa.Table], separator: str, codec: str | None
) -> None:
    """Write delimited text with a header. Formulas are escaped, with one warning at the end."""
    # A dictionary serves as a set that keeps its order.
    escaped_parts: dict[str, None] = {}
    with ExitStack() as stack:
        sink = stack.enter_context(pa.CompressedOutputStream(file, codec)) if codec else file
        for number, batch in enumerate(batches):
            safe_batch, parts = _prepare_for_text(batch)
            escaped_parts.update(dict.fromkeys(parts))
            options = pyarrow.csv.WriteOptions(include_header=number == 0, delimiter=separator)
            pyarrow.csv.write_csv(safe_batch, sink, options)
    if escaped_parts:
        warn(
            f"Text in {', '.join(escaped_parts)} begins like a formula, so ' was put before it to "
            "keep spreadsheets from running it. Parquet output keeps it exact."
        )


def _prepare_for_text(batch: pa.Table) -> tuple[pa.Table, list[str]]:
    """Return the batch with only numbers and escaped text, and the parts that had a formula."""
    escaped_parts = []
    header, has_formula = _escape_formulas(pa.array(batch.column_names))
    if has_formula:
        escaped_parts.append("the header")

    columns = []
    for name, column in zip(batch.column_names, batch.columns, strict=True):
        if not _is_number_or_boolean(column.type):
            column, has_formula = _escape_formulas(as_text(column))
            if has_formula:
                escaped_parts.append(repr(name))
        columns.append(column)
    return pa.table(columns, names=header.to_pylist()), escaped_parts


def _is_number_or_boolean(arrow_type: pa.DataType) -> bool:
    """Whether this is a type that Arrow writes exactly, and never as a formula."""
    return pa.types.is_integer(arrow_type) or arrow_type in (pa.float32(), pa.float64(), pa.bool_())


def _escape_formulas(texts: pa.Array | pa.ChunkedArray) -> tuple[pa.Array | pa.ChunkedArray, bool]:
    """Return the texts with an apostrophe before each formula, and whether there was any."""
    starts_like_formula = pc.match_substring_regex(texts, _FORMULA_PATTERN)
    is_signed_number = pc.match_substring_regex(texts, _SIGNED_NUMBER_PATTERN)
    is_formula = pc.and_not(starts_like_formula, is_signed_number)
    if not pc.any(is_formula).as_py():
        return texts, False
    with_apostrophe = pc.utf8_replace_slice(texts, start=0, stop=0, replacement="'")
    return pc.if_else(is_formula, with_apostrophe, texts), True


def as_text(values: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return a column of any type as text, in which distinct values stay distinct."""
    arrow_type = values.type
    is_date_or_time = pa.types.is_temporal(arrow_type) and not pa.types.is_duration(arrow_type)
    is_text_or_null = arrow_type in (pa.string(), pa.large_string(), pa.null())
    if is_date_or_time or is_text_or_null or _is_number_or_boolean(arrow_type):
        return values.cast(pa.large_string())
    return pa.array(map(_format_value, values.to_pylist()), pa.large_string(), size=len(values))


def _format_value(value: object) -> str | None:
    """Return the text of a value whose type Arrow's own cast refuses, or writes ambiguously."""
    if value is None:
        return None
    if isinstance(value, bytes):
        # Doubling the backslashes keeps them apart from the escapes of bytes that are not UTF-8.
        return value.replace(b"\\", b"\\\\").decode(errors="backslashreplace")
    if isinstance(value, list | dict):
        return json.dumps(value, default=_format_value, ensure_ascii=False)
    if isinstance(value, Decimal):
        return f"{value:f}"
    return str(value)
