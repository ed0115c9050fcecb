"""What the cells of a column mean, and why a column is not what it seems to be."""

import re
import warnings
from contextlib import suppress
from dataclasses import dataclass, field

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from dask_rff.inputs.delimited.options import TextOptions

TEXT = pa.large_string()
_DATE, _ZONED = pa.timestamp("us"), pa.timestamp("us", "UTC")
_NUMBERS = (pa.int64(), pa.float64())
# A column has the first of these types that all of its values can take.
_TYPES = (*_NUMBERS, pa.bool_(), _DATE, _ZONED)

# Digits that a number would not give back: after a leading zero, or more than int64 holds.
_PADDED = r"^0\d+$"
_CODE = rf"{_PADDED}|^-?\d{{19,}}$"
# Numbers and dates as people type them, with grouped digits, currencies, units or month names.
_DIGITS = r"(\d{1,3}([.,'’\pZ]\d{2,3})+|[\d０-９]*)[.,．]?[\d０-９]+([eE][-+]?\d+)?"
_LIKE_NUMBER = rf"^[-+−(<>~]?\p{{Sc}}?\pZ?[-−]?{_DIGITS}(\pZ?[-)%\p{{Sc}}]|\pZ[\pL°/]{{1,4}})?$"
_MONTH = r"(\d\d?|(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*)"
_LIKE_DATE = (
    rf"^(\d{{4}}[-/.]{_MONTH}[-/.]\d\d?|(\d\d?[-/. ]{_MONTH}|{_MONTH}[-/. ]\d\d?,?)[-/. ]\d{{4}}"
    rf"|\d\d?[-/]{_MONTH}[-/]\d\d|\d\d\.\d\d\.\d\d)([ T,].*)?$"
)
_LOOKS = {"numbers": (_NUMBERS, _LIKE_NUMBER), "dates": ((_DATE, _ZONED), _LIKE_DATE)}


def values_of(cells: pa.Array, options: TextOptions) -> pa.Array:
    """Return the cells without the spaces around them, and with null for the missing ones."""
    values = pc.utf8_trim_whitespace(cells)
    absent = pc.is_in(values, pa.array(["", *options.missing], values.type))
    return pc.if_else(absent, pa.scalar(None, values.type), values)


def convert(values: pa.Array, kind: pa.DataType, options: TextOptions) -> pa.Array:
    """Return the values as this type, or raise ValueError if any is not of it."""
    if kind == TEXT:
        is_ascii = pc.all(pc.string_is_ascii(values), min_count=0).as_py()
        return (values if is_ascii else pc.utf8_normalize(values, "NFC")).cast(TEXT)
    if pa.types.is_timestamp(kind):
        return _dates(values, kind, options.date_format)
    if kind == pa.bool_():
        _require(values, "^(?i:true|false)$")
        return values.cast(kind)
    if options.thousands or options.decimal != ".":
        values = _plain_numbers(values, options)
    numbers = values.cast(kind)
    if kind == pa.int64():
        # Arrow would take 0x1F for an integer.
        _require(values, r"^-?\d+$")
    return numbers


def _plain_numbers(values: pa.Array, options: TextOptions) -> pa.Array:
    decimal, thousands = (f"\\x{{{ord(m):x}}}" for m in (options.decimal, options.thousands or "0"))
    thousands = r"\pZ" if (options.thousands or "").isspace() else thousands
    grouped = rf"[1-9]\d{{0,2}}({thousands}\d{{2,3}})*{thousands}\d{{3}}|" * bool(options.thousands)
    _require(values, rf"^[-+]?(({grouped}\d*)({decimal}\d*)?([eE][-+]?\d+)?|(?i:inf(inity)?))$")
    if options.thousands:
        values = pc.replace_substring_regex(values, thousands, "")
    return pc.replace_substring(values, options.decimal, ".")


def _dates(values: pa.Array, kind: pa.DataType, date_format: str | None) -> pa.Array:
    """Read dates in the user's format, or else in that of ISO 8601."""
    if date_format and (kind == _ZONED) == ("%z" in date_format.lower()):
        with suppress(ValueError):
            dates = pd.to_datetime(values.to_pandas(), format=date_format, utc=kind == _ZONED)
            return pa.array(dates).cast(kind, safe=False)
    try:
        return values.cast(kind)
    except pa.ArrowInvalid:
        return values.cast(pa.timestamp("ns", kind.tz)).cast(kind, safe=False)


def _require(values: pa.Array, pattern: str) -> None:
    if not pc.all(pc.match_substring_regex(values, pattern), min_count=0).as_py():
        raise ValueError(f"Not all values match {pattern}.")


def _converts(values: pa.Array, kind: pa.DataType, options: TextOptions) -> bool:
    try:
        # Most types fail on the first value, which costs far less than failing on all.
        convert(values[:1], kind, options)
        convert(values, kind, options)
    except ValueError:
        return False
    return True


def type_of(values: pa.Array, options: TextOptions) -> pa.DataType:
    """Return the narrowest type of these values, none of which is null."""
    # A format such as %Y%m%d makes dates of what would be integers.
    kinds = (_DATE, *_TYPES) if options.date_format else _TYPES
    return next((kind for kind in kinds if _converts(values, kind, options)), TEXT)


