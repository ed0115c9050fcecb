"""Adding the forecast to a fitted model, and the backtest that `validation_` reports for `time=`.

`tabular/method.py` calls `fit_forecast` for every table. One without a time gets no forecast.
"""

from collections.abc import Callable
from typing import NamedTuple

from dask_rff.numerics.splitter import time_cutoffs
from dask_rff.tabular.backtests import MIN_ROWS, Backtester
from dask_rff.tabular.ensemble import Ensemble
from dask_rff.tabular.forecasts.fitting import ForecastFitter, HeldOutForecast
from dask_rff.tabular.forecasts.predictor import Scorer, SeriesForecast
from dask_rff.tabular.preparation import PreparedSample
from dask_rff.tabular.target_transform import TargetTransform
from dask_rff.utils.arrays import Array

# A table without series is backtested on the rows after this quantile of the time.
_TIME_QUANTILE = 0.8


class FittedForecast(NamedTuple):
    forecast: SeriesForecast | None
    # The latest rows and their scores, if `time=` was given and there are enough rows.
    held_out: HeldOutForecast | None


def fit_forecast(
    fitter: ForecastFitter, backtester: Backtester, sample: PreparedSample
) -> FittedForecast:
    """Return the forecast of the backtester's ensemble, by series if the table has any."""
    is_by_time = sample.request.kind == "time"
    time_column = _time_column(backtester, sample.request.time_column)
    has_forecast = time_column is not None and backtester.has_time_for("forecasts")
    if has_forecast and sample.series is not None:
        fitted = fitter.of_series(sample.series)
        if fitted is not None:
            by_series, held_out = fitted
            return FittedForecast(by_series, held_out if is_by_time else None)

    def shared_forecast(ensemble: Ensemble, is_past: Array | slice) -> SeriesForecast | None:
        if not has_forecast or time_column is None:
            return None
        return fitter.shared(
            backtester.rows[is_past], time_column, _scorer(ensemble, sample.transform)
        )

    forecast = shared_forecast(backtester.ensemble, slice(None))
    if not is_by_time or not backtester.has_time_for("the backtest"):
        return FittedForecast(forecast, None)
    return FittedForecast(
        forecast, _backtest(fitter, backtester, sample.transform, shared_forecast)
    )


def _backtest(
    fitter: ForecastFitter,
    backtester: Backtester,
    transform: TargetTransform,
    shared_forecast: Callable[[Ensemble, Array], SeriesForecast | None],
) -> HeldOutForecast | None:
    """Refit the model roughly without the latest rows, and forecast those."""
    rows = backtester.rows
    assert rows.split_keys is not None
    [cutoff] = time_cutoffs(rows.split_keys, [_TIME_QUANTILE])
    is_past = rows.split_keys <= cutoff
    if is_past.sum() < MIN_ROWS:
        return None
    ensemble = backtester.refit(is_past)
    later = backtester.test_rows(~is_past)
    scorer = _scorer(ensemble, transform)
    forecast = shared_forecast(ensemble, is_past)
    if forecast is None:
        return HeldOutForecast(later, scorer(later.X), None)
    naive = fitter.naive(forecast, rows[is_past], later)
    return HeldOutForecast(later, forecast(scorer, later.X), naive)


def _scorer(ensemble: Ensemble, transform: TargetTransform) -> Scorer:
    return lambda X: transform.inverse(ensemble(X))


def _time_column(backtester: Backtester, time_input: int | None) -> int | None:
    """Return the "time" code of this input, or else of the date with the shortest length scale."""
    encoding = backtester.fitter.encoding
    length_scales = backtester.ensemble.kernel.length_scales
    preferences = {}
    for column in encoding.columns_of_part("time"):
        position, _ = encoding.sources[column]
        if (position, "") in encoding.sources:
            standardised_column = encoding.sources.index((position, ""))
            preferences[column] = position != time_input, length_scales[standardised_column]
    return min(preferences, key=preferences.__getitem__, default=None)
