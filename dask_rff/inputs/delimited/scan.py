"""Read a CSV text once, from its first row to its last, in blocks of whole records.

Either every row arrives, or a `BadLineError` names the line at fault. Opening a file scans it to
infer the column types, and keeps the `Block` offsets, so that workers can read blocks in parallel.

`opening.py` and `inference.py` call this.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_rff.inputs.delimited import footer
from dask_rff.inputs.delimited.content import TransposedText, require_utf8
from dask_rff.inputs.delimited.layout import Layout
from dask_rff.inputs.delimited.records import (
    MAX_RECORD_BYTES,
    Quoting,
    RecordError,
    count_line_ends,
)
from dask_rff.utils.arrays import Array

# The usual size of a block, which becomes one partition. A heuristic.
BLOCK_BYTES = 2**24
# Each column costs a few calls in each block, so a very wide table has longer blocks. A heuristic.
_MIN_BYTES_PER_COLUMN = 2**12
# An error suggests `skip_rows` for a bad line this near the top, and `skip_footer` for one this
# near the end. Heuristics.
_MAX_LINES_TO_HEADER = 49
_MAX_FOOTER_LINES = 5

_QUOTING_PROBLEMS = {
    "text after quote": (
        "opens a quotation that has text after its closing mark. Put quotation marks around the "
        "whole value, and double those inside it."
    ),
    "unclosed quote": (
        f"opens a quotation that is never closed, or is longer than {MAX_RECORD_BYTES // 2**20} "
        "MiB. Close the quotation, or remove the mark."
    ),
    "quoted rows": (
        "opens a quotation that takes in lines which look like rows. If they are one value, pass "
        "quoted=True."
    ),
}


@dataclass(frozen=True)
class Block:
    """A range of bytes in the text that holds whole records."""

    start: int
    size: int
    # The table's rows are the first `n_rows` records. Any others are a row of totals, or empty.
    n_rows: int
    # Whether `drop_blank_lines` has anything to drop here.
    has_blank_lines: bool


class BadLineError(ValueError):
    """A line does not belong in the table, if the table is in the dialect that was tried."""

    # Counted from 1, at the top of the text.
    line_number: int
    # The other ways of quoting under which the line might be valid.
    other_quotings: list[Quoting]


def scan(layout: Layout) -> Iterator[tuple[Block, pa.Table]]:
    """Yield each block with its cells, as text. There is always one block, even without rows."""
    usual_size = max(BLOCK_BYTES, _MIN_BYTES_PER_COLUMN * len(layout.header))
    size = usual_size
    start = layout.start
    while True:
        data, is_last = _read_lines(layout, start, size)
        require_utf8(layout.text, data)
        try:
            cells, n_bytes = _parse_block(layout, data, size, is_last=is_last)
        except RecordError as error:
            raise _bad_line_error(error, layout, start, data) from None
        if n_bytes or is_last:
            rows = drop_blank_lines(cells, layout)
            yield Block(start, n_bytes, len(rows), has_blank_lines=len(rows) < len(cells)), rows
        if is_last:
            return
        start += n_bytes
        # If no record ended within the read, try again with a longer one.
        size = usual_size if n_bytes else 2 * size


def are_empty(cells: pa.Table) -> Array:
    """Return which rows hold nothing but whitespace."""
    is_empty = pa.repeat(True, len(cells))
    for column in cells.columns:
        if not pc.any(is_empty).as_py():
            break
        is_empty = pc.and_(is_empty, pc.utf8_is_space(column).fill_null(True))
    return np.asarray(is_empty, bool)


def drop_blank_lines(cells: pa.Table, layout: Layout) -> pa.Table:
    """Drop the records that Arrow returns but that are not rows.

    In an ordinary table there are none: a record of empty fields is a row of missing values.
    """
    if isinstance(layout.text, TransposedText):
        # These were columns with neither a name nor a value.
        is_blank = are_empty(cells)
    elif cells.num_columns == 1:
        # These are lines of spaces. A missing value is written "", which is null here.
        is_blank = np.asarray(pc.utf8_is_space(cells[0]).fill_null(False), bool)
    else:
        return cells
    return cells.filter(~is_blank) if is_blank.any() else cells


def _read_lines(layout: Layout, start: int, size: int) -> tuple[bytes, bool]:
    """Return about `size` bytes of whole lines, and whether they are the last of the table."""
    # Reading further than the block ensures that any footer lies wholly in the last one.
    read_size = size + footer.MAX_FOOTER_BYTES
    data = layout.text.read(start, read_size)
    if len(data) < read_size:
        return footer.strip_footer(data, layout), True
    last_line_break = max(data.rfind(b"\n", 0, size), data.rfind(b"\r", 0, size))
    data = data[: last_line_break + 1]
    if footer.only_footer_follows(layout, start + len(data)):
        return footer.strip_empty_rows(data, layout) + b"\n", True
    return data, False


def _parse_block(layout: Layout, data: bytes, size: int, *, is_last: bool) -> tuple[pa.Table, int]:
    """Return the cells and the length of the complete records in a read of `size` bytes."""
    cells, n_bytes = layout.dialect.parse_complete_records(data, len(layout.header))
    ends_inside_record = is_last and n_bytes < len(data)
    is_record_too_long = n_bytes == 0 and size >= MAX_RECORD_BYTES
    if ends_inside_record or is_record_too_long:
        raise RecordError("unclosed quote", count_line_ends(data[:n_bytes]))
    if layout.options.quoted is None and b'"' in data:
        _refuse_quoted_rows(cells, data[:n_bytes], layout.dialect.separator)
    return cells, n_bytes


def _refuse_quoted_rows(cells: pa.Table, data: bytes, separator: str) -> None:
    """Raise `RecordError` if every multi-line record of a block looks like several whole rows.

    Two stray quotation marks in one column, such as ditto marks, make a valid cell of all the rows
    between them. One multi-line record that looks otherwise shows that the file means its quotes.
    """
    if count_line_ends(data) <= len(cells):
        return
    has_line_break = [pc.match_substring_regex(column, "[\r\n]") for column in cells.columns]
    is_multiline = reduce(pc.or_kleene, has_line_break).fill_null(False)
    first_multiline_field = None
    # Arrow's own indices_nonzero crashes on a column without chunks.
    for row in np.flatnonzero(is_multiline).tolist():
        fields = [column[row].as_py() or "" for column in cells.columns]
        if not _looks_like_several_rows(fields, separator):
            return
        if first_multiline_field is None:
            first_multiline_field = next(field for field in fields if re.search("[\r\n]", field))
    if first_multiline_field:
        # Up to its first quotation mark, which is escaped there, the field is as in the file.
        opening_text = b'"' + first_multiline_field.partition('"')[0].encode()
        offset = max(data.find(opening_text), 0)
        raise RecordError("quoted rows", count_line_ends(data[:offset]))


def _looks_like_several_rows(fields: list[str], separator: str) -> bool:
    """Whether a record, without its quotes, is several lines that could each be a row.

    Each line must have the table's width, and no word of five letters where the record has a
    number.
    """
    lines = [line.split(separator) for line in separator.join(fields).splitlines() if line]
    if len(fields) < 2 or len(lines) < 2 or any(len(line) != len(fields) for line in lines):
        return False
    for position, field in enumerate(fields):
        is_number = re.fullmatch(r" *-?\d[\d.]* *", field)
        if is_number and any(re.search(r"[^\W\d]{5}", line[position]) for line in lines):
            return False
    return True


def _bad_line_error(cause: RecordError, layout: Layout, start: int, data: bytes) -> BadLineError:
    """Return the user's error for a fault in the block `data`, which begins at offset `start`."""
    line_number = _count_lines_before(layout, start) + cause.n_lines_above + 1
    line, *lines_below = data.splitlines()[cause.n_lines_above :] or [b""]
    if cause.kind == "wrong width":
        problem = _describe_wrong_width(cause.width, layout, line_number, len(lines_below))
    else:
        problem = _QUOTING_PROBLEMS[cause.kind]
        problem += " If quotation marks are just text, pass quoted=False."
    error = BadLineError(
        f"Line {line_number:,} of {layout.text}, {line.decode()[:80]!r}, {problem}"
    )
    error.line_number = line_number
    error.other_quotings = _other_quotings(cause, layout, data)
    return error


