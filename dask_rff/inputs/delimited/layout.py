"""Where the table stands in a text: its separator, its header, and the line of its first row."""

import codecs
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise, takewhile

from dask_rff.inputs.delimited.content import Unpacked, require_utf8
from dask_rff.inputs.delimited.options import TextOptions
from dask_rff.inputs.delimited.records import LONGEST_RECORD, Dialect, Quoting, Record
from dask_rff.inputs.grammar.spelling import families_of
from dask_rff.utils.caching import cached_property

# Where several fit equally well, the first wins, as it is the least likely to stand inside a value.
_SEPARATORS = "\t;|,"
_HEAD_BYTES, _FEWEST_LINES, _MOST_LINES = 2**16, 12, 200
_UNIT = r"[(\[].*[)\]]|\D{1,5}[23]?"


@dataclass(frozen=True)
class Layout:
    """A table's text, its header, and the offset of its first row."""

    text: Unpacked
    dialect: Dialect
    header: tuple[str, ...]
    start: int
    options: TextOptions
    # A line of units that was passed over below the header.
    units: str | None = None


def find_layout(text: Unpacked, options: TextOptions, quoting: Quoting) -> Layout:
    """Judge the first lines of a text under each separator that they may have."""
    start, lines, is_whole = _first_lines(text, options.skip_rows or 0)
    separators = options.separator or _SEPARATORS
    if lines and (told := re.fullmatch(rb'"?sep=([^\w"])"?[,;\t]*\s*', lines[0], re.IGNORECASE)):
        start, separators = start + len(lines.pop(0)), options.separator or told[1].decode()
    heads = [_Head(lines, is_whole, Dialect(mark, quoting), options) for mark in separators]
    if not (heads := [head for head in heads if head.records]):
        raise ValueError(f"{text} is empty: it has no header and no rows.")
    head = max(heads, key=lambda head: head.merit)
    top = head.records[head.n_titles]
    if options.header is False:
        names = tuple(map(str, range(top.width)))
        return Layout(text, head.dialect, names, start + sum(map(len, lines[: top.start])), options)
    if options.header is None and not options.samples_in_columns and head.is_row(top):
        raise ValueError(
            f"The first line of {text} looks like a row: {top.fields[:8]}. Pass header=False if it "
            "is one, or header=True if these are the names of the columns."
        )
    cells = head.dialect.cells(b"".join(lines[top.start : top.stop]), top.width)
    names = tuple(unicodedata.normalize("NFC", c[0].as_py() or "").strip() for c in cells.columns)
    units = head.units if options.header is None else None
    start += sum(map(len, lines[: (units or top).stop]))
    names = head.widened(names, top) or names
    return Layout(text, head.dialect, names, start, options, units and units.text)


def _first_lines(text: Unpacked, n_skipped: int) -> tuple[int, list[bytes], bool]:
    """Return the offset below the skipped lines, some lines from there, and whether that is all."""
    start, size = len(codecs.BOM_UTF8) * (text.read(0, 3) == codecs.BOM_UTF8), _HEAD_BYTES
    while True:
        lines = (head := text.read(start, size)).splitlines(keepends=True)
        # The last line of a full read may be cut short, even between CR and LF.
        lines = lines[: -1 if len(head) == size else None]
        if n_skipped and lines:
            start += sum(map(len, lines[:n_skipped]))
            n_skipped -= len(lines[:n_skipped])
        elif len(head) < size or len(lines) >= _FEWEST_LINES or (size >= LONGEST_RECORD and lines):
            require_utf8(text, b"".join(lines[:_MOST_LINES]))
            return start, lines[:_MOST_LINES], len(head) < size and len(lines) <= _MOST_LINES
        elif (size := 4 * size) > LONGEST_RECORD:
            raise ValueError(f"{text} has a line of over {LONGEST_RECORD // 2**20} MiB.")


