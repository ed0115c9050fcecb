"""Normalised split-conformal intervals and quantiles, as a fitted model computes them.

A small model predicts the *scale* of each row's residual. An interval reaches a multiple of that
scale to each side, and the multiples leave (1 - coverage) / 2 of the held-out rows in each tail
(Vovk, Gammerman and Shafer 2005). Rows with an unseen category or a future date are not
exchangeable with those rows, so they have calibrations of their own. See `calibration.py`.
The later rows of a series get its own, from `forecasts/error_model.py`.
"""

from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np

from dask_rff.fit.predictor import Predictor
from dask_rff.tabular.forecasts.predictor import SeriesForecast
from dask_rff.utils.arrays import Array
from dask_rff.utils.saved import saved_as

# The coverages and the quantile levels that are tabulated, so that no residual need be kept.
_COVERAGES = np.r_[np.arange(1, 1000) / 1e3, np.arange(9991, 10_000) / 1e4]
_LEVELS = np.r_[0.0005, 0.002, np.arange(1, 200) / 200, 0.998, 0.9995]
# Quantiles are tabulated for up to 8 ranges of the scale, each with enough rows for its tails.
_ROWS_PER_SCALE_RANGE = 1500
_MAX_SCALE_RANGES = 8
# The share of rows at a bound is tabulated in up to 32 bins, each with a standard error under 0.04.
_ROWS_PER_MASS = 150
_MAX_MASS_BINS = 32
_MIN_ROWS_FOR_MASSES = 10
# When later rows arrive, the forecast weighs as much as this many of them. A heuristic.
_FORECAST_PRIOR_ROWS = 5
# This quantile of a batch's dates stands for its end, so that one stray date does not.
_BATCH_END_QUANTILE = 0.98
# Rounding may move a coverage by the first of these, and an encoded number by the second.
_COVERAGE_TOLERANCE = 1e-12
_CODE_TOLERANCE = 1e-9


@saved_as("multiples", "coverages below above")
@dataclass(frozen=True, eq=False)
class ConformalMultiples:
    """For each ascending coverage, how many scales an interval reaches below and above."""

    coverages: Array
    below: Array
    above: Array

    @classmethod
    def calibrate(cls, normalised_residuals: Array, weights: Array) -> Self:
        """Tabulate every coverage that these held-out residuals, over their scales, can support."""
        order = np.argsort(normalised_residuals)
        below = _tail_multiples(-normalised_residuals[order], weights[order])
        above = _tail_multiples(normalised_residuals[order[::-1]], weights[order[::-1]])
        is_supported = np.isfinite(below) & np.isfinite(above)
        return cls(_COVERAGES[is_supported], below[is_supported], above[is_supported])

    def at(self, coverage: float) -> Array:
        """Return [below, above]. Beyond the greatest coverage, they are those of that coverage."""
        if len(self.coverages) == 0:
            return np.zeros(2)
        position = int(np.searchsorted(self.coverages, coverage - _COVERAGE_TOLERANCE))
        position = min(position, len(self.coverages) - 1)
        return np.array([self.below[position], self.above[position]])


def _tail_multiples(descending: Array, weights: Array) -> Array:
    """Return the conformal quantile of one tail for each coverage, or inf if rows are too few."""
    tail_probabilities = (1 - _COVERAGES) / 2 + _COVERAGE_TOLERANCE
    # A new row counts as one more among the held-out ones.
    cumulative_shares = weights.cumsum() / weights.mean() / (len(weights) + 1)
    positions = np.searchsorted(cumulative_shares, tail_probabilities, "right") - 1
    return np.where(positions < 0, np.inf, np.maximum(descending[positions], 0))


