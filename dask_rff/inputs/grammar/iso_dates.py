"""The forms of ISO 8601 that Arrow does not read, and the months of statistical offices.

A day may be a calendar, ordinal or week date, with or without hyphens. Digits alone, such as
20240825, are numbers unless a time follows them.
"""

import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

_MARKED_DAY = r"\d{4}-\d\d-\d\d|\d{4}-\d{3}|\d{4}-?W\d\d(?:-?\d)?|\d{4}-?M\d\d?(?:D\d\d?)?"
_TIME = (
    r"(?P<hours>\d\d)(?::?(?P<minutes>\d\d)(?::?(?P<seconds>\d\d))?)?(?P<fraction>[.,]\d+)?"
    r"(?P<zone>Z|(?P<ahead>[-+−])(?P<by>\d\d)(?::?(?P<and>\d\d))?)?"
)
# Both Python's and Arrow's regular expressions take this.
PATTERN = rf"^(?P<day>{_MARKED_DAY}|\d{{7,8}})(?:[T ]{_TIME})?$"
# With fewer fields than a calendar date has, digits are more likely a code unless the year is near.
PLAUSIBLE_YEARS = range(1801, 2200)


def zone_of(shape: str) -> str | None:
    """Return "UTC" for a date with a time zone, "" for one without, and None for anything else."""
    match = re.match(PATTERN, shape)
    if match is None or (match["day"].isdigit() and "T" not in shape):
        return None
    return "UTC" if match["zone"] else ""


@lru_cache(maxsize=2**16)
def day_of(text: str) -> datetime | None:
    """Return the midnight at which a day, a week or a month begins, or None if there is none."""
    with suppress(ValueError):
        month = re.fullmatch(r"(\d{4})-?M(\d+)(?:D(\d+))?", text)
        if month:
            day = datetime(int(month[1]), int(month[2]), int(month[3] or 1))
        elif re.fullmatch(r"\d{4}-?\d{3}", text):
            day = datetime.strptime(text.replace("-", ""), "%Y%j")
            # strptime takes day 366 of a common year for the next New Year's Day.
            if day.year != int(text[:4]):
                return None
        else:
            day = datetime.fromisoformat(text)
        is_calendar_date = text.count("-") == 2
        return day if is_calendar_date or day.year in PLAUSIBLE_YEARS else None
    return None
