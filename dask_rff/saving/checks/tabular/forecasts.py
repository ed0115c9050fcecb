"""Checks of a loaded forecast. Its states go to a compiled loop, which checks no index.

`base.py` explains *layout* and *entry* checks.
"""

import numpy as np

from dask_rff.saving.checks.base import (
    entry_check,
    layout_check,
    require,
    require_array,
    require_optional_array,
    require_per_output,
    require_positions,
    require_positive,
)
from dask_rff.tabular.forecasts import compiled
from dask_rff.tabular.forecasts.clock import Clock
from dask_rff.tabular.forecasts.error_model import ErrorModel
from dask_rff.tabular.forecasts.format_3 import Format3Forecast
from dask_rff.tabular.forecasts.predictor import (
    Effects,
    OutputForecast,
    ReferenceDates,
    SeriesForecast,
)
from dask_rff.tabular.forecasts.smoothing import Rates, States
from dask_rff.tabular.forecasts.special_days import TABLE_SHAPE
from dask_rff.tabular.predictor import TabularPredictor


@layout_check(Clock)
def _clock(clock: Clock) -> None:
    require_positive("the step of a clock", clock.step)
    require(np.isfinite(clock.origin), "a clock has no origin")


@layout_check(Rates)
def _rates(rates: Rates) -> None:
    shares = rates.level, rates.trend, rates.season, rates.damping
    require(all(0 <= share < 1 for share in shares), "a smoothing rate is not between 0 and 1")


@layout_check(States)
def _states(states: States) -> None:
    n_series, _ = require_array("the states of series", states.table, (None, compiled.N_COLUMNS))
    _, season_length = require_array("the seasons of series", states.seasons, (n_series, None))
    require(season_length, "a season has no periods")
    require(states.table.dtype == np.float64, "the states of series are not of float64")


@layout_check(ErrorModel)
def _error_model(model: ErrorModel) -> None:
    require_array("the growth of a forecast's error", model.growth, (3,))
    shape = require_array("the probabilities of a forecast's errors", model.levels, (None,))
    require_array("the quantiles of a forecast's errors", model.quantiles, shape)
    require(model.levels.size, "a forecast has no errors")


@layout_check(Effects)
def _effects(effects: Effects) -> None:
    [n_columns] = require_array("the columns of effects", effects.columns, (None,), "iu")
    require(effects.n_harmonics >= 0, "the number of harmonics is negative")
    require_array(
        "the coefficients of effects", effects.coef, (n_columns + 2 * effects.n_harmonics,)
    )
    if effects.series_keys is not None or effects.series_coef is not None:
        [n_series] = require_array("the keys of effects", effects.series_keys, (None,), "iu")
        _, n_waves = require_array("the series' effects", effects.series_coef, (n_series, None))
        require(n_series and n_waves <= 2 * effects.n_harmonics, "the series' effects do not match")
    require_optional_array("the effects of special days", effects.special_days, TABLE_SHAPE)
    require(effects.cells is None or effects.cells.n_outputs == 1, "effects have several outputs")


@layout_check(OutputForecast)
def _output_forecast(output: OutputForecast) -> None:
    require_positive("the unit of series", output.common_unit)
    require_array("the common season", output.prior.season, output.states.seasons.shape[1:])


@layout_check(ReferenceDates)
def _reference_dates(reference: ReferenceDates) -> None:
    shape = require_array("the columns of reference dates", reference.columns, (None,), "iu")
    n_dates, _ = require_array("the reference dates", reference.values, (None, *shape))
    require(n_dates, "there are no reference dates")


@layout_check(SeriesForecast)
def _series_forecast(forecast: SeriesForecast) -> None:
    [n_series] = require_array("the keys of series", forecast.keys, (None,), "iu")
    require(n_series == 1 if forecast.is_shared else n_series, "a forecast lacks its series")
    require_array("the fitted periods of series", forecast.fitted_until, (n_series,), "iu")
    has_all_states = all(len(output.states.table) == n_series for output in forecast.outputs)
    require(has_all_states, "a series lacks its state")


@layout_check(Format3Forecast)
def _format_3_forecast(forecast: Format3Forecast) -> None:
    [n_times] = require_array("the times of a forecast", forecast.times, (None,))
    require(n_times >= 2, "a forecast has no span of time")
    require_array("the encoded times of a forecast", forecast.standardised_times, (n_times,))


@entry_check(TabularPredictor)
def _forecast_columns(predictor: TabularPredictor) -> None:
    forecast = predictor.forecast
    if isinstance(forecast, SeriesForecast):
        columns = forecast.reference.columns.tolist()
        for output in forecast.outputs:
            columns += output.effects.columns.tolist()
        require_positions("a column of a forecast", columns, predictor.encoding.width)


def check_forecast(
    forecast: SeriesForecast | Format3Forecast, width: int, n_scores: int, n_outputs: int
) -> None:
    """Check a forecast against its predictor, whose two classes have two scores and one output."""
    if isinstance(forecast, Format3Forecast):
        _check_format_3_forecast(forecast, width, n_scores)
        return
    require(len(forecast.outputs) == n_outputs, "an output lacks its forecast")
    require(forecast.is_shared or n_scores == n_outputs, "a classifier has series")
    columns = [forecast.time_column, *(forecast.key_columns or ())]
    for output in forecast.outputs:
        if output.effects.cells is not None:
            columns += [axis.column for axis in output.effects.cells.axes.axes]
    require_positions("a column of a forecast", columns, width)


def _check_format_3_forecast(forecast: Format3Forecast, width: int, n_outputs: int) -> None:
    require_positions("the column of a forecast", forecast.columns, width)
    if np.shape(forecast.jump) != (1,):
        require_per_output("the jump of a forecast", forecast.jump, n_outputs)
    if forecast.corrections is not None:
        _check_table("the corrections of a forecast", *forecast.corrections, n_outputs)
    if forecast.offsets is not None:
        column, codes, offsets = forecast.offsets
        require_positions("the column of the series", [column], width)
        _check_table("the offsets of the series", codes, offsets, n_outputs)


def _check_table(name: str, keys: object, values: object, n_outputs: int) -> None:
    [n_keys] = require_array(f"the keys of {name}", keys, (None,))
    require(n_keys, f"{name} are empty")
    require_array(name, values, (n_keys, n_outputs))
