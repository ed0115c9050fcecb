"""Dates, times of day and durations as people write them, in English or in figures."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dask_rff.inputs.grammar import iso_dates
from dask_rff.utils.arrays import Array

# The formats in which the order of the day and the month is open, once separators are spaces.
ORDERS = {
    "dmy": ("%d %m %Y", "%d %m %y"),
    "mdy": ("%m %d %Y", "%m %d %y"),
    "ymd": ("%y %m %d",),
}
_EVIDENT = (
    *("%Y %m %d", "%Y %b %d", "%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y"),
    *("%Y %m", "%m %Y", "%Y %b", "%b %Y", "%b %y", "%G w %V %u"),
)

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sept?(?:ember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_WEEKDAY = r"(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?\b\.?,? *"
_NTH, _GAP = r"\d\d?(?:st|nd|rd|th)?", r"(?:[-/]|[.,]? *| of )"
_WHOLE_DAY = (
    rf"(?:{_WEEKDAY})?(?:\d{{4}}[-/.年년] ?\d\d?[-/.月월] ?\d\d?[.日일]?"
    r"|\d\d?[-/.] ?\d\d?[-/.] ?\d{4}|\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d"
    rf"|\d{{4}}{_GAP}{_MONTH}{_GAP}\d\d?|(?:{_NTH}{_GAP}{_MONTH}|{_MONTH}{_GAP}{_NTH}\b){_GAP}"
    r"(?:\d\d){1,2})"
)
# A month, a quarter or a week stands for its first day.
_PERIOD = (
    rf"\d{{4}}(?:[-/]\d\d|年\d\d?月|[- ]{_MONTH}|[- ]?q\d|-w\d\d)|(?:\d\d?/|\d\d-|q\d[- ])\d{{4}}"
    rf"|{_MONTH}(?:[-/ ]\d{{4}}|(?:-| ?')\d\d)"
)
# After a day, points may stand for the colons, as Oracle writes them.
_CLOCK, _TIME = (
    rf"(?P<hours>\d\d?){colon}(?P<minutes>\d\d)(?:{colon}(?P<seconds>\d\d(?:[.,]\d+)?))?"
    "(?:[ \xa0\u202f]?(?P<half>[ap])[.]? ?m[.]?)?"
    for colon in (":", "[:.]")
)
# A name beside an offset, as in +0530 (India Standard Time), says no more than the offset.
_ZONE = (
    r" ?(?P<zone>z|utc|gmt|(?:utc|gmt)?(?P<ahead>[-+])(?P<by>\d\d?)(?::?(?P<and>\d\d))?)"
    r"(?: ?[(\[][^()]*[)\]]| [a-z]{3,4})?"
)
_STAMP = rf"(?i)^(?P<day>.*?)(?:(?:[t:_]|,? +(?:at )?){_TIME}(?:{_ZONE})?(?P<year> \d{{4}})?)?$"
_DURATION = (
    rf"(?i)^(?:(?P<days>-?\d+) days?,? ?\+?)?(?:(?P<minus>-?)(?P<hundreds>\d*?){_CLOCK})?"
    r"(?P<bare>[-+\d.e]+)??$"
)
# Minutes and seconds, which only their fraction tells from hours and minutes.
_LAP = r"^\d\d?:\d\d\.\d+$"
# Aug-03 may be a month of 2003, or a day without its year.
_MONTH_AND_NUMBER = rf"(?i)^{_MONTH}-\d\d$"
_LONGEST = 80


def zone_of(shape: str) -> str | None:
    """Return "UTC" for a date with a time zone, "" for one without, and None for anything else."""
    if (zone := iso_dates.zone_of(shape)) is not None:
        return zone
    found = re.match(_STAMP, shape) if len(shape) <= _LONGEST else None
    day = found["day"] + (found["year"] or "") if found else ""
    if found and re.fullmatch(f"{_WHOLE_DAY}|{_PERIOD}", day, re.IGNORECASE):
        return "UTC" if found["zone"] else ""
    return None


def is_like_date(shape: str) -> bool:
    """Whether this begins with a whole date, or with one whose month is in another language."""
    foreign = r"\d\d?\.? (de )?[^\W\d]{3,10}\.? (de )?\d{4}"
    return bool(re.match(rf"(?:{_WHOLE_DAY}|{foreign})($|[t ,:])", shape[:_LONGEST], re.IGNORECASE))


def duration_styles(shape: str) -> tuple[str, ...]:
    """Return the first units, "h" or "m", of the columns of durations in which this may stand."""
    if re.match(_LAP, shape):
        return ("m",)
    found = re.match(_DURATION, shape) if len(shape) <= _LONGEST else None
    # Without seconds, 120:80 is more likely a ratio.
    if not (found and shape) or found["bare"] or (found["hundreds"] and not found["seconds"]):
        return ()
    return ("h", "m") if found["seconds"] else ("h",)


def has_open_order(shape: str) -> bool:
    return bool(re.search(r"(?<![\d:])\d\d?[-/.] ?\d\d?[-/.] ?\d\d", shape))


def lacks_year(text: str) -> bool:
    """Whether this is a day and a month alone, such as 03-Jun."""
    return bool(re.fullmatch(rf"(?i){_NTH}{_GAP}{_MONTH}|{_MONTH}{_GAP}{_NTH}", text))


def is_month_and_number(shape: str) -> bool:
    return bool(re.match(_MONTH_AND_NUMBER, shape))


def has_number_beyond_days(values: pa.Array) -> bool:
    """Whether a date such as Aug-99 shows that the numbers after the months are years."""
    is_short = pc.match_substring_regex(values, _MONTH_AND_NUMBER)
    is_no_day = pc.match_substring_regex(values, r"(00|3[2-9]|[4-9]\d)$")
    return bool(pc.and_(is_short, is_no_day).true_count)


def read(values: pa.Array, style: str, kind: pa.DataType) -> pa.Array:
    """Return timestamps, read in an order of `ORDERS` or else in a format of `strptime`."""
    if "%" in style:
        found = pd.to_datetime(values.to_pandas(), format=style, utc=bool(kind.tz), errors="coerce")
        return pa.array(found).cast(kind, safe=False)
    # Arrow reads ISO 8601 by itself, and anything else fails on its first cells.
    for exact in (kind, pa.timestamp("ns", kind.tz)):
        with suppress(pa.ArrowInvalid):
            values[:16].cast(exact)
            return values.cast(exact).cast(kind, safe=False)
    is_iso = pc.match_substring_regex(values, iso_dates.PATTERN)
    if not is_iso.true_count:
        return _read_written(values, style).cast(kind)
    written = _read_written(pc.if_else(is_iso, None, values), style)
    return pc.coalesce(_read_iso(values), written).cast(kind)


def _read_written(values: pa.Array, order: str) -> pa.Array:
    part = _parts(values, _STAMP)
    days = pc.binary_join_element_wise(part["day"], part["year"], "")
    seconds = _seconds(part, hours_below=24) - _zone_offsets(part)
    return _timestamps(days, lambda text: _day(text, order), seconds)


def _read_iso(values: pa.Array) -> pa.Array:
    part = _parts(values, iso_dates.PATTERN)
    hours, minutes, seconds = (_figures(part[name]) for name in ("hours", "minutes", "seconds"))
    # A fraction is of the last unit that is given.
    unit = np.where(_is(part["minutes"], ""), 3600, np.where(_is(part["seconds"], ""), 60, 1))
    since_midnight = 3600 * hours + 60 * minutes + seconds + unit * _figures(part["fraction"])
    # A day may end at 24:00, and a minute in a leap second.
    exists = ((hours < 24) | (since_midnight == 86_400)) & (minutes < 60)
    exists &= (seconds < 60) | ((seconds == 60) & (minutes == 59))
    since_midnight = np.where(exists, since_midnight, np.nan)
    return _timestamps(part["day"], iso_dates.day_of, since_midnight - _zone_offsets(part))


def _zone_offsets(part: dict[str, pa.Array]) -> Array:
    """Return how many seconds each clock is ahead of UTC."""
    offsets = 3600 * _figures(part["by"]) + 60 * _figures(part["and"])
    return np.where(_is(part["ahead"], "+"), offsets, -offsets)


def _timestamps(
    days: pa.Array, parse_day: Callable[[str], datetime | None], seconds: Array
) -> pa.Array:
    """Return each day's midnight plus its seconds. Each distinct day is parsed once."""
    encoded = days.dictionary_encode()
    midnights = pa.array(map(parse_day, encoded.dictionary.to_pylist()), pa.timestamp("us"))
    return pc.add(midnights.take(encoded.indices), _microseconds(seconds))


