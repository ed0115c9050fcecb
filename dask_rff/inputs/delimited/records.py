"""Split CSV bytes into records and fields, with Arrow's parser.

A *record* is one row of the file. It spans several lines if a quoted field holds a line break, and
its *width* is its number of fields. Arrow alone decides where records end, since a second parser
could disagree with it and lose rows. Arrow has no call that reports those ends, but it passes each
record of the wrong width to a handler. So the methods here give a record the wrong width on purpose
when they need its text. They are called by `header.py`, `scan.py` and `reader.py`.
"""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from pyarrow.csv import InvalidRow

# How a quotation mark is written inside a quoted field: as "" or as \". With "none", no field is
# quoted, and quotation marks are ordinary characters.
Quoting: TypeAlias = Literal["doubled", "backslash", "none"]

RecordErrorKind: TypeAlias = Literal[
    "wrong width",  # a record has more or fewer fields than the header
    "text after quote",  # a field goes on after its closing quotation mark
    "unclosed quote",
    "quoted rows",  # a quoted field holds lines that look like rows
]

# The longest record that is read. It bounds the memory that an unclosed quote takes. A heuristic.
MAX_RECORD_BYTES = 2**26
# This many fields of a record are enough to tell a header from a title or a row. A heuristic.
_MAX_INSPECTED_FIELDS = 64


class Record(NamedTuple):
    """One of the first records of a text, among which the header is sought."""

    # The record is `lines[start_line:stop_line]`.
    start_line: int
    stop_line: int
    # The number of all its fields.
    width: int
    # Only its first few fields (see `_MAX_INSPECTED_FIELDS`), trimmed.
    fields: list[str]
    text: str


class RecordError(Exception):
    """A block of text is not a table in some dialect. `scan.py` words this for the user."""

    def __init__(self, kind: RecordErrorKind, n_lines_above: int, width: int = 0) -> None:
        self.kind = kind
        # Counted from the start of the block.
        self.n_lines_above = n_lines_above
        # The record's number of fields, if that is the fault.
        self.width = width


