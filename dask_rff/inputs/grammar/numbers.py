"""Recognise and parse numbers with either decimal mark, grouped digits, signs and units.

The predicates take a *shape*, which is a cell whose digits are masked as 0 or 1 (see `shapes.py`),
and serve format inference. `parse_numbers` takes a whole Arrow column, and is called by
`ColumnFormat.read`.
"""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

# The ordinary, no-break, thin and narrow no-break spaces, any of which may group digits.
_SPACES = " \xa0\u2009\u202f"
_CURRENCY_SYMBOL = "[$¢-¥₠-₿]"
_CURRENCY_CODE = (
    "USD|EUR|GBP|JPY|CHF|CAD|AUD|NZD|CNY|RMB|INR|BRL|MXN|RUB|SEK|NOK|DKK|PLN|CZK|ZAR|KRW"
)
# Such as $, US$, EUR or Rs.
_CURRENCY = rf"[A-Z]{{0,2}}{_CURRENCY_SYMBOL}|{_CURRENCY_CODE}|(?:Rs|kr)\.?(?=\s)"
_UNIT_LETTER = r"(?:[^\W\d_]|[°/℃㎡])"
_UNIT = (
    rf"\s?(?:[%‰]|{_CURRENCY_SYMBOL})"  # 5%, 5 €
    rf"|\s{_UNIT_LETTER}{{1,8}}"  # 5 km/h
    # Such as 5kg. A lone capital that touches the digits, as in 9E or 12A, makes an identifier.
    rf"|(?![A-Z]$){_UNIT_LETTER}{{1,8}}"
)
# Any character that may group digits: one that is no sign, no unit and no part of a date or time.
_GROUP_MARK = rf"(?!{_CURRENCY_SYMBOL})[^\w/:%‰°℃㎡()+−–-]"
_DECIMAL_MARK = rf"(?!\s){_GROUP_MARK}"
_DIGITS = (
    rf"[0-9]{{1,3}}(?:{_GROUP_MARK}[0-9]{{2,3}})+(?:{_DECIMAL_MARK}[0-9]*)?"  # 1,234.5
    rf"|[0-9]*{_DECIMAL_MARK}[0-9]+"  # 1234.5
    r"|[0-9]+[.,]?"  # 1234
)
# This is deliberately loose: it also matches near misses such as <5, for `resembles_number`.
_NUMBER = re.compile(
    r"(?P<sign>[-−–+(<>~≤≥]?)\s?"
    rf"(?:(?P<prefix>{_CURRENCY})\s?(?P<inner_sign>[-−(]?))?"
    rf"(?P<digits>{_DIGITS})"
    r"(?P<exponent>[eE][-+]?[0-9]+)?"
    rf"(?P<suffix>{_UNIT})?"
    r"(?P<trailing_sign>[-−)+]?)"
)
# The valid arrangements of signs, with # for the digits.
_VALID_SIGNS = ("#", "+#", "-#", "−#", "–#", "(#)", "#-", "#−")
# Longer text is not matched, which bounds the time. The largest float64 has 309 digits.
_MAX_NUMBER_LENGTH = 400

# A dash alone. It is a missing value, except among amounts of money, where it is zero.
PLAIN_DASH = r"^\s*[-–—]\s*$"
# A dash with a currency, as in "$ -". It is always zero.
CURRENCY_DASH = (
    rf"^\s*(?:(?:[A-Z]{{0,2}}{_CURRENCY_SYMBOL}|{_CURRENCY_CODE})\s*[-–—]"
    rf"|[-–—]\s*(?:{_CURRENCY_SYMBOL}|{_CURRENCY_CODE}))\s*$"
)
# Any of these in a cell shows that its column holds amounts of money.
MONEY_EVIDENCE = (
    rf"{_CURRENCY}"
    r"|\(.*\d.*\)"  # a negative in brackets
    r"|\d[.,'’\s]\d{3}[.,]\d\d(?!\d)"  # grouped digits with cents
    r"|^\s+[-–—]\s{2,3}$"  # a dash, as a spreadsheet's accounting format pads it
)


class NumberFormat(NamedTuple):
    """One way to read a cell as a number. The kinds are those of `ColumnFormat`."""

    kind: Literal["integer", "whole", "number"]
    decimal_mark: str
    # The currency before the digits and the unit after them, with a space between if both occur.
    unit: str


