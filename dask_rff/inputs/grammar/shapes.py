"""Reduce cells to a few shapes, and say what each shape reveals about its column's format.

The *shape* of a cell is its text with the digits masked: "$1,234.56" and "$9,870.12" both become
"$1,111.11". A million numbers or dates have only a few shapes, so Python's regular expressions are
matched against those, and the results are cached. `FormatInferrer` combines them over a column,
and the CSV reader uses `families_of` to tell a header from a row.
"""

import re
from enum import StrEnum, auto
from functools import lru_cache

import numpy as np
import pyarrow as pa

from dask_rff.inputs.grammar import dates, numbers
from dask_rff.inputs.grammar.column_format import (
    MISSING_MARKERS,
    CellOptions,
    ColumnFormat,
    Family,
    strip_formulas,
    to_ascii_digits,
)
from dask_rff.inputs.raw import TEXT

# The number of shapes whose results each function caches. A heuristic.
_N_CACHED_SHAPES = 2**14
# The number of distinct number formats that are interned. A heuristic.
_N_INTERNED_FORMATS = 2**10

_DURATION_FORMATS = frozenset([ColumnFormat("duration", "h"), ColumnFormat("duration", "m")])

# One object for each format lets sets of them be compared by identity, which is quicker.
_interned_format = lru_cache(maxsize=_N_INTERNED_FORMATS)(ColumnFormat)


class Trait(StrEnum):
    """Evidence that a cell gives about its column, apart from the formats that it allows."""

    # 007 or +4915112345678, which would not survive conversion to a number.
    IDENTIFIER = auto()
    # At least 19 digits, which may overflow int64.
    MANY_DIGITS = auto()
    # A point or a comma between digits.
    MARK = auto()
    # A comma between digits.
    COMMA = auto()
    # One run of digits without any mark, as in 950.
    NO_MARK = auto()
    # Three digits after a point, of which the last is 0, as in 1.200.
    TRAILING_ZERO = auto()
    # A currency, or another sign of an amount of money.
    MONEY = auto()
    # A dash alone.
    DASH = auto()
    # A number with a word, as in "36 months".
    WORD = auto()
    # A date such as 03/04/2024, whose value depends on the order of day and month.
    AMBIGUOUS_ORDER = auto()
    # A date such as Aug-03.
    MONTH_AND_NUMBER = auto()


_TRAIT_PATTERNS = {
    Trait.IDENTIFIER: r"^0\d+$|^\+\d{10,}$",
    Trait.MANY_DIGITS: r"(\d\D?){19}",
    Trait.MARK: r"\d[.,]\d",
    Trait.COMMA: r"\d,\d",
    Trait.NO_MARK: r"^\D*1\d*\D*$",
    Trait.TRAILING_ZERO: r"\.\d\d0$",
    Trait.MONEY: numbers.MONEY_EVIDENCE,
}


def shapes_of(cells: pa.Array) -> pa.Array:
    """Return the shape of each cell, with "" for null.

    Every digit becomes 1, except a 0 that begins a run of digits or ends the cell. Those are kept,
    since they distinguish 007 from 107, and 1.200 from 1.201. The work is vectorised over the UTF-8
    bytes of the whole column.
    """
    if cells.null_count:
        cells = cells.fill_null("")
    cells = to_ascii_digits(strip_formulas(cells)).cast(TEXT)

    # Cell i is text[offsets[i] : offsets[i + 1]]. The array may be a slice of larger buffers.
    _, offset_buffer, data_buffer = cells.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[cells.offset :][: len(cells) + 1]
    text = np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
    offsets = offsets - offsets[0]

    # Bytes below "0" wrap round to large values, so one comparison is enough.
    is_digit = text - np.uint8(ord("0")) < 10
    # An inner byte follows a digit, and is neither the first nor the last of its cell. The extra
    # entry at the end makes every offset a valid index.
    is_inner = np.zeros(len(text) + 1, bool)
    is_inner[1:] = is_digit
    is_inner[offsets] = False
    is_inner[offsets - 1] = False

    becomes_one = is_digit & (is_inner[:-1] | (text != ord("0")))
    # This is np.where(becomes_one, ord("1"), text) as arithmetic on bytes.
    masked = text - becomes_one * (text - np.uint8(ord("1")))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(masked)]
    return pa.Array.from_buffers(TEXT, len(cells), buffers)


