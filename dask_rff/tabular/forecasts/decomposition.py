"""The classical decomposition of each series into a drift and a season, where smoothing starts.

A young or noisy series borrows both from the others, by empirical Bayes. There are S series and n
observations. A season has m periods, and a period's *slot* is its place in the season.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from dask_rff.tabular.forecasts.panel import Panel
from dask_rff.utils.arrays import Array
from dask_rff.utils.saved import saved_as

# The common drift counts as much as about ten consecutive observations of a series' estimates.
_PRIOR_SUM_OF_SQUARES = 80.0
# A series needs this many seasons' worth of observations to have a season of its estimates.
_MIN_SEASONS = 1.5
# Deviations from the moving average are clipped at this many of their mean, as holidays need.
_MAX_DEVIATION = 3.0
# The common size of an error counts as this many of a series' estimates.
_PRIOR_STEPS = 2.0
# Keeps the errors of a constant series from having no size. The values' unit is their mean.
_MIN_ERROR = 1e-9


class Decomposition(NamedTuple):
    # S, S×m and S: the change in a period, the season, and a first guess of the one-step error.
    drifts: Array
    seasons: Array
    mean_errors: Array


@saved_as("series_prior", "drift season mean_error")
@dataclass(frozen=True, eq=False)
class SeriesPrior:
    """What the series have in common, which is all that is known of a new one."""

    drift: float
    season: Array
    mean_error: float

    @classmethod
    def learn(cls, panel: Panel, values: Array, season_length: int) -> Self:
        estimates = _Estimates.of(panel, values, season_length, is_robust=True)
        is_informative = estimates.time_squares >= min(
            _PRIOR_SUM_OF_SQUARES, estimates.time_squares.max()
        )
        drifts = estimates.cross_products / np.maximum(estimates.time_squares, 1)
        # Of one series, nothing is in common, and its season is shrunk towards none.
        has_season = estimates.has_season
        season = estimates.seasons[has_season].sum(axis=0) / max(has_season.sum(), 1)
        season *= 1 - 1 / max(has_season.sum(), 1)
        mean_errors = estimates.mean_steps[estimates.mean_steps > _MIN_ERROR]
        mean_error = np.median(mean_errors) if len(mean_errors) else _MIN_ERROR
        return cls(float(np.median(drifts[is_informative])), season, float(mean_error))

    def decompose(self, panel: Panel, values: Array, *, is_linear: bool = False) -> Decomposition:
        """Return each series' estimates, shrunk towards this prior.

        With `is_linear` they are not shrunk or clipped, and so are a linear function of the values.
        """
        estimates = _Estimates.of(panel, values, len(self.season), is_robust=not is_linear)
        if is_linear:
            drifts = estimates.cross_products / np.maximum(estimates.time_squares, 1)
            return Decomposition(
                drifts, estimates.seasons * estimates.has_season[:, None], np.ones(len(drifts))
            )

        total = estimates.cross_products + _PRIOR_SUM_OF_SQUARES * self.drift
        drifts = total / (estimates.time_squares + _PRIOR_SUM_OF_SQUARES)
        # The James-Stein estimate: what exceeds the sampling variance of a season is its estimates.
        departures = estimates.seasons - self.season
        variances = np.maximum(np.square(departures).mean(axis=1), _MIN_ERROR**2)
        trust = np.clip(1 - estimates.season_variances / variances, 0, 1) * estimates.has_season
        n_steps = panel.lengths - 1
        total = n_steps * estimates.mean_steps + _PRIOR_STEPS * self.mean_error
        mean_errors = total / (n_steps + _PRIOR_STEPS)
        return Decomposition(drifts, self.season + trust[:, None] * departures, mean_errors)


class _Estimates(NamedTuple):
    """What each series says by itself."""

    # Σ t z and Σ t² about the means of each slot, whose ratio is a drift that no season affects.
    cross_products: Array
    time_squares: Array
    seasons: Array
    has_season: Array
    # The sampling variance of one entry of the season.
    season_variances: Array
    # The mean absolute step from one observation to the next, without the drift and the season.
    mean_steps: Array

    @classmethod
    def of(cls, panel: Panel, values: Array, season_length: int, *, is_robust: bool) -> Self:
        series = panel.series
        shape = panel.n_series, season_length
        cells = series * season_length + panel.periods % season_length
        counts = np.bincount(cells, minlength=shape[0] * shape[1])

        def slot_means(entries: Array) -> Array:
            return np.bincount(cells, entries, len(counts)) / np.maximum(counts, 1)

        times = (panel.periods - panel.periods[panel.bounds[series]]).astype(float)
        centred_times = times - slot_means(times)[cells]
        cross_products = np.bincount(series, centred_times * values)
        time_squares = np.bincount(series, centred_times**2)
        detrended = values - times * (cross_products / np.maximum(time_squares, 1))[series]

        # The second round takes the moving average of values that have lost most of their season,
        # so that gaps and the series' ends do not bias it.
        seasons = np.zeros(len(counts))
        n_slots = np.count_nonzero(counts.reshape(shape), axis=1)
        deviations = np.zeros(len(values))
        for round_number in range(3 if season_length > 1 else 0):
            adjusted = detrended - seasons[cells]
            deviations = adjusted - _moving_average(panel, adjusted, season_length)
            if is_robust and round_number == 2:
                limits = _MAX_DEVIATION * panel.series_means(np.abs(deviations))[series]
                typical = slot_means(deviations.clip(-limits, limits))
                seasons += typical
            else:
                seasons += slot_means(deviations)
        by_series = seasons.reshape(shape)
        by_series -= (by_series.sum(axis=1) / n_slots)[:, None] * (counts.reshape(shape) > 0)

        has_season = panel.lengths >= _MIN_SEASONS * n_slots
        residual_variances = np.bincount(series, deviations**2) / np.maximum(
            panel.lengths - n_slots, 1
        )
        adjusted = detrended - by_series.ravel()[cells] * has_season[series]
        steps = np.abs(np.diff(adjusted, prepend=0))
        return cls(
            cross_products=cross_products,
            time_squares=time_squares,
            seasons=by_series,
            has_season=has_season,
            season_variances=residual_variances * n_slots / panel.lengths,
            mean_steps=panel.series_means(steps, panel.positions > 0),
        )


def _moving_average(panel: Panel, values: Array, length: int) -> Array:
    """Return the centred mean of `length` neighbouring observations, or fewer at a series' ends."""
    totals = np.r_[0, np.cumsum(values)]
    observations = np.arange(len(values))
    averages = []
    # An even length has two windows that are equally central.
    for n_before in {length // 2, (length - 1) // 2}:
        starts = np.maximum(observations - n_before, panel.bounds[panel.series])
        stops = np.minimum(observations - n_before + length, panel.bounds[panel.series + 1])
        averages.append((totals[stops] - totals[starts]) / (stops - starts))
    return np.mean(averages, axis=0)
