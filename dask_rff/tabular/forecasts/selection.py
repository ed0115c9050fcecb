"""Choosing a model's `Forecast` by rolling-origin backtests.

The model is refitted roughly on the rows up to each of three cutoffs, and forecasts all later
rows. The rule with the least loss over those backtests is kept.

`method.py` calls it for any self-tuning model whose table has a date, or a column named by `time=`.
"""

from dataclasses import replace
from functools import reduce
from itertools import product
from operator import add
from typing import NamedTuple

import numpy as np

from dask_rff.encoding.date_column import DateColumn
from dask_rff.encoding.numeric_column import NumericColumn
from dask_rff.engine.threads import map_in_threads
from dask_rff.numerics.microaggregation import enclosing_range
from dask_rff.numerics.splitter import time_cutoffs
from dask_rff.tabular.backtests import MIN_ROWS, Backtester
from dask_rff.tabular.columns.codes import CodedEncoding
from dask_rff.tabular.forecasts.missing_dates import is_in_range, main_time_range
from dask_rff.tabular.forecasts.predictor import Forecast, ForecastTerms
from dask_rff.tabular.rows import EncodedRows
from dask_rff.utils.arrays import Array

# The quantiles of the time at which the backtests' fits end.
_CUTOFF_QUANTILES = (0.5, 0.65, 0.8)
# The values that are tried for the trend and for the persistence.
_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
# A seasonal level is noisier, so its loss counts this many times. A heuristic.
_SEASONAL_HANDICAP = 1.02
# A jump is twice the 95th percentile of the backtests' departures. A heuristic.
_JUMP_QUANTILE = 0.95
_JUMP_FACTOR = 2.0
# The standardised time is tabulated at this many points, and interpolated between them.
_N_TIME_KNOTS = 256


class ForecastBacktest(NamedTuple):
    """The chosen forecast, and how its rule did from the earlier cutoffs."""

    forecast: Forecast
    # The rows after each cutoff, so that one may come several times, and their scores (n×P).
    rows: EncodedRows
    scores: Array
    # For each of those rows, the cutoff of the fit that scored it.
    cutoffs: Array


class _Seasonality(NamedTuple):
    """The fields of a `Forecast` that say what it takes from a yearly season."""

    is_seasonal: bool
    day_of_year: int | None

    def apply(self, forecast: Forecast) -> Forecast:
        return replace(forecast, is_seasonal=self.is_seasonal, day_of_year=self.day_of_year)


def choose_forecast(backtester: Backtester, time_input: int | None) -> ForecastBacktest | None:
    """Return the best forecast, or None if there is no time column, or too few dates or seconds.

    `time_input` is the position of the input column that the user named as the time, if any.
    """
    column = _time_column(backtester, time_input)
    if column is None or not backtester.has_time_for("forecasts"):
        return None
    times = backtester.rows.X[:, column]
    is_dated = is_in_range(times, main_time_range(times))
    first_time = times[is_dated].min()
    cutoffs = time_cutoffs(times[is_dated], _CUTOFF_QUANTILES)
    cutoffs = cutoffs[cutoffs > first_time]
    if len(cutoffs) == 0:
        return None
    encoding = backtester.fitter.encoding
    shortest = _flat_forecast(encoding, column, first_time, cutoffs[0])
    seasonalities = _seasonalities(encoding, column, may_be_seasonal=shortest.spans_a_year)

    def backtest(cutoff: float) -> tuple[EncodedRows, Array]:
        """Return the later rows, and their terms as seasonalities × 4 × n × P."""
        later_rows = backtester.test_rows(is_dated & (times > cutoff))
        model = backtester.refit(is_dated & (times <= cutoff))
        flat = _flat_forecast(encoding, column, first_time, cutoff)
        terms = [kind.apply(flat).terms(model, later_rows.X) for kind in seasonalities]
        return later_rows, np.array(terms)

    rows_by_cutoff, terms_by_cutoff = zip(*map_in_threads(backtest, cutoffs), strict=True)
    rows = reduce(add, rows_by_cutoff)
    all_terms = [ForecastTerms(*terms) for terms in np.concatenate(terms_by_cutoff, axis=2)]
    flat = _flat_forecast(encoding, column, *enclosing_range(times[is_dated]))
    candidates = [
        (replace(kind.apply(flat), trend=trend, persistence=persistence), terms)
        for kind, terms in zip(seasonalities, all_terms, strict=True)
        for trend, persistence in product(_SHARES, _SHARES)
    ]

    def backtest_loss(candidate: tuple[Forecast, ForecastTerms]) -> float:
        forecast, terms = candidate
        losses = backtester.fitter.loss.value(rows.Y, forecast.combine(terms)).sum(axis=1)
        return rows.weights @ losses * (_SEASONAL_HANDICAP if forecast.is_seasonal else 1)

    best, terms = min(candidates, key=backtest_loss)
    usual_departure = np.quantile(np.abs(best.departure(terms)), _JUMP_QUANTILE, axis=0)
    best = replace(best, jump=np.maximum(_JUMP_FACTOR * usual_departure, _noise(backtester)))
    cutoff_of_row = np.repeat(cutoffs, [len(later_rows) for later_rows in rows_by_cutoff])
    return ForecastBacktest(best, rows, best.combine(terms), cutoff_of_row)


def _time_column(backtester: Backtester, time_input: int | None) -> int | None:
    """Return the "time" code of this input, or else of the date with the shortest length scale."""
    if len(backtester.rows) < MIN_ROWS:
        return None
    encoding = backtester.fitter.encoding
    length_scales = backtester.ensemble.kernel.length_scales
    preferences = {}
    for column in encoding.columns_of_part("time"):
        position, _ = encoding.sources[column]
        if (position, "") in encoding.sources:
            standardised_column = encoding.sources.index((position, ""))
            preferences[column] = position != time_input, length_scales[standardised_column]
    return min(preferences, key=preferences.__getitem__, default=None)


def _seasonalities(
    encoding: CodedEncoding, column: int, *, may_be_seasonal: bool
) -> list[_Seasonality]:
    """Return the kinds to try for the time in this encoded column, the least seasonal first."""
    position, _ = encoding.sources[column]
    kinds = []
    if (position, ":day of year") in encoding.sources:
        day_of_year = encoding.sources.index((position, ":day of year"))
        kinds.append(_Seasonality(is_seasonal=False, day_of_year=day_of_year))
    kinds.append(_Seasonality(is_seasonal=False, day_of_year=None))
    if may_be_seasonal:
        kinds.append(_Seasonality(is_seasonal=True, day_of_year=None))
    return kinds


def _flat_forecast(encoding: CodedEncoding, column: int, first: float, last: float) -> Forecast:
    """Return a forecast without drift, for a model that saw these times in this encoded column."""
    position, _ = encoding.sources[column]
    source = encoding.columns[position]
    assert isinstance(source, DateColumn | NumericColumn)
    standardise = source.time_scaler if isinstance(source, DateColumn) else source.scaler
    assert standardise is not None
    times = np.linspace(first, last, _N_TIME_KNOTS)
    return Forecast((column, encoding.sources.index((position, ""))), times, standardise(times))


def _noise(backtester: Backtester) -> Array:
    """Return the standard error (P) of a score that is estimated from four rows."""
    ensemble = backtester.ensemble
    loss = backtester.fitter.loss
    gradients, hessians = loss.newton_derivatives(ensemble.held_out.Y, ensemble.held_out_scores)
    return np.sqrt(np.square(gradients).mean(axis=0)) / (2 * hessians.mean(axis=0) + 1e-12)
