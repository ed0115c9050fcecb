"""Recognise and parse dates, times of day and durations, written in English or in digits.

The predicates take a *shape*, which is a cell with its digits masked (see `shapes.py`), and serve
format inference. The parsers take a whole Arrow column, and are called by `ColumnFormat.read`.

An *order* is "dmy", "mdy" or "ymd". It says how to read a date such as 03/04/05, whose fields
could be in any of those orders.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dask_rff.inputs.grammar import iso_dates
from dask_rff.utils.arrays import Array

# The `strptime` formats of each order. They are applied after separators have become spaces.
ORDERS = {
    "dmy": ("%d %m %Y", "%d %m %y"),
    "mdy": ("%m %d %Y", "%m %d %y"),
    "ymd": ("%y %m %d",),
}
# The formats that need no order, in the sequence in which they are tried.
_UNAMBIGUOUS_FORMATS = (
    "%Y %m %d",
    "%Y %b %d",
    "%d %b %Y",
    "%b %d %Y",
    "%d %b %y",
    "%b %d %y",
    "%Y %m",
    "%m %Y",
    "%Y %b",
    "%b %Y",
    "%b %y",
    "%G w %V %u",
)

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sept?(?:ember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_WEEKDAY = r"(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?\b\.?,? *"
_DAY_OF_MONTH = r"\d\d?(?:st|nd|rd|th)?"
# What separates a month's name from a day or a year.
_SEP = r"(?:[-/]|[.,]? *| of )"
_FULL_DATE = (
    rf"(?:{_WEEKDAY})?(?:"
    r"\d{4}[-/.年년] ?\d\d?[-/.月월] ?\d\d?[.日일]?"  # 2024/08/25
    r"|\d\d?[-/.] ?\d\d?[-/.] ?\d{4}"  # 25.08.2024
    r"|\d\d?[-/]\d\d?[-/]\d\d"  # 8/25/24
    r"|\d\d\.\d\d\.\d\d"  # 25.08.24
    rf"|\d{{4}}{_SEP}{_MONTH}{_SEP}\d\d?"  # 2024 Aug 25
    rf"|(?:{_DAY_OF_MONTH}{_SEP}{_MONTH}|{_MONTH}{_SEP}{_DAY_OF_MONTH}\b)"  # 25 Aug or Aug 25th,
    rf"{_SEP}(?:\d\d){{1,2}}"  # and then the year
    r")"
)
# A month, a quarter or a week, which stands for its first day.
_PERIOD = (
    rf"\d{{4}}(?:[-/]\d\d|年\d\d?月|[- ]{_MONTH}|[- ]?q\d|-w\d\d)"  # 2024-08, 2024-Q3, 2024-W34
    r"|(?:\d\d?/|\d\d-|q\d[- ])\d{4}"  # 8/2024, Q3 2024
    rf"|{_MONTH}(?:[-/ ]\d{{4}}|(?:-| ?')\d\d)"  # Aug 2024, Aug-24, Aug '24
)


def _time_pattern(separator: str) -> str:
    """Return the pattern of a time such as 9:30, 21:30:05.5 or 9:30 p.m."""
    return (
        rf"(?P<hours>\d\d?){separator}(?P<minutes>\d\d)"
        rf"(?:{separator}(?P<seconds>\d\d(?:[.,]\d+)?))?"
        "(?:[ \xa0\u202f]?(?P<meridiem>[ap])[.]? ?m[.]?)?"
    )


_TIME_ALONE = _time_pattern(":")
# After a date, points may stand for the colons, as Oracle writes them.
_TIME_AFTER_DATE = _time_pattern("[:.]")
_ZONE = (
    r" ?(?P<zone>z|utc|gmt|(?:utc|gmt)?"
    r"(?P<offset_sign>[-+])(?P<offset_hours>\d\d?)(?::?(?P<offset_minutes>\d\d))?)"
    # A name after the offset, as in +0530 (India Standard Time), adds nothing and is ignored.
    r"(?: ?[(\[][^()]*[)\]]| [a-z]{3,4})?"
)
# Splits any text into a day and an optional time. The year may come last, as in the output of
# Unix `date`: Sun Aug 25 09:30:00 UTC 2024.
_TIMESTAMP = (
    r"(?i)^(?P<day>.*?)"
    rf"(?:(?:[t:_]|,? +(?:at )?){_TIME_AFTER_DATE}(?:{_ZONE})?(?P<year> \d{{4}})?)?$"
)
# Such as 1:30:00 or 2 days 01:00:00. The group `hundreds` has any digits of the hours beyond two.
_DURATION = (
    r"(?i)^(?:(?P<days>-?\d+) days?,? ?\+?)?"
    rf"(?:(?P<minus>-?)(?P<hundreds>\d*?){_TIME_ALONE})?"
    r"(?P<bare_seconds>[-+\d.e]+)??$"
)
# Such as 25:30.5. Only the fraction distinguishes this from hours and minutes.
_MINUTES_AND_SECONDS = r"^\d\d?:\d\d\.\d+$"
# Such as Aug-03, which may be a month of 2003 or a day without its year.
_MONTH_AND_NUMBER = rf"(?i)^{_MONTH}-\d\d$"

# Longer text is not matched as a date, which bounds the time of the patterns. A heuristic.
_MAX_DATE_LENGTH = 80
# Arrow's own cast is tried on this many cells first, so that it fails early. A heuristic.
N_PROBE_CELLS = 16
# Longer durations become null. In microseconds this is 1e18, within the 9.2e18 of int64.
_MAX_SECONDS = 1e12
# Durations match two digits of hours as a time does, and the rest as hundreds of hours.
_HUNDRED_HOURS = 100

_SECONDS_PER_MINUTE = 60
_SECONDS_PER_HOUR = 3600
_SECONDS_PER_DAY = 86_400


def time_zone_of(shape: str) -> str | None:
    """Return "UTC" for a date with a time zone, "" for one without, and None for other text."""
    iso_zone = iso_dates.time_zone_of(shape)
    if iso_zone is not None:
        return iso_zone
    if len(shape) > _MAX_DATE_LENGTH:
        return None
    match = re.match(_TIMESTAMP, shape)
    if match is None:
        return None
    day = match["day"] + (match["year"] or "")
    if not re.fullmatch(f"{_FULL_DATE}|{_PERIOD}", day, re.IGNORECASE):
        return None
    return "UTC" if match["zone"] else ""


def resembles_date(shape: str) -> bool:
    """Whether the text begins with a full date, even one whose month is not in English."""
    foreign_date = r"\d\d?\.? (de )?[^\W\d]{3,10}\.? (de )?\d{4}"
    pattern = rf"(?:{_FULL_DATE}|{foreign_date})($|[t ,:])"
    return bool(re.match(pattern, shape[:_MAX_DATE_LENGTH], re.IGNORECASE))


def duration_styles(shape: str) -> tuple[str, ...]:
    """Return the styles of duration column that may hold this shape, or () if it is no duration.

    The style says what a cell with one colon begins with: "h" for hours, or "m" for minutes. A
    cell with two colons is h:mm:ss in either style.
    """
    if re.match(_MINUTES_AND_SECONDS, shape):
        return ("m",)
    if not shape or len(shape) > _MAX_DATE_LENGTH:
        return ()
    match = re.match(_DURATION, shape)
    if match is None or match["bare_seconds"]:
        return ()
    if match["seconds"]:
        return ("h", "m")
    # Without seconds, 120:80 is more likely a ratio than 120 hours.
    return () if match["hundreds"] else ("h",)


def has_ambiguous_order(shape: str) -> bool:
    """Whether the date begins with short numeric fields, so that its value depends on the order."""
    return bool(re.search(r"(?<![\d:])\d\d?[-/.] ?\d\d?[-/.] ?\d\d", shape))


def lacks_year(text: str) -> bool:
    """Whether the text is a day and a month alone, such as 03-Jun."""
    day_first = f"{_DAY_OF_MONTH}{_SEP}{_MONTH}"
    month_first = f"{_MONTH}{_SEP}{_DAY_OF_MONTH}"
    return bool(re.fullmatch(f"(?i){day_first}|{month_first}", text))


def is_month_and_number(shape: str) -> bool:
    """Whether the text is like Aug-03, whose number may be a year or a day."""
    return bool(re.match(_MONTH_AND_NUMBER, shape))


def has_year_after_month(cells: pa.Array) -> bool:
    """Whether a cell such as Aug-99 proves that the numbers after the months are not days."""
    has_month_and_number = pc.match_substring_regex(cells, _MONTH_AND_NUMBER)
    cannot_be_day = pc.match_substring_regex(cells, r"(00|3[2-9]|[4-9]\d)$")
    return bool(pc.and_(has_month_and_number, cannot_be_day).true_count)


def strptime_format(cell: str, order: str) -> str:
    """Return the `date_format` that reads this date in this order, such as "%d/%m/%Y"."""
    letters = iter(order)

    def directive(digits: re.Match[str]) -> str:
        letter = next(letters)
        return "%Y" if len(digits[0]) == len("2024") else f"%{letter}"

    match = re.match(_TIMESTAMP, cell.strip())
    day = match["day"] if match else cell
    return re.sub(r"\d+", directive, day, count=len("dmy"))


def order_of(date_format: str) -> str:
    """Return the order of the fields in a `strptime` format, such as "dmy" for "%d/%m/%Y"."""
    return "".join(re.findall("%-?([dmy])", date_format.replace("%Y", "%y")))


def parse_timestamps(cells: pa.Array, style: str, arrow_type: pa.DataType) -> pa.Array:
    """Return the cells as timestamps of this type, with null for any that is invalid.

    `style` is an order, or a `strptime` format. Times with a zone are converted to UTC.
    """
    if "%" in style:
        is_utc = bool(arrow_type.tz)
        parsed = pd.to_datetime(cells.to_pandas(), format=style, utc=is_utc, errors="coerce")
        return pa.array(parsed).cast(arrow_type, safe=False)
    # Arrow parses the common forms of ISO 8601 by itself. It refuses digits that are finer than the
    # type's unit, so the second try goes by way of nanoseconds.
    for cast_type in (arrow_type, pa.timestamp("ns", arrow_type.tz)):
        with suppress(pa.ArrowInvalid):
            cells[:N_PROBE_CELLS].cast(cast_type)
            return cells.cast(cast_type).cast(arrow_type, safe=False)
    is_iso = pc.match_substring_regex(cells, iso_dates.TIMESTAMP_PATTERN)
    if not is_iso.true_count:
        return _parse_informal(cells, style).cast(arrow_type)
    informal = _parse_informal(pc.if_else(is_iso, None, cells), style)
    return pc.coalesce(_parse_iso(cells), informal).cast(arrow_type)


def parse_durations(cells: pa.Array) -> pa.Array:
    """Return the cells as durations in microseconds, with null for any that is invalid.

    A time of day counts from midnight, and a bare number is in seconds.
    """
    with_hours = pc.replace_substring_regex(cells, _MINUTES_AND_SECONDS, r"0:\0")
    groups = _extract_groups(with_hours, _DURATION)
    clock_seconds = _HUNDRED_HOURS * _SECONDS_PER_HOUR * _to_floats(groups["hundreds"])
    clock_seconds += _clock_seconds(groups, hour_limit=_HUNDRED_HOURS)
    clock_seconds[_equals(groups["minus"], "-")] *= -1
    seconds = _SECONDS_PER_DAY * _to_floats(groups["days"]) + clock_seconds
    seconds += _to_floats(groups["bare_seconds"])
    return pc.if_else(cells.is_valid(), _to_durations(seconds), None)


def _parse_informal(cells: pa.Array, order: str) -> pa.Array:
    """Parse timestamps that are not ISO 8601, such as 8/25/24 9:30 PM."""
    groups = _extract_groups(cells, _TIMESTAMP)
    days = pc.binary_join_element_wise(groups["day"], groups["year"], "")
    seconds = _clock_seconds(groups, hour_limit=24) - _utc_offsets(groups)
    return _combine_days_and_seconds(days, partial(_parse_informal_day, order=order), seconds)


def _parse_iso(cells: pa.Array) -> pa.Array:
    """Parse the ISO 8601 timestamps among the cells. The others become null."""
    groups = _extract_groups(cells, iso_dates.TIMESTAMP_PATTERN)
    hours = _to_floats(groups["hours"])
    minutes = _to_floats(groups["minutes"])
    seconds = _to_floats(groups["seconds"])

    # A fraction is of the last unit that is given: 09.5 is 09:30.
    fraction_unit = np.select(
        [_equals(groups["minutes"], ""), _equals(groups["seconds"], "")],
        [_SECONDS_PER_HOUR, _SECONDS_PER_MINUTE],
        default=1,
    )
    since_midnight = _SECONDS_PER_HOUR * hours + _SECONDS_PER_MINUTE * minutes + seconds
    since_midnight += fraction_unit * _to_floats(groups["fraction"])

    # A day may end at 24:00, and a minute in a leap second.
    is_valid_hour = (hours < 24) | (since_midnight == _SECONDS_PER_DAY)
    is_valid_second = (seconds < 60) | ((seconds == 60) & (minutes == 59))
    is_valid = is_valid_hour & (minutes < 60) & is_valid_second
    utc_seconds = np.where(is_valid, since_midnight, np.nan) - _utc_offsets(groups)
    return _combine_days_and_seconds(groups["day"], iso_dates.parse_day, utc_seconds)


@lru_cache(maxsize=iso_dates.N_CACHED_DAYS)
def _parse_informal_day(text: str, order: str) -> datetime | None:
    """Return the midnight of a day, or of a period's first day, or None if it is invalid.

    The text is reduced to fields with spaces between, such as "aug 25 2024", for `strptime`.
    """
    text = re.sub(rf"^{_WEEKDAY}|(?<=\d)(st|nd|rd|th)\b| of\b", " ", text.lower())
    text = re.sub(r"q([1-4])", _first_month_of_quarter, text)
    words = re.findall("[0-9]+|[a-z]+", text)
    fields = [word if word.isdigit() else word[: len("aug")] for word in words]
    normalized = " ".join(fields)
    if "w" in fields:
        # A week stands for its Monday, which is ISO weekday 1.
        normalized += " 1"
    for date_format in (*ORDERS.get(order, ()), *_UNAMBIGUOUS_FORMATS):
        with suppress(ValueError):
            day = datetime.strptime(normalized, date_format)
            return day if len(fields) > 2 or day.year in iso_dates.PLAUSIBLE_YEARS else None
    return None


def _first_month_of_quarter(quarter: re.Match[str]) -> str:
    return f" {3 * int(quarter[1]) - 2}"


def _combine_days_and_seconds(
    days: pa.Array, parse_day: Callable[[str], datetime | None], seconds: Array
) -> pa.Array:
    """Return each day's midnight plus its seconds. Each distinct day is parsed only once."""
    encoded = days.dictionary_encode()
    midnights = pa.array(map(parse_day, encoded.dictionary.to_pylist()), pa.timestamp("us"))
    return pc.add(midnights.take(encoded.indices), _to_durations(seconds))


