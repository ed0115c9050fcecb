"""Fitting a self-tuning model's forecast, once the model of its training dates has been fitted.

1. If the table has series (`identification.py`), some whole ones are collected (`sources.py`).
   Otherwise each period's rows make one observation of a shared state (`shared_state.py`).
2. `selection.py` chooses the rates and fits the effects, on that panel.
3. Every series is smoothed to its last row.

`tabular/method.py` calls this, and `tabular/partial_fit.py` calls `advanced`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from dask_rff.encoding.date_column import DateColumn
from dask_rff.fit.losses import Poisson
from dask_rff.numerics.microaggregation import enclosing_range
from dask_rff.tabular.columns.codes import CALENDAR_PARTS, CodedEncoding
from dask_rff.tabular.forecasts.clock import (
    MIN_YEARS,
    YEAR,
    Clock,
    clock_of_series,
    is_dated,
    shared_clock,
)
from dask_rff.tabular.forecasts.effects import EffectsFitter
from dask_rff.tabular.forecasts.identification import SeriesColumns
from dask_rff.tabular.forecasts.keys import series_keys
from dask_rff.tabular.forecasts.panel import Panel
from dask_rff.tabular.forecasts.predictor import ReferenceDates, Scorer, SeriesForecast, SeriesRows
from dask_rff.tabular.forecasts.selection import OutputSelector
from dask_rff.tabular.forecasts.shared_state import period_shifts
from dask_rff.tabular.forecasts.sources import RowSource, Window
from dask_rff.tabular.rows import EncodedRows, every_nth
from dask_rff.tabular.time_budget import TimeBudget
from dask_rff.utils.arrays import Array

# The documented least number of periods from which anything is forecast.
_MIN_PERIODS = 6
# Columns that were found to name series must give regular ones: this share of their steps is of one
# period, and they have rows for this share of the table's times within their spans.
_MIN_REGULAR_SHARE = 0.5
_MIN_DENSITY = 0.25
# The quantiles of the time that are reference dates. A model is least reliable at the very end.
_REFERENCE_QUANTILES = (0.8, 0.875, 0.95)
# Each is the mean of this many rows, so that it is no row's date.
_ROWS_PER_REFERENCE = 4
# No exact code has this value.
_UNKNOWN_CODE = -2.0
# Under a link, a shared state's period has at least this many rows on average.
_ROWS_PER_PERIOD = 20
# A shared state is fitted on at most this many rows.
_MAX_SHARED_ROWS = 100_000
# The reported backtest holds out the clock's horizon, but at most this share of the periods.
_MAX_HELD_OUT_SHARE = 0.2


class HeldOutForecast(NamedTuple):
    """The latest rows, with scores (n×P) by a forecast that lacked them, in the units of y."""

    rows: EncodedRows
    scores: Array
    # The seasonal naive predictions, or None for labels.
    naive: Array | None


@dataclass(frozen=True, eq=False)
class ForecastFitter:
    encoding: CodedEncoding
    source: RowSource
    seed: int
    budget: TimeBudget

    def of_series(self, columns: SeriesColumns) -> tuple[SeriesForecast, HeldOutForecast] | None:
        """Return a forecast with a state for each series, or None if they prove to be none."""
        sources = self.encoding.sources
        time_column = sources.index((columns.time, ":time"))
        key_columns = tuple(sources.index((position, ":key")) for position in columns.keys)
        window = Window(time_column, key_columns).narrowed(self.source.sample, self.source.n_rows)
        rows = self.source.rows_within(window)
        times = rows.X[:, time_column]
        keys = series_keys(rows.X[:, list(key_columns)])
        clock = clock_of_series(keys, times, is_calendar=self._is_date(time_column))
        if clock is None:
            return None
        panel = Panel.of(keys, clock.periods(times), rows.weights)
        if panel.lengths.max() < _MIN_PERIODS or not (columns.is_named or _is_regular(panel)):
            return None

        Y = self._in_units_of_y(rows.Y)
        fitter = EffectsFitter(
            self.encoding, rows.X, time_column, key_columns, clock, panel, self.seed, self.budget
        )
        selector = OutputSelector(panel, clock, fitter)
        outputs, effects = zip(*(selector.select(y) for y in Y.T), strict=True)
        blank = self._without_states(self.source.sample, time_column, clock)
        blank = replace(blank, key_columns=key_columns, outputs=outputs)
        advances = self.source.advances(blank, window.of_all_series())
        series_rows = SeriesRows(keys, clock.periods(times), rows.weights, Y, np.transpose(effects))
        # The effects have been fitted to these series, whose errors would so seem too small.
        advances.insert(0, blank.advance(series_rows))
        return blank.with_advances(advances, were_fitted=True), _backtest(blank, rows, series_rows)

    def shared(self, rows: EncodedRows, time_column: int, scorer: Scorer) -> SeriesForecast | None:
        """Return a forecast with one state for these rows, or None if they have too few periods."""
        rows = rows[is_dated(rows.X[:, time_column])]
        fitted = rows[every_nth(len(rows), _MAX_SHARED_ROWS)]
        times = fitted.X[:, time_column]
        state = self.source.state
        min_rows = 1 if state.loss.is_quadratic else _ROWS_PER_PERIOD
        clock = shared_clock(times, min_rows, is_calendar=self._is_date(time_column))
        if clock is None or len(np.unique(clock.periods(times))) < _MIN_PERIODS:
            return None
        blank = self._without_states(rows, time_column, clock)
        shifts = period_shifts(
            clock, times, fitted, blank.reference.scores(scorer, fitted.X), state
        )
        panel = Panel.of(blank.keys_of(fitted.X), clock.periods(times), fitted.weights)
        selector = OutputSelector(panel, clock, effects_fitter=None)
        blank = replace(blank, outputs=tuple(selector.select(shift)[0] for shift in shifts.T))
        advance = blank.advance(blank.series_rows(fitted.X, shifts, fitted.weights))
        return blank.with_advances([advance], were_fitted=True)

    def naive(
        self, forecast: SeriesForecast, past: EncodedRows, later: EncodedRows
    ) -> Array | None:
        """Return the seasonal naive predictions for the later rows, or None for labels."""
        if past.is_classification:
            return None
        past_rows, later_rows = (
            forecast.series_rows(rows.X, self._in_units_of_y(rows.Y), rows.weights)
            for rows in (past, later)
        )
        return _seasonal_naive(forecast, past_rows, later_rows)

    def _is_date(self, time_column: int) -> bool:
        position, _ = self.encoding.sources[time_column]
        return isinstance(self.encoding.columns[position], DateColumn)

    def _in_units_of_y(self, Y: Array) -> Array:
        scaling = self.source.state.scaling
        return Y * scaling.unit + scaling.centre

    def _without_states(self, rows: EncodedRows, time_column: int, clock: Clock) -> SeriesForecast:
        """Return a forecast with the reference dates of these rows, and nothing else yet."""
        X = rows.X[is_dated(rows.X[:, time_column])]
        times = X[:, time_column]
        position, _ = self.encoding.sources[time_column]
        kept = {":weekday", ":hour_cos", ":hour_sin", *(f":{part}" for part in CALENDAR_PARTS)}
        if np.ptp(times) < MIN_YEARS * YEAR:
            kept.remove(":calendar day")
        columns = self.encoding.columns_of_input(position)
        columns = [column for column in columns if self.encoding.sources[column][1] not in kept]

        order = np.argsort(times, kind="stable")
        stops = np.maximum(
            np.multiply(_REFERENCE_QUANTILES, len(X)).astype(int), _ROWS_PER_REFERENCE
        )
        values = np.array(
            [X[order[stop - _ROWS_PER_REFERENCE : stop]][:, columns].mean(axis=0) for stop in stops]
        )
        # What was particular to one day does not go on.
        values[:, np.isin(columns, self.encoding.column_roles().exact)] = _UNKNOWN_CODE
        return SeriesForecast(
            time_column=time_column,
            last_time=enclosing_range(times)[1],
            reference=ReferenceDates(np.array(columns, np.int64), values),
            clock=clock,
            key_columns=None,
            has_log_link=isinstance(self.source.state.loss, Poisson),
            keys=np.empty(0, np.int64),
            fitted_until=np.empty(0, np.int64),
            outputs=(),
        )


def advanced(forecast: SeriesForecast, scorer: Scorer, source: RowSource) -> SeriesForecast:
    """Return the forecast with its states moved on through new rows."""
    if forecast.key_columns is not None:
        window = Window(forecast.time_column, forecast.key_columns)
        if (forecast.times_of(source.sample.X) > forecast.last_time).any():
            window = replace(window, last_time=_end_of_batch(forecast, source.sample))
        return forecast.with_advances(source.advances(forecast, window), were_fitted=False)

    rows = source.sample[forecast.is_future(source.sample.X) & (source.sample.weights > 0)]
    if len(rows) == 0:
        return forecast
    rows = rows[forecast.times_of(rows.X) <= _end_of_batch(forecast, rows)]
    scores = forecast(scorer, rows.X)
    present_shifts = (scores - forecast.reference.scores(scorer, rows.X))[
        :, -len(forecast.outputs) :
    ]
    times = forecast.times_of(rows.X)
    shifts = present_shifts + period_shifts(forecast.clock, times, rows, scores, source.state)
    advance = forecast.advance(forecast.series_rows(rows.X, shifts, rows.weights))
    return forecast.with_advances([advance], were_fitted=False)


def _end_of_batch(forecast: SeriesForecast, rows: EncodedRows) -> float:
    """Return a time after all of a batch but its strays, which would put a state far ahead."""
    times = forecast.times_of(rows.X)
    last = times[is_dated(times)].max()
    return float(last + max(last - forecast.last_time, forecast.clock.period_length))


def _is_regular(panel: Panel) -> bool:
    steps = np.diff(panel.periods)[np.diff(panel.series) == 0]
    ranks = np.unique(panel.periods, return_inverse=True)[1]
    n_spanned = ranks[panel.bounds[1:] - 1] - ranks[panel.bounds[:-1]] + 1
    is_dense = len(panel) >= _MIN_DENSITY * n_spanned.sum()
    return bool(is_dense and np.mean(steps == 1) >= _MIN_REGULAR_SHARE)


def _backtest(blank: SeriesForecast, rows: EncodedRows, series_rows: SeriesRows) -> HeldOutForecast:
    """Forecast the latest periods from the earlier ones. The effects are those of held-out fits."""
    periods = np.unique(series_rows.periods)
    n_held_out = int(np.clip(_MAX_HELD_OUT_SHARE * len(periods), 1, blank.clock.horizon))
    is_past = series_rows.periods < periods[-n_held_out]
    past = SeriesRows(*(array[is_past] for array in series_rows))
    earlier = blank.with_advances([blank.advance(past)], were_fitted=True)
    is_scored = ~is_past & np.isin(series_rows.keys, earlier.keys)
    if not is_scored.any():
        is_scored = is_past & (series_rows.periods == past.periods.max())
    later = SeriesRows(*(array[is_scored] for array in series_rows))
    series = earlier.keys.searchsorted(later.keys)
    predictions = []
    for output, effects in zip(earlier.outputs, later.effects.T, strict=True):
        centres = output.states.forecast(series, later.periods, output.rates) + effects
        predictions.append(output.states.unscaled(series, centres))
    scores = earlier.as_scores(np.transpose(predictions))
    return HeldOutForecast(rows[is_scored], scores, _seasonal_naive(earlier, past, later))


def _seasonal_naive(forecast: SeriesForecast, past: SeriesRows, later: SeriesRows) -> Array:
    """Return each series' latest value in the same slot of the season, or else its latest (n×P)."""
    panel = Panel.of(past.keys, past.periods, past.weights)
    keys = panel.keys[panel.series]
    predictions = []
    for output, y in zip(forecast.outputs, past.Y.T, strict=True):
        season_length = len(output.prior.season)
        values = pd.Series(panel.observed(y))
        by_slot = values.groupby([keys, panel.periods % season_length]).last()
        in_slot = by_slot.reindex(
            pd.MultiIndex.from_arrays([later.keys, later.periods % season_length])
        )
        latest = values.groupby(keys).last().reindex(later.keys)
        predictions.append(np.where(in_slot.isna(), latest, in_slot))
    return np.transpose(predictions)
