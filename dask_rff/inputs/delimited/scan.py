"""One read of a whole text in blocks of records, in which every row arrives or a line is named."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_rff.inputs.delimited.content import Transposed, require_utf8
from dask_rff.inputs.delimited.layout import Layout
from dask_rff.inputs.delimited.records import LONGEST_RECORD, Fault, Quoting, count_lines
from dask_rff.utils.arrays import Array

BLOCK_BYTES = 2**24
# Each column costs a few calls in each block, so the blocks of a very wide table are longer.
_BYTES_PER_COLUMN = 2**12
# A block ends this far before the text does, so that any footer lies in the last one.
_FOOTER_BYTES = 2**16
# A line below the table that says something of it, alone or in the first of its cells.
_NOTE = re.compile(
    rb'"?(```|[#*]+\s*[a-z ]|\(\d+ rows?\b|(sources?|notes?|exported|generated)\b[^:,;\t]{0,20}:)',
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Block:
    """A run of whole records in the text. Its rows are the first `n_rows` of them."""

    start: int
    size: int
    n_rows: int
    has_blank_lines: bool

    def __len__(self) -> int:
        return self.n_rows


class BadLine(ValueError):
    """A line that does not belong in the table, if the table is in this dialect."""

    number: int
    # The ways of quoting under which the line might belong.
    other_quotings: list[Quoting]


def scan(layout: Layout) -> Iterator[tuple[Block, pa.Table]]:
    """Yield each block with its cells."""
    start, width = layout.start, len(layout.header)
    step = size = max(BLOCK_BYTES, _BYTES_PER_COLUMN * width)
    while True:
        data = layout.text.read(start, step + _FOOTER_BYTES)
        if is_last := len(data) < step + _FOOTER_BYTES:
            data = _without_footer(data, layout)
        else:
            data = data[: 1 + max(data.rfind(b"\n", 0, step), data.rfind(b"\r", 0, step))]
            if is_last := _only_footer_follows(layout, start + len(data)):
                data = _without_empty_end(data, layout) + b"\n"
        require_utf8(layout.text, data)
        try:
            cells, length = layout.dialect.whole_records(data, width)
            if (is_last and length < len(data)) or (length == 0 and step >= LONGEST_RECORD):
                raise Fault("unclosed", count_lines(data[:length]))
            if layout.options.quoted is None and b'"' in data:
                _refuse_swallowed_rows(cells, data[:length], layout.dialect.separator)
        except Fault as fault:
            raise _explained(fault, layout, start, data) from None
        if length or is_last:
            rows = without_blank_lines(cells, layout)
            yield Block(start, length, len(rows), len(rows) < len(cells)), rows
        if is_last:
            return
        start, step = start + length, size if length else 2 * step


def are_empty(cells: pa.Table) -> Array:
    """Return which rows hold nothing but spaces."""
    is_empty = pa.repeat(True, len(cells))
    for column in cells.columns:
        if not pc.any(is_empty).as_py():
            break
        is_empty = pc.and_(is_empty, pc.utf8_is_space(column).fill_null(True))
    return np.asarray(is_empty, bool)


def without_blank_lines(cells: pa.Table, layout: Layout) -> pa.Table:
    """Drop what Arrow takes for a record and is none. A record of empty fields is a row of gaps."""
    if isinstance(layout.text, Transposed):
        # These were columns with neither a name nor a value.
        is_blank = are_empty(cells)
    elif cells.num_columns == 1:
        # A gap in a lone column is written "", which is null here.
        is_blank = np.asarray(pc.utf8_is_space(cells[0]).fill_null(False), bool)
    else:
        return cells
    return cells.filter(~is_blank) if is_blank.any() else cells


def _without_footer(data: bytes, layout: Layout) -> bytes:
    """Return the end of a text without its empty rows, and its `skip_footer` lines or its notes."""
    data, separator = data.rstrip(b"\r\n\x1a"), layout.dialect.separator.encode()
    n_lines = layout.options.skip_footer
    if n_lines == 0:
        return data + b"\n"
    if n_lines:
        data = b"".join(data.rstrip().splitlines(keepends=True)[:-n_lines])
    data = _without_empty_end(data, layout)
    while n_lines is None and len(layout.header) > 1 and data:
        line = data[1 + max(data.rfind(b"\n"), data.rfind(b"\r")) :]
        cell = line.rstrip(b" " + separator)
        is_alone = re.fullmatch(rb'"[^"]*"|[^"%s]*' % re.escape(separator), cell)
        if not (is_alone and _NOTE.match(cell)):
            break
        data = _without_empty_end(data[: -len(line)], layout)
    return data + b"\n"


def _without_empty_end(data: bytes, layout: Layout) -> bytes:
    """Return the text up to the end of its last line that holds more than separators."""
    filled = len(data.rstrip(_filler(layout)))
    line_end = re.compile(rb"[\r\n]|\Z").search(data, filled)
    return data[: line_end.start()] if line_end and filled else b""


def _only_footer_follows(layout: Layout, offset: int) -> bool:
    """Whether the table has ended here. A spreadsheet may add a million empty rows below it."""
    if layout.options.skip_footer == 0:
        return False
    while True:
        data = layout.text.read(offset, _FOOTER_BYTES)
        rest = data.lstrip(_filler(layout))
        offset += len(data) - len(rest)
        if rest or len(data) < _FOOTER_BYTES:
            break
    # This may begin within a line, so it serves only to see whether anything is left.
    tail = layout.text.read(offset, _FOOTER_BYTES)
    return len(tail) < _FOOTER_BYTES and not _without_footer(tail, layout).strip()


def _filler(layout: Layout) -> bytes:
    return b" \r\n\x1a" + layout.dialect.separator.encode()


def _refuse_swallowed_rows(cells: pa.Table, data: bytes, separator: str) -> None:
    """Refuse a block in which each line of every record of several lines looks like a whole row.

    Two stray quotation marks in one column, such as ditto marks, make a valid cell of all the rows
    between them.
    """
    if count_lines(data) <= len(cells):
        return
    broken = [pc.match_substring_regex(column, "[\r\n]") for column in cells.columns]
    found = None
    # Arrow's own indices_nonzero crashes on a column without chunks.
    for row in np.flatnonzero(reduce(pc.or_kleene, broken).fill_null(False)).tolist():
        fields = [column[row].as_py() or "" for column in cells.columns]
        lines = [line.split(separator) for line in separator.join(fields).splitlines() if line]
        numeric = [i for i, field in enumerate(fields) if re.fullmatch(r" *-?\d[\d.]* *", field)]
        if len(fields) < 2 or len(lines) < 2 or any(len(line) != len(fields) for line in lines):
            return
        if any(re.search(r"[^\W\d]{5}", line[i]) for line in lines for i in numeric):
            return
        found = found or next(field for field in fields if re.search("[\r\n]", field))
    if found:
        place = data.find(b'"' + found.partition('"')[0].encode())
        raise Fault("swallowed", count_lines(data[: max(place, 0)]))


def _explained(fault: Fault, layout: Layout, start: int, data: bytes) -> BadLine:
    """Return the error for a fault in a block that begins at this offset."""
    number = 1 + fault.lines
    for offset in range(0, start, BLOCK_BYTES):
        # One byte more shows whether a last CR is half of a line end, which the next read counts.
        read = layout.text.read(offset, min(BLOCK_BYTES, start - offset) + 1)
        size = min(BLOCK_BYTES, start - offset)
        number += count_lines(read[:size]) - (read[size - 1 :] == b"\r\n")
    line, *rest = data.splitlines()[fault.lines :] or [b""]
    if fault.kind == "ragged":
        problem = (
            f"has {fault.width:,} fields with separator={layout.dialect.separator!r}, but the "
            f"header {list(layout.header[:8])} has {len(layout.header):,}. Put quotation marks "
            "around a value that holds the separator, or mend the line."
        )
        if number < 50 and fault.width > len(layout.header):
            problem += f" If it is the header, pass skip_rows={number - 1}."
        if len(rest) < 5:
            problem += f" If the table ends above it, pass skip_footer={1 + len(rest)}."
    else:
        problem = (
            _QUOTE_PROBLEMS[fault.kind] + " If quotation marks are just text, pass quoted=False."
        )
    error = BadLine(f"Line {number:,} of {layout.text}, {line.decode()[:80]!r}, {problem}")
    error.number, error.other_quotings = number, []
    if layout.options.quoted is not False and b'\\"' in data:
        error.other_quotings.append("backslash")
    # A TSV file need not quote at all, since its values hold no tabs.
    may_be_bare = layout.dialect.separator == "\t" and b'"' not in layout.text.read(0, layout.start)
    if layout.options.quoted is None and may_be_bare and fault.kind in ("quote", "unclosed"):
        error.other_quotings.append("none")
    return error


_QUOTE_PROBLEMS = {
    "quote": "opens a quotation that has text after its closing mark. Put quotation marks around "
    "the whole value, and double those inside it.",
    "unclosed": "opens a quotation that is never closed, or is longer than "
    f"{LONGEST_RECORD // 2**20} MiB. Close the quotation, or remove the mark.",
    "swallowed": "opens a quotation that takes in lines which look like rows. If they are one "
    "value, pass quoted=True.",
}
