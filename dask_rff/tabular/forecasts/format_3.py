"""The forecast of a model that was saved in format 3, which must predict as it did.

A future row is scored as if it lay at several *reference dates* in the past, with its own weekday
and hour, and the forecast is

    level + trend · drift + persistence · (latest change - the trend's part of that change).

Times are in seconds, unless the time is a plain number.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dask_rff.tabular.forecasts.predictor import Scorer
from dask_rff.utils.arrays import Array
from dask_rff.utils.saved import saved_as

# Saved models predict by the numbers below, so none of them may change.
_DAY = 86_400.0
_WEEK = 7 * _DAY
# Whole weeks, so that a step of a year keeps the weekday.
_YEAR = 52 * _WEEK
# As shares of the training period: how far before its end the level is read, since a model is
# least reliable at the very end; the half width of that window; and the lag that gives the drift.
_LEVEL_SETBACK = 0.08
_LEVEL_HALF_WIDTH = 0.06
_DRIFT_LAG = 0.5
# How sharply the persistence rises to 1 as a departure passes the size of a jump.
_JUMP_SHARPNESS = 4


class ForecastTerms(NamedTuple):
    """The parts of the forecasts of n rows, each n×P."""

    level: Array
    # What the past rate of change adds between the level's date and the row's.
    drift: Array
    # How the score has moved most recently, and how much of that the past rate accounts for.
    latest_change: Array
    drift_in_change: Array


@saved_as(
    "forecast",
    "columns times encoded is_seasonal trend persistence jump corrections offsets",
    encoded="standardised_times",
)
@dataclass(frozen=True, eq=False)
class Format3Forecast:
    """The frozen rule by which one model extrapolates in time."""

    # The encoded columns that hold the time itself, and the standardised time of the kernel.
    columns: tuple[int, int]
    # Ascending times from the first training date to the last, and their standardised values.
    times: Array
    standardised_times: Array
    # Whether the level is that of the same season in the last year, and not the latest.
    is_seasonal: bool = False
    # The shares, from 0 to 1, of the drift and of the latest departure from it.
    trend: float = 0.0
    persistence: float = 0.0
    # A departure far above this size is a level shift, and persists in full.
    jump: Array | float = np.inf
    # What `partial_fit` has added for all rows: times, and the scores to interpolate between them.
    corrections: tuple[Array, Array] | None = None
    # What it has added for single series: their encoded column, ascending codes, and scores.
    offsets: tuple[int, Array, Array] | None = None

    def times_of(self, X: Array) -> Array:
        return X[:, self.columns[0]]

    def is_future(self, X: Array) -> Array:
        """Return which encoded rows lie after the last training date."""
        return self.times_of(X) > self.times[-1]

    def __call__(self, scorer: Scorer, X: Array) -> Array:
        """Return the scores (n×P) of future rows."""
        adjustments = self._corrections_at(self.times_of(X))
        if self.offsets is not None:
            adjustments = adjustments + self._offsets_of(X[:, self.offsets[0]])
        return self.combine(self.terms(scorer, X)) + adjustments

    def terms(self, scorer: Scorer, X: Array) -> ForecastTerms:
        """Score the rows at their reference dates."""
        last = self.times[-1]
        period = np.ptp(self.times)
        moved = X.copy()

        def scores_at(times: Array | float) -> Array:
            return scorer(self._move_in_place(moved, times))

        def scores_around(centre: Array | float, half_width: float) -> Array:
            window = centre - half_width, centre, centre + half_width
            return np.mean([scores_at(times) for times in window], axis=0)

        level_times = self._level_times(X)
        change_lag: Array | float
        if self.is_seasonal:
            drift_lag = 2 * _YEAR if period > 4 * _YEAR else _YEAR
            change_lag = _YEAR
            level = scores_around(level_times, _WEEK)
            last_month = last - 2 * _WEEK
            latest_change = scores_around(last_month, 2 * _WEEK)
            latest_change -= scores_around(last_month - _YEAR, 2 * _WEEK)
            if period > 2 * _YEAR:
                earlier_level = scores_around(level_times - drift_lag, _WEEK)
            else:
                earlier_level = level - latest_change
        else:
            drift_lag = _DRIFT_LAG * period
            change_lag = last - level_times
            level = scores_around(level_times, _LEVEL_HALF_WIDTH * period)
            earlier_level = scores_around(level_times - drift_lag, _LEVEL_HALF_WIDTH * period)
            latest_change = scores_at(last) - level

        rate = (level - earlier_level) / drift_lag
        # A trend is carried on for no longer than it was seen.
        horizons = np.minimum(self.times_of(X) - level_times, period)
        return ForecastTerms(level, rate * horizons[:, None], latest_change, rate * change_lag)

    def departure(self, terms: ForecastTerms) -> Array:
        """Return the part of the latest change that the trend does not account for."""
        return terms.latest_change - self.trend * terms.drift_in_change

    def combine(self, terms: ForecastTerms) -> Array:
        """Return the forecast from its terms, without what `partial_fit` has added."""
        departure = self.departure(terms)
        jump_ratios = self.jump / np.maximum(np.abs(departure), 1e-150)
        # This is 1 for an ordinary departure, and falls to 0 for a level shift.
        ordinariness = np.minimum(1, jump_ratios) ** _JUMP_SHARPNESS
        persistence = 1 - (1 - self.persistence) * ordinariness
        return terms.level + self.trend * terms.drift + departure * persistence

    def at_reference_dates(self, X: Array) -> Array:
        """Return a copy of the rows, with the future ones at the dates that give their level."""
        X = X.copy()
        is_future = self.is_future(X)
        future_rows = X[is_future]
        X[is_future] = self._move_in_place(future_rows, self._level_times(future_rows))
        return X

    def _corrections_at(self, times: Array) -> Array | float:
        return 0.0 if self.corrections is None else _interpolate(times, *self.corrections)

    def _offsets_of(self, codes: Array) -> Array | float:
        if self.offsets is None:
            return 0.0
        _, known_codes, values = self.offsets
        positions = known_codes.searchsorted(codes).clip(max=len(known_codes) - 1)
        is_known = known_codes[positions] == codes
        return values[positions] * is_known[:, None]

    def _level_times(self, X: Array) -> Array | float:
        """Return the past time from which each future row takes its level."""
        last = self.times[-1]
        if not self.is_seasonal:
            return last - _LEVEL_SETBACK * np.ptp(self.times)
        # The same week of the latest year whose window ends within the training period.
        times = self.times_of(X)
        return times - _YEAR * np.ceil((times - last + _WEEK) / _YEAR)

    def _move_in_place(self, X: Array, times: Array | float) -> Array:
        time_column, standardised_column = self.columns
        times = np.maximum(times, self.times[0])
        X[:, time_column] = times
        X[:, standardised_column] = np.interp(times, self.times, self.standardised_times)
        return X


def _interpolate(times: Array, knots: Array, values: Array) -> Array:
    """Interpolate each column of `values` linearly, and hold it constant beyond the knots."""
    return np.column_stack([np.interp(times, knots, column) for column in values.T])
