"""Down-weighting rows whose date is missing, or is an outlier such as 2099-12-31.

If the date explains much of y, a row without one has a larger residual variance. So it gets a
smaller weight, as in generalised least squares. Otherwise the errors of a few such rows would
choose trees over the kernel that carries a trend.

`method.py` applies the weights for `AutoKernelRegressor`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from dask_rff.tabular.columns.codes import MISSING_CODE, CodedEncoding
from dask_rff.tabular.rows import EncodedRows
from dask_rff.utils.arrays import Array

# These are heuristics. The variance at a fixed date is measured within up to 100 short periods.
_ROWS_PER_PERIOD = 8
_MAX_PERIODS = 100
# A date matters if it leaves less than this share of the variance of y.
_MAX_UNEXPLAINED_SHARE = 0.5
# Undated rows that are rarer than this share are taken for errors, and get the least weight.
_RARE_SHARE = 0.02
_MIN_WEIGHT = 1e-3
# A gap separates outlying dates if it is longer than the range between these quantiles.
_CENTRAL_QUANTILES = (0.05, 0.95)


def main_time_range(times: Array) -> tuple[float, float]:
    """Return the first and the last time, without missing values and outliers."""
    times = times[times != MISSING_CODE]
    if len(times) == 0:
        return 0.0, 0.0
    low, high = np.quantile(times, _CENTRAL_QUANTILES, method="nearest")
    distinct = np.unique(times)
    is_long_gap = np.diff(distinct) > (high - low or np.inf)
    clusters = np.split(distinct, np.flatnonzero(is_long_gap) + 1)
    main = next(cluster for cluster in clusters if cluster[-1] >= low)
    return float(main[0]), float(main[-1])


def is_in_range(times: Array, time_range: tuple[float, float]) -> Array:
    """Return which times are present, and within the range."""
    first, last = time_range
    return (times != MISSING_CODE) & (first <= times) & (times <= last)


class _WeightedDate(NamedTuple):
    column: int
    time_range: tuple[float, float]
    # The factor on the weight of a row outside that range.
    factor: float


@dataclass(frozen=True)
class MissingDateWeights:
    """The factors on the weights of undated rows, for each date that matters to a regression."""

    dates: tuple[_WeightedDate, ...]

    @classmethod
    def learn(cls, encoding: CodedEncoding, rows: EncodedRows) -> Self:
        if rows.is_classification:
            return cls(())
        dates = []
        for column in encoding.columns_of_part("time"):
            times = rows.X[:, column]
            time_range = main_time_range(times)
            is_dated = is_in_range(times, time_range)
            if is_dated.all():
                continue
            share = _unexplained_share(times[is_dated], rows.Y[is_dated])
            if share < _MAX_UNEXPLAINED_SHARE:
                are_errors = is_dated.mean() > 1 - _RARE_SHARE
                factor = _MIN_WEIGHT if are_errors else max(share, _MIN_WEIGHT)
                dates.append(_WeightedDate(column, time_range, factor))
        return cls(tuple(dates))

    def apply(self, rows: EncodedRows) -> EncodedRows:
        return replace(rows, weights=rows.weights * self._factors(rows))

    def undo(self, rows: EncodedRows) -> EncodedRows:
        return replace(rows, weights=rows.weights / self._factors(rows))

    def _factors(self, rows: EncodedRows) -> Array:
        factors = np.ones(len(rows))
        for column, time_range, factor in self.dates:
            factors[~is_in_range(rows.X[:, column], time_range)] *= factor
        return factors


def _unexplained_share(times: Array, Y: Array) -> float:
    """Return the share of the variance of Y that is left within short periods."""
    total_variance = Y.var(axis=0).sum() if len(Y) else 0.0
    if total_variance == 0:
        return 1.0
    n_periods = int(np.clip(len(Y) // _ROWS_PER_PERIOD, 1, _MAX_PERIODS))
    periods = np.array_split(Y[np.argsort(times, kind="stable")], n_periods)
    return float(np.mean([period.var(axis=0).sum() for period in periods]) / total_variance)
