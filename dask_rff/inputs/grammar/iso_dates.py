"""Recognise the forms of ISO 8601 that Arrow does not parse. Called by `dates.py`.

These are ordinal dates (2024-238), week dates (2024-W34-7) and the compact forms without hyphens,
as well as the monthly periods of statistical offices (2024M08). Digits alone, such as 20240825,
are a number unless a time follows them.
"""

import re
from datetime import datetime
from functools import lru_cache

_DAY = (
    r"\d{4}-\d\d-\d\d"  # 2024-08-25
    r"|\d{4}-\d{3}"  # 2024-238
    r"|\d{4}-?W\d\d(?:-?\d)?"  # 2024-W34-7
    r"|\d{4}-?M\d\d?(?:D\d\d?)?"  # 2024M08D25
    r"|\d{7,8}"  # 2024238 and 20240825
)
_TIME = r"(?P<hours>\d\d)(?::?(?P<minutes>\d\d)(?::?(?P<seconds>\d\d))?)?(?P<fraction>[.,]\d+)?"
_ZONE = r"(?P<zone>Z|(?P<offset_sign>[-+−])(?P<offset_hours>\d\d)(?::?(?P<offset_minutes>\d\d))?)"
# A whole timestamp. The syntax is common to Python's `re` and Arrow's RE2, since both use it.
TIMESTAMP_PATTERN = rf"^(?P<day>{_DAY})(?:[T ]{_TIME}{_ZONE}?)?$"

# Text with fewer fields than a calendar date, such as 4711-05, is taken for an identifier unless
# its year is in this range. A heuristic.
PLAUSIBLE_YEARS = range(1801, 2200)
# The number of parsed days that are cached, which is about 180 years of distinct days.
N_CACHED_DAYS = 2**16


def time_zone_of(shape: str) -> str | None:
    """Return "UTC" for an ISO date with a time zone, "" for one without, and None for other text.

    `shape` is a cell with its digits masked, as in `shapes.py`.
    """
    match = re.match(TIMESTAMP_PATTERN, shape)
    if match is None:
        return None
    if match["day"].isdigit() and "T" not in shape:
        return None
    return "UTC" if match["zone"] else ""


@lru_cache(maxsize=N_CACHED_DAYS)
def parse_day(text: str) -> datetime | None:
    """Return the midnight at which a day, a week or a month begins, or None if it is invalid."""
    try:
        day = _parse_any_form(text)
    except ValueError:
        return None
    is_calendar_date = text.count("-") == 2
    return day if is_calendar_date or day.year in PLAUSIBLE_YEARS else None


def _parse_any_form(text: str) -> datetime:
    """Parse a match of `_DAY`, or raise `ValueError` if there is no such day."""
    period = re.fullmatch(r"(?P<year>\d{4})-?M(?P<month>\d+)(?:D(?P<day>\d+))?", text)
    if period:
        return datetime(int(period["year"]), int(period["month"]), int(period["day"] or 1))
    is_ordinal = re.fullmatch(r"\d{4}-?\d{3}", text)
    if not is_ordinal:
        return datetime.fromisoformat(text)
    day = datetime.strptime(text.replace("-", ""), "%Y%j")
    # strptime takes day 366 of a common year for the next New Year's Day.
    if day.year != int(text[:4]):
        raise ValueError(f"The year of {text} has only 365 days.")
    return day
