"""The format in which a column of text is written, and the parsing of its cells.

A `ColumnFormat` is inferred once, by `FormatInferrer`. The CSV reader and `TableEncoder` then call
its `read` on each block of cells. Fitted models save it, so that new data is parsed the same way.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from dask_rff.inputs.grammar import dates, numbers
from dask_rff.inputs.raw import TEXT
from dask_rff.utils.saved import saved_as

Kind: TypeAlias = Literal[
    "integer",  # plain digits, as in -1234
    "whole",  # a whole number that may have a unit or grouped digits, as in $1,234
    "number",  # any number
    "boolean",
    "date",
    "duration",
    "text",  # trimmed, with null for empty cells
    "verbatim",  # text exactly as it was written
]
Family: TypeAlias = Literal["number", "date", "text"]
# How a column's ambiguous cells are read: a plain dash among numbers as "zero" or as a "gap" (a
# missing value), and a date such as Aug-03 as "month-year". These strings are saved with models.
Resolution: TypeAlias = Literal["", "zero", "gap", "month-year"]

# The Arrow type of each kind in the family "number".
_NUMERIC_TYPES = {
    "integer": pa.int64(),
    "whole": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "duration": pa.duration("us"),
}

_PLACEHOLDERS = ("", "\\n", "na", "n/a", "<na>", "nan", "nat", "null", "(null)", "none", "?", ".")
_DASHES = ("-", "–", "—")
_SPREADSHEET_ERRORS = ("#n/a", "#nv", "#div/0!", "#value!", "#null!", "#num!", "#ref!")
# These mark a missing value among numbers, dates and booleans, in any letter case. Among text they
# are categories, since NA may be Namibia.
MISSING_MARKERS = (*_PLACEHOLDERS, *_DASHES, *_SPREADSHEET_ERRORS)
# Only these mark a missing value among text. \N is the null of MySQL's and PostgreSQL's exports.
_TEXT_MISSING_MARKERS = ("", "\\N")


@saved_as("spelling", "kind style unit", settled="resolution")
@dataclass(frozen=True)
class ColumnFormat:
    """One format in which all the cells of a column can be parsed.

    Attributes
    ----------
    kind : str
        The type of the values.
    style : str
        For numbers, the decimal mark. For dates, an order such as "dmy", or the user's `strptime`
        format. For durations, "h" or "m": the first unit of a cell with one colon. It is empty if
        the cells read the same in every style.
    unit : str
        The currency or unit that every number has, or "UTC" for dates with a time zone.
    resolution : str
        How ambiguous cells are read, or empty if none has been seen. It takes no part in equality.
    """

    kind: Kind
    style: str = ""
    unit: str = ""
    resolution: Resolution = field(default="", compare=False)

    @property
    def family(self) -> Family:
        """The broad type of the values. Booleans and durations count as numbers."""
        if self.kind == "date":
            return "date"
        return "number" if self.kind in _NUMERIC_TYPES else "text"

    @property
    def type(self) -> pa.DataType:
        """The Arrow type that `read` returns."""
        if self.kind == "date":
            return pa.timestamp("us", self.unit or None)
        return _NUMERIC_TYPES.get(self.kind, TEXT)

    def read(self, cells: pa.Array, missing: tuple[str, ...] = ()) -> pa.Array:
        """Parse cells that are known to be in this format.

        `missing` has the user's own missing-value markers. A date that does not exist becomes null.
        """
        if self.kind == "verbatim":
            return cells.cast(TEXT)
        cells = mask_user_markers(cells, missing)
        if self.kind == "text":
            return _clean_text(cells)
        if self.kind == "date":
            return dates.parse_timestamps(clean_for_parsing(cells), self.style, self.type)
        if self.kind == "duration":
            return dates.parse_durations(clean_for_parsing(cells))
        if self.kind == "boolean":
            return clean_for_parsing(cells).cast(self.type)
        return numbers.mask_numeric_markers(self._parse_numbers(cells), missing)

    def _parse_numbers(self, cells: pa.Array) -> pa.Array:
        """Parse a column of the kind "integer", "whole" or "number"."""
        if self.kind == "integer" or (self.kind == "number" and self.style in ("", ".")):
            # Most columns need no cleaning, and most of the others fail on their first cells.
            with suppress(pa.ArrowInvalid):
                cells[: dates.N_PROBE_CELLS].cast(self.type)
                return cells.cast(self.type)
        cells = strip_formulas(cells)
        is_zero = pc.match_substring_regex(cells, numbers.CURRENCY_DASH)
        if self.resolution == "zero":
            is_zero = pc.or_(is_zero, pc.match_substring_regex(cells, numbers.PLAIN_DASH))
        if is_zero.true_count:
            cells = pc.if_else(is_zero, pa.scalar("0", cells.type), cells)
        decimal_mark = self.style or "."
        return numbers.parse_numbers(clean_for_parsing(cells), decimal_mark, self.unit, self.type)


@dataclass(frozen=True)
class CellOptions:
    """The keywords of `open_table` that say how cells are written. None means "infer it"."""

    decimal: str | None = None
    thousands: str | None = None
    missing: tuple[str, ...] = ()
    date_format: str | None = None


def mask_user_markers(cells: pa.Array, markers: tuple[str, ...]) -> pa.Array:
    """Set to null the cells that, once trimmed, are among the user's missing-value markers."""
    if not markers:
        return cells
    return _mask_where_in(cells, keys=pc.utf8_trim_whitespace(cells), markers=markers)


def clean_for_parsing(cells: pa.Array) -> pa.Array:
    """Return the text of numbers or dates, trimmed, in ASCII digits, and null where missing."""
    trimmed = pc.utf8_trim_whitespace(to_ascii_digits(strip_formulas(cells)))
    return _mask_where_in(trimmed, keys=pc.ascii_lower(trimmed), markers=MISSING_MARKERS)


def is_ascii(cells: pa.Array) -> bool:
    """Whether every cell that is not null is ASCII."""
    return pc.string_is_ascii(cells).false_count == 0


def strip_formulas(cells: pa.Array) -> pa.Array:
    """Take values out of the formulas, such as ="1.5", in which some exports wrap them."""
    if not pc.starts_with(cells, "=").true_count:
        return cells
    return pc.replace_substring_regex(cells, r'^=(?:"([^"]*)"|(-?[\d.,]+))$', r"\1\2")


def to_ascii_digits(cells: pa.Array) -> pa.Array:
    """Apply Unicode's NFKC normalisation to the cells that have full-width digits, as in １２."""
    if is_ascii(cells):
        return cells
    has_wide_digits = pc.match_substring_regex(cells, "[０-９]")
    if not has_wide_digits.true_count:
        return cells
    return pc.if_else(has_wide_digits, pc.utf8_normalize(cells, "NFKC"), cells)


def _clean_text(cells: pa.Array) -> pa.Array:
    """Trim text, set missing cells to null, and normalise to NFC so that equal accents match."""
    texts = pc.utf8_trim_whitespace(cells)
    texts = _mask_where_in(texts, keys=texts, markers=_TEXT_MISSING_MARKERS)
    if not is_ascii(texts):
        texts = pc.utf8_normalize(texts, "NFC")
    return texts.cast(TEXT)


def _mask_where_in(cells: pa.Array, keys: pa.Array, markers: tuple[str, ...]) -> pa.Array:
    """Set to null each cell whose key, at the same position, is one of the markers."""
    is_missing = pc.is_in(keys, pa.array(markers, keys.type))
    return pc.if_else(is_missing, None, cells) if is_missing.true_count else cells