def _count(values: pa.Array, pattern: str) -> int:
    return pc.sum(pc.match_substring_regex(values, pattern), min_count=0).as_py()


@dataclass
class Survey:
    """What the blocks of a file have shown of one column so far."""

    options: TextOptions
    has_gaps: bool = False
    _has_codes: bool = False
    _has_fractions: bool = False
    _kinds: set[pa.DataType] = field(default_factory=set)
    # The number of distinct values, and of those like a number or a date, summed over the blocks.
    _distinct: int = 0
    _alike: dict[str, int] = field(default_factory=lambda: {"numbers": 0, "dates": 0})
    # The row and the text of the first value that is no number, and of the first that is no date.
    _first_other: dict[str, tuple[int, str]] = field(default_factory=dict)

    def add(self, cells: pa.Array, first_row: int) -> None:
        values = values_of(cells, self.options)
        self.has_gaps |= values.null_count > 0
        if not len(distinct := pc.unique(values).drop_null()):
            return
        self._kinds.add(kind := type_of(distinct, self.options))
        self._distinct += len(distinct)
        if kind in _NUMBERS and not self._has_fractions:
            self._has_fractions = _count(distinct, r"^[-+]?\d+$") < len(distinct)
            self._has_codes |= _count(distinct, _PADDED if kind == pa.int64() else _CODE) > 0
        for seems, (kinds, pattern) in _LOOKS.items():
            if kind == TEXT:
                self._alike[seems] += _count(distinct, pattern)
            elif kind in kinds:
                self._alike[seems] += len(distinct)
            mixes_zones = seems == "dates" and set(kinds) <= self._kinds
            if seems not in self._first_other and (kind not in kinds or mixes_zones):
                value = distinct[self._first_failure(distinct, kinds) if kind == TEXT else 0]
                row = first_row + pc.index(values, value).as_py()
                self._first_other[seems] = row, value.as_py()

    @property
    def is_empty(self) -> bool:
        return not self._kinds

    @property
    def kind(self) -> pa.DataType:
        if self._kinds <= set(_NUMBERS):
            if self._has_codes and not self._has_fractions:
                return TEXT
            return pa.int64() if self._kinds == {pa.int64()} else pa.float64()
        return next(iter(self._kinds)) if len(self._kinds) == 1 else TEXT

    def problem(self, name: str) -> str | None:
        """Say why a column of mostly numbers or dates cannot be read as such, if that is so."""
        # 31.01.2024 is like a number too, so dates win a tie.
        seems = max(("dates", "numbers"), key=self._alike.__getitem__)
        if self.kind != TEXT or seems not in self._first_other:
            return None
        if 2 * self._alike[seems] < self._distinct:
            return None
        row, value = self._first_other[seems]
        remedy = _number_remedy(value, self.options) if seems == "numbers" else _date_remedy(value)
        if row < 3 and not re.search(r"\d", value):
            remedy += " If a title stands above the header, pass over it, as with skip_rows=1."
        return (
            f"The column {name!r} seems to hold {seems}, but has {value[:80]!r} in row {row + 1:,} "
            f"below the header. {remedy} If the column is text, pass text={[name]}."
        )

    def _first_failure(self, values: pa.Array, kinds: tuple[pa.DataType, ...]) -> int:
        """Return the position of the first value that cannot be read with those before it."""
        good, bad = 0, len(values)
        while bad - good > 1:
            middle = min(2 * good + 1, (good + bad) // 2)
            if any(_converts(values[:middle], kind, self.options) for kind in kinds):
                good = middle
            else:
                bad = middle
        return good


def _number_remedy(value: str, options: TextOptions) -> str:
    marks = [(".", None), (",", None), (".", ","), (",", "."), (".", " "), (",", " "), (".", "'")]
    marks.sort(key=lambda pair: pair[0] != options.decimal)
    readings = [
        " and ".join(
            [f"decimal={decimal!r}"] * (decimal != options.decimal)
            + [f"thousands={thousands!r}"] * (thousands is not None)
        )
        for decimal, thousands in marks
        if _converts(pa.array([value]), pa.float64(), TextOptions(None, decimal, thousands))
    ]
    if readings := [reading for reading in readings if reading]:
        return f"Say how they are written, with {', or with '.join(readings[:2])}."
    if re.search(r"^[^#]*\d", value):
        return "Write plain numbers, with no unit or word, and with - before negative ones."
    return f"If that marks a missing value, pass missing={[value]}."


def _date_remedy(value: str) -> str:
    with warnings.catch_warnings(action="ignore"):
        formats = {guess_datetime_format(value, dayfirst=first) for first in (True, False)}
    if not re.search(r"\d", value):
        return f"If that marks a missing value, pass missing={[value]}."
    # Nobody writes the day between the year and the month.
    likely = sorted(form for form in formats if form and not re.match("%Y.%d", form))
    listed = " or ".join(f"date_format={form!r}" for form in likely or ["%d/%m/%y"])
    return f"Write all of them one way, and unless that is ISO 8601, name it, as with {listed}."
