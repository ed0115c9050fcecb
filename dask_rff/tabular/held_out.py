"""The predictions for held-out rows: row by row in memory, and in bins in a saved model.

They are `held_out_` and `held_out_summary_` of `AutoKernelRegressor` and `AutoKernelClassifier`.
"""

from dataclasses import dataclass, fields

import numpy as np
import pandas as pd

from dask_rff.numerics.microaggregation import point_between
from dask_rff.numerics.targets import Targets, class_array
from dask_rff.utils.arrays import Array
from dask_rff.utils.saved import saved_as

# A bin must hide its rows, and this many bins draw a smooth ROC or calibration curve.
_MIN_ROWS_PER_BIN = 10
_MAX_BINS = 200


@saved_as("held_out_summary", "threshold n_rows weight prediction observed rmse")
@dataclass(frozen=True, eq=False)
class HeldOutSummary:
    """Weighted aggregates over bins of the prediction. Each array is outputs × bins.

    For a class, the prediction is its probability and the observation its 0/1 indicator.
    """

    # No prediction in the bin is below this, and none in an earlier bin is above it.
    threshold: Array
    n_rows: Array
    weight: Array
    prediction: Array
    observed: Array
    rmse: Array

    def frame(self, targets: Targets) -> pd.DataFrame:
        """Return `held_out_summary_`, with a row for each output and bin."""
        n_outputs, n_bins = self.n_rows.shape
        if targets.classes is not None:
            outputs = class_array(targets.classes)
        else:
            outputs = np.array(targets.names or range(n_outputs))
        columns = {field.name: getattr(self, field.name).ravel() for field in fields(self)}
        return pd.DataFrame({"output": outputs.repeat(n_bins), **columns})


@saved_as("held_out_rows", "y predictions weights")
@dataclass(frozen=True, eq=False)
class HeldOutRows:
    """These are training data, so they are never written. Only a store of format 3 holds them."""

    # Numbers (n×P), or the position of each row's class (n).
    y: Array
    predictions: Array
    weights: Array
    row_numbers: Array | None = None

    def frame(self, targets: Targets) -> pd.DataFrame:
        """Return `held_out_`, in the order of the rows in their table."""
        if targets.classes is not None:
            columns = {"y": class_array(targets.classes)[self.y]}
            predicted_names = [f"probability_{label}" for label in targets.classes]
        else:
            outputs = targets.names or range(self.y.shape[1])
            suffixes = [""] if targets.flat else [f"_{name}" for name in outputs]
            columns = {f"y{suffix}": y for suffix, y in zip(suffixes, self.y.T, strict=True)}
            predicted_names = [f"prediction{suffix}" for suffix in suffixes]
        columns |= dict(zip(predicted_names, self.predictions.T, strict=True))
        index = None if self.row_numbers is None else pd.Index(self.row_numbers, name="row")
        return pd.DataFrame(columns | {"weight": self.weights}, index).sort_index()

    def summary(self) -> HeldOutSummary:
        """Bin each output's rows by their prediction, with equal numbers of rows in the bins."""
        n_rows, n_outputs = self.predictions.shape
        n_bins = min(n_rows // _MIN_ROWS_PER_BIN, _MAX_BINS)
        edges = np.linspace(0, n_rows, n_bins + 1).astype(int)
        starts = edges[:-1]

        Y = self.y if self.y.ndim == 2 else self.y[:, None] == np.arange(n_outputs)
        order = np.argsort(self.predictions.T, axis=1, kind="stable")
        predictions = np.take_along_axis(self.predictions.T, order, axis=1)
        observed = np.take_along_axis(Y.T, order, axis=1)
        weights = self.weights[order]
        bin_weights = np.add.reduceat(weights, starts, axis=1)

        def bin_means(values: Array) -> Array:
            return np.add.reduceat(weights * values, starts, axis=1) / bin_weights

        threshold = np.full((n_outputs, n_bins), -np.inf)
        inner = starts[1:]
        threshold[:, 1:] = point_between(predictions[:, inner - 1], predictions[:, inner])
        return HeldOutSummary(
            threshold=threshold,
            n_rows=np.tile(np.diff(edges), (n_outputs, 1)),
            weight=bin_weights,
            prediction=bin_means(predictions),
            observed=bin_means(observed),
            rmse=np.sqrt(bin_means(np.square(observed - predictions))),
        )