class _Head:
    """The first records of a text in one dialect, without the empty ones."""

    def __init__(self, lines: list[bytes], is_whole: bool, dialect: Dialect, options: TextOptions):
        self.dialect, self.options, self._all = dialect, options, dialect.first_records(lines)
        filled = [record for record in self._all if any(record.fields)]
        self.records = filled if is_whole else filled[:-1] or filled
        cells = [cell for record in self.records for cell in record.fields]
        self._family = families_of(cells, options.grammar)
        # A title adds little to this count, and a line without the separator nothing.
        separators: Counter[int] = Counter()
        for record in self.records:
            separators[record.width] += record.width - 1
        self.width = max(separators, key=separators.__getitem__, default=1)
        self._rows = [record for record in self.records[1:] if record.width == self.width]
        below = self._rows[len(self._rows) // 2 :]
        # The most frequent family in each column that has values.
        self._columns = {
            position: found.most_common(1)[0][0]
            for position, column in enumerate(zip(*(r.fields for r in below), strict=True))
            if (found := Counter(filter(None, map(self._family.get, column))))
        }
        self._typed = {i: family for i, family in self._columns.items() if family != "text"}

    @property
    def merit(self) -> tuple[float, ...]:
        """How well the separator explains the lines, to be compared with another's."""
        header, *body = self.records[self.n_titles :]
        if self.width == 1 or self.widened(tuple(header.fields), header) is None:
            # Either this is one column, perhaps with decimal commas, or some line is at fault.
            return 0, header.width > 1 or (self.width == 1 and bool(self._typed)), self.width
        even = sum(record.width == self.width for record in body) / len(body) if body else 1
        return 1, round(even, 1), -self.n_titles, len(self._typed) / len(header.fields)

    @cached_property
    def n_titles(self) -> int:
        """The number of records above the header."""
        if self.options.skip_rows is not None or self.options.header is not None:
            return 0
        for position, record in enumerate(self.records):
            # Where a line above names the columns of numbers, one with gaps there is a row.
            above = (own for own in self.records[:position] if own.width == self.width)
            may_name = self._typed_cells(record) or not any(map(self._typed_cells, above))
            if self._typed and may_name and self._is_wordy(record) and self._names_all(record):
                return position
            if record.width == self.width and not self._is_wordy(record) and _n_filled(record) > 2:
                break
        # With no numbers to tell words from, only a line of one cell is taken for a title.
        titles = list(takewhile(lambda r: r.fields[0] and _n_filled(r) == 1, self.records[:-1]))
        header = self.records[len(titles)]
        is_set_off = self.width > 2 or (titles and header.start > titles[-1].stop)
        return len(titles) if is_set_off and not self.is_row(header) else 0

    def widened(self, names: tuple[str, ...], header: Record) -> tuple[str, ...] | None:
        """Return a name for each field of a row, or None if the header does not fit the rows."""
        rows = [row for row in self._rows if row.start > header.start]
        if header.width == self.width + 1 and self._ends_empty(header):
            return names[:-1]
        if header.width == self.width - 1 and rows and all(map(self._ends_empty, rows)):
            return (*names, "")
        if header.width == self.width - 1 > 1 and rows and self._typed:
            # R gives no name to the column of row labels, and quotes them as it does the names.
            is_quoted = {line.text.startswith('"') for line in (header, rows[0])}
            is_label = is_quoted == {True} or (is_quoted == {False} and 0 not in self._typed)
            return ("", *names) if is_label and self._is_wordy(header, shift=1) else None
        return names if header.width == self.width else None

    def is_row(self, record: Record) -> bool:
        """Whether this record seems to hold values. Names may count up, or be years in order."""
        filled = [cell for cell in record.fields if cell]
        if all(self._family.get(cell) == "number" for cell in filled):
            return filled != list(map(str, range(len(filled))))
        own = self._typed_cells(record)
        if record.width != self.width or not own:
            return False
        if any(self._family.get(cell) != self._typed[i] for i, cell in own.items()):
            return False
        if not all(re.fullmatch(r"\d+\.?\d*", cell) for cell in own.values()):
            return True
        values = list(map(float, own.values()))
        others = [row.fields for row in self._rows if row.fields != record.fields]
        words = [i for i, cell in enumerate(record.fields) if self._family.get(cell) == "text"]
        if values[0] < 1900 and any(row[i] == record.fields[i] for row in others for i in words):
            return True
        steps = {b - a for a, b in pairwise(values)}
        counts_up = values[0] in (0, 1, *range(1900, 2100)) and len(steps) <= 1 and 0 not in steps
        return not (counts_up or (len(values) > 4 and (min(steps) > 0 or max(steps) < 0)))

    @property
    def units(self) -> Record | None:
        """The record below the header, if it only gives units for two or more numeric columns."""
        for record in self.records[self.n_titles + 1 :][:1]:
            filled = {i: cell for i, cell in enumerate(record.fields) if cell}
            is_units = len(filled) > 1 and filled.keys() <= self._typed.keys()
            if is_units and all(self._is_unit(cell) for cell in filled.values()):
                return record
        return None

    def _typed_cells(self, record: Record) -> dict[int, str]:
        """Return the cells that are no gaps, of the columns that hold numbers or dates."""
        cells = enumerate(record.fields)
        return {i: cell for i, cell in cells if i in self._typed and cell in self._family}

    def _is_unit(self, cell: str) -> bool:
        return cell == "-" or (self._family.get(cell) == "text" and bool(re.fullmatch(_UNIT, cell)))

    def _is_wordy(self, record: Record, shift: int = 0) -> bool:
        """Whether the record has no value of the kind that its column holds."""
        cells = enumerate(record.fields, shift)
        return all(self._family.get(cell) != self._typed.get(i, "") for i, cell in cells)

    def _names_all(self, record: Record) -> bool:
        """Whether the record has a name for each column with values, save perhaps the first."""
        names = self.widened(tuple(record.fields), record)
        return names is not None and all(
            name for i, name in enumerate(names) if i and i in self._columns
        )

    def _ends_empty(self, record: Record) -> bool:
        return record.text.rstrip(" ").endswith(self.dialect.separator)


def _n_filled(record: Record) -> int:
    return sum(map(bool, record.fields))
