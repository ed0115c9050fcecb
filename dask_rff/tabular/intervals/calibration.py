"""Fitting the `IntervalModel` of each output, from held-out rows and from backtests.

The scale of the residuals is a gamma GLM of their absolute values, with a log link. Each residual
is then divided by a scale that was predicted without it, and the conformal quantiles of those
ratios are the *multiples*.

`method.py` calls it for `AutoKernelRegressor`. `predictor.py` describes the result.
"""

from dataclasses import dataclass, replace

import numpy as np

from dask_rff.features.nystrom import NystromFeatures
from dask_rff.fit.losses import Tweedie
from dask_rff.fit.predictor import Predictor
from dask_rff.numerics.microaggregation import quantile_knots
from dask_rff.numerics.splitter import Splitter
from dask_rff.numerics.targets import Targets
from dask_rff.tabular.backtests import UnseenCategoryBacktest
from dask_rff.tabular.ensemble import Ensemble
from dask_rff.tabular.forecasts.compiled import MEAN_ERROR, UNIT, WEIGHT
from dask_rff.tabular.forecasts.predictor import SeriesForecast
from dask_rff.tabular.intervals.predictor import (
    ConformalMultiples,
    ExtrapolationCalibration,
    FutureDateCalibration,
    IntervalModel,
    PointMasses,
    ResidualQuantiles,
    UnseenCategoryCalibration,
    scale_model_inputs,
)
from dask_rff.tabular.kernel.glm import design_matrix, fit_kernel_glm
from dask_rff.tabular.rows import EncodedRows
from dask_rff.tabular.target_transform import TargetTransform
from dask_rff.tabular.time_budget import TimeBudget
from dask_rff.utils.arrays import Array

# The scale model is small and smooth, since absolute residuals are noisy. These are heuristics.
_N_LANDMARKS = 256
_GAMMA = 0.25
_INITIAL_PENALTY = 1.0
_N_PREDICTION_KNOTS = 64
_N_GROUP_FOLDS = 4
# This many held-out rows calibrate a coverage of 0.9999.
_MAX_ROWS = 30_000
# A rough model of the time, which only `time_limit` uses, and the sizes when it is short.
_SECONDS_PER_TARGET = 0.1
_SECONDS_PER_ROW = 2e-5
_MAX_HURRIED_ROWS = 3000
_N_HURRIED_LANDMARKS = 32
# Weights are capped at this quantile, so that a few heavy rows do not decide an interval.
_WEIGHT_CAP_QUANTILE = 0.95
# Residuals are capped at this quantile when a scale is fitted, so that it does not chase outliers.
_RESIDUAL_CAP_QUANTILE = 0.99
# The least scale, as a share of the mean one. It keeps the log link from chasing zeros.
_MIN_RELATIVE_SCALE = 0.01


