"""Scores for rows after a model's last date, from its scores at dates that it has seen.

Only a row's place in time is moved back. Its weekday and hour stay its own, and so does its day of
the year, unless backtests show no yearly season.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dask_rff.utils.arrays import Array
from dask_rff.utils.saved import saved_as

_DAY = 86_400.0
_WEEK = 7 * _DAY
_YEAR = 52 * _WEEK


@saved_as(
    "forecast",
    "columns times encoded is_seasonal trend persistence jump corrections offsets day_of_year",
)
@dataclass(frozen=True, eq=False)
class Forecast:
    """A level from the past, plus shares of the drift since and of the latest departure from it."""

    # The encoded columns that hold the time in seconds, and as the kernel sees it.
    columns: tuple[int, int]
    # Some times from the first of the fit to its last, and what the kernel sees for them.
    times: Array
    encoded: Array
    # Whether the level is that of the same season in the last year, and not the latest.
    is_seasonal: bool = False
    trend: float = 0.0
    persistence: float = 0.0
    # A departure far above this size is unlike any that set the persistence, and lasts in full.
    jump: Array | float = np.inf
    # What later rows have added to the level: some times, and the scores to add at each.
    corrections: tuple[Array, Array] | None = None
    # What they have added to single series: an encoded column, codes in order, and their scores.
    offsets: tuple[int, Array, Array] | None = None
    # The encoded column of the day of the year, if that moves back with the time. Over a year or
    # two it can stand in for the trend, and would then pull each January down to the last one's.
    day_of_year: int | None = None

    @property
    def has_a_year(self) -> bool:
        return bool(np.ptp(self.times) > _YEAR - 2 * _WEEK)

    def is_later(self, X: Array) -> Array:
        return X[:, self.columns[0]] > self.times[-1]

    def __call__(self, scores: Callable[[Array], Array], X: Array) -> Array:
        added = self._correction(X[:, self.columns[0]])
        if self.offsets is not None:
            added = added + self._offsets_of(X[:, self.offsets[0]])
        return self.combined(self.terms(scores, X)) + added

    def corrected(self, times: Array, steps: Array) -> Self:
        """Return the forecast with these steps added at ascending times. The last one lasts."""
        known = self.times[-1:] if self.corrections is None else self.corrections[0]
        start = known[known < times[0]].max()
        added = np.r_[start, times], np.pad(steps, ((1, 0), (0, 0)))
        knots = np.union1d(known, times)
        return replace(self, corrections=(knots, self._correction(knots) + _at(knots, *added)))

    def shifted(self, column: int, codes: Array, steps: Array) -> Self:
        """Return the forecast with these steps added to the series that have these codes."""
        known = codes if self.offsets is None else np.union1d(self.offsets[1], codes)
        values = np.zeros((len(known), steps.shape[1])) + self._offsets_of(known)
        values[known.searchsorted(codes)] += steps
        return replace(self, offsets=(column, known, values))

    def taken_back(self, X: Array) -> Array:
        """Return these rows, with the later ones at the time from which they take their level."""
        X = X.copy()
        later = X[is_later := self.is_later(X)]
        X[is_later] = self._moved(later, self._centre(later))
        return X

    def _correction(self, times: Array) -> Array | float:
        return 0.0 if self.corrections is None else _at(times, *self.corrections)

    def _offsets_of(self, codes: Array) -> Array | float:
        if self.offsets is None:
            return 0.0
        _, known, values = self.offsets
        places = known.searchsorted(codes).clip(max=len(known) - 1)
        return values[places] * (known[places] == codes)[:, None]

    def _centre(self, X: Array) -> Array | float:
        times, last = X[:, self.columns[0]], self.times[-1]
        if self.is_seasonal:
            return times - _YEAR * np.ceil((times - last + _WEEK) / _YEAR)
        return last - 0.08 * np.ptp(self.times)

    def _moved(self, X: Array, times: Array | float) -> Array:
        """Put the rows at these times, in place."""
        X[:, self.columns[0]] = times = np.maximum(times, self.times[0])
        X[:, self.columns[1]] = np.interp(times, self.times, self.encoded)
        if self.day_of_year is not None:
            days = np.floor(X[:, self.columns[0]] / _DAY).astype("datetime64[D]")
            X[:, self.day_of_year] = (days - days.astype("datetime64[Y]")).astype(float)
        return X

    def combined(self, terms: Array) -> Array:
        departure = self.departure(terms)
        fading = np.minimum(1, self.jump / np.maximum(np.abs(departure), 1e-150)) ** 4
        return terms[0] + self.trend * terms[1] + departure * (1 - (1 - self.persistence) * fading)

    def departure(self, terms: Array) -> Array:
        """Return the part of the latest change that the trend does not account for."""
        return terms[2] - self.trend * terms[3]

    def terms(self, scores: Callable[[Array], Array], X: Array) -> Array:
        """Return the level, the drift, the latest change, and the part of that which is drift."""
        last, span, moved = self.times[-1], np.ptp(self.times), X.copy()

        def around(centre: Array | float, reach: float) -> Array:
            near = (centre - reach, centre, centre + reach)[: 3 if reach else 1]
            return np.mean([scores(self._moved(moved, time)) for time in near], axis=0)

        # A trend is carried on for no longer than it was seen.
        times, centre = X[:, self.columns[0]], self._centre(X)
        if self.is_seasonal:
            level, lag, gap = around(centre, _WEEK), _YEAR * (1 + (span > 4 * _YEAR)), _YEAR
            change = around(last - 2 * _WEEK, 2 * _WEEK) - around(last - 2 * _WEEK - gap, 2 * _WEEK)
            earlier = around(centre - lag, _WEEK) if span > 2 * _YEAR else level - change
        else:
            lag, gap = 0.5 * span, last - centre
            level, earlier = (around(own, 0.06 * span) for own in (centre, centre - lag))
            change = around(last, 0) - level
        rate = (level - earlier) / lag
        return np.array(
            [level, rate * np.minimum(times - centre, span)[:, None], change, rate * gap]
        )


def _at(times: Array, knots: Array, values: Array) -> Array:
    return np.column_stack([np.interp(times, knots, own) for own in values.T])
