"""The frozen function of a self-tuned model, which is saved and sent to workers.

`AutoKernelRegressor` and `AutoKernelClassifier` predict by it. There are n rows and P outputs.
"""

from dataclasses import dataclass

import numpy as np

from dask_rff.fit.predictor import Predictor
from dask_rff.tabular.cells.predictor import Cells
from dask_rff.tabular.columns.codes import CodedEncoding
from dask_rff.tabular.forecasts.format_3 import Format3Forecast
from dask_rff.tabular.forecasts.predictor import SeriesForecast
from dask_rff.tabular.kernel.linear import LinearTerm
from dask_rff.tabular.regions.predictor import Layers
from dask_rff.utils.arrays import Array, Matrix
from dask_rff.utils.saved import saved_as


@saved_as("tabular_predictor", "cells forecast layers linear")
@dataclass(frozen=True, eq=False)
class TabularPredictor(Predictor):
    """score(u) = z(u) coef' + intercept + linear(u) + cells(u) + layers(u).

    u is an encoded row. The first two terms are the kernel's, as in any `Predictor`. It sees only
    the encoder's own columns. The other terms also see the codes that follow them.
    """

    encoding: CodedEncoding
    cells: Cells
    # Gives the scores of rows after the last training date, if the table has dates.
    forecast: SeriesForecast | Format3Forecast | None
    # Regional kernels and trees, if the table was longer than its sample and they helped.
    layers: Layers | None = None
    linear: LinearTerm | None = None

    def scores(self, X: Matrix, binned: Array | None = None) -> Array:
        """Return the scores (n×P) of encoded rows. A caller that has their bins may give them."""
        scores = self.scores_of_binned(X, self.cells.axes(X) if binned is None else binned)
        if self.forecast is not None:
            is_future = self.forecast.is_future(X)
            if is_future.any():
                scores[is_future] = self.forecast(self.scores_without_forecast, X[is_future])
        return scores

    def within_training_dates(self, X: Array) -> tuple[Array, Array]:
        """Return X with future rows moved to the dates that their forecasts start from.

        Also return what the forecast adds to the scores of the moved rows (n×P).
        """
        if self.forecast is None or not self.forecast.is_future(X).any():
            return X, np.zeros((len(X), len(self.coef)))
        moved = self.forecast.at_reference_dates(X)
        return moved, self.scores(X) - self.scores_without_forecast(moved)

    def scores_of_binned(self, X: Array, binned: Array) -> Array:
        """Return the scores without any forecast, for encoded rows whose bins are at hand."""
        scores = super().scores(X[:, : self.cells.axes.n_kernel_columns])
        # Of two classes, only the second has the other terms.
        fitted_scores = scores[:, -self.cells.n_outputs :]
        fitted_scores += self.cells.scores_of_bins(binned)
        if self.linear is not None:
            fitted_scores += self.linear(X)
        if self.layers is not None:
            fitted_scores += self.layers.scores(X, binned)
        return scores

    def scores_without_forecast(self, X: Array) -> Array:
        return self.scores_of_binned(X, self.cells.axes(X))