@dataclass(frozen=True, eq=False)
class IntervalCalibrator:
    """What the intervals of a regression are calibrated on."""

    ensemble: Ensemble
    transform: TargetTransform
    forecast: SeriesForecast | None
    category_backtests: list[UnseenCategoryBacktest]

    def calibrate_all(self, budget: TimeBudget) -> tuple[IntervalModel, ...]:
        """Return a model for each numeric target. If time is short, it is a smaller one."""
        n_targets = len(self.transform.bounds)
        n_rows = min(len(self.ensemble.held_out), _MAX_ROWS)
        n_landmarks = _N_LANDMARKS
        seconds = n_targets * (_SECONDS_PER_TARGET + _SECONDS_PER_ROW * n_rows)
        if n_targets and not budget.allows(seconds, "the intervals"):
            n_rows = min(n_rows, _MAX_HURRIED_ROWS)
            n_landmarks = _N_HURRIED_LANDMARKS
        return tuple(self._calibrate(output, n_rows, n_landmarks) for output in range(n_targets))

    def _calibrate(self, output: int, n_rows: int, n_landmarks: int) -> IntervalModel:
        model = self._for_exchangeable_rows(output, n_rows, n_landmarks)
        extrapolations: list[ExtrapolationCalibration] = []
        if self.forecast is not None and self.forecast.is_shared:
            extrapolations.append(self._for_future_dates(model, self.forecast))
        for backtest in self.category_backtests:
            extrapolations.append(self._for_unseen_categories(model, backtest))
        return replace(model, extrapolations=tuple(extrapolations))

    def _predictions_and_residuals(
        self, rows: EncodedRows, scores: Array, output: int
    ) -> tuple[Array, Array]:
        predictions = self.transform.predictions(scores)[:, output]
        return predictions, self.transform.inverse(rows.Y)[:, output] - predictions

    def _for_exchangeable_rows(self, output: int, n_rows: int, n_landmarks: int) -> IntervalModel:
        ensemble = self.ensemble
        subset = calibration_rows(len(ensemble.held_out), n_rows)
        rows = ensemble.held_out[subset]
        scores = ensemble.held_out_scores[subset]
        predictions, residuals = self._predictions_and_residuals(rows, scores, output)
        weights = np.minimum(rows.weights, np.quantile(rows.weights, _WEIGHT_CAP_QUANTILE))
        weights = weights / weights.mean()

        # The scale model sees the columns as the kernel does, with a total variance of 1.
        factors = 1 / ensemble.kernel.length_scales
        factors /= np.sqrt((rows.X[:, : len(factors)] * factors).var(axis=0).sum()) or 1.0
        knots = quantile_knots(predictions, _N_PREDICTION_KNOTS)
        inputs = scale_model_inputs(rows.X, predictions, factors, knots)
        scale_model, scales = _fit_scale_model(
            inputs, residuals, weights, rows.split_keys, n_landmarks
        )
        bounds = self.transform.bounds[output]
        return IntervalModel(
            scale_model=scale_model,
            column_factors=factors,
            prediction_knots=knots,
            multiples=ConformalMultiples.calibrate(residuals / scales, weights),
            bounds=bounds,
            extrapolations=(),
            output=output,
            quantiles=ResidualQuantiles.calibrate(residuals / scales, scales, weights),
            masses=PointMasses.calibrate(predictions + residuals, predictions, weights, bounds),
        )

    def _for_unseen_categories(
        self, model: IntervalModel, backtest: UnseenCategoryBacktest
    ) -> UnseenCategoryCalibration:
        column, known_codes, rows, scores = backtest
        predictions, residuals = self._predictions_and_residuals(rows, scores, model.output)
        scales = model.residual_scales(rows.X, predictions)
        multiples = ConformalMultiples.calibrate(residuals / scales, rows.weights)
        return UnseenCategoryCalibration(column, known_codes, multiples)

    def _for_future_dates(
        self, model: IntervalModel, forecast: SeriesForecast
    ) -> FutureDateCalibration:
        """Add the error of a shared state to the usual one, as a quadratic in the time ahead."""
        output = forecast.outputs[model.output]
        [state] = output.states.table
        state_error = state[MEAN_ERROR] * state[UNIT]
        rows = self.ensemble.held_out
        predictions, residuals = self._predictions_and_residuals(
            rows, self.ensemble.held_out_scores, model.output
        )
        if forecast.has_log_link:
            state_error *= predictions.mean()
        growth = state_error**2 * output.errors.growth
        # A period's mean has the noise of its rows, which the usual scale already counts.
        noise = np.mean(np.abs(residuals)) ** 2 * rows.weights.mean() / state[WEIGHT]
        growth[0] = max(growth[0] - noise, 0)
        growth /= forecast.clock.period_length ** np.arange(3)
        return FutureDateCalibration(
            forecast.time_column, forecast.last_time, tuple(growth.tolist()), model.multiples
        )


def calibration_rows(n_held_out: int, max_rows: int = _MAX_ROWS) -> Array:
    """Return the positions of all held-out rows, or of as many as are needed, evenly spaced."""
    n_used = min(n_held_out, max_rows)
    return np.arange(n_used) * n_held_out // n_used


def _fit_scale_model(
    inputs: Array, residuals: Array, weights: Array, groups: Array | None, n_landmarks: int
) -> tuple[Predictor, Array]:
    """Return a model of |residual|, and each row's scale from a fit without it or its group."""
    mean_scale = np.average(np.abs(residuals), weights=weights) or 1.0
    Y = np.abs(residuals[:, None]) / mean_scale + _MIN_RELATIVE_SCALE
    Y = np.minimum(Y, np.quantile(Y, _RESIDUAL_CAP_QUANTILE))
    transformer = NystromFeatures(n_landmarks, gamma=_GAMMA, kernel="matern", whiten="damped")
    shuffled = inputs[np.random.RandomState(0).permutation(len(inputs))]
    feature_map = transformer._spec(inputs.shape[1]).build(shuffled)
    Z = design_matrix(feature_map, inputs)
    # The spread of an absolute residual is proportional to its mean, as in a gamma distribution.
    loss = Tweedie(2.0)
    fit = fit_kernel_glm(Z, Y, weights, loss, _INITIAL_PENALTY)

    log_scales = fit.leave_one_out_scores[:, 0].copy()
    if groups is not None and len(np.unique(groups)) > 1:
        # The other rows of a group would give a row's residual away.
        folds = Splitter(_N_GROUP_FOLDS).by_group(groups)
        for fold in np.unique(folds):
            others = folds != fold
            fold_fit = fit_kernel_glm(Z[others], Y[others], weights[others], loss, _INITIAL_PENALTY)
            log_scales[~others] = Z[~others] @ fold_fit.coef[0]
    # A row of high leverage can get any leave-one-out score, so the floor applies again.
    scales = mean_scale * np.maximum(loss.mean(log_scales), _MIN_RELATIVE_SCALE)

    coef = fit.coef[:, :-1]
    intercept = fit.coef[:, -1] + np.log(mean_scale)
    model = Predictor.of(None, feature_map, coef, intercept, loss, Targets(labels=False), "float64")
    return model, scales
