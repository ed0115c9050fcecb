"""Robust Holt-Winters smoothing of many series, which share their rates.

A series' values are first divided by its *unit*, and may then take logarithms. Its forecast for h
periods ahead is

    level + drift · h + trend · (φ + ... + φʰ) + season[slot].

The drift is the long-run change in a period, and the damped trend a recent departure from it
(Gardner and McKenzie 1985). Outliers are clipped, as by Gelper, Fried and Croux (2010). There are S
series, n observations, and m slots in a season.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self, TypeAlias

import numpy as np

from dask_rff.numerics.microaggregation import point_between
from dask_rff.numerics.simd.compiler import run
from dask_rff.tabular.forecasts import compiled
from dask_rff.tabular.forecasts.compiled import (
    CLIP,
    COUNT,
    DRIFT,
    IS_LOG,
    LEVEL,
    MEAN_ERROR,
    PERIOD,
    TREND,
    UNIT,
    WEIGHT,
)
from dask_rff.tabular.forecasts.decomposition import Decomposition
from dask_rff.tabular.forecasts.panel import MIN_RELATIVE_WEIGHT, Panel
from dask_rff.utils.arrays import Array
from dask_rff.utils.saved import saved_as

# Whether effects multiply a series, add in proportion to its mean, or add alike to all series.
Scaling: TypeAlias = Literal["log", "relative", "absolute"]

# A limit that no error reaches, and whose products stay finite.
NO_CLIP = 1e30
# With this share of zeros a series is intermittent. Its sales are no outliers, and are not clipped.
_INTERMITTENT_SHARE = 0.25
# A series that takes logarithms counts a later zero as this share of its unit.
_MIN_RELATIVE_VALUE = 0.01
_MAX_EXPONENT = 100.0
# The one value of a series is rounded by up to this share, so that a saved model does not hold it.
_BLUR = 0.02


@saved_as("smoothing_rates", "level trend season damping drift_share clip patience")
@dataclass(frozen=True)
class Rates:
    """α, β, γ and φ, and the share of a series' drift that goes on."""

    level: float = 0.35
    trend: float = 0.0
    season: float = 0.1
    damping: float = 0.9
    drift_share: float = 1.0
    # An error above this many mean errors is an outlier, and this many in a row are a level shift.
    clip: float = 4.0
    patience: float = 3.0


class History(NamedTuple):
    """For each observation, its one-step error and the state after it. Then the lookups."""

    errors: Array
    levels: Array
    trends: Array
    mean_errors: Array
    seasons: Array


class Lookups(NamedTuple):
    """Requests for the season as it was after an observation, in the order of the observations."""

    origins: Array
    periods: Array


