"""Scores for rows after a model's last date, from its scores at dates that it has seen.

Only a row's place in time is moved back. Its weekday, hour and day of the year stay its own.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dask_rff.utils.arrays import Array
from dask_rff.utils.saved import saved_as

_WEEK = 7 * 86_400.0
_YEAR = 52 * _WEEK


@saved_as("forecast", "columns times encoded trend persistence")
@dataclass(frozen=True, eq=False)
class Forecast:
    """A level from the past, plus shares of the drift since and of the latest departure from it."""

    # The encoded columns that hold the time in seconds, and as the kernel sees it.
    columns: tuple[int, int]
    # Some times from the first of the fit to its last, and what the kernel sees for them.
    times: Array
    encoded: Array
    trend: float = 0.0
    persistence: float = 0.0

    def is_later(self, X: Array) -> Array:
        return X[:, self.columns[0]] > self.times[-1]

    def __call__(self, scores: Callable[[Array], Array], X: Array) -> Array:
        return self.combined(self.terms(scores, X))

    def combined(self, terms: Array) -> Array:
        both = self.trend * self.persistence
        return np.tensordot([1, self.trend, self.persistence, -both], terms, 1)

    def terms(self, scores: Callable[[Array], Array], X: Array) -> Array:
        """Return the level, the drift, the latest change, and the part of that which is drift.

        With two years to go by, the level is that of the same season. Otherwise it is the latest.
        """
        last, span, moved = self.times[-1], np.ptp(self.times), X.copy()

        def around(centre: Array | float, reach: float) -> Array:
            found = []
            for time in (centre - reach, centre, centre + reach)[: 3 if reach else 1]:
                moved[:, self.columns[0]] = time = np.maximum(time, self.times[0])
                moved[:, self.columns[1]] = np.interp(time, self.times, self.encoded)
                found.append(scores(moved))
            return np.mean(found, axis=0)

        # A trend is carried on for no longer than it was seen.
        times = X[:, self.columns[0]]
        if span > 2 * _YEAR:
            centre = times - _YEAR * np.ceil((times - last + _WEEK) / _YEAR)
            level, lag, gap = around(centre, _WEEK), _YEAR * (1 + (span > 4 * _YEAR)), _YEAR
            change = around(last - 2 * _WEEK, 2 * _WEEK) - around(last - 2 * _WEEK - gap, 2 * _WEEK)
            earlier = around(centre - lag, _WEEK)
        else:
            centre, lag = last - (gap := 0.08 * span), 0.5 * span
            level, earlier = (around(own, 0.06 * span) for own in (centre, centre - lag))
            change = around(last, 0) - level
        rate = (level - earlier) / lag
        return np.array(
            [level, rate * np.minimum(times - centre, span)[:, None], change, rate * gap]
        )
