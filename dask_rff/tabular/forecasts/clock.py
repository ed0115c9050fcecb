"""The clock of a table: how its times are counted in whole *periods*, and which seasons they have.

A *time* is the local seconds since 1970, or a plain number if `time=` names such a column.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from dask_rff.tabular.columns.missing import MISSING_CODE
from dask_rff.utils.arrays import Array
from dask_rff.utils.saved import saved_as

_HOUR = 3600.0
DAY = 24 * _HOUR
_WEEK = 7 * DAY
YEAR = 365.2425 * DAY
_MONTH = YEAR / 12
# Over fewer years, the time of year could stand in for the trend.
MIN_YEARS = 1.9
# Times that are at least this far apart are counted in calendar months, if they nearly are such.
_SHORTEST_MONTH = 28 * DAY
_MONTH_TOLERANCE = 0.09
# A series stores a number for each period of its season, so a season has at most this many.
MAX_SEASON_LENGTH = 7 * 96
# Plain numbers have no calendar, so these are tried: quarters, weekdays, months, hours and weeks.
_SEASONS_OF_NUMBERS = (1, 4, 7, 12, 24, 52)
# Periods are clipped to this, so that no difference of two overflows.
_MAX_PERIOD = 2.0**52
# A gap separates stray times if it is longer than the range between these quantiles.
_CENTRAL_QUANTILES = (0.05, 0.95)
# A shared trend is followed over at most this many periods, of which half must have rows.
_MAX_SHARED_PERIODS = 2000
_MIN_FILLED_SHARE = 0.5


@saved_as("clock", "is_calendar in_months step origin")
@dataclass(frozen=True)
class Clock:
    """Period k is `step` long, and lies k steps after `origin`. Both may be counted in months."""

    is_calendar: bool
    in_months: bool
    step: float
    origin: float

    @classmethod
    def with_step(cls, step: float, last_time: float, *, is_calendar: bool) -> Self:
        """Return the clock whose periods are about this long. Shorter ones end at midnight."""
        n_months = round(step / _MONTH)
        is_monthly = (
            step >= _SHORTEST_MONTH and abs(step / _MONTH / n_months - 1) < _MONTH_TOLERANCE
        )
        if is_calendar and is_monthly and step != _SHORTEST_MONTH:
            return cls(is_calendar, in_months=True, step=float(n_months), origin=0.0)
        if is_calendar and step <= DAY and DAY % step == 0:
            return cls(is_calendar, in_months=False, step=step, origin=0.0)
        # The last time lies in the middle of its period, so that others may be a little off.
        origin = step * (np.round(16 * last_time / step) / 16 - 0.5)
        return cls(is_calendar, in_months=False, step=step, origin=float(origin))

    def periods(self, times: Array) -> Array:
        """Return the period of each time, as int64."""
        if self.in_months:
            seconds = np.floor(times).astype("datetime64[s]")
            times = seconds.astype("datetime64[M]").astype(float)
        periods = np.floor((times - self.origin) / self.step)
        return periods.clip(-_MAX_PERIOD, _MAX_PERIOD).astype(np.int64)

    @property
    def period_length(self) -> float:
        """The mean length of a period, in the unit of the times."""
        return self.step * _MONTH if self.in_months else self.step

    @property
    def season_lengths(self) -> tuple[int, ...]:
        """The numbers of periods after which a series may repeat itself, in ascending order."""
        if not self.is_calendar:
            return _SEASONS_OF_NUMBERS
        cycles = (12.0,) if self.in_months else (DAY, _WEEK) if self.step < _WEEK else (52 * _WEEK,)
        lengths = [int(cycle / self.step) for cycle in cycles if cycle % self.step == 0]
        return tuple(length for length in lengths if 1 < length <= MAX_SEASON_LENGTH) or (1,)

    @property
    def horizon(self) -> int:
        """The number of periods ahead for which the smoothing rates are chosen."""
        if not self.is_calendar or self.in_months:
            return 12 if self.step == 1 or not self.is_calendar else 8
        usual_time = 2 * DAY if self.step < DAY else 4 * _WEEK if self.step < _WEEK else 13 * _WEEK
        return int(np.clip(usual_time / self.step, 8, MAX_SEASON_LENGTH))


def clock_of_series(keys: Array, times: Array, *, is_calendar: bool) -> Clock | None:
    """Return the clock with the median step between a series' rows, or None if none has two."""
    order = np.lexsort((times, keys))
    steps = np.diff(times[order])[np.diff(keys[order]) == 0]
    steps = steps[steps > 0]
    if len(steps) == 0:
        return None
    step = float(np.quantile(steps, 0.5, method="lower"))
    return Clock.with_step(step, times.max(), is_calendar=is_calendar)


def shared_clock(times: Array, min_rows: int, *, is_calendar: bool) -> Clock | None:
    """Return the finest clock whose periods mostly have rows, and `min_rows` of them on average."""
    distinct = np.unique(times)
    if len(distinct) < 2:
        return None
    for step in _coarser_steps(float(np.median(np.diff(distinct))), is_calendar=is_calendar):
        clock = Clock.with_step(step, distinct[-1], is_calendar=is_calendar)
        periods = np.unique(clock.periods(distinct))
        n_spanned = np.ptp(periods) + 1
        is_filled = len(periods) >= _MIN_FILLED_SHARE * n_spanned
        if is_filled and n_spanned <= min(_MAX_SHARED_PERIODS, max(len(times) / min_rows, 2)):
            return clock
    raise AssertionError("The steps grow without end.")


def _coarser_steps(step: float, *, is_calendar: bool) -> Iterator[float]:
    yield step
    if is_calendar:
        units = 60.0, _HOUR, DAY, _WEEK, _MONTH, 3 * _MONTH, YEAR
        yield from (unit for unit in units if unit > step)
        step = max(step, YEAR)
    while True:
        step *= 2
        yield step


def is_dated(times: Array) -> Array:
    """Return which times are present, and are no strays such as 2099-12-31."""
    is_present = times != MISSING_CODE
    if not is_present.any():
        return is_present
    low, high = np.quantile(times[is_present], _CENTRAL_QUANTILES, method="nearest")
    distinct = np.unique(times[is_present])
    is_long_gap = np.diff(distinct) > (high - low or np.inf)
    clusters = np.split(distinct, np.flatnonzero(is_long_gap) + 1)
    main = next(cluster for cluster in clusters if cluster[-1] >= low)
    return is_present & (main[0] <= times) & (times <= main[-1])
