"""The functions that give the *codes* of one input column, each of which is one *part* of it.

| Input    | Part                                       | Value                                    |
|----------|--------------------------------------------|------------------------------------------|
| Category | "level"                                    | A 31-bit hash of its name                |
| Number   | "value"                                    | A 31-bit hash of the number              |
| Either   | "key"                                      | A 52-bit hash, if it names series        |
| Number   | "z-score"                                  | (x - mean) / standard deviation          |
| Number   | "time"                                     | The number, if `time=` names it          |
| Date     | "time", "day"                              | Local seconds and days since 1970        |
| Date     | "instant"                                  | The seconds, modulo 2³¹                  |
| Date     | "calendar day"                             | 31 · month + day, the same in leap years |
| Date     | "day of month", "days left", "time of day" | Days or seconds from 0                   |
| Date     | "day of year"                              | Only in models of format 3               |

The names of the parts are saved with a model.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_rff.encoding.categorical_column import CategoricalColumn
from dask_rff.encoding.column_values import (
    CategoryLookup,
    plain_number,
    plain_seconds,
    read_dates,
    read_numbers,
)
from dask_rff.encoding.columns import ColumnEncoder
from dask_rff.encoding.date_column import DateColumn
from dask_rff.encoding.numeric_column import NumericColumn
from dask_rff.inputs.grammar.categories import CategoryKeys, normalize
from dask_rff.inputs.raw import column_of
from dask_rff.tabular.columns.missing import MISSING_CODE
from dask_rff.utils.arrays import Array

_SECONDS_PER_DAY = 86_400
# The bits of a hash. An axis holds an int32. A key must tell many more values apart, in a float64.
_CODE_BITS = 31
_KEY_BITS = 52
# A wild value must not give a wild prediction, so a z-score is clipped here.
_MAX_Z_SCORE = 10.0


@dataclass(frozen=True)
class NumberCoder:
    """Gives parts of a numeric column. `label` names the column in errors."""

    column: NumericColumn
    label: str
    parts: Sequence[str]

    def __call__(self, values: pa.Array) -> list[Array]:
        numbers = read_numbers(values, self.label, self.column.column_format)
        return [number_part(numbers, part, *self.moments) for part in self.parts]

    def read_value(self, value: object) -> float:
        """Return one Python value as a number, for `number_part`."""
        number = plain_number(value)
        if number is None:
            return read_numbers(column_of(value), self.label, self.column.column_format)[0]
        return number

    @property
    def moments(self) -> tuple[float, float]:
        """The mean and the standard deviation. A column that does not vary has no z-score."""
        scaler = self.column.scaler
        return (0.0, 1.0) if scaler is None else (scaler.mean, scaler.std)


@dataclass(frozen=True)
class DateCoder:
    """Gives parts of a date column."""

    column: DateColumn
    label: str
    parts: Sequence[str]

    def __call__(self, values: pa.Array) -> list[Array]:
        times, _ = read_dates(values, self.label, self.column.column_format, self.column.zone)
        is_missing = np.isnan(times)
        parts = self._parts_of(np.where(is_missing, 0, times))
        return [np.where(is_missing, MISSING_CODE, part) for part in parts]

    def of_value(self, value: object) -> list[float]:
        """Return the codes of one Python value."""
        time = plain_seconds(value, self.column.column_format)
        codes = self(column_of(value)) if time is None else self._parts_of(np.array([time]))
        return [code[0] for code in codes]

    def _parts_of(self, times: Array) -> list[Array]:
        days, seconds = np.divmod(times, _SECONDS_PER_DAY)
        return [_date_part(days, seconds, part) for part in self.parts]


class CategoryCoder:
    """Gives hashes of the categories of any other column."""

    def __init__(self, column: ColumnEncoder, parts: Sequence[str]) -> None:
        self._lookups = [
            CategoryLookup(
                partial(_category_codes, column, n_bits),
                partial(_plain_category_code, column, n_bits),
            )
            for n_bits in map(_hash_bits, parts)
        ]

    def __call__(self, values: pa.Array) -> list[Array]:
        return [lookup(values) for lookup in self._lookups]

    def of_value(self, value: object) -> list[float]:
        """Return the codes of one Python value."""
        return [lookup.of_value(value) for lookup in self._lookups]


Coder: TypeAlias = NumberCoder | DateCoder | CategoryCoder


def make_coder(column: ColumnEncoder, label: str, parts: Sequence[str]) -> Coder:
    if isinstance(column, DateColumn):
        return DateCoder(column, label, parts)
    if isinstance(column, NumericColumn):
        return NumberCoder(column, label, parts)
    return CategoryCoder(column, parts)


def number_part(numbers: Array, part: str, mean: Array | float, std: Array | float) -> Array:
    """Return one part of these numbers. They may be of different columns, each with its moments."""
    is_missing = np.isnan(numbers)
    if part == "z-score":
        with np.errstate(over="ignore"):
            z_scores = (numbers - mean) / std
        return np.where(is_missing, 0, z_scores.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE))
    # Adding 0 makes -0.0 hash as 0.0 does.
    code = numbers if part == "time" else hash_codes(numbers + 0.0, _hash_bits(part))
    return np.where(is_missing, MISSING_CODE, code)


def _hash_bits(part: str) -> int:
    return _KEY_BITS if part == "key" else _CODE_BITS


def _date_part(days: Array, seconds: Array, part: str) -> Array:
    """Return one part of the dates that are these days since 1970, and seconds since midnight."""
    if part in ("day of year", "calendar day", "day of month", "days left"):
        dates = days.astype("datetime64[D]")
        if part == "day of year":
            return (dates - dates.astype("datetime64[Y]")).astype(float)
        months = dates.astype("datetime64[M]")
        if part == "days left":
            return (months + 1 - dates).astype(float) - 1
        days_of_month = (dates - months).astype(float)
        return days_of_month + (31 * (months.astype(int) % 12) if part == "calendar day" else 0)
    if part == "day":
        return days
    if part == "time of day":
        return seconds
    times = days * _SECONDS_PER_DAY + seconds
    return times % 2**31 if part == "instant" else times


def _category_codes(column: ColumnEncoder, n_bits: int, texts: pa.Array) -> Array:
    names = normalize(texts).to_numpy(zero_copy_only=False)
    if isinstance(column, CategoricalColumn):
        # A frequent category has one code, however it is spelt.
        positions = column.find(texts)
        is_known = positions < len(column.categories)
        names[is_known] = np.array(column.categories, object)[positions[is_known]]
    return hash_codes(names, n_bits)


def _plain_category_code(column: ColumnEncoder, n_bits: int, keys: CategoryKeys) -> int:
    name = keys.name
    if isinstance(column, CategoricalColumn):
        position = column.find_plain(keys)
        if position < len(column.categories):
            name = column.categories[position]
    return int(hash_codes(np.array([name], object), n_bits)[0])


def hash_codes(values: Array, n_bits: int = _CODE_BITS) -> Array:
    """Return a hash of each value, which is the same in every process."""
    return (pd.util.hash_array(values, categorize=False) >> np.uint64(64 - n_bits)).astype(np.int64)
