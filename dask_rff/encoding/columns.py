"""Fitted encoders of a single table column: dropped, numeric, date and categorical.

`column_choice.py` chooses and fits one for each column, and `Encoding` applies them. They are
frozen, and are saved with a model. An encoder can also assign rows to groups: sets of rows, such
as those of one category, that share a target mean (see `means.py`).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_rff.encoding.cells import (
    MAX_QUOTED_CHARACTERS,
    ByLevel,
    read_dates,
    read_levels,
    read_numbers,
)
from dask_rff.encoding.groups import MIN_GROUPS, find_groups, repeated_values
from dask_rff.encoding.scaling import NumericScaler
from dask_rff.inputs.grammar.levels import is_gap_mark, loosened, tidied
from dask_rff.inputs.grammar.spelling import Spelling
from dask_rff.inputs.raw import TEXT
from dask_rff.utils.arrays import Array
from dask_rff.utils.caching import cached_property
from dask_rff.utils.pickling import fields_alone
from dask_rff.utils.saved import saved_as

# New rows cause a warning if rows like the training rows would look that way with at most this
# probability. A heuristic.
MISMATCH_P_VALUE = 1e-3


class Column(ABC):
    """A fitted function from one Arrow column of n rows to an n × len(suffixes) matrix.

    Subclasses are frozen dataclasses. A field with `compare=False` is ignored in deciding whether
    two encodings are the same.
    """

    # The column's kind in `TableEncoder.report_`.
    kind: ClassVar[str]
    # The format in which text in this column is parsed.
    spelling = Spelling("text")

    __getstate__ = fields_alone

    @property
    @abstractmethod
    def suffixes(self) -> list[str]:
        """For each encoded column, what is appended to the input's name, such as ":missing"."""

    @property
    def n_groups(self) -> int:
        """The number of groups that can have a target mean."""
        return 0

    @property
    def sort_key(self) -> tuple[float, ...]:
        """Numbers that tell this column from most others, whatever its name, position or units."""
        return ()

    @abstractmethod
    def encode_into(self, column: pa.Array, label: str, out: Array) -> Array | None:
        """Write the encoded columns into `out`, which holds zeros. `label` is for error messages.

        Return each row's group, or None if the encoder has none. The index after the last group
        stands for a value that belongs to none.
        """

    def describe_mismatch(self, column: pa.Array, groups: Array | None) -> str | None:
        """Return a warning if these new rows are unlike the training rows as a whole, or None.

        `groups` is the result of `encode_into`. The text continues "Column 'name' of X ...".
        """
        return None

    def first_unrepresented_row(self, column: pa.Array, groups: Array | None) -> int | None:
        """Return the first row whose value this encoder loses but a refitted one would keep.

        `groups` is the result of `encode_into`. Return None if there is no such row.
        """
        return None

    @abstractmethod
    def describe(self) -> str:
        """Return the column's `detail` in `TableEncoder.report_`."""


def first_true(mask: Array) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def describe_all_missing(column: pa.Array, read: Callable[[pa.Array], Array]) -> str | None:
    """Return a warning if `read` gives NaN for every row, for a column that had none in the fit."""
    # The first row alone nearly always shows that there is a value.
    if len(column) == 0 or not np.isnan(read(column[:1])).all():
        return None
    if not np.isnan(read(column)).all():
        return None
    return (
        "has only gaps (missing values) in a whole chunk of rows, and had none in the fit. They "
        "are predicted as if they had a typical value."
    )


@saved_as("dropped_column", "reason value")
@dataclass(frozen=True, eq=False)
class Dropped(Column):
    """A column that gives no features."""

    # "no values", "constant" or "nearly all distinct".
    reason: str
    # The value of a constant column, as normalised text.
    value: str | None = field(default=None, compare=False)
    kind = "dropped"

    @property
    def suffixes(self) -> list[str]:
        return []

    def encode_into(self, column: pa.Array, label: str, out: Array) -> None:
        return None

    def first_unrepresented_row(self, column: pa.Array, groups: Array | None) -> int | None:
        """Return the first row that shows an empty or constant column to vary after all."""
        if self.reason != "no values" and self.value is None:
            return None
        texts, text_of_row = read_levels(column)
        categories = np.array(tidied(texts).to_pylist())
        is_new = ~np.isin(categories, [self.value or "", ""])
        return first_true(is_new[text_of_row])

    def describe(self) -> str:
        return self.reason


