"""Additive sums that compare responses with predictions, and the scores that follow."""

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
        The sum of squared errors, their root mean, and the mean absolute error.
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
    """Weighted sums for each of P outputs. The 3×P arrays hold y, ŷ and y - ŷ."""

    # One for each output, if y has gaps.
    weight: Any
    means: Array
    squares: Array  # about the means
    absolute_error: Array

    @classmethod
    def of(cls, Y: Array, predicted: Array, weights: Array) -> "Residuals":
        # A row of weight zero may hold a fill value, which must not set the origin of the sums.
        Y, predicted, weights = (values[weights > 0] for values in (Y, predicted, weights))
        weight, error = float(weights.sum()), Y - predicted
        if weight == 0:
            zeros = np.zeros((3, Y.shape[1]))
            return cls(0.0, zeros, zeros, zeros[0])
        parts = [mean_and_squares(values, weights) for values in (Y, predicted, error)]
        means, squares = np.stack(parts, axis=1)
        return cls(weight, means, squares, weights @ np.abs(error))

    @classmethod
    def of_present(cls, Y: Array, predicted: Array, weights: Array) -> "Residuals":
        """As `of`, with a weight for each entry, which is zero for a gap."""
        values, weight = np.stack([Y, predicted, Y - predicted]), weights.sum(axis=0)
        means = (weights * values).sum(axis=1) / np.where(weight > 0, weight, 1)
        squares = (weights * np.square(values - means[:, None])).sum(axis=1)
        return cls(weight, means, squares, (weights * np.abs(values[2])).sum(axis=0))

    def __add__(self, other: "Residuals") -> "Residuals":
        weight = self.weight + other.weight
        share, step = other.weight / np.where(weight > 0, weight, 1), other.means - self.means
        return Residuals(
            weight,
            self.means + share * step,
            self.squares + other.squares + self.weight * share * step**2,
            self.absolute_error + other.absolute_error,
        )

    def r2(self) -> float:
        """R² averaged over the outputs, as scikit-learn's `r2_score` gives it."""
        errors, spread = self._raw_squares()[2], self.squares[0]
        lost = np.divide(errors, spread, out=(errors > 0).astype(float), where=spread > 0)
        return float(1 - np.average(lost, weights=np.broadcast_to(self.weight, lost.shape) > 0))

    def diagnostics(self) -> Diagnostics:
        entries = (weights := np.broadcast_to(self.weight, self.means.shape[1])).sum()
        apart = self.means - np.average(self.means, axis=1, weights=weights, keepdims=True)
        y_squares, _, sse = self._raw_squares().sum(axis=1)
        # Each of y, ŷ and their difference about its own mean over all entries.
        y, fitted, error = self.squares.sum(axis=1) + np.square(apart) @ weights
        return Diagnostics(
            sse=float(sse),
            rmse=float(np.sqrt(sse / entries)),
            mae=float(self.absolute_error.sum() / entries),
            r2_correlation=_ratio(((y + fitted - error) / 2) ** 2, y * fitted),
            r2_uncentered=1 - _ratio(sse, y_squares),
            r2_centered=1 - _ratio(sse, self.squares[0].sum()),
        )

    def _raw_squares(self) -> Array:
        return self.squares + self.weight * self.means**2


def _ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator > 0 else float("nan")
