"""Records and their fields. Arrow's parser alone decides where each of them ends."""

import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

# How a quotation mark is written inside a quoted field, unless no field is quoted.
Quoting: TypeAlias = Literal["doubled", "backslash", "none"]

LONGEST_RECORD = 2**26
# The first fields of a record are enough to tell a header from a title or a row.
_SHOWN_FIELDS = 64


class Record(NamedTuple):
    """One of the first records of a text."""

    # The number of lines above it, and up to its end.
    start: int
    stop: int
    width: int
    # Its first fields, without spaces around them, and its text.
    fields: list[str]
    text: str


class Fault(Exception):
    """Text that is no table in a dialect, `lines` lines from its start."""

    def __init__(
        self, kind: Literal["ragged", "quote", "unclosed", "swallowed"], lines: int, width: int = 0
    ) -> None:
        self.kind, self.lines, self.width = kind, lines, width


@dataclass(frozen=True)
class Dialect:
    """How the fields of a text are separated and quoted."""

    separator: str = ","
    quoting: Quoting = "doubled"

    def cells(self, data: bytes, width: int, wanted: list[int] | None = None) -> pa.Table:
        """Return the `wanted` columns of records that `whole_records` has accepted."""
        return self._parse(self._for_arrow(data + b"\n"), width, wanted)[0]

    def whole_records(self, data: bytes, width: int) -> tuple[pa.Table, int]:
        """Return the records that end within some lines, and their length; or raise a `Fault`.

        The lines begin with a record. Blank ones are passed over.
        """
        # This ending closes any open quotation and makes the last record too wide, so that Arrow
        # hands back whatever part of a record the lines end with.
        ending = b'x"' + self.separator.encode() * (width + 1) + b"\n"
        prepared = self._for_arrow(data + ending)
        self._require_strict_quotes(prepared)
        cells, (*ragged, last) = self._parse(prepared, width)
        for row in ragged:
            if row.text.strip(f" \t{self.separator}"):
                line = re.search(rb"(?<![^\r\n])%s[\r\n]" % re.escape(row.text.encode()), prepared)
                above = prepared[: line.start()] if line else b""
                raise Fault("ragged", count_lines(above), row.actual_columns)
        cut = last.text.encode()
        lines = data[-len(cut) - 2 :].splitlines(keepends=True)
        return cells, len(data) - sum(map(len, lines[len(lines) - count_lines(cut) :]))

    def first_records(self, lines: list[bytes]) -> list[Record]:
        """Return the records of some lines, whatever their widths."""
        # With one more field before each line, Arrow hands back every record as too wide.
        marked = b"".join(self.separator.encode() + line for line in lines)
        rows = self._parse(self._for_arrow(marked + b"\n"), 1)[1]
        fields: dict[str, tuple[str | None, ...]] = {}
        for width in {row.actual_columns for row in rows}:
            alike = list(dict.fromkeys(row.text for row in rows if row.actual_columns == width))
            shown = list(range(1, min(width, _SHOWN_FIELDS + 1)))
            cells = self._parse("\n".join([*alike, ""]).encode(), width, shown)[0].to_pydict()
            fields |= zip(alike, zip(*cells.values(), strict=True), strict=False)
        records, start = [], 0
        for row in rows:
            stop = start + count_lines(row.text.encode()) + 1
            own = [(field or "").strip() for field in fields.get(row.text, ())]
            records.append(Record(start, stop, row.actual_columns - 1, own, row.text[1:]))
            start = stop
        return records

    def _parse(
        self, data: bytes, width: int, wanted: list[int] | None = None
    ) -> tuple[pa.Table, list[Any]]:
        """Return the records of this width as text, with null for empty fields, and the others."""
        others: list[Any] = []

        def set_aside(row: Any) -> str:
            others.append(row)
            return "skip"

        names = [f"f{i}" for i in range(width)]
        reading = pyarrow.csv.ReadOptions(
            use_threads=False, block_size=len(data) + 1, column_names=names
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self.separator,
            quote_char=self.quoting != "none" and '"',
            escape_char=self.quoting == "backslash" and "\\",
            newlines_in_values=True,
            invalid_row_handler=set_aside,
        )
        chosen = names if wanted is None else [names[i] for i in wanted]
        as_text = pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(chosen, pa.large_string()),
            null_values=[""],
            strings_can_be_null=True,
            include_columns=chosen,
        )
        # Arrow's threads may outlive the call, and must not be left holding Python's memory.
        (own := pa.BufferOutputStream()).write(data)
        return pyarrow.csv.read_csv(own.getvalue(), reading, parsing, as_text), others

    def _for_arrow(self, data: bytes) -> bytes:
        """Respell what Arrow has no option for. No line is added or lost, or gets shorter."""
        if self.quoting == "backslash":
            # Only a character that means something can be escaped, so \N and C:\temp stay whole.
            data = _replaced(data, rf'(\\["\\{self._ends}])|(\\)', r"\1\2\2")
        has_quotes = self.quoting != "none" and data.find(b'"') < data.rfind(b'"')
        may_be_spaced = has_quotes and self.separator != " " and b' "' in data
        opening = rf"(^|[{self._ends}])"
        if may_be_spaced and pc.match_substring_regex(_scalar(data), f'{opening} +"').as_py():
            # Spaces before an opening quotation mark move inside it.
            data = _replaced(data, rf'{opening}( *)"({self._quoted})"', r'\1"\2\3"')
        return data

    def _require_strict_quotes(self, data: bytes) -> None:
        """Refuse text after a closing quotation mark.

        Arrow forgives it, and a stray mark would then swallow every row up to the next one.
        """
        if self.quoting == "none" or data.find(b'"') == data.rfind(b'"'):
            return
        escape, escaped = (r"\\", r"|\\.") if self.quoting == "backslash" else ("", "")
        first, other = (rf"(?:[^{marks}{escape}{self._ends}]{escaped})" for marks in ('"', ""))
        fields = rf'^(?:(?:"{self._quoted}" *|{first}{other}*|)[{self._ends}])*'
        if rest := _replaced(data, fields, ""):
            raise Fault("quote", count_lines(data[: -len(rest)]))

    @property
    def _ends(self) -> str:
        return rf"\x{ord(self.separator):02x}\r\n"

    @property
    def _quoted(self) -> str:
        return r'(?:[^"\\]|""|\\.)*' if self.quoting == "backslash" else '(?:[^"]|"")*'


def count_lines(data: bytes) -> int:
    """Return the number of line ends."""
    n_returns = b"\r" in data and data.count(b"\r")
    return data.count(b"\n") + (n_returns and n_returns - data.count(b"\r\n"))


def _replaced(data: bytes, pattern: str, replacement: str) -> bytes:
    """Substitute with Arrow's regular expressions, whose time is linear in the text."""
    return pc.replace_substring_regex(_scalar(data), f"(?s){pattern}", replacement).as_py()


def _scalar(data: bytes) -> pa.Scalar:
    return pa.scalar(data, pa.large_binary())