def possible_formats(
    shape: str, decimal: str | None, thousands: str | None
) -> Iterator[NumberFormat]:
    """Yield every format under which this shape is a valid number.

    `decimal` and `thousands` are the marks that the user gave, if any. Without them, 1,234 yields
    both a number with a decimal comma and a whole number with a thousands comma.
    """
    decimal_marks = [decimal] if decimal else [mark for mark in ".," if mark != thousands]
    if re.fullmatch(r"[-+]?inf(inity)?", shape, re.IGNORECASE):
        for mark in decimal_marks:
            yield NumberFormat("number", mark, unit="")
    match = _match_number(shape)
    if match is None:
        return
    groups = match.groupdict("")
    signs = f"{groups['sign']}{groups['inner_sign']}#{groups['trailing_sign']}"
    if signs not in _VALID_SIGNS:
        return
    unit = f"{groups['prefix']} {groups['suffix'].strip()}".strip()
    for mark in decimal_marks:
        whole_part, point, fraction = groups["digits"].partition(mark)
        if not (_is_whole_part(whole_part, mark, thousands) and re.fullmatch("[01]*", fraction)):
            continue
        yield NumberFormat("number", mark, unit)
        if not point and not groups["exponent"]:
            yield NumberFormat("whole", mark, unit)
        if re.fullmatch("-?[01]+", shape):
            yield NumberFormat("integer", mark, unit)


def resembles_number(shape: str, *, allow_words: bool = False) -> bool:
    """Whether the shape is a number, or nearly one, such as <5.

    A symbol or a short unit may follow, as in "5 kg". A longer word, as in "36 months", or one that
    touches the digits, needs `allow_words`.
    """
    match = _match_number(shape)
    if match is None or not re.fullmatch(r"[01.,'’\s]+", match["digits"]):
        return False
    return allow_words or bool(re.fullmatch(r"\W*|\s.{1,4}", match["suffix"] or ""))


def parse_numbers(
    cells: pa.Array, decimal_mark: str, unit: str, arrow_type: pa.DataType
) -> pa.Array:
    """Return cells that are known to have this decimal mark and unit as numbers of this type."""
    is_negative = pc.match_substring_regex(cells, "^[^0-9]*[-−–(]|[-−]$")
    for affix in unit.split():
        cells = pc.replace_substring(cells, affix, "")
    digits = pc.utf8_trim(cells, f"-−–+(){_SPACES}")
    # All that is left but for digits, the decimal mark, an exponent and "inf" groups the digits.
    group_marks = rf"[^0-9A-Za-z+\-\x{{{ord(decimal_mark):x}}}]"
    digits = pc.replace_substring_regex(digits, group_marks, "")
    digits = pc.replace_substring(digits, decimal_mark, ".")
    signs = pc.if_else(is_negative, "-", "").cast(digits.type)
    no_separator = pa.scalar("", digits.type)
    return pc.binary_join_element_wise(signs, digits, no_separator).cast(arrow_type)


def mask_numeric_markers(numbers: pa.Array, markers: tuple[str, ...]) -> pa.Array:
    """Set to null the numbers that equal a missing-value marker, so that -999 covers -999.0."""
    for marker in markers:
        try:
            marker_value = float(marker)
        except ValueError:
            continue
        is_marker = pc.equal(numbers.cast(pa.float64(), safe=False), marker_value)
        numbers = pc.if_else(is_marker, None, numbers)
    return numbers


def _match_number(shape: str) -> re.Match[str] | None:
    return _NUMBER.fullmatch(shape) if len(shape) <= _MAX_NUMBER_LENGTH else None


def _is_whole_part(digits: str, decimal_mark: str, thousands: str | None) -> bool:
    """Whether the shape before a decimal mark is plain digits, or digits in valid groups."""
    if not thousands:
        group_marks = _SPACES + ".,'’".replace(decimal_mark, "")
    elif thousands.isspace():
        group_marks = _SPACES
    else:
        group_marks = thousands
    # One mark is used throughout. India groups all but the last three digits in twos.
    digit_groups = rf"1[01]{{0,2}}([{re.escape(group_marks)}])([01]{{2,3}}\1)*[01]{{3}}"
    return bool(re.fullmatch(rf"[01]*|{digit_groups}", digits))