@saved_as("quantiles", "levels sizes ratios", sizes="log_scales", ratios="table")
@dataclass(frozen=True, eq=False)
class ResidualQuantiles:
    """Quantiles of a residual over its scale, at a few scales, since the skew may vary with it."""

    levels: Array
    # Ascending.
    log_scales: Array
    # Scales × levels.
    table: Array

    @classmethod
    def calibrate(cls, normalised_residuals: Array, scales: Array, weights: Array) -> Self:
        n_ranges = int(np.clip(len(scales) // _ROWS_PER_SCALE_RANGE, 1, _MAX_SCALE_RANGES))
        log_scales = []
        table = []
        for rows in np.array_split(np.argsort(scales), n_ranges):
            log_scales.append(np.log(scales[rows]).mean())
            residuals = normalised_residuals[rows]
            table.append(
                np.quantile(residuals, _LEVELS, weights=weights[rows], method="inverted_cdf")
            )
        return cls(_LEVELS, np.array(log_scales), np.array(table))

    def at(self, levels: Array, scales: Array) -> Array:
        """Return the residuals (n × levels) at these quantile levels, for rows of these scales."""
        at_levels = np.array([np.interp(levels, self.levels, row) for row in self.table])
        normalised = [np.interp(np.log(scales), self.log_scales, column) for column in at_levels.T]
        return scales[:, None] * np.transpose(normalised)


@saved_as("point_masses", "predictions shares")
@dataclass(frozen=True, eq=False)
class PointMasses:
    """The probabilities that y is exactly at its bounds, given the prediction.

    Quantiles of scaled residuals would smear such a mass, as of zero costs, over a range.
    """

    # The ascending mean predictions of bins of held-out rows.
    predictions: Array
    # Bins × 2: the shares of their weight at the lower bound, and at the upper.
    shares: Array

    @classmethod
    def calibrate(
        cls, y: Array, predictions: Array, weights: Array, bounds: tuple[float, float]
    ) -> Self | None:
        """Return None if no row is at a bound."""
        is_at_bound = np.abs(y[:, None] - bounds) <= _CODE_TOLERANCE * np.abs(y).max()
        if not is_at_bound.any() or len(y) < _MIN_ROWS_FOR_MASSES:
            return None
        n_bins = int(np.clip(len(y) // _ROWS_PER_MASS, 1, _MAX_MASS_BINS))
        bins = np.array_split(np.argsort(predictions, kind="stable"), n_bins)
        means = [predictions[rows].mean() for rows in bins]
        shares = [np.average(is_at_bound[rows], axis=0, weights=weights[rows]) for rows in bins]
        return cls(np.array(means), np.array(shares))

    def at(self, predictions: Array) -> tuple[Array, Array]:
        """Return each row's probabilities (n×1) of the lower bound, and of the upper."""
        lower, upper = (np.interp(predictions, self.predictions, share) for share in self.shares.T)
        return lower[:, None], upper[:, None]


@saved_as("unseen_levels", "column known multiples", known="known_codes")
@dataclass(frozen=True, eq=False)
class UnseenCategoryCalibration:
    """The intervals of rows whose value in one encoded column was not seen in training."""

    column: int
    # As `repeated_codes` returns them.
    known_codes: Array
    multiples: ConformalMultiples

    def updated(self, X: Array, weights: Array) -> Self:
        """Return the calibration after `partial_fit` has seen these rows."""
        known_codes = np.union1d(self.known_codes, repeated_codes(X[:, self.column]))
        return replace(self, known_codes=known_codes)

    def scales(self, X: Array, usual_scales: Array) -> Array:
        """Return the usual scale for each row with an unseen value, and 0 for the others."""
        codes = X[:, self.column]
        next_known = self.known_codes[self.known_codes.searchsorted(codes - _CODE_TOLERANCE)]
        return usual_scales * (next_known > codes + _CODE_TOLERANCE)


def repeated_codes(codes: Array) -> Array:
    """Return the ascending codes that several rows have, and then infinity as an end mark."""
    distinct, counts = np.unique(codes, return_counts=True)
    return np.append(distinct[counts > 1], np.inf)


@saved_as("later_dates", "column last growth multiples", last="last_time")
@dataclass(frozen=True, eq=False)
class FutureDateCalibration:
    """The intervals of rows whose time in one encoded column is after the last in training."""

    column: int
    last_time: float
    # At the horizon h, a squared scale grows by growth[0] + growth[1] h + growth[2] h².
    growth: tuple[float, ...]
    multiples: ConformalMultiples

    def updated(self, X: Array, weights: Array) -> Self:
        """Move the last time towards that of new rows, as far as they outweigh the forecast."""
        times = X[:, self.column]
        is_future = times > self.last_time
        if not is_future.any():
            return self
        batch_end = np.quantile(times[is_future], _BATCH_END_QUANTILE, method="lower")
        weight = weights[is_future].sum()
        share = weight / (weight + _FORECAST_PRIOR_ROWS)
        return replace(self, last_time=float(self.last_time + share * (batch_end - self.last_time)))

    def scales(self, X: Array, usual_scales: Array) -> Array:
        """Return the widened scale for each future row, and 0 for the others."""
        horizons = np.maximum(X[:, self.column] - self.last_time, 0)
        added = np.polynomial.polynomial.polyval(horizons, self.growth)
        return np.sqrt(usual_scales**2 + added) * (horizons > 0)


ExtrapolationCalibration: TypeAlias = UnseenCategoryCalibration | FutureDateCalibration


@saved_as(
    "noise_model",
    "model factors knots multiples bounds strangers output quantiles masses",
    model="scale_model",
    factors="column_factors",
    knots="prediction_knots",
    strangers="extrapolations",
)
@dataclass(frozen=True, eq=False)
class IntervalModel:
    """The intervals and quantiles of one output."""

    # Predicts the mean absolute residual from `scale_model_inputs`, which takes the next two.
    scale_model: Predictor
    column_factors: Array
    prediction_knots: Array
    multiples: ConformalMultiples
    # The natural range of y, which no bound leaves.
    bounds: tuple[float, float]
    extrapolations: tuple[ExtrapolationCalibration, ...]
    output: int
    # A model of format 2 has none, and takes its quantiles from its multiples.
    quantiles: ResidualQuantiles | None
    masses: PointMasses | None

    def updated(self, X: Array, weights: Array, bounds: tuple[float, float]) -> Self:
        """Return the model after `partial_fit` has seen these rows, with this natural range."""
        extrapolations = tuple(entry.updated(X, weights) for entry in self.extrapolations)
        # A mass belongs to the bound at which it was seen.
        masses = self.masses if bounds == self.bounds else None
        return replace(self, extrapolations=extrapolations, bounds=bounds, masses=masses)

    @property
    def has_unseen_categories(self) -> bool:
        """Whether rows with an unseen category have a calibration of their own."""
        return any(isinstance(entry, UnseenCategoryCalibration) for entry in self.extrapolations)

    def residual_scales(self, X: Array, predictions: Array) -> Array:
        """Return the expected absolute residual (n) of encoded rows with these predictions."""
        inputs = scale_model_inputs(X, predictions, self.column_factors, self.prediction_knots)
        return self.scale_model.single_output(inputs)

    def check_coverage(self, coverage: float) -> None:
        """Refuse a coverage that too few rows were held out to calibrate."""
        max_coverage = self.multiples.coverages.max(initial=0)
        if coverage - _COVERAGE_TOLERANCE > max_coverage:
            raise ValueError(
                f"coverage={coverage} cannot be calibrated on the rows that were held out, which "
                f"allow at most {np.floor(1e4 * max_coverage + 1e-9) / 1e4}."
            )

    def predict_interval(self, X: Array, predictions: Array, coverage: float) -> Array:
        """Return the lower and upper bounds (n×2)."""
        scales = self.residual_scales(X, predictions)
        usual_widths = np.outer(scales, self.multiples.at(coverage))
        half_widths = np.maximum(usual_widths, self._extrapolation_widths(X, scales, coverage))
        return np.clip(predictions[:, None] + half_widths * [-1, 1], *self.bounds)

    def predict_quantiles(self, X: Array, predictions: Array, levels: Array) -> Array:
        """Return the quantiles (n × levels). For a higher level, none is lower."""
        scales = self.residual_scales(X, predictions)
        offsets = np.empty((len(X), len(levels)))
        if self.quantiles is not None:
            offsets = self.quantiles.at(levels, scales)
        for offset, level in zip(offsets.T, levels, strict=True):
            # A quantile is one end of a central interval.
            coverage = abs(2 * level - 1)
            side, sign = (1, 1) if level > 0.5 else (0, -1)
            if self.quantiles is None:
                offset[:] = sign * scales * self.multiples.at(coverage)[side]
            widths = self._extrapolation_widths(X, scales, coverage)[:, side]
            is_wider = (widths > 0) & (widths > sign * offset)
            offset[is_wider] = sign * widths[is_wider]
        quantiles = np.clip(predictions[:, None] + offsets, *self.bounds)
        if self.masses is not None:
            at_lower, at_upper = self.masses.at(predictions)
            quantiles[levels <= at_lower] = self.bounds[0]
            quantiles[levels > 1 - at_upper] = self.bounds[1]
        return np.sort(quantiles)[:, levels.argsort().argsort()]

    def _extrapolation_widths(self, X: Array, scales: Array, coverage: float) -> Array:
        """Return n×2: the half widths for unseen categories and future dates, and 0 elsewhere."""
        widths = np.zeros((len(X), 2))
        for entry in self.extrapolations:
            entry_widths = np.outer(entry.scales(X, scales), entry.multiples.at(coverage))
            widths = np.maximum(widths, entry_widths)
        return widths


def predict_intervals(
    models: tuple[IntervalModel, ...], predictor: Predictor, coverage: float, X: Array
) -> Array:
    """Return the bounds for encoded rows: n×2, or n×P×2 if y had columns."""
    predictions = predictor.outputs(X)
    by_output = [m.predict_interval(X, predictions[:, m.output], coverage) for m in models]
    _replace_for_series(by_output, models, predictor, X, (1 + coverage * np.array([-1, 1])) / 2)
    return by_output[0] if predictor.targets.flat else np.stack(by_output, axis=1)


def predict_quantiles(
    models: tuple[IntervalModel, ...], predictor: Predictor, levels: Array, X: Array
) -> Array:
    """Return the quantiles for encoded rows: n × levels, or n×P×levels if y had columns."""
    predictions = predictor.outputs(X)
    by_output = [m.predict_quantiles(X, predictions[:, m.output], levels) for m in models]
    _replace_for_series(by_output, models, predictor, X, levels)
    return by_output[0] if predictor.targets.flat else np.stack(by_output, axis=1)


def _replace_for_series(
    by_output: list[Array],
    models: tuple[IntervalModel, ...],
    predictor: Predictor,
    X: Array,
    levels: Array,
) -> None:
    """Give the rows that a series' state forecasts that series' own quantiles, in place.

    A new series may be of any size. Unless unseen categories have been calibrated, which takes many
    of them, its quantiles are at least as wide as the spread of the known series.
    """
    forecast = getattr(predictor, "forecast", None)
    if not isinstance(forecast, SeriesForecast) or forecast.is_shared:
        return
    has_state = forecast.has_series_state(X)
    is_new_series = forecast.is_future(X) & ~has_state
    for quantiles, model in zip(by_output, models, strict=True):
        if has_state.any():
            of_series = forecast.quantiles(X[has_state], model.output, levels)
            quantiles[has_state] = of_series.clip(*model.bounds)
        if is_new_series.any() and not model.has_unseen_categories:
            spread = forecast.spread_of_series(model.output, levels).clip(*model.bounds)
            lower_limits = np.where(levels > 0.5, spread, -np.inf)
            upper_limits = np.where(levels < 0.5, spread, np.inf)
            quantiles[is_new_series] = quantiles[is_new_series].clip(lower_limits, upper_limits)


def scale_model_inputs(X: Array, predictions: Array, factors: Array, knots: Array) -> Array:
    """Return the kernel's columns times `factors`, and the rank of each prediction among `knots`.

    The columns together have a variance of 1, and so has a rank that is uniform on [0, √12].
    """
    ranks = np.interp(predictions, knots, np.linspace(0, np.sqrt(12), len(knots)))
    return np.column_stack([X[:, : len(factors)] * factors, ranks])