@dataclass(frozen=True)
class Dialect:
    """How the fields of a text are separated and quoted.

    Its methods return cells as tables of text, with null for an empty field.
    """

    separator: str = ","
    quoting: Quoting = "doubled"

    def parse_cells(self, data: bytes, width: int, positions: list[int] | None = None) -> pa.Table:
        """Return the columns at these positions, or all, of records that are known to be valid."""
        cells, _ = self._parse(self._rewrite_for_arrow(data + b"\n"), width, positions)
        return cells

    def parse_complete_records(self, data: bytes, width: int) -> tuple[pa.Table, int]:
        """Return the cells of the records that end within `data`, and their length in bytes.

        `data` is whole lines, and begins with a record. It may end inside a quoted field, whose
        record is then left out. Blank lines are skipped. An invalid record raises `RecordError`.
        """
        # This closes any open quotation and makes the last record too wide, so that Arrow hands
        # back the unfinished record, or the sentinel alone if there is none.
        sentinel = b'x"' + self.separator.encode() * (width + 1) + b"\n"
        rewritten = self._rewrite_for_arrow(data + sentinel)
        self._require_strict_quotes(rewritten)
        cells, rejected = self._parse(rewritten, width)

        for row in rejected[:-1]:
            is_blank = not row.text.strip(f" \t{self.separator}")
            if not is_blank:
                raise RecordError("wrong width", _lines_above(row, rewritten), row.actual_columns)

        # Rewriting may lengthen lines, so the unfinished record is measured in lines, not bytes.
        unfinished = rejected[-1].text.encode()
        tail_lines = data[-len(unfinished) - len(b"\r\n") :].splitlines(keepends=True)
        unfinished_lines = tail_lines[len(tail_lines) - count_line_ends(unfinished) :]
        return cells, len(data) - sum(map(len, unfinished_lines))

    def parse_ragged_records(self, lines: list[bytes]) -> list[Record]:
        """Return the records of some lines, whatever their widths."""
        # With an empty field before each line, every record is too wide for a table of one column.
        padded = b"".join(self.separator.encode() + line for line in lines)
        _, rows = self._parse(self._rewrite_for_arrow(padded + b"\n"), width=1)
        fields_by_text = self._split_padded_rows(rows)

        records = []
        start_line = 0
        for row in rows:
            stop_line = start_line + count_line_ends(row.text.encode()) + 1
            fields = [(field or "").strip() for field in fields_by_text.get(row.text, ())]
            width = row.actual_columns - 1
            records.append(Record(start_line, stop_line, width, fields, text=row.text[1:]))
            start_line = stop_line
        return records

    def _split_padded_rows(self, rows: list[InvalidRow]) -> dict[str, tuple[str | None, ...]]:
        """Map each row's text to its first fields, without the padding. Parses once per width."""
        fields_by_text: dict[str, tuple[str | None, ...]] = {}
        for width in {row.actual_columns for row in rows}:
            texts = list(dict.fromkeys(row.text for row in rows if row.actual_columns == width))
            positions = list(range(1, min(width, _MAX_INSPECTED_FIELDS + 1)))
            cells, _ = self._parse(("\n".join(texts) + "\n").encode(), width, positions)
            fields_of_rows = zip(*cells.to_pydict().values(), strict=True)
            # A last row whose quotation is not closed may give no fields.
            fields_by_text.update(zip(texts, fields_of_rows, strict=False))
        return fields_by_text

    def _parse(
        self, data: bytes, width: int, positions: list[int] | None = None
    ) -> tuple[pa.Table, list[InvalidRow]]:
        """Run Arrow's parser. Return the cells of the records of this width, and the other rows."""
        rejected: list[InvalidRow] = []

        def reject(row: InvalidRow) -> str:
            rejected.append(row)
            return "skip"

        names = [f"f{position}" for position in range(width)]
        selected = names if positions is None else [names[position] for position in positions]
        read_options = pyarrow.csv.ReadOptions(
            use_threads=False, block_size=len(data) + 1, column_names=names
        )
        parse_options = pyarrow.csv.ParseOptions(
            delimiter=self.separator,
            quote_char=False if self.quoting == "none" else '"',
            escape_char="\\" if self.quoting == "backslash" else False,
            newlines_in_values=True,
            invalid_row_handler=reject,
        )
        convert_options = pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(selected, pa.large_string()),
            null_values=[""],
            strings_can_be_null=True,
            include_columns=selected,
        )
        buffer = copy_to_arrow(data)
        return pyarrow.csv.read_csv(buffer, read_options, parse_options, convert_options), rejected

    def _rewrite_for_arrow(self, data: bytes) -> bytes:
        """Rewrite the syntax that Arrow has no option for. No line is added, lost or shortened."""
        if self.quoting == "backslash":
            # Only a special character can be escaped. Any other backslash is doubled, so that \N
            # and C:\temp stay whole.
            data = _substitute(data, rf'(\\["\\{self._field_ends}])|(\\)', r"\1\2\2")
        if self.separator != " " and self._may_have_quoted_field(data) and b' "' in data:
            field_start = rf"(^|[{self._field_ends}])"
            if pc.match_substring_regex(_as_scalar(data), f'{field_start} +"').as_py():
                # Arrow sees a quotation only at the very start of a field, so spaces move inside.
                spaced_field = rf'{field_start}( *)"({self._quoted_text})"'
                data = _substitute(data, spaced_field, r'\1"\2\3"')
        return data

    def _require_strict_quotes(self, data: bytes) -> None:
        """Raise `RecordError` if a field has text after its closing quotation mark.

        Arrow accepts that, and a stray mark would then swallow every row up to the next one.
        """
        if not self._may_have_quoted_field(data):
            return
        ends = self._field_ends
        if self.quoting == "backslash":
            unquoted = rf'(?:[^"\\{ends}]|\\.)(?:[^\\{ends}]|\\.)*'
        else:
            unquoted = rf'[^"{ends}][^{ends}]*'
        # A field is quoted, unquoted or empty.
        valid_prefix = rf'^(?:(?:"{self._quoted_text}" *|{unquoted}|)[{ends}])*'
        invalid_rest = _substitute(data, valid_prefix, "")
        if invalid_rest:
            raise RecordError("text after quote", count_line_ends(data[: -len(invalid_rest)]))

    def _may_have_quoted_field(self, data: bytes) -> bool:
        """Whether fields can be quoted, and the data has at least two quotation marks."""
        return self.quoting != "none" and data.find(b'"') < data.rfind(b'"')

    @property
    def _field_ends(self) -> str:
        """The characters that end a field, escaped for use in a character class."""
        return rf"\x{ord(self.separator):02x}\r\n"

    @property
    def _quoted_text(self) -> str:
        """The pattern of what stands between a field's quotation marks."""
        return r'(?:[^"\\]|""|\\.)*' if self.quoting == "backslash" else '(?:[^"]|"")*'


def count_line_ends(data: bytes) -> int:
    """Return the number of line endings, each of which is LF, CR or CR LF."""
    if b"\r" not in data:
        return data.count(b"\n")
    return data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n")


def copy_to_arrow(data: bytes) -> pa.Buffer:
    """Copy bytes into Arrow's own memory.

    A parser's threads may outlive its call, and must not be left holding Python's memory.
    """
    stream = pa.BufferOutputStream()
    stream.write(data)
    return stream.getvalue()


def _lines_above(row: InvalidRow, data: bytes) -> int:
    """Return the number of lines above the first line of `data` that has this row's text."""
    whole_line = rb"(?<![^\r\n])%s[\r\n]" % re.escape(row.text.encode())
    match = re.search(whole_line, data)
    return count_line_ends(data[: match.start()]) if match else 0


def _substitute(data: bytes, pattern: str, replacement: str) -> bytes:
    """Substitute with Arrow's regular expressions (RE2), whose time is linear in the text."""
    return pc.replace_substring_regex(_as_scalar(data), f"(?s){pattern}", replacement).as_py()


def _as_scalar(data: bytes) -> pa.Scalar:
    return pa.scalar(data, pa.large_binary())