def _count_lines_before(layout: Layout, offset: int) -> int:
    """Count the line endings before an offset. This reads the text again, so only errors do it."""
    n_lines = 0
    for start in range(0, offset, BLOCK_BYTES):
        size = min(BLOCK_BYTES, offset - start)
        data = layout.text.read(start, size + 1)
        n_lines += count_line_ends(data[:size])
        # The extra byte shows whether a last CR is half of a CR LF, which the next read counts.
        if data[size - 1 :] == b"\r\n":
            n_lines -= 1
    return n_lines


def _describe_wrong_width(width: int, layout: Layout, line_number: int, n_lines_below: int) -> str:
    """Say that a line has the wrong number of fields, and suggest the keywords that may help."""
    problem = (
        f"has {width:,} fields with separator={layout.dialect.separator!r}, but the header "
        f"{list(layout.header[:8])} has {len(layout.header):,}. Put quotation marks around a value "
        "that holds the separator, or mend the line."
    )
    if line_number <= _MAX_LINES_TO_HEADER and width > len(layout.header):
        problem += f" If it is the header, pass skip_rows={line_number - 1}."
    n_footer_lines = 1 + n_lines_below
    if n_footer_lines <= _MAX_FOOTER_LINES:
        problem += f" If the table ends above it, pass skip_footer={n_footer_lines}."
    return problem


def _other_quotings(cause: RecordError, layout: Layout, data: bytes) -> list[Quoting]:
    """Return the ways of quoting that are worth a try after this fault in the block `data`."""
    quotings: list[Quoting] = []
    if layout.options.quoted is not False and b'\\"' in data:
        quotings.append("backslash")
    # A TSV file need not quote at all, since its values hold no tabs.
    is_tsv = layout.dialect.separator == "\t"
    may_be_unquoted = is_tsv and b'"' not in layout.text.read(0, layout.start)
    is_stray_quote = cause.kind in ("text after quote", "unclosed quote")
    if layout.options.quoted is None and may_be_unquoted and is_stray_quote:
        quotings.append("none")
    return quotings
