"""How `partial_fit` corrects a forecast with rows from after the last training date.

Their residuals give a correction to the level of all series, for each of a few periods. Under the
squared loss they also give an offset to each single series, such as a shop.
"""

from dataclasses import replace

import numpy as np

from dask_rff.encoding.categorical_column import CategoricalColumn
from dask_rff.numerics.microaggregation import point_between
from dask_rff.tabular.columns.codes import CodedEncoding
from dask_rff.tabular.forecasts.predictor import Forecast
from dask_rff.tabular.intervals.predictor import FORECAST_PRIOR_ROWS, IntervalModel
from dask_rff.tabular.predictor import TabularPredictor
from dask_rff.tabular.rows import EncodedRows
from dask_rff.tabular.warm_start import WarmStartState
from dask_rff.utils.arrays import Array

# A period has enough rows to outweigh the forecast's prior six times, and there are at most 16.
_ROWS_PER_PERIOD = 6 * FORECAST_PRIOR_ROWS
_MAX_PERIODS = 16
# The documented limit on the categories of a column that names series.
_MAX_SERIES = 1000
# A series whose mean residual is this many standard errors from the median has moved by itself.
_OUTLIER_Z = 4.0
# A period of one row is placed up to this share of the gap before that row's time.
_TIME_BLUR = 1 / 32


def with_corrected_forecast(
    predictor: TabularPredictor,
    new_rows: EncodedRows,
    state: WarmStartState,
    interval_models: tuple[IntervalModel, ...],
) -> TabularPredictor:
    """Return the predictor with its forecast moved towards the new rows in its future."""
    forecast = predictor.forecast
    if forecast is None or not forecast.is_future(new_rows.X).any():
        return predictor
    rows = new_rows[forecast.is_future(new_rows.X)]
    scores = state.standardise(predictor.scores(rows.X))

    column = _series_column(predictor.encoding)
    if state.loss.is_quadratic and column is not None:
        codes, series_of_row = np.unique(rows.X[:, column], return_inverse=True)
        noise = _mean_residual_scales(predictor, rows.X, interval_models) / state.scaling.unit
        offsets, outlying_parts = _series_offsets(series_of_row, rows, scores, noise)
        # What only a few series show must not move the level of the others.
        scores = scores + outlying_parts[series_of_row]
        # The code of a series that only this one row has had would identify the row.
        is_safe = (np.bincount(series_of_row) > 1) | np.isin(codes, _known_codes(predictor, column))
        if is_safe.any():
            steps = offsets[is_safe] * state.scaling.unit
            forecast = forecast.with_offsets(column, codes[is_safe], steps)

    times, steps = _level_corrections(forecast, rows, scores, state)
    # Of two classes, only the second has a score of its own.
    steps = np.pad(steps, ((0, 0), (len(predictor.coef) - steps.shape[1], 0)))
    return replace(predictor, forecast=forecast.with_corrections(times, steps))


def _level_corrections(
    forecast: Forecast, rows: EncodedRows, scores: Array, state: WarmStartState
) -> tuple[Array, Array]:
    """Return the middle of each period, and a shrunk Newton step for it, in the units of y."""
    times = forecast.times_of(rows.X)
    n_periods = min(1 + len(rows) // _ROWS_PER_PERIOD, _MAX_PERIODS)
    period_ends = np.quantile(times, np.linspace(0, 1, n_periods + 1)[1:])
    periods, period_of_row = np.unique(period_ends.searchsorted(times), return_inverse=True)
    # Periods × rows: a row's weight in its own period, and 0 in the others.
    membership = (period_of_row == np.arange(len(periods))[:, None]) * rows.weights

    gradients, hessians = state.loss.newton_derivatives(rows.Y, scores)
    # Under a link, a badly wrong score has a tiny Hessian, and the squared gradient is safer.
    information = hessians if state.loss.is_quadratic else np.maximum(hessians, gradients**2)
    prior_precision = FORECAST_PRIOR_ROWS * information.mean(axis=0)
    steps = -(membership @ gradients) / (membership @ hessians + prior_precision + 1e-12)

    middles = np.clip(membership @ times / membership.sum(axis=1), times.min(), times.max())
    # The middle of a period of one row would be that row's time, which must not be saved.
    blurred = point_between(
        middles - _TIME_BLUR * np.diff(middles, prepend=forecast.times[-1]), middles
    )
    middles = np.where(np.bincount(period_of_row) == 1, blurred, middles)
    return middles, steps * state.scaling.unit


def _series_offsets(
    series_of_row: Array, rows: EncodedRows, scores: Array, noise: Array
) -> tuple[Array, Array]:
    """Return two arrays of series × P, given the typical size (P) of one row's residual.

    The first is each series' mean residual about the common one, shrunk by the forecast's prior.
    The second is the part of that mean residual which is an outlier among the series.
    """
    totals = np.bincount(series_of_row, rows.weights)[:, None]
    residuals = rows.Y - scores
    sums = [np.bincount(series_of_row, rows.weights * column) for column in residuals.T]
    means = np.transpose(sums) / totals
    median = np.median(means, axis=0)
    limit = _OUTLIER_Z * noise / np.sqrt(totals)
    winsorised = np.clip(means, median - limit, median + limit)
    common = np.average(winsorised, axis=0, weights=totals[:, 0])
    return (means - common) * totals / (totals + FORECAST_PRIOR_ROWS), means - winsorised


def _mean_residual_scales(
    predictor: TabularPredictor, X: Array, interval_models: tuple[IntervalModel, ...]
) -> Array:
    predictions = predictor.outputs(X)
    return np.array(
        [model.residual_scales(X, predictions[:, model.output]).mean() for model in interval_models]
    )


def _known_codes(predictor: TabularPredictor, column: int) -> tuple[float, ...]:
    """Return the codes in this encoded column that many training rows had."""
    for axis in predictor.cells.axes.axes:
        if axis.column == column and axis.kind == "ordered":
            return axis.knots
    return ()


def _series_column(encoding: CodedEncoding) -> int | None:
    """Return the encoded column that most likely names the series: that of the most categories."""
    preferences = {}
    for column in encoding.columns_of_part("level"):
        position, _ = encoding.sources[column]
        source = encoding.columns[position]
        if isinstance(source, CategoricalColumn) and source.n_seen <= _MAX_SERIES:
            preferences[column] = source.n_seen, encoding.ranks[column]
    return max(preferences, key=preferences.__getitem__, default=None)
