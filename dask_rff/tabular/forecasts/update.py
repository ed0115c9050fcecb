"""How rows after a model's last date correct its forecast: of all series, and of single ones."""

from dataclasses import replace
from typing import Any

import numpy as np

from dask_rff.encoding.columns import Levels
from dask_rff.fit.predictor import Predictor
from dask_rff.numerics.microaggregation import point_between
from dask_rff.tabular.examples import Examples
from dask_rff.tabular.intervals.predictor import DOUBTING_ROWS, Noise
from dask_rff.tabular.remaining_rows import Evidence
from dask_rff.utils.arrays import Array

_MOST_PERIODS, _MOST_SERIES = 16, 1000
# A series that is so many mean residuals from the typical one has moved by itself.
_APART = 4.0


def with_later_level(
    predictor: Predictor, new: Examples, evidence: Evidence, noises: tuple[Noise, ...]
) -> Predictor:
    """Move the forecast by a Newton step for each of some periods, and then for each series."""
    if (forecast := predictor.forecast) is None or not (is_later := forecast.is_later(new.X)).any():
        return predictor
    rows, unit = new[is_later], evidence.responses.unit
    times, scores = rows.X[:, forecast.columns[0]], evidence.standardised(predictor.scores(rows.X))
    if evidence.loss.is_quadratic and (column := _series_column(predictor.encoding)) is not None:
        outputs = predictor.outputs(rows.X)
        sizes = [own.sizes(rows.X, outputs[:, own.output]).mean() for own in noises] / np.r_[unit]
        codes, series = np.unique(rows.X[:, column], return_inverse=True)
        shifts, excess = _departures(series, rows.Y - scores, rows.weights, sizes)
        scores = scores + excess[series]
        # The code of a series that only this one row has had would identify the row.
        is_shared = (np.bincount(series) > 1) | np.isin(codes, _frequent_codes(predictor, column))
        if is_shared.any():
            forecast = forecast.shifted(column, codes[is_shared], shifts[is_shared] * unit)
    n_periods = min(1 + len(rows) // (6 * DOUBTING_ROWS), _MOST_PERIODS)
    ends = np.quantile(times, np.linspace(0, 1, n_periods + 1)[1:])
    periods = np.unique(ends.searchsorted(times), return_inverse=True)[1]
    members = (periods == np.c_[: periods.max() + 1]) * rows.weights
    slopes, curvatures = evidence.loss.newton_terms(rows.Y, scores)
    held = DOUBTING_ROWS * np.maximum(curvatures, slopes**2 * (not evidence.loss.is_quadratic))
    steps = -(members @ slopes) / (members @ curvatures + held.mean(axis=0) + 1e-12)
    # Of two classes, only the second has a score of its own.
    steps = np.pad(steps * unit, ((0, 0), (len(predictor.coef) - len(steps.T), 0)))
    middles = np.clip(members @ times / members.sum(axis=1), times.min(), times.max())
    # The middle of a period of one row would be that row's time.
    margin = np.diff(middles, prepend=forecast.times[-1]) / 32
    is_single = np.bincount(periods) == 1
    middles = np.where(is_single, point_between(middles - margin, middles), middles)
    return replace(predictor, forecast=forecast.corrected(middles, steps))


def _frequent_codes(predictor: Predictor, column: int) -> tuple[float, ...]:
    """Return the codes in this encoded column that many rows of the fit had."""
    axes = predictor.cells.axes.axes if predictor.cells else ()
    return next((a.knots for a in axes if a.column == column and a.kind == "ordered"), ())


def _series_column(encoding: Any) -> int | None:
    """Return the place of the code that most likely names the series: that of the most levels."""
    counts = {
        j: own.n_seen
        for j, (source, part) in enumerate(encoding.sources)
        if part == ":level" and isinstance(own := encoding.columns[source], Levels)
    }
    few = (j for j in counts if counts[j] <= _MOST_SERIES)
    return max(few, key=lambda j: (counts[j], encoding.ranks[j]), default=None)


def _departures(series: Array, residuals: Array, weights: Array, sizes: Array) -> tuple[Array, ...]:
    """Return the step of each series, and the part of its residual that is none of the others'."""
    totals = np.bincount(series, weights)[:, None]
    means = np.transpose([np.bincount(series, weights * own) for own in residuals.T]) / totals
    typical, reach = np.median(means, axis=0), _APART * sizes / np.sqrt(totals)
    shared = np.clip(means, typical - reach, typical + reach)
    centre = np.average(shared, axis=0, weights=totals[:, 0])
    return (means - centre) * totals / (totals + DOUBTING_ROWS), means - shared
