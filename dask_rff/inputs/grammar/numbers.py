"""Numbers as people write them: with either decimal mark, grouped digits, signs and units."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_SPACES = " \xa0\u2009\u202f"
_SYMBOL = "[$¢-¥₠-₿]"
_CODES = "USD|EUR|GBP|JPY|CHF|CAD|AUD|NZD|CNY|RMB|INR|BRL|MXN|RUB|SEK|NOK|DKK|PLN|CZK|ZAR|KRW"
_CURRENCY = rf"[A-Z]{{0,2}}{_SYMBOL}|{_CODES}|(?:Rs|kr)\.?(?=\s)"
_LETTER = r"(?:[^\W\d_]|[°/℃㎡])"
# A lone capital that touches a whole number, as in 9E or 12A, makes a code and is no unit.
_UNIT = rf"\s?(?:[%‰]|{_SYMBOL})|\s{_LETTER}{{1,8}}|(?![A-Z]$){_LETTER}{{1,8}}"
# What may stand between digits: anything that is no sign and no unit, and joins no date.
_MARK = rf"(?!{_SYMBOL})[^\w/:%‰°℃㎡()+−–-]"
_POINT = rf"(?!\s){_MARK}"
_NUMBER = re.compile(
    rf"(?P<sign>[-−–+(<>~≤≥]?)\s?(?:(?P<prefix>{_CURRENCY})\s?(?P<inner_sign>[-−(]?))?"
    rf"(?P<digits>[0-9]{{1,3}}(?:{_MARK}[0-9]{{2,3}})+(?:{_POINT}[0-9]*)?|[0-9]*{_POINT}[0-9]+"
    rf"|[0-9]+[.,]?)(?P<exponent>[eE][-+]?[0-9]+)?(?P<suffix>{_UNIT})?(?P<last_sign>[-−)+]?)"
)
_SIGNS = ("#", "+#", "-#", "−#", "–#", "(#)", "#-", "#−")
_LONGEST = 400

# Accountants write zero as a dash. With a currency, as in "$ -", it can be nothing else.
PLAIN_DASH = r"^\s*[-–—]\s*$"
CURRENCY_DASH = (
    rf"^\s*(?:(?:[A-Z]{{0,2}}{_SYMBOL}|{_CODES})\s*[-–—]|[-–—]\s*(?:{_SYMBOL}|{_CODES}))\s*$"
)
# What marks a column as amounts: a currency, a negative in brackets, grouped digits with cents, or
# the padding that a spreadsheet's accounting format gives its dash.
AMOUNT = rf"{_CURRENCY}|\(.*\d.*\)|\d[.,'’\s]\d{{3}}[.,]\d\d(?!\d)|^\s+[-–—]\s{{2,3}}$"


def readings(shape: str, decimal: str | None, thousands: str | None) -> Iterator[tuple[Any, ...]]:
    """Yield the kind, the decimal mark and the unit of each way to read this as a number."""
    marks = [decimal] if decimal else [mark for mark in ".," if mark != thousands]
    if re.fullmatch(r"[-+]?inf(inity)?", shape, re.IGNORECASE):
        yield from (("number", mark, "") for mark in marks)
    if len(shape) > _LONGEST or not (found := _NUMBER.fullmatch(shape)):
        return
    part = found.groupdict("")
    unit = f"{part['prefix']} {part['suffix'].strip()}".strip()
    if f"{part['sign']}{part['inner_sign']}#{part['last_sign']}" not in _SIGNS:
        return
    for mark in marks:
        whole, has_fraction, fraction = part["digits"].partition(mark)
        between = thousands if thousands and not thousands.isspace() else _SPACES
        between += "" if thousands else ".,'’".replace(mark, "")
        # India groups all but the last three digits in twos.
        grouped = rf"1[01]{{0,2}}([{re.escape(between)}])([01]{{2,3}}\1)*[01]{{3}}"
        if re.fullmatch(rf"[01]*|{grouped}", whole) and re.fullmatch("[01]*", fraction):
            yield "number", mark, unit
            if not (has_fraction or part["exponent"]):
                yield "whole", mark, unit
            if re.fullmatch("-?[01]+", shape):
                yield "integer", mark, unit


def is_like_number(shape: str, *, with_words: bool = False) -> bool:
    """Whether this is a number, or nearly one, such as <5. A long word beside it is optional."""
    found = len(shape) <= _LONGEST and _NUMBER.fullmatch(shape)
    if not found or not re.fullmatch(r"[01.,'’\s]+", found["digits"]):
        return False
    return with_words or bool(re.fullmatch(r"\W*|\s.{1,4}", found["suffix"] or ""))


def read(values: pa.Array, decimal: str, unit: str, kind: pa.DataType) -> pa.Array:
    """Return the numbers that `readings` has found to have this decimal mark and unit."""
    is_negative = pc.match_substring_regex(values, "^[^0-9]*[-−–(]|[-−]$")
    for affix in unit.split():
        values = pc.replace_substring(values, affix, "")
    digits = pc.utf8_trim(values, f"-−–+(){_SPACES}")
    between = rf"[^0-9A-Za-z+\-\x{{{ord(decimal):x}}}]"
    digits = pc.replace_substring(pc.replace_substring_regex(digits, between, ""), decimal, ".")
    signs = pc.if_else(is_negative, "-", "").cast(digits.type)
    return pc.binary_join_element_wise(signs, digits, pa.scalar("", digits.type)).cast(kind)


def without(numbers: pa.Array, missing: tuple[str, ...]) -> pa.Array:
    """Return the numbers with null for those that equal a mark, so that -999 covers -999.0."""
    for mark in missing:
        with suppress(ValueError):
            is_mark = pc.equal(numbers.cast(pa.float64(), safe=False), float(mark))
            numbers = pc.if_else(is_mark, None, numbers)
    return numbers