# A numeric column gets target means if its distinct values have this many rows each on average.
# A heuristic.
_MIN_ROWS_PER_VALUE = 20


@saved_as(
    "number_column",
    scale="scale",
    has_gaps="has_missing",
    repeated="group_values",
    spelling="spelling",
)
@dataclass(frozen=True, eq=False)
class Numbers(Column):
    """A numeric column: its scaled value if it varies, then a missing-value indicator if needed."""

    # None if the values that are present are all equal.
    scale: NumericScaler | None
    # Whether the training sample had missing values, and so whether there is an indicator.
    has_missing: bool
    # The sorted values that have target means, if any do.
    group_values: Array | None
    spelling: Spelling = field(compare=False)
    kind = "number"

    @classmethod
    def fit(cls, values: Array, spelling: Spelling, *, with_groups: bool) -> Self:
        """Fit to a sample with NaN for missing values. `with_groups` prepares for target means."""
        group_values = None
        if with_groups:
            group_values = repeated_values(values, min_rows_per_value=_MIN_ROWS_PER_VALUE)
        return cls(
            scale=NumericScaler.fit(values),
            has_missing=bool(np.isnan(values).any()),
            group_values=group_values,
            spelling=spelling,
        )

    @property
    def suffixes(self) -> list[str]:
        suffixes = []
        if self.scale is not None:
            suffixes.append("")
        if self.has_missing:
            suffixes.append(":missing")
        return suffixes

    @property
    def n_groups(self) -> int:
        return 0 if self.group_values is None else len(self.group_values)

    @property
    def sort_key(self) -> tuple[float, ...]:
        return () if self.scale is None else self.scale.scaled_range

    def encode_into(self, column: pa.Array, label: str, out: Array) -> Array | None:
        values = read_numbers(column, label, self.spelling)
        if self.scale is not None:
            out[:, 0] = self.scale(values)
        if self.has_missing:
            out[:, -1] = np.isnan(values)
        if self.group_values is None:
            return None
        return find_groups(values, self.group_values)

    def describe_mismatch(self, column: pa.Array, groups: Array | None) -> str | None:
        if self._has_fractions_for_percentages(column):
            return "has no value above 1, but the fit had percentages. Give 65% as 65."
        if self.has_missing:
            return None
        return describe_all_missing(column, self._read)

    def _has_fractions_for_percentages(self, column: pa.Array) -> bool:
        """Whether a column that was fitted on percentages now lies implausibly within [-1, 1]."""
        if self.spelling.unit != "%" or self.scale is None:
            return False
        magnitudes = np.abs(self._read(column))
        if (magnitudes > 1).any():
            return False
        # The knots are roughly quantiles, so this estimates the share of the training values.
        share_within_one = np.mean(np.abs(self.scale.knots[0]) <= 1)
        n_present = np.isfinite(magnitudes).sum()
        return share_within_one**n_present < MISMATCH_P_VALUE

    def _read(self, column: pa.Array) -> Array:
        # No label is needed: `encode_into` has read these rows already, without an error.
        return read_numbers(column, "", self.spelling)

    def describe(self) -> str:
        parts = []
        if self.scale is not None:
            parts.append("scaled")
        if self.has_missing:
            parts.append("gaps marked")
        return ", ".join(parts)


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
    time="time",
    weekday="weekday",
    has_hours="has_time_of_day",
    has_gaps="has_missing",
    days="group_days",
    spelling="spelling",
    looks_back="looks_back",
)
@dataclass(frozen=True, eq=False)
class Dates(Column):
    """A date column: its time, weekday, time of day and missing-value indicator, in this order.

    Each part is left out if it did not vary in the training sample. The time of day is a cosine
    and a sine, so that 23:59 is next to 00:00. All parts but the indicator are 0 for a missing
    date.
    """

    has_time_zone: bool
    # The scalers of the seconds since 1970, and of the weekday from 0 to 6.
    time: NumericScaler | None
    weekday: NumericScaler | None
    has_time_of_day: bool
    has_missing: bool
    # The sorted days since 1970 that have target means, if any do.
    group_days: Array | None
    spelling: Spelling = field(compare=False)
    # Whether a day after the last of `group_days` takes the target mean of an earlier one. It is
    # False in models that were saved before format 3.
    looks_back: bool = field(default=True, compare=False)
    kind = "date"

    @classmethod
    def fit(
        cls, seconds: Array, spelling: Spelling, *, has_time_zone: bool, with_groups: bool
    ) -> Self:
        """Fit to seconds since 1970, NaN if missing. `with_groups` prepares for target means."""
        is_missing = np.isnan(seconds)
        times_of_day = np.unique(seconds[~is_missing] % _SECONDS_PER_DAY)
        group_days = None
        if with_groups:
            group_days = repeated_values(_days(seconds), min_rows_per_value=_MIN_ROWS_PER_DAY)
        return cls(
            has_time_zone=has_time_zone,
            time=NumericScaler.fit(seconds),
            weekday=NumericScaler.fit(_weekdays(seconds)),
            has_time_of_day=len(times_of_day) > 1,
            has_missing=bool(is_missing.any()),
            group_days=group_days,
            spelling=spelling,
        )

    @property
    def suffixes(self) -> list[str]:
        suffixes = []
        if self.time is not None:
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
        return () if self.time is None else self.time.scaled_range

    def encode_into(self, column: pa.Array, label: str, out: Array) -> Array | None:
        seconds, has_time_zone = read_dates(column, label, self.spelling)
        if has_time_zone != self.has_time_zone and not np.isnan(seconds).all():
            raise self._time_zone_error(label)

        features = []
        if self.time is not None:
            features.append(self.time(seconds))
        if self.weekday is not None:
            features.append(self.weekday(_weekdays(seconds)))
        if self.has_time_of_day:
            angles = (seconds / _SECONDS_PER_DAY - _days(seconds)) * (2 * np.pi)
            features.append(np.nan_to_num(np.cos(angles)))
            features.append(np.nan_to_num(np.sin(angles)))
        if self.has_missing:
            features.append(np.isnan(seconds))
        out[...] = np.transpose(features)

        if self.group_days is None:
            return None
        return self._find_day_groups(_days(seconds), self.group_days)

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
        if not self.looks_back:
            return groups
        days_ahead = days - group_days[-1]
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
        seconds, _ = read_dates(column, "", self.spelling)
        return seconds

    def describe(self) -> str:
        parts = []
        if self.time is not None:
            parts.append("time in UTC" if self.has_time_zone else "time")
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