@saved_as("series_states", "table seasons")
@dataclass(frozen=True, eq=False)
class States:
    """A row for each series: the columns that `compiled.py` names, and the season (S×m)."""

    table: Array
    seasons: Array

    @classmethod
    def blank(cls, panel: Panel, y: Array, scaling: Scaling, common_unit: float) -> Self:
        """Return states that know only how to scale their series. `started` does the rest."""
        table = np.zeros((panel.n_series, compiled.N_COLUMNS))
        units = panel.series_means(np.abs(y))
        units = point_between((1 - _BLUR) * units, (1 + _BLUR) * units)
        table[:, UNIT] = np.where((units > 0) & (scaling != "absolute"), units, common_unit)
        table[:, IS_LOG] = (scaling == "log") & (panel.series_means(y <= 0) == 0)
        table[:, CLIP] = NO_CLIP * (panel.series_means(y == 0) > _INTERMITTENT_SHARE)
        table[:, WEIGHT] = panel.series_means(panel.weights)
        table[:, PERIOD] = panel.periods[panel.bounds[:-1]]
        return cls(table, np.zeros((panel.n_series, 1)))

    def started(self, decomposition: Decomposition, rates: Rates) -> "States":
        """Return blank states with their drifts and seasons, ready for their first observations."""
        table = self.table.copy()
        table[:, DRIFT] = rates.drift_share * decomposition.drifts
        table[:, MEAN_ERROR] = decomposition.mean_errors
        table[:, CLIP] = np.maximum(table[:, CLIP], rates.clip)
        return States(table, decomposition.seasons)

    @property
    def is_intermittent(self) -> Array:
        return self.table[:, CLIP] >= NO_CLIP

    def __getitem__(self, series: Array) -> "States":
        return States(self.table[series], self.seasons[series])

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        tables, seasons = zip(*((part.table, part.seasons) for part in parts), strict=True)
        return cls(np.vstack(tables), np.vstack(seasons))

    def scaled(self, series: Array, y: Array) -> Array:
        """Return values of these series in the scale on which they are smoothed."""
        relative = y / self.table[series, UNIT]
        logarithms = np.log(np.where(relative > 0, relative, _MIN_RELATIVE_VALUE))
        return np.where(self.table[series, IS_LOG], logarithms, relative)

    def unscaled(self, series: Array, values: Array) -> Array:
        """Undo `scaled`."""
        exponentials = np.exp(np.minimum(values, _MAX_EXPONENT))
        return self.table[series, UNIT] * np.where(self.table[series, IS_LOG], exponentials, values)

    def is_later(self, series: Array, periods: Array, weights: Array) -> Array:
        """Return which rows can still move their series' state."""
        has_weight = weights > MIN_RELATIVE_WEIGHT * self.table[series, WEIGHT]
        return has_weight & (periods >= self.table[series, PERIOD])

    def smoothed(
        self, panel: Panel, values: Array, rates: Rates, lookups: Lookups | None = None
    ) -> tuple["States", History]:
        """Return the states after the panel's scaled values. They have a row for each series."""
        assert len(self.table) == len(self.seasons) == panel.n_series
        assert len(values) == len(panel)
        origins, wanted_periods = lookups or (np.empty(0, np.int64), np.empty(0, np.int64))
        states = States(self.table.copy(), np.array(self.seasons, float, order="C"))
        season_length = states.seasons.shape[1]
        # An observation counts in full unless it has under half of its series' usual weight.
        gains = np.minimum(2 * panel.weights / self.table[panel.series, WEIGHT], 1)
        gaps = np.diff(panel.periods, prepend=0)
        firsts = panel.bounds[:-1]
        gaps[firsts] = panel.periods[firsts] - self.table[:, PERIOD]
        states.table[:, PERIOD] = panel.periods[panel.bounds[1:] - 1]
        history = np.empty((len(panel), 4))
        seasons = np.empty(len(origins))
        lookup_bounds = np.r_[0, np.bincount(origins, minlength=len(panel)).cumsum()]
        run(
            compiled.smooth,
            (),
            *(states.table, states.seasons, season_length),
            np.array(
                [rates.level, rates.trend, rates.season, rates.damping, rates.patience], float
            ),
            *(panel.bounds, panel.n_series, gaps, panel.periods % season_length),
            *(values, gains, history, lookup_bounds, wanted_periods % season_length, seasons),
        )
        errors, levels, trends, mean_errors = history.T
        return states, History(errors, levels, trends, mean_errors, seasons)

    def horizons(self, series: Array, periods: Array) -> Array:
        """Return the number of periods from each series' last observation to these."""
        return periods - self.table[series, PERIOD]

    def forecast(self, series: Array, periods: Array, rates: Rates) -> Array:
        """Return the scaled forecasts of these series for these periods."""
        table = self.table[series]
        horizons = self.horizons(series, periods)
        change = change_over(horizons, table[:, DRIFT], table[:, TREND], table[:, COUNT], rates)
        return table[:, LEVEL] + change + self.seasons[series, periods % self.seasons.shape[1]]


def change_over(
    horizons: Array, drifts: Array, trends: Array, counts: Array, rates: Rates
) -> Array:
    """Return the change of the level. A drift goes on for no more periods than were observed."""
    phi = rates.damping
    damped_periods = phi * (1 - phi ** np.maximum(horizons, 0)) / (1 - phi)
    return drifts * np.clip(horizons, -counts, counts) + trends * damped_periods


def without_single_values(panel: Panel, y: Array) -> Array:
    """Return the observations, with that of a series of one row rounded."""
    n_rows = np.bincount(panel.series[panel.observation_of_row])
    margins = _BLUR * np.abs(y)
    return np.where(n_rows[panel.series] == 1, point_between(y - margins, y + margins), y)
