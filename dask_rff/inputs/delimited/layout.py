"""Find where the table is in a text: its separator, its header and the offset of its first row.

Only the first lines are read. `opening.py` calls this, and `header.py` holds the heuristics.
"""

import codecs
import re
import unicodedata
from dataclasses import dataclass
from typing import NamedTuple

from dask_rff.inputs.delimited.content import TextSource, require_utf8
from dask_rff.inputs.delimited.header import Preview
from dask_rff.inputs.delimited.options import TextOptions
from dask_rff.inputs.delimited.records import MAX_RECORD_BYTES, Dialect, Quoting, Record

# If several fit equally well the first wins, as it is the least likely to occur inside a value.
_SEPARATORS = "\t;|,"
# Excel's way to declare the separator, in a first line such as sep=;
_SEPARATOR_DECLARATION = re.compile(rb'"?sep=([^\w"])"?[,;\t]*\s*', re.IGNORECASE)

# The size of the first read. It grows until it holds `_MIN_PREVIEW_LINES`. All are heuristics.
_PREVIEW_BYTES = 2**16
_PREVIEW_GROWTH = 4
_MIN_PREVIEW_LINES = 12
_MAX_PREVIEW_LINES = 200


@dataclass(frozen=True)
class Layout:
    """Where a table is in a text, and how to split its rows."""

    text: TextSource
    dialect: Dialect
    # A name for each field of a row, with "" for one that has none.
    header: tuple[str, ...]
    # The offset of the first row, in bytes.
    start: int
    options: TextOptions
    # The text of a line of units that was skipped below the header.
    units_line: str | None = None


class _FirstLines(NamedTuple):
    """The first lines of a text, with their endings."""

    # The offset of the first of them, in bytes.
    start: int
    lines: list[bytes]
    is_whole_text: bool

    def offset_of(self, line_number: int) -> int:
        return self.start + sum(map(len, self.lines[:line_number]))


def find_layout(text: TextSource, options: TextOptions, quoting: Quoting) -> Layout:
    """Parse the first lines with each possible separator, and return the layout under the best."""
    first_lines = _read_first_lines(text, n_skipped=options.skip_rows or 0)
    first_lines, declared_separator = _strip_separator_declaration(first_lines)
    separators = options.separator or declared_separator or _SEPARATORS
    preview = _best_preview(text, first_lines, separators, options, quoting)
    top_record = preview.records[preview.n_records_above_header]

    if options.header is False:
        names = tuple(map(str, range(top_record.width)))
        start = first_lines.offset_of(top_record.start_line)
        return Layout(text, preview.dialect, names, start, options)

    # The header of a file with samples in its columns has their ids, which may well be numbers.
    is_header_certain = options.header is not None or options.samples_in_columns
    if not is_header_certain and preview.looks_like_row(top_record):
        raise ValueError(
            f"The first line of {text} looks like a row: {top_record.fields[:8]}. Pass "
            "header=False if it is one, or header=True if these are the names of the columns."
        )
    names = _parse_names(top_record, first_lines.lines, preview.dialect)
    # The header may have one field more or fewer than the rows, as with a trailing separator or
    # an unnamed column of row labels.
    names = preview.align_names(names, top_record) or names

    units = preview.units_record if options.header is None else None
    if units is None:
        start = first_lines.offset_of(top_record.stop_line)
        return Layout(text, preview.dialect, names, start, options)
    start = first_lines.offset_of(units.stop_line)
    return Layout(text, preview.dialect, names, start, options, units_line=units.text)


def _read_first_lines(text: TextSource, n_skipped: int) -> _FirstLines:
    """Read the whole lines that follow any byte-order mark and the first `n_skipped` lines."""
    has_bom = text.read(0, len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
    start = len(codecs.BOM_UTF8) if has_bom else 0
    size = _PREVIEW_BYTES
    while True:
        data = text.read(start, size)
        reached_end = len(data) < size
        lines = data.splitlines(keepends=True)
        if not reached_end:
            # The last line may be cut short, even between CR and LF.
            lines.pop()

        if n_skipped and lines:
            skipped = lines[:n_skipped]
            start += sum(map(len, skipped))
            n_skipped -= len(skipped)
            continue

        # At the largest size, any whole line will have to do.
        min_lines = 1 if size >= MAX_RECORD_BYTES else _MIN_PREVIEW_LINES
        if reached_end or len(lines) >= min_lines:
            is_whole_text = reached_end and len(lines) <= _MAX_PREVIEW_LINES
            lines = lines[:_MAX_PREVIEW_LINES]
            require_utf8(text, b"".join(lines))
            return _FirstLines(start, lines, is_whole_text)

        size *= _PREVIEW_GROWTH
        if size > MAX_RECORD_BYTES:
            raise ValueError(f"{text} has a line of over {MAX_RECORD_BYTES // 2**20} MiB.")


def _strip_separator_declaration(first_lines: _FirstLines) -> tuple[_FirstLines, str | None]:
    """Return the lines without a first one such as sep=; and the separator that it declared."""
    lines = first_lines.lines
    declaration = _SEPARATOR_DECLARATION.fullmatch(lines[0]) if lines else None
    if declaration is None:
        return first_lines, None
    rest = _FirstLines(first_lines.offset_of(1), lines[1:], first_lines.is_whole_text)
    return rest, declaration[1].decode()


def _best_preview(
    text: TextSource,
    first_lines: _FirstLines,
    separators: str,
    options: TextOptions,
    quoting: Quoting,
) -> Preview:
    """Return the preview under the separator that explains the lines best."""
    previews = []
    for separator in separators:
        dialect = Dialect(separator, quoting)
        preview = Preview(
            first_lines.lines, dialect, options, is_whole_text=first_lines.is_whole_text
        )
        if preview.records:
            previews.append(preview)
    if not previews:
        raise ValueError(f"{text} is empty: it has no header and no rows.")
    return max(previews, key=lambda preview: preview.score)


def _parse_names(header: Record, lines: list[bytes], dialect: Dialect) -> tuple[str, ...]:
    """Return all the fields of the header, trimmed and in NFC.

    Its lines are parsed again, since `Record.fields` holds only the first few fields.
    """
    header_bytes = b"".join(lines[header.start_line : header.stop_line])
    cells = dialect.parse_cells(header_bytes, header.width)
    names = (column[0].as_py() or "" for column in cells.columns)
    return tuple(unicodedata.normalize("NFC", name).strip() for name in names)
