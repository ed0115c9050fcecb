"""A panel: the observations of several series, with at most one for each series and period."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dask_rff.utils.arrays import Array
from dask_rff.utils.caching import cached_property

# An observation with less than this share of its series' mean weight is ignored.
MIN_RELATIVE_WEIGHT = 1e-3


@dataclass(frozen=True, eq=False)
class Panel:
    """n observations of S series, sorted by series and then by period."""

    # S, ascending.
    keys: Array
    # n each: the number of the series, the period, and the total weight of the rows.
    series: Array
    periods: Array
    weights: Array
    # The observation that each of the given rows belongs to, and that row's weight.
    observation_of_row: Array
    row_weights: Array

    @classmethod
    def of(cls, keys: Array, periods: Array, weights: Array) -> Self:
        """Return the panel of rows that have these keys, periods and positive weights."""
        order = np.lexsort((periods, keys))
        is_new = np.ones(len(order), bool)
        is_new[1:] = (np.diff(keys[order]) != 0) | (np.diff(periods[order]) != 0)
        observation_of_row = np.empty(len(order), np.intp)
        observation_of_row[order] = np.cumsum(is_new) - 1
        first_rows = order[is_new]
        distinct_keys, series = np.unique(keys[first_rows], return_inverse=True)
        totals = np.bincount(observation_of_row, weights)
        return cls(distinct_keys, series, periods[first_rows], totals, observation_of_row, weights)

    def __len__(self) -> int:
        return len(self.series)

    @property
    def n_series(self) -> int:
        return len(self.keys)

    @cached_property
    def lengths(self) -> Array:
        """The number of observations of each series."""
        return np.bincount(self.series, minlength=self.n_series)

    @cached_property
    def bounds(self) -> Array:
        """Series s has the observations from `bounds[s]` to `bounds[s + 1]`."""
        return np.r_[0, np.cumsum(self.lengths)].astype(np.int64)

    @cached_property
    def positions(self) -> Array:
        """Each observation's position within its series."""
        return np.arange(len(self)) - self.bounds[self.series]

    def observed(self, row_values: Array) -> Array:
        """Return each observation's weighted mean of a value that every row has."""
        return np.bincount(self.observation_of_row, self.row_weights * row_values) / self.weights

    def series_means(self, values: Array, is_used: Array | None = None) -> Array:
        """Return each series' mean of the used observations' values, or 0 if it has none."""
        if is_used is None:
            return np.bincount(self.series, values) / self.lengths
        counts = np.bincount(self.series, is_used)
        return np.bincount(self.series, values * is_used) / np.maximum(counts, 1)

    def first(self, counts: Array) -> "Panel":
        """Return the panel of the first few observations of each series. It has no rows."""
        is_kept = self.positions < counts[self.series]
        no_rows = np.empty(0, np.intp)
        kept = self.series[is_kept], self.periods[is_kept], self.weights[is_kept]
        return Panel(self.keys, *kept, no_rows, no_rows)
