"""The distribution of a forecast's error: in units of its series' mean error, by the horizon.

The ratio of a backtest's error to its series' mean one-step error at the origin is taken to have
one shape for all series, and a scale whose square is a quadratic in the horizon. So each interval
follows its own series' size, and widens as fast as the panel's errors did.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.optimize

from dask_rff.tabular.forecasts.backtest import Errors
from dask_rff.tabular.forecasts.smoothing import Rates
from dask_rff.utils.arrays import Array
from dask_rff.utils.saved import saved_as

_LEVELS = np.r_[0.0005, 0.002, np.arange(1, 200) / 200, 0.998, 0.9995]
# Ratios are capped at this quantile when the growth is fitted, so that it does not chase outliers.
_CAP_QUANTILE = 0.99
_N_HORIZON_RANGES = 12
# The rates were chosen on these same errors. With k independent ones, the scale grows by this / k.
_SELECTION_ALLOWANCE = 1.5
_TINY = 1e-300


@saved_as("forecast_errors", "growth levels quantiles")
@dataclass(frozen=True, eq=False)
class ErrorModel:
    # The squared mean absolute ratio at the horizon h is growth[0] + growth[1] h + growth[2] h².
    growth: Array
    # Ascending probabilities, and the quantiles of a ratio over that mean.
    levels: Array
    quantiles: Array

    @classmethod
    def calibrate(cls, backtest: Errors, rates: Rates, length: float, *, is_skewed: bool) -> Self:
        """`length` is the usual number of periods in a series."""
        horizons = backtest.horizons
        ratios = backtest.errors / np.maximum(backtest.mean_errors, _TINY)
        sizes = np.minimum(np.abs(ratios), np.quantile(np.abs(ratios), _CAP_QUANTILE))
        edges = np.unique(np.quantile(horizons, np.linspace(0, 1, _N_HORIZON_RANGES + 1)[1:]))
        _, ranges, counts = np.unique(
            edges.searchsorted(horizons), return_inverse=True, return_counts=True
        )
        squared_scales = np.maximum(np.bincount(ranges, sizes) / counts, 0.1) ** 2
        powers = np.vander(np.bincount(ranges, horizons) / counts, 3, increasing=True)
        # Each range counts by its relative error.
        growth, _ = scipy.optimize.nnls(powers / squared_scales[:, None], np.ones(len(counts)))
        normalised = ratios / np.sqrt(np.polynomial.polynomial.polyval(horizons, growth))

        # One history may have stayed near its forecasts by luck. So the growth is at least half of
        # what the rates imply: the level's random walk, and the error of the drift.
        walk = rates.level**2 / 2
        growth = np.maximum(growth, [0, walk, rates.drift_share * walk / length])
        n_independent = np.sum(horizons == horizons.min()) / np.mean(horizons) + 2
        growth *= (1 + _SELECTION_ALLOWANCE / n_independent) ** 2
        if not is_skewed:
            # The past cannot show which way the future will depart, so both signs count.
            normalised = np.r_[normalised, -normalised]
        return cls(growth, _LEVELS, np.quantile(normalised, _LEVELS))

    def scales(self, horizons: Array) -> Array:
        """Return the mean absolute error at these horizons, over the series' mean error."""
        return np.sqrt(np.polynomial.polynomial.polyval(np.maximum(horizons, 1), self.growth))

    def at(self, levels: Array) -> Array:
        """Return the quantiles of an error over its mean absolute value."""
        return np.interp(levels, self.levels, self.quantiles)