def read_durations(values: pa.Array) -> pa.Array:
    """Return durations, with a time of day as that since midnight and a bare number as seconds."""
    part = _parts(pc.replace_substring_regex(values, _LAP, r"0:\0"), _DURATION)
    clock = 360_000 * _figures(part["hundreds"]) + _seconds(part, 100)
    clock[_is(part["minus"], "-")] *= -1
    seconds = 86_400 * _figures(part["days"]) + clock + _figures(part["bare"])
    return pc.if_else(values.is_valid(), _microseconds(seconds), None)


def format_of(value: str, order: str) -> str:
    """Return the `date_format` that reads dates like this one in this order."""

    def field(letter: str, digits: str) -> str:
        return "%Y" if len(digits) == 4 else f"%{letter}"

    letters = iter(order)
    return re.sub(r"\d+", lambda m: field(next(letters), m[0]), _day_text(value), count=3)


def order_of(date_format: str) -> str:
    return "".join(re.findall("%-?([dmy])", date_format.replace("%Y", "%y")))


def _day_text(value: str) -> str:
    found = re.match(_STAMP, value.strip())
    return found["day"] if found else value


@lru_cache(maxsize=2**16)
def _day(text: str, order: str) -> datetime | None:
    """Reduce a day to its fields, with spaces between, and let `strptime` read those."""
    text = re.sub(rf"^{_WEEKDAY}|(?<=\d)(st|nd|rd|th)\b| of\b", " ", text.lower())
    text = re.sub(r"q([1-4])", lambda quarter: f" {3 * int(quarter[1]) - 2}", text)
    words = [word if word.isdigit() else word[:3] for word in re.findall("[0-9]+|[a-z]+", text)]
    plain = " ".join(words + ["1"] * ("w" in words))
    for form in (*ORDERS.get(order, ()), *_EVIDENT):
        with suppress(ValueError):
            day = datetime.strptime(plain, form)
            # Two fields alone, as in 4711-05, are more likely a code unless the year is near.
            return day if len(words) > 2 or day.year in iso_dates.PLAUSIBLE_YEARS else None
    return None


