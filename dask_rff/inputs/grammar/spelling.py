"""The ways in which a column of text can be written, and its values once one is chosen."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_rff.inputs.grammar import dates, numbers
from dask_rff.inputs.raw import TEXT
from dask_rff.utils.saved import saved_as

# An integer is plain digits, and a whole number may have a unit or marks between its digits. Text
# is trimmed and has gaps, while a verbatim column is exactly as it was written.
Kind: TypeAlias = Literal[
    "integer", "whole", "number", "boolean", "date", "duration", "text", "verbatim"
]
_TYPES = {
    "integer": pa.int64(),
    "whole": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "duration": pa.duration("us"),
}

# These marks are gaps among numbers, dates and booleans, in any letter case. Among text they are
# levels, as NA is for Namibia.
GAPS = (
    *("", "\\n", "na", "n/a", "<na>", "nan", "nat", "null", "(null)", "none", "?", "."),
    *("-", "–", "—"),
    *("#n/a", "#nv", "#div/0!", "#value!", "#null!", "#num!", "#ref!"),
)


@saved_as("spelling", "kind style unit settled")
@dataclass(frozen=True)
class Spelling:
    """One way in which all the cells of a column can be read."""

    kind: Kind
    # For numbers, the decimal mark. For dates, an order such as "dmy", or the user's format. For
    # durations, their first unit. It is empty if the cells have not shown it.
    style: str = ""
    # The currency or unit that every number has, or "UTC" for dates with a time zone.
    unit: str = ""
    # How cells with two meanings are read, once a table has shown it: a plain dash among numbers
    # as "zero" or as a "gap", and a date such as Aug-03 as "month-year".
    settled: Literal["", "zero", "gap", "month-year"] = field(default="", compare=False)

    @property
    def family(self) -> str:
        """Either "date", "number" or "text". Booleans and durations count as numbers."""
        return "date" if self.kind == "date" else "number" if self.kind in _TYPES else "text"

    @property
    def type(self) -> pa.DataType:
        if self.kind == "date":
            return pa.timestamp("us", self.unit or None)
        return _TYPES.get(self.kind, TEXT)

    def read(self, cells: pa.Array, missing: tuple[str, ...] = ()) -> pa.Array:
        """Return the values of cells that a survey has found to be written in this way.

        `missing` has the user's own marks for a gap. A date that does not exist comes back null.
        """
        if self.kind == "verbatim":
            return cells.cast(TEXT)
        values = unmarked(cells, missing)
        if self.kind == "text":
            return _text(values)
        if self.kind == "date":
            return dates.read(present(values), self.style, self.type)
        if self.kind == "duration":
            return dates.read_durations(present(values))
        if self.kind == "boolean":
            return present(values).cast(self.type)
        return numbers.without(self._numbers(values), missing)

    def _numbers(self, values: pa.Array) -> pa.Array:
        if self.kind == "integer" or (self.kind == "number" and self.style in "."):
            # Most columns need no tidying, and the few others fail on their first cells.
            with suppress(pa.ArrowInvalid):
                values[:16].cast(self.type)
                return values.cast(self.type)
        values = _unwrapped(values)
        is_zero = pc.match_substring_regex(values, numbers.CURRENCY_DASH)
        if self.settled == "zero":
            is_zero = pc.or_(is_zero, pc.match_substring_regex(values, numbers.PLAIN_DASH))
        if is_zero.true_count:
            values = pc.if_else(is_zero, pa.scalar("0", values.type), values)
        return numbers.read(present(values), self.style or ".", self.unit, self.type)


@dataclass(frozen=True)
class Grammar:
    """What a user has said about the cells of a table."""

    decimal: str | None = None
    thousands: str | None = None
    missing: tuple[str, ...] = ()
    date_format: str | None = None


# One object for each spelling lets sets of them be compared by identity, which is quicker.
_shared = lru_cache(maxsize=2**10)(Spelling)


@lru_cache(maxsize=2**14)
def spellings_of(shape: str, grammar: Grammar) -> frozenset[Spelling]:
    """Return every spelling that a cell of this shape may have."""
    if shape.lower() in ("true", "false"):
        return frozenset([Spelling("boolean")])
    if styles := dates.duration_styles(shape):
        return frozenset(Spelling("duration", style) for style in styles)
    if (zone := dates.zone_of(shape)) is not None:
        return frozenset(Spelling("date", order, zone) for order in dates.ORDERS)
    readings = numbers.readings(shape, grammar.decimal, grammar.thousands)
    return frozenset(_shared(*reading) for reading in readings)


def families_of(cells: list[str], grammar: Grammar) -> dict[str, str]:
    """Return the family that each of these cells is of by itself. Gaps are left out."""
    shapes = shapes_of(pa.array(cells, TEXT)).to_pylist()
    return {
        cell: min((spelling.family for spelling in spellings_of(shape, grammar)), default="text")
        for cell, shape in zip(cells, shapes, strict=True)
        if shape.lower() not in GAPS and cell not in grammar.missing
    }


def shapes_of(cells: pa.Array) -> pa.Array:
    """Return the cells with each digit as 1, except a 0 that begins a run of digits or ends a cell.

    A million numbers or dates have only a few shapes, so patterns are matched against those.
    """
    cells = cells.fill_null("") if cells.null_count else cells
    cells = _with_ascii_digits(_unwrapped(cells)).cast(TEXT)
    _, offsets, data = cells.buffers()
    bounds = np.frombuffer(offsets, np.int64)[cells.offset :][: len(cells) + 1]
    text, bounds = np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0]
    is_digit, is_inner = text - np.uint8(ord("0")) < 10, np.zeros(len(text) + 1, bool)
    is_inner[1:] = is_digit
    is_inner[bounds] = is_inner[bounds - 1] = False
    becomes_one = is_digit & (is_inner[:-1] | (text != ord("0")))
    shapes = text - becomes_one * (text - np.uint8(ord("1")))
    return pa.Array.from_buffers(TEXT, len(cells), [None, *map(pa.py_buffer, (bounds, shapes))])


def unmarked(cells: pa.Array, missing: tuple[str, ...]) -> pa.Array:
    """Return the cells with null for those that the user has marked as missing."""
    return _nulled(cells, pc.utf8_trim_whitespace(cells), missing) if missing else cells


def present(cells: pa.Array) -> pa.Array:
    """Return numbers or dates as text without spaces around them, and with null for their gaps."""
    values = pc.utf8_trim_whitespace(_with_ascii_digits(_unwrapped(cells)))
    return _nulled(values, pc.ascii_lower(values), GAPS)


def _text(cells: pa.Array) -> pa.Array:
    values = pc.utf8_trim_whitespace(cells)
    values = _nulled(values, values, ("", "\\N"))
    return (values if is_ascii(values) else pc.utf8_normalize(values, "NFC")).cast(TEXT)


def _nulled(values: pa.Array, keys: pa.Array, marks: tuple[str, ...]) -> pa.Array:
    absent = pc.is_in(keys, pa.array(marks, keys.type))
    return pc.if_else(absent, None, values) if absent.true_count else values


def is_ascii(cells: pa.Array) -> bool:
    return pc.string_is_ascii(cells).false_count == 0


def _unwrapped(cells: pa.Array) -> pa.Array:
    """Take values out of the formulas, such as ="1.5", in which some exports wrap them."""
    if not pc.starts_with(cells, "=").true_count:
        return cells
    return pc.replace_substring_regex(cells, r'^=(?:"([^"]*)"|(-?[\d.,]+))$', r"\1\2")


def _with_ascii_digits(cells: pa.Array) -> pa.Array:
    if is_ascii(cells) or not (is_wide := pc.match_substring_regex(cells, "[０-９]")).true_count:
        return cells
    return pc.if_else(is_wide, pc.utf8_normalize(cells, "NFKC"), cells)
