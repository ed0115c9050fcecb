"""Sums that compare responses with predictions, and the scores that follow from them.

`fit.scoring` takes these sums for each run of rows and adds them up, so that `score` and
`diagnostics` never hold all the predictions.

There are N rows and P outputs.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_rff.numerics.targets import mean_and_squares
from dask_rff.utils.arrays import Array


@dataclass(frozen=True)
class Diagnostics:
    """How well predictions Ŷ match Y (one-hot for labels), over all N·P entries.

    Attributes
    ----------
    sse, rmse, mae : float
        The sum of squared errors, the root mean squared error, and the mean absolute error.
    r2_correlation : float
        The squared correlation of the entries of Y and Ŷ.
    r2_uncentered : float
        1 - sse / ‖Y‖².
    r2_centered : float
        1 - sse / ‖Y - its column means‖². A ratio with a zero denominator is NaN.
    """

    sse: float
    rmse: float
    mae: float
    r2_correlation: float
    r2_uncentered: float
    r2_centered: float


@dataclass(frozen=True, eq=False)
class Residuals:
    """Weighted moments of the responses y, the predictions ŷ and the residuals y - ŷ.

    `means` and `squares` are 3×P, with a row for each of those three, in that order, and a column
    for each output. `+` gives the moments of two sets of rows together.
    """

    # The total weight: a float from `of`, and an array with one for each output from `of_observed`.
    weight: Any
    means: Array
    # Sums of squares about the means.
    squares: Array
    # Σ w |y - ŷ| for each output.
    absolute_error: Array

    @classmethod
    def of(cls, Y: Array, predicted: Array, weights: Array) -> "Residuals":
        """Summarise n×P responses and predictions, with a weight for each row."""
        # A row of weight zero may hold a fill value, which must not set the origin of the sums.
        has_weight = weights > 0
        Y = Y[has_weight]
        predicted = predicted[has_weight]
        weights = weights[has_weight]
        total_weight = float(weights.sum())
        if total_weight == 0:
            zeros = np.zeros((3, Y.shape[1]))
            return cls(weight=0.0, means=zeros, squares=zeros, absolute_error=zeros[0])
        residuals = Y - predicted
        moments = [mean_and_squares(values, weights) for values in (Y, predicted, residuals)]
        means, squares = np.stack(moments, axis=1)
        return cls(total_weight, means, squares, absolute_error=weights @ np.abs(residuals))

    @classmethod
    def of_observed(cls, Y: Array, predicted: Array, weights: Array) -> "Residuals":
        """As `of`, with a weight for each entry (n×P), which is zero for a missing value."""
        values = np.stack([Y, predicted, Y - predicted])
        total_weights = weights.sum(axis=0)
        means = (weights * values).sum(axis=1) / np.where(total_weights > 0, total_weights, 1)
        squares = (weights * np.square(values - means[:, None])).sum(axis=1)
        _, _, residuals = values
        return cls(total_weights, means, squares, (weights * np.abs(residuals)).sum(axis=0))

    def __add__(self, other: "Residuals") -> "Residuals":
        """Merge by the pairwise formulas of Chan, Golub and LeVeque."""
        weight = self.weight + other.weight
        other_share = other.weight / np.where(weight > 0, weight, 1)
        mean_difference = other.means - self.means
        between_squares = self.weight * other_share * mean_difference**2
        return Residuals(
            weight=weight,
            means=self.means + other_share * mean_difference,
            squares=self.squares + other.squares + between_squares,
            absolute_error=self.absolute_error + other.absolute_error,
        )

    def r2(self) -> float:
        """Return R² averaged over the observed outputs, as scikit-learn's `r2_score` gives it."""
        _, _, sse = self._uncentred_squares()
        y_squares, _, _ = self.squares
        # A constant output scores 1 if it is predicted exactly, and otherwise 0.
        if_constant = (sse > 0).astype(float)
        unexplained = np.divide(sse, y_squares, out=if_constant, where=y_squares > 0)
        is_observed = np.broadcast_to(self.weight, unexplained.shape) > 0
        return float(1 - np.average(unexplained, weights=is_observed))

    def diagnostics(self) -> Diagnostics:
        """Return the scores over all entries, with the outputs pooled."""
        output_weights = np.broadcast_to(self.weight, self.means.shape[1])
        total_weight = output_weights.sum()
        y_uncentred, _, sse = self._uncentred_squares().sum(axis=1)

        # Sums of squares about the grand means: those within outputs, plus those between them.
        grand_means = np.average(self.means, axis=1, weights=output_weights, keepdims=True)
        between_outputs = np.square(self.means - grand_means) @ output_weights
        y_total, predicted_total, residual_total = self.squares.sum(axis=1) + between_outputs
        # This follows from var(y - ŷ) = var(y) + var(ŷ) - 2 cov(y, ŷ).
        cross_product = (y_total + predicted_total - residual_total) / 2

        return Diagnostics(
            sse=float(sse),
            rmse=float(np.sqrt(sse / total_weight)),
            mae=float(self.absolute_error.sum() / total_weight),
            r2_correlation=_ratio_or_nan(cross_product**2, y_total * predicted_total),
            r2_uncentered=1 - _ratio_or_nan(sse, y_uncentred),
            r2_centered=1 - _ratio_or_nan(sse, self.squares[0].sum()),
        )

    def _uncentred_squares(self) -> Array:
        return self.squares + self.weight * self.means**2


def _ratio_or_nan(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator > 0 else float("nan")
