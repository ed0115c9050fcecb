"""The fitted encoder of a date column: a scaled time, and its calendar features.

`columns.py` describes the interface, and what a group of rows is.

This is part of `TableEncoder`.
"""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa

from dask_rff.encoding.column_values import plain_seconds, read_dates
from dask_rff.encoding.columns import ColumnEncoder, describe_all_missing
from dask_rff.encoding.groups import find_groups, repeated_values
from dask_rff.encoding.scaling import NumericScaler
from dask_rff.inputs.grammar.column_format import ColumnFormat
from dask_rff.utils.arrays import Array
from dask_rff.utils.saved import saved_as

_SECONDS_PER_DAY = 86_400.0
_DAYS_PER_WEEK = 7
# 1 January 1970 was a Thursday, and Monday counts as 0.
_WEEKDAY_OF_EPOCH = 3
# Calendar days get target means if they have this many rows each on average. A heuristic.
_MIN_ROWS_PER_DAY = 10
# The periods, in days, by which a future day is moved back to a day with a target mean, in order of
# preference. Both keep the weekday, and 52 weeks keep the season too.
_LOOK_BACK_PERIODS = (52 * _DAYS_PER_WEEK, _DAYS_PER_WEEK)


@saved_as(
    "date_column",
    zoned="has_time_zone",
    time="time_scaler",
    weekday="weekday",
    has_hours="has_time_of_day",
    has_gaps="has_missing",
    days="group_days",
    spelling="column_format",
    looks_back="looks_back",
    zone="zone",
)
@dataclass(frozen=True, eq=False)
class DateColumn(ColumnEncoder):
    """A date column: its time, weekday, time of day and missing-value indicator, in this order.

    Each part is left out if it did not vary in the training sample. The time of day is a cosine
    and a sine, so that 23:59 is next to 00:00. All parts but the indicator are 0 for a missing
    date.
    """

    has_time_zone: bool
    # The scalers of the seconds since 1970, and of the weekday from 0 to 6.
    time_scaler: NumericScaler | None
    weekday: NumericScaler | None
    has_time_of_day: bool
    has_missing: bool
    # The sorted days since 1970 that have target means, if any do.
    group_days: Array | None
    column_format: ColumnFormat = field(compare=False)
    # Whether a day after the last of `group_days` takes the target mean of an earlier one. It is
    # False in models that were saved before format 3.
    looks_back: bool = field(default=True, compare=False)
    # The time zone whose clocks and calendar count. If it is None, dates with a zone count in UTC.
    zone: str | None = field(default=None, compare=False)
    kind = "date"

    @classmethod
    def fit(
        cls,
        seconds: Array,
        column_format: ColumnFormat,
        zone: str | None = None,
        *,
        has_time_zone: bool,
        with_groups: bool,
    ) -> Self:
        """Fit to seconds since 1970, NaN if missing. `with_groups` prepares for target means."""
        is_missing = np.isnan(seconds)
        times_of_day = np.unique(seconds[~is_missing] % _SECONDS_PER_DAY)
        group_days = None
        if with_groups:
            group_days = repeated_values(_days(seconds), min_rows_per_value=_MIN_ROWS_PER_DAY)
        return cls(
            has_time_zone=has_time_zone,
            time_scaler=NumericScaler.fit(seconds),
            weekday=NumericScaler.fit(_weekdays(seconds)),
            has_time_of_day=len(times_of_day) > 1,
            has_missing=bool(is_missing.any()),
            group_days=group_days,
            column_format=column_format,
            zone=zone,
        )

    @property
    def suffixes(self) -> list[str]:
        suffixes = []
        if self.time_scaler is not None:
            suffixes.append("")
        if self.weekday is not None:
            suffixes.append(":weekday")
        if self.has_time_of_day:
            suffixes += [":hour_cos", ":hour_sin"]
        if self.has_missing:
            suffixes.append(":missing")
        return suffixes

    @property
    def n_groups(self) -> int:
        return 0 if self.group_days is None else len(self.group_days)

    @property
    def sort_key(self) -> tuple[float, ...]:
        return () if self.time_scaler is None else self.time_scaler.scaled_range

    def encode_into(self, column: pa.Array, label: str, out: Array) -> Array | None:
        seconds, has_time_zone = read_dates(column, label, self.column_format, self.zone)
        if has_time_zone != self.has_time_zone and not np.isnan(seconds).all():
            raise self._time_zone_error(label)

        is_missing = np.isnan(seconds)
        features = []
        if self.time_scaler is not None:
            features.append(self.time_scaler(seconds))
        if self.weekday is not None:
            features.append(self.weekday(_weekdays(seconds)))
        if self.has_time_of_day:
            angles = (seconds / _SECONDS_PER_DAY - _days(seconds)) * (2 * np.pi)
            features.append(np.where(is_missing, 0, np.cos(angles)))
            features.append(np.where(is_missing, 0, np.sin(angles)))
        if self.has_missing:
            features.append(is_missing)
        out[...] = np.transpose(features)

        if self.group_days is None:
            return None
        return self._find_day_groups(_days(seconds), self.group_days)

    def encode_value(self, value: object, out: Array) -> int | None:
        seconds = None if self.has_time_zone else plain_seconds(value, self.column_format)
        if seconds is None:
            return None
        days = math.floor(seconds / _SECONDS_PER_DAY)

        features = []
        if self.time_scaler is not None:
            features.append(self.time_scaler.of_value(seconds))
        if self.weekday is not None:
            features.append(self.weekday.of_value((days + _WEEKDAY_OF_EPOCH) % _DAYS_PER_WEEK))
        if self.has_time_of_day:
            angle = (seconds / _SECONDS_PER_DAY - days) * (2 * np.pi)
            features += [np.cos(angle), np.sin(angle)]
        out[: len(features)] = features

        if self.group_days is None:
            return 0
        return int(self._find_day_groups(np.array([days]), self.group_days)[0])

    def _time_zone_error(self, label: str) -> ValueError:
        if self.has_time_zone:
            difference = "lack a time zone, but those on which the encoder was fitted had one"
        else:
            difference = "have a time zone, but those on which the encoder was fitted had none"
        return ValueError(
            f"The dates in column {label} of X {difference}. Make them alike with tz_localize."
        )

    def _find_day_groups(self, days: Array, group_days: Array) -> Array:
        """Return each day's group. A future day borrows that of an earlier day with its weekday.

        It is moved back into the training period by as few years of 52 weeks as possible. If that
        day has no group, it is moved back by as few weeks as possible instead.
        """
        groups = find_groups(days, group_days)
        days_ahead = days - group_days[-1]
        if not (self.looks_back and (days_ahead > 0).any()):
            return groups
        for period in _LOOK_BACK_PERIODS:
            earlier_days = days - period * np.ceil(days_ahead / period)
            needs_group = (days_ahead > 0) & (groups == len(group_days))
            groups = np.where(needs_group, find_groups(earlier_days, group_days), groups)
        return groups

    def describe_mismatch(self, column: pa.Array, groups: Array | None) -> str | None:
        if self.has_missing:
            return None
        return describe_all_missing(column, self._read)

    def _read(self, column: pa.Array) -> Array:
        # No label is needed: `encode_into` has read these rows already, without an error.
        seconds, _ = read_dates(column, "", self.column_format)
        return seconds

    def describe(self) -> str:
        parts = []
        if self.time_scaler is not None:
            parts.append(f"time in {self.zone or 'UTC'}" if self.has_time_zone else "time")
        if self.weekday is not None:
            parts.append("weekday")
        if self.has_time_of_day:
            parts.append("hour")
        if self.has_missing:
            parts.append("gaps marked")
        return ", ".join(parts)


def _days(seconds: Array) -> Array:
    """Return the whole days since 1970, as floats so that NaN stays NaN."""
    return np.floor(seconds / _SECONDS_PER_DAY)


def _weekdays(seconds: Array) -> Array:
    """Return the weekday, from 0 for Monday to 6 for Sunday."""
    days_since_monday = _days(seconds) + _WEEKDAY_OF_EPOCH
    return days_since_monday - _DAYS_PER_WEEK * np.floor(days_since_monday / _DAYS_PER_WEEK)
