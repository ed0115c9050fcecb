"""One read of a whole text in blocks of records, in which every row arrives or a line is named."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_rff.inputs.delimited.content import require_utf8
from dask_rff.inputs.delimited.layout import Layout
from dask_rff.inputs.delimited.records import LONGEST_RECORD, Fault, Quoting, count_lines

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
    """A run of whole records in the text. Its rows are the first `n_rows` that are not empty."""

    start: int
    size: int
    n_rows: int
    has_empty_rows: bool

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
            rows = without_empty_rows(cells)
            yield Block(start, length, len(rows), len(rows) < len(cells)), rows
        if is_last:
            return
        start, step = start + length, size if length else 2 * step


def without_empty_rows(cells: pa.Table) -> pa.Table:
    def narrowed(empty: pa.Array, column: pa.Array) -> pa.Array:
        if not pc.any(empty).as_py():
            return empty
        return pc.and_(empty, pc.utf8_is_space(column).fill_null(True))

    empty = reduce(narrowed, cells.columns, pa.repeat(True, len(cells)))
    return cells.filter(pc.invert(empty)) if pc.any(empty).as_py() else cells


def _without_footer(data: bytes, layout: Layout) -> bytes:
    """Return the end of a text without the lines of `skip_footer`, or else without any notes."""
    data, separator = data.rstrip(b"\r\n\x1a"), layout.dialect.separator.encode()
    if n_lines := layout.options.skip_footer:
        data = b"".join(data.rstrip().splitlines(keepends=True)[:-n_lines])
    while n_lines is None and len(layout.header) > 1 and data:
        line = data[1 + max(data.rfind(b"\n"), data.rfind(b"\r")) :]
        cell = line.rstrip(b" " + separator)
        is_alone = re.fullmatch(rb'"[^"]*"|[^"%s]*' % re.escape(separator), cell)
        if cell and not (is_alone and _NOTE.match(cell)):
            break
        data = data[: -len(line)].rstrip(b"\r\n")
    return data + b"\n"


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