def _parts(values: pa.Array, pattern: str) -> dict[str, pa.Array]:
    found = pc.extract_regex(values.cast(pa.string()), pattern)
    return dict(zip(found.type.names, found.flatten(), strict=True))


def _seconds(part: dict[str, pa.Array], hours_below: int) -> Array:
    """Return the seconds that each clock shows, or NaN for a time that does not exist."""
    hours, minutes, seconds = (_figures(part[name]) for name in ("hours", "minutes", "seconds"))
    is_early, is_late = _is(part["half"], "a"), _is(part["half"], "p")
    exists = (hours < np.where(is_early | is_late, 13, hours_below)) & (minutes < 60)
    hours = np.where(is_early | is_late, hours % 12 + 12 * is_late, hours)
    return np.where(exists & (seconds < 60), 3600 * hours + 60 * minutes + seconds, np.nan)


def _figures(texts: pa.Array) -> Array:
    texts = pc.replace_substring(texts.fill_null(""), ",", ".")
    return pc.utf8_lpad(texts, 1, "0").cast(pa.float64()).to_numpy().copy()


def _is(texts: pa.Array, letter: str) -> Array:
    return pc.equal(pc.ascii_lower(texts.fill_null("")), letter).to_numpy(zero_copy_only=False)


def _microseconds(seconds: Array) -> pa.Array:
    ticks = pa.array(np.rint(1e6 * seconds), mask=~(np.abs(seconds) < 1e12))
    return ticks.cast(pa.int64(), safe=False).cast(pa.duration("us"))