def families_of(cells: list[str], options: CellOptions) -> dict[str, Family]:
    """Return the family of each cell, judged by itself. Missing values are left out."""
    shapes = shapes_of(pa.array(cells, TEXT)).to_pylist()
    families: dict[str, Family] = {}
    for cell, shape in zip(cells, shapes, strict=True):
        if shape.lower() in MISSING_MARKERS or cell in options.missing:
            continue
        # All the formats of one shape are of one family.
        any_format = next(iter(_formats_of(shape, options)), None)
        families[cell] = any_format.family if any_format else "text"
    return families


@lru_cache(maxsize=_N_CACHED_SHAPES)
def allowed_formats(
    shape: str, options: CellOptions, date_format: str, expected: ColumnFormat | None
) -> frozenset[ColumnFormat]:
    """Return the formats that a column may have if it holds a cell of this shape.

    `date_format` is a `strptime` format to consider as well, or "". `expected` is the column's
    format in a fitted model, if there is one, and restricts the result to its family.
    """
    formats = _formats_of(shape, options)
    if date_format:
        # Such a format may suit any shape, so only parsing the cells can rule it out.
        zone = "UTC" if "%z" in date_format.lower() else ""
        formats |= {ColumnFormat("date", date_format, zone)}
    if expected is None:
        return formats
    if expected.kind == "duration":
        # Where durations are expected, a plain number is in seconds.
        if re.fullmatch(r"-?\d+\.?\d*", shape):
            formats |= _DURATION_FORMATS
        if expected.style:
            other_styles = _DURATION_FORMATS - {expected}
            formats -= other_styles
    else:
        formats -= _DURATION_FORMATS
    return frozenset(candidate for candidate in formats if candidate.family == expected.family)


@lru_cache(maxsize=_N_CACHED_SHAPES)
def traits_of(shape: str) -> frozenset[Trait]:
    """Return the traits of a trimmed shape that is not a dash or a missing value."""
    traits = {trait for trait, pattern in _TRAIT_PATTERNS.items() if re.search(pattern, shape)}
    if dates.has_ambiguous_order(shape):
        traits.add(Trait.AMBIGUOUS_ORDER)
    if dates.is_month_and_number(shape):
        traits.add(Trait.MONTH_AND_NUMBER)
    if numbers.resembles_number(shape, allow_words=True) and not numbers.resembles_number(shape):
        traits.add(Trait.WORD)
    return frozenset(traits)


@lru_cache(maxsize=_N_CACHED_SHAPES)
def dash_traits_of(untrimmed_shape: str) -> frozenset[Trait]:
    """Return the traits of a dash, and none for any other cell.

    The shape is untrimmed because an accounting format shows in the spaces around its dash.
    """
    if re.match(numbers.CURRENCY_DASH, untrimmed_shape):
        return frozenset([Trait.MONEY])
    if not re.match(numbers.PLAIN_DASH, untrimmed_shape):
        return frozenset()
    if re.search(numbers.MONEY_EVIDENCE, untrimmed_shape):
        return frozenset([Trait.DASH, Trait.MONEY])
    return frozenset([Trait.DASH])


@lru_cache(maxsize=_N_CACHED_SHAPES)
def apparent_family(shape: str, allow_words: bool) -> Family:
    """Return the family that a shape seems meant for, whether or not it can be parsed.

    With `allow_words`, text such as "36 months" counts as a number.
    """
    if dates.resembles_date(shape):
        return "date"
    if re.search(_TRAIT_PATTERNS[Trait.IDENTIFIER], shape):
        return "text"
    if dates.duration_styles(shape) or numbers.resembles_number(shape, allow_words=allow_words):
        return "number"
    return "text"


@lru_cache(maxsize=_N_CACHED_SHAPES)
def _formats_of(shape: str, options: CellOptions) -> frozenset[ColumnFormat]:
    """Return every format, other than text, under which a cell of this shape may be valid."""
    if shape.lower() in ("true", "false"):
        return frozenset([ColumnFormat("boolean")])
    duration_styles = dates.duration_styles(shape)
    if duration_styles:
        return frozenset(ColumnFormat("duration", style) for style in duration_styles)
    zone = dates.time_zone_of(shape)
    if zone is not None:
        return frozenset(ColumnFormat("date", order, zone) for order in dates.ORDERS)
    number_formats = numbers.possible_formats(shape, options.decimal, options.thousands)
    return frozenset(_interned_format(kind, mark, unit) for kind, mark, unit in number_formats)