@saved_as(
    "level_column",
    levels="levels",
    n_marked="n_indicators",
    n_seen="n_seen",
    coverage="coverage",
    n_singletons="n_singletons",
)
@dataclass(frozen=True, eq=False)
class Levels(Column):
    """A categorical column, one-hot encoded for its `n_indicators` most frequent categories.

    Any other value is encoded as all zeros. Every stored category is also a group, so those after
    the first `n_indicators` have a target mean but no indicator.
    """

    # The stored categories, most frequent first. "" stands for a missing value.
    levels: tuple[str, ...]
    n_indicators: int
    # The number of distinct categories in the training sample, whether or not they are stored.
    n_seen: int
    # The share of the sample's non-missing values that belong to a stored category.
    coverage: float = field(compare=False)
    # The number of categories that only one row had. Storing them would identify those rows.
    n_singletons: int = field(compare=False)
    kind = "categories"

    @property
    def marks_all_shared_levels(self) -> bool:
        """Whether every category that had at least two rows has an indicator."""
        return self.n_indicators + self.n_singletons == self.n_seen

    @property
    def suffixes(self) -> list[str]:
        one_hot_categories = self.levels[: self.n_indicators]
        return [f"={category}" if category else ":missing" for category in one_hot_categories]

    @property
    def n_groups(self) -> int:
        return len(self.levels) if len(self.levels) >= MIN_GROUPS else 0

    @property
    def sort_key(self) -> tuple[float, ...]:
        return (self.n_seen,)

    def encode_into(self, column: pa.Array, label: str, out: Array) -> Array:
        groups = self._lookup(column)
        rows = np.flatnonzero(groups < self.n_indicators)
        out[rows, groups[rows]] = 1
        return groups

    def find(self, texts: pa.Array) -> Array:
        """Return each text's index among the stored categories, or their number if it has none.

        `texts` are a column's distinct values, ending in "" for a missing one. A text without an
        exact match is tried again after normalisation (" 1.0" as "1"), then without regard to
        case, spacing and padding zeros, and last as a marker of a missing value.
        """
        indices = pc.index_in(texts, self._exact_texts)
        # The final "" has no other form, so its lack of a match is no reason to try again.
        if indices[:-1].null_count:
            normalised = tidied(texts)
            missing_index = pa.scalar(self._missing_index, pa.int32())
            indices = pc.coalesce(
                indices,
                pc.index_in(normalised, self._exact_texts),
                pc.index_in(loosened(normalised), self._loose_texts),
                # A marker such as "NA" is a category only if the training sample had it as one.
                pc.if_else(is_gap_mark(normalised), missing_index, None),
            )
        return indices.fill_null(len(self.levels)).to_numpy()

    def describe_mismatch(self, column: pa.Array, groups: Array | None) -> str | None:
        """Warn if no row has a known category, and the training coverage makes that implausible."""
        assert groups is not None
        n_categories = len(self.levels)
        # Missing values match however the other values are written, so they are no evidence.
        if self._missing_index < n_categories:
            groups = groups[groups != self._missing_index]
        chance_of_no_match = (1 - self.coverage) ** len(groups)
        if chance_of_no_match > MISMATCH_P_VALUE or (groups < n_categories).any():
            return None
        return (
            "matches no level of the fit in a whole chunk of rows, which are predicted as unseen "
            "categories. The most frequent in the fit was "
            f"{self.levels[0][:MAX_QUOTED_CHARACTERS]!r}."
        )

    def first_unrepresented_row(self, column: pa.Array, groups: Array | None) -> int | None:
        assert groups is not None
        is_unknown = groups == len(self.levels)
        if self.n_indicators == self.n_seen or self.describe_mismatch(column, groups):
            return first_true(is_unknown)
        if self.marks_all_shared_levels:
            # These may be the training rows, whose singletons are unknown by design. So only an
            # unknown category that repeats is evidence of a change.
            _, text_of_row = read_levels(column)
            is_repeated = np.bincount(text_of_row)[text_of_row] > 1
            return first_true(is_unknown & is_repeated)
        # There are too many categories for an indicator each, so any encoder loses the rare ones.
        return None

    def describe(self) -> str:
        if self.n_indicators == self.n_seen:
            return f"{self.n_seen} levels"
        return f"the {self.n_indicators} most frequent of {self.n_seen:,} levels"

    @cached_property
    def _lookup(self) -> ByLevel:
        return ByLevel(self.find)

    @cached_property
    def _exact_texts(self) -> pa.Array:
        return pa.array(self.levels, TEXT)

    @cached_property
    def _loose_texts(self) -> pa.Array:
        return loosened(self._exact_texts)

    @cached_property
    def _missing_index(self) -> int:
        """The index of the category "", or the number of categories if it is not among them."""
        return self.levels.index("") if "" in self.levels else len(self.levels)
