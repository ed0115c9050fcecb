"""Rolling-origin backtests of the smoothing, which choose its rates and calibrate its intervals.

Each series is decomposed on its early observations alone. Smoothing then runs through all of them,
and forecasts from many later *origins*. So one run gives thousands of errors, none of which has
seen its own target.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from dask_rff.tabular.forecasts.compiled import DRIFT
from dask_rff.tabular.forecasts.decomposition import Decomposition, SeriesPrior
from dask_rff.tabular.forecasts.panel import Panel
from dask_rff.tabular.forecasts.smoothing import Lookups, Rates, States, change_over
from dask_rff.utils.arrays import Array

# The share of a series that comes before its first origin.
_EARLY_SHARE = 0.5
# Bounds on the time of a backtest: its origins, and the horizons that it tries from each.
_MAX_ORIGINS = 5000
_N_HORIZONS = 8
# The values that are tried for each rate. The level's stays below 1, where it would be one row.
_CANDIDATES = {
    "level": (0.01, 0.03, 0.06, 0.1, 0.15, 0.22, 0.35, 0.5, 0.65, 0.8, 0.95),
    "drift_share": (0.0, 0.5, 0.75, 1.0),
    "season": (0.0, 0.03, 0.1, 0.2, 0.35, 0.5, 0.8),
    "clip": (6.0, 4.0, 2.5),
    "patience": (3.0, 5.0, 10.0),
    "trend": (0.0, 0.01, 0.03, 0.1, 0.25),
    "damping": (0.8, 0.9, 0.97),
}
_MAX_SWEEPS = 3


class Errors(NamedTuple):
    """For each forecast: the periods ahead, the scaled error, and the mean error at its origin."""

    horizons: Array
    errors: Array
    mean_errors: Array


@dataclass(frozen=True, eq=False)
class Backtest:
    """Forecasts of the observations `targets` from the observations `origins`, which ascend."""

    panel: Panel
    y: Array
    origins: Array
    targets: Array
    # The number of early observations of each series.
    n_early: Array

    @classmethod
    def of(cls, panel: Panel, y: Array, max_horizon: int) -> Self:
        n_early = np.ceil(_EARLY_SHARE * panel.lengths).astype(int)
        n_later = panel.lengths[panel.series] - 1 - panel.positions
        origins = np.flatnonzero((panel.positions >= n_early[panel.series] - 1) & (n_later > 0))
        if len(origins) > _MAX_ORIGINS:
            origins = np.sort(np.random.RandomState(0).choice(origins, _MAX_ORIGINS, replace=False))
        leads = np.unique(np.linspace(1, max_horizon, _N_HORIZONS).round().astype(int))
        origin_numbers, lead_numbers = np.nonzero(leads <= n_later[origins, None])
        origins = origins[origin_numbers]
        return cls(panel, y, origins, origins + leads[lead_numbers], n_early)

    def decomposed(self, values: Array, season_length: int) -> Decomposition:
        """Return the decomposition of the early part of these scaled values."""
        early = self.panel.first(self.n_early)
        early_values = values[self.panel.positions < self.n_early[self.panel.series]]
        return SeriesPrior.learn(early, early_values, season_length).decompose(early, early_values)

    def run(self, blank: States, values: Array, early: Decomposition, rates: Rates) -> Errors:
        panel = self.panel
        origins = self.origins
        target_periods = panel.periods[self.targets]
        start = blank.started(early, rates)
        _, history = start.smoothed(panel, values, rates, Lookups(origins, target_periods))
        horizons = target_periods - panel.periods[origins]
        drifts = start.table[panel.series[origins], DRIFT]
        counts = panel.positions[origins] + 1
        change = change_over(horizons, drifts, history.trends[origins], counts, rates)
        errors = values[self.targets] - (history.levels[origins] + change + history.seasons)
        return Errors(horizons, errors, history.mean_errors[origins])

    def best_rates(
        self, blank: States, effects: Array | float, season_length: int, start: Rates
    ) -> tuple[Rates, float]:
        """Return the rates that a coordinate search finds from `start`, and their loss.

        The loss is the mean absolute error of y, in units of its series' mean step. So no series
        counts for its size, and any two scalings are comparable. That loss would forecast nothing
        for an intermittent series, whose errors count by their root mean square instead.
        """
        panel = self.panel
        scaled = blank.scaled(panel.series, self.y)
        values = scaled - effects
        early = self.decomposed(values, season_length)
        series = panel.series[self.targets]
        steps = panel.series_means(np.abs(np.diff(self.y, prepend=0)), panel.positions > 0)
        units = np.where(steps > 0, steps, np.inf)[series]
        is_intermittent = blank.is_intermittent[series]
        intermittent_series = series[is_intermittent]
        counts = np.bincount(intermittent_series)
        losses: dict[Rates, float] = {}

        def loss(rates: Rates) -> float:
            if rates not in losses:
                errors = self.run(blank, values, early, rates).errors
                forecasts = blank.unscaled(series, scaled[self.targets] - errors)
                sizes = np.abs(self.y[self.targets] - forecasts) / units
                squares = np.bincount(intermittent_series, sizes[is_intermittent] ** 2)
                total = sizes[~is_intermittent].sum() + np.sqrt(squares * counts).sum()
                losses[rates] = float(total / len(sizes))
            return losses[rates]

        best = start
        for _ in range(_MAX_SWEEPS):
            before = best
            for name, candidates in _CANDIDATES.items():
                best = min(
                    [best, *(replace(best, **{name: rate}) for rate in candidates)], key=loss
                )
            if best == before:
                break
        return best, loss(best)