def _extract_groups(cells: pa.Array, pattern: str) -> dict[str, pa.Array]:
    """Return a text column for each named group of the pattern."""
    matches = pc.extract_regex(cells.cast(pa.string()), pattern)
    return dict(zip(matches.type.names, matches.flatten(), strict=True))


def _clock_seconds(groups: dict[str, pa.Array], hour_limit: int) -> Array:
    """Return the seconds since 0:00 of each match of `_time_pattern`, or NaN if it is invalid.

    Hours must be below `hour_limit`, or at most 12 if AM or PM follows.
    """
    hours = _to_floats(groups["hours"])
    minutes = _to_floats(groups["minutes"])
    seconds = _to_floats(groups["seconds"])
    is_pm = _equals(groups["meridiem"], "p")
    is_12_hour = is_pm | _equals(groups["meridiem"], "a")

    is_valid_hour = np.where(is_12_hour, hours <= 12, hours < hour_limit)
    is_valid = is_valid_hour & (minutes < 60) & (seconds < 60)
    hours = np.where(is_12_hour, hours % 12 + 12 * is_pm, hours)
    total = _SECONDS_PER_HOUR * hours + _SECONDS_PER_MINUTE * minutes + seconds
    return np.where(is_valid, total, np.nan)


def _utc_offsets(groups: dict[str, pa.Array]) -> Array:
    """Return the seconds by which each time is ahead of UTC, which is 0 without a zone."""
    offsets = _SECONDS_PER_HOUR * _to_floats(groups["offset_hours"])
    offsets += _SECONDS_PER_MINUTE * _to_floats(groups["offset_minutes"])
    return np.where(_equals(groups["offset_sign"], "+"), offsets, -offsets)


def _to_floats(group: pa.Array) -> Array:
    """Return a matched group as a writable float64 array, with 0 where it is empty or null."""
    with_points = pc.replace_substring(group.fill_null(""), ",", ".")
    return pc.utf8_lpad(with_points, 1, "0").cast(pa.float64()).to_numpy().copy()


def _equals(group: pa.Array, text: str) -> Array:
    """Return where a matched group equals this text in any letter case. Null counts as empty."""
    return pc.equal(pc.ascii_lower(group.fill_null("")), text).to_numpy(zero_copy_only=False)


def _to_durations(seconds: Array) -> pa.Array:
    """Round seconds to durations in microseconds, with null for NaN and for overflow."""
    is_representable = np.abs(seconds) < _MAX_SECONDS
    microseconds = pa.array(np.rint(1e6 * seconds), mask=~is_representable)
    return microseconds.cast(pa.int64(), safe=False).cast(pa.duration("us"))
