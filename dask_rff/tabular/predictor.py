"""The frozen function of a self-tuned model, which is saved and sent to workers.

`AutoKernelRegressor` and `AutoKernelClassifier` predict by it. There are n rows and P outputs.
"""

from dataclasses import dataclass

import numpy as np

from dask_rff.fit.predictor import Predictor
from dask_rff.tabular.cells.predictor import Cells
from dask_rff.tabular.columns.codes import CodedEncoding
from dask_rff.tabular.forecasts.predictor import Forecast
from dask_rff.tabular.regions.predictor import Layers
from dask_rff.utils.arrays import Array, Matrix
from dask_rff.utils.saved import saved_as


@saved_as("tabular_predictor", "cells forecast layers")
@dataclass(frozen=True, eq=False)
class TabularPredictor(Predictor):
    """score(u) = z(u) coef' + intercept + cells(u) + layers(u), for an encoded row u.

    The first two terms are the kernel's, as in any `Predictor`. It sees only the encoder's own
    columns. The trees and grids of `cells` also see the codes that follow them.
    """

    encoding: CodedEncoding
    cells: Cells
    # Gives the scores of rows after the last training date, if the table has dates.
    forecast: Forecast | None
    # Regional kernels and trees, if the table was longer than its sample and they helped.
    layers: Layers | None = None

    def scores(self, X: Matrix) -> Array:
        scores = self._scores_without_forecast(X)
        if self.forecast is not None:
            is_future = self.forecast.is_future(X)
            if is_future.any():
                scores[is_future] = self.forecast(self._scores_without_forecast, X[is_future])
        return scores

    def kernel_scores(self, X: Array) -> Array:
        """Return the first two terms alone."""
        return super().scores(X[:, : self.cells.axes.n_kernel_columns])

    def within_training_dates(self, X: Array) -> tuple[Array, Array]:
        """Return X with future rows moved to the dates that their forecasts start from.

        Also return what the forecast adds to the scores of the moved rows (n×P).
        """
        if self.forecast is None or not self.forecast.is_future(X).any():
            return X, np.zeros((len(X), len(self.coef)))
        moved = self.forecast.at_reference_dates(X)
        return moved, self.scores(X) - self._scores_without_forecast(moved)

    def _scores_without_forecast(self, X: Array) -> Array:
        scores = self.kernel_scores(X)
        binned = self.cells.axes(X)
        # Of two classes, only the second has cells.
        fitted_scores = scores[:, -self.cells.n_outputs :]
        fitted_scores += self.cells.scores_of_bins(binned)
        if self.layers is not None:
            fitted_scores += self.layers.scores(X, binned)
        return scores
