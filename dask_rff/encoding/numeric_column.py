"""The fitted encoder of a numeric column: a scaled value, and an indicator of missing values.

`columns.py` describes the interface, and what a group of rows is.

This is part of `TableEncoder`.
"""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa

from dask_rff.encoding.column_values import plain_number, read_numbers
from dask_rff.encoding.columns import MISMATCH_P_VALUE, ColumnEncoder, describe_all_missing
from dask_rff.encoding.groups import find_group, find_groups, repeated_values
from dask_rff.encoding.scaling import NumericScaler
from dask_rff.inputs.grammar.column_format import ColumnFormat
from dask_rff.utils.arrays import Array
from dask_rff.utils.saved import saved_as

# A numeric column gets target means if its distinct values have this many rows each on average.
# A heuristic.
_MIN_ROWS_PER_VALUE = 20
# New rows get a warning if, of at least this many, this share lies outside the fit's range. Evenly
# spaced ones are enough to tell. Heuristics.
_MIN_ROWS_FOR_RANGE = 20
_MIN_SHARE_OUTSIDE = 0.9
_PROBED_ROWS = 200


@saved_as(
    "number_column",
    scale="scaler",
    has_gaps="has_missing",
    repeated="group_values",
    spelling="column_format",
)
@dataclass(frozen=True, eq=False)
class NumericColumn(ColumnEncoder):
    """A numeric column: its scaled value if it varies, then a missing-value indicator if needed."""

    # None if the values that are present are all equal.
    scaler: NumericScaler | None
    # Whether the training sample had missing values, and so whether there is an indicator.
    has_missing: bool
    # The sorted values that have target means, if any do.
    group_values: Array | None
    column_format: ColumnFormat = field(compare=False)
    kind = "number"

    @classmethod
    def fit(cls, values: Array, column_format: ColumnFormat, *, with_groups: bool) -> Self:
        """Fit to a sample with NaN for missing values. `with_groups` prepares for target means."""
        group_values = None
        if with_groups:
            group_values = repeated_values(values, min_rows_per_value=_MIN_ROWS_PER_VALUE)
        return cls(
            scaler=NumericScaler.fit(values),
            has_missing=bool(np.isnan(values).any()),
            group_values=group_values,
            column_format=column_format,
        )

    @property
    def suffixes(self) -> list[str]:
        suffixes = []
        if self.scaler is not None:
            suffixes.append("")
        if self.has_missing:
            suffixes.append(":missing")
        return suffixes

    @property
    def n_groups(self) -> int:
        return 0 if self.group_values is None else len(self.group_values)

    @property
    def sort_key(self) -> tuple[float, ...]:
        return () if self.scaler is None else self.scaler.scaled_range

    def encode_into(self, column: pa.Array, label: str, out: Array) -> Array | None:
        values = read_numbers(column, label, self.column_format)
        if self.scaler is not None:
            out[:, 0] = self.scaler(values)
        if self.has_missing:
            out[:, -1] = np.isnan(values)
        if self.group_values is None:
            return None
        return find_groups(values, self.group_values)

    def encode_value(self, value: object, out: Array) -> int | None:
        number = plain_number(value)
        if number is None:
            return None
        is_missing = math.isnan(number)
        may_be_fraction = self.column_format.unit == "%" and not abs(number) > 1
        if may_be_fraction or (is_missing and not self.has_missing):
            return None
        if self.scaler is not None:
            out[0] = self.scaler.of_value(number)
        if self.has_missing:
            out[-1] = is_missing
        return find_group(number, self.group_values)

    def describe_mismatch(self, column: pa.Array, groups: Array | None) -> str | None:
        if self._has_fractions_for_percentages(column):
            return "has no value above 1, but the fit had percentages. Give 65% as 65."
        if self.has_missing:
            return None
        return describe_all_missing(column, self._read)

    def describe_extrapolation(self, column: pa.Array) -> str | None:
        if self.scaler is None or len(column) < _MIN_ROWS_FOR_RANGE:
            return None
        knots, _ = self.scaler.knots
        lowest = knots[0]
        highest = knots[-1]
        values = self._read(column.take(np.arange(0, len(column), 1 + len(column) // _PROBED_ROWS)))
        values = values[~np.isnan(values)]
        # A single knot is the common value of a column whose others were too rare to be kept.
        if len(values) < _MIN_ROWS_FOR_RANGE or lowest == highest:
            return None
        if np.mean((values < lowest) | (values > highest)) < _MIN_SHARE_OUTSIDE:
            return None
        return (
            f"is around {np.median(values):.4g} in a whole chunk of rows, but ranged from about "
            f"{lowest:.4g} to {highest:.4g} in the fit. Check its units."
        )

    def _has_fractions_for_percentages(self, column: pa.Array) -> bool:
        """Whether a column that was fitted on percentages now lies implausibly within [-1, 1]."""
        if self.column_format.unit != "%" or self.scaler is None:
            return False
        magnitudes = np.abs(self._read(column))
        if (magnitudes > 1).any():
            return False
        # The knots are roughly quantiles, so this estimates the share of the training values.
        share_within_one = np.mean(np.abs(self.scaler.knots[0]) <= 1)
        n_present = np.isfinite(magnitudes).sum()
        return share_within_one**n_present < MISMATCH_P_VALUE

    def _read(self, column: pa.Array) -> Array:
        # No label is needed: `encode_into` has read these rows already, without an error.
        return read_numbers(column, "", self.column_format)

    def describe(self) -> str:
        parts = []
        if self.scaler is not None:
            parts.append("scaled")
        if self.has_missing:
            parts.append("gaps marked")
        return ", ".join(parts)
