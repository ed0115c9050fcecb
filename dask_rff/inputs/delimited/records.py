"""Cutting a text into blocks of whole records, and a block into cells."""

import codecs
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv

from dask_rff.inputs.delimited.content import Content, Transposed

BLOCK_BYTES = 2**24
_LONGEST_RECORD = 2**26
_HEAD_BYTES = 2**16
_LINE_END = re.compile(rb"\r\n?|\n")

# DuckDB sees only a copy of the first lines, under a name of ours.
_OFFLINE: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "threads": 1,
}
_SNIFF = """
    SELECT Delimiter, Escape, len(Columns) FROM sniff_csv(
        $file, delim = $separator, quote = '"', comment = '', header = true, skip = 0,
        all_varchar = true, ignore_errors = $lenient, max_line_size = $size, buffer_size = 4 * $size
    )
"""


class RaggedRecord(Exception):
    """A record has another number of fields than the header."""

    def __init__(self, text: str, n_fields: int) -> None:
        self.text, self.n_fields = text, n_fields


@dataclass(frozen=True)
class Dialect:
    """How fields are separated, and whether a backslash escapes a quotation mark."""

    separator: str = ","
    backslashes: bool = False

    def whole_records(self, data: bytes, *, first_only: bool = False) -> int:
        """Return the length of the records that end within `data`, which starts with one."""
        if b'"' not in data and not first_only:
            return max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        inside = rb'[^"\\]++|\\.|""' if self.backslashes else rb'[^"]++|""'
        before = rb"[^%s\r\n]" % re.escape(self.separator.encode())
        # A quotation mark opens a field only at the field's start. Elsewhere it is a character.
        record = rb'(?:[^"\r\n]++|(?<!%s)"(?:%s)*+"|(?<=%s)")*+(?:\r\n?|\n)' % (
            before,
            inside,
            before,
        )
        found = re.match(record if first_only else b"(?:%s)*+" % record, data, re.DOTALL)
        return found.end() if found else 0

    def fields(self, record: bytes) -> list[str]:
        """Return the fields of one record."""
        return [column[0].as_py() for column in self.cells(record, None).columns]

    def cells(self, data: bytes, width: int | None, wanted: list[int] | None = None) -> pa.Table:
        """Return the `wanted` columns of whole records as text. Blank lines are passed over."""
        ragged: list[RaggedRecord] = []

        def on_ragged(row: Any) -> str:
            if not row.text.strip(f" \t\x1a{self.separator}"):
                return "skip"
            ragged.append(RaggedRecord(row.text, row.actual_columns))
            return "error"

        names = [f"f{i}" for i in range(width or data.count(self.separator.encode()) + 1)]
        reading = pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=len(data) + 2,
            column_names=names if width else None,
            autogenerate_column_names=not width,
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self.separator,
            escape_char="\\" if self.backslashes else False,
            newlines_in_values=True,
            invalid_row_handler=on_ragged,
        )
        chosen = None if wanted is None else [names[i] for i in wanted]
        as_text = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(chosen or names, pa.string()), include_columns=chosen
        )
        # Arrow's threads may outlive the call, and must not be left holding Python's memory.
        (own := pa.BufferOutputStream()).writelines([data, b"\n"])
        try:
            return pyarrow.csv.read_csv(own.getvalue(), reading, parsing, as_text)
        except pa.ArrowInvalid as error:
            raise (ragged[0] if ragged else error) from None


def start_of_table(text: Content, skip_rows: int) -> int:
    """Return the offset that follows the byte-order mark, the skipped lines and any blank ones."""
    start = len(codecs.BOM_UTF8) if text.read(0, 3) == codecs.BOM_UTF8 else 0
    while head := text.read(start, _HEAD_BYTES):
        lines = head.splitlines(keepends=True)
        # The last line of a full read may be cut short, even between CR and LF.
        for line in lines[:-1] or lines:
            if skip_rows <= 0 and line.strip(b" \t\r\n,;"):
                return start
            start, skip_rows = start + len(line), skip_rows - line.endswith((b"\r", b"\n"))
    return start


def sniff(text: Content, start: int, separator: str | None) -> Dialect | None:
    """Return the dialect that DuckDB finds from `start` on, if it finds two columns or more."""
    size = _HEAD_BYTES
    while len(lines := (head := text.read(start, size)).splitlines()) < 5 and len(head) == size:
        if (size := 4 * size) > _LONGEST_RECORD:
            break
    lines = lines[:-1] if len(head) == size else lines
    sample = b"\n".join(line for line in lines if line.strip()).decode(errors="replace")
    query = _SNIFF if separator else _SNIFF.replace("delim = $separator, ", "")
    given = {"size": 4 * size} | ({"separator": separator} if separator else {})
    # A process that reads no text is spared its tens of megabytes.
    import duckdb

    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config=_OFFLINE) as database:
        # The sample may end within a quoted field, and may hold lines that are explained later.
        for lenient, ending in product((False, True), ("\n", '"\n')):
            (file := Path(folder, "head")).write_bytes((sample + ending).encode())
            with suppress(duckdb.InvalidInputException):
                values = {**given, "file": str(file), "lenient": lenient}
                ((found, escape, width),) = database.execute(query, values).fetchall()
                if width > 1:
                    return Dialect(separator or found, escape == "\\")
    return None


def blocks(
    text: Content | Transposed, dialect: Dialect, start: int, size: int, footer: int = 0
) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and the bytes of each run of whole records, without `footer` last lines."""
    step = size
    # A block ends well before the text does, so that the footer lies in the last one.
    while len(data := text.read(start, step + _HEAD_BYTES)) == step + _HEAD_BYTES:
        if length := dialect.whole_records(data[:step]):
            yield start, data[:length]
            start, step = start + length, size
        elif (step := 2 * step) > max(_LONGEST_RECORD, size):
            raise _unclosed(data)
    if footer:
        data = b"".join(data.rstrip().splitlines(keepends=True)[:-footer])
    if (length := dialect.whole_records(data + b"\n")) < len(data):
        raise _unclosed(data[length:])
    yield start, data


def first_record(text: Content | Transposed, dialect: Dialect, start: int) -> bytes:
    size = _HEAD_BYTES
    while size <= _LONGEST_RECORD:
        data = text.read(start, size)
        if length := dialect.whole_records(data + b"\n" * (len(data) < size), first_only=True):
            return data[:length]
        size *= 4
    raise _unclosed(data)


def _unclosed(data: bytes) -> ValueError:
    line = _LINE_END.split(data[:80])[0].decode(errors="replace")
    return ValueError(
        f"The line that begins {line!r} opens a quotation mark that is never closed, or is longer "
        f"than {_LONGEST_RECORD // 2**20} MiB. Close the quotation, or remove the mark."
    )
