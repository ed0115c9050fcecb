"""Prediction intervals: a model of the residuals' size, and a multiple of it that is calibrated.

Both come from rows that were held out. The multiple is that of conformal prediction (Vovk,
Gammerman and Shafer 2005), with each row's size predicted by a model that has not seen it.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dask_rff.fit.tuning.recipe import Path, Tuned, best_penalty, built
from dask_rff.maps.nystrom import NystromFeatures
from dask_rff.predictor import Predictor
from dask_rff.utils.arrays import Array
from dask_rff.utils.saved import saved_as

_LANDMARKS, _KNOTS, _N_FOLDS = 128, 64, 3


@saved_as("noise_model", "model factors knots ratios shares non_negative")
@dataclass(frozen=True, eq=False)
class Noise:
    # Predicts the size of a residual, up to a factor, from a row and its prediction's rank.
    model: Predictor
    factors: Array
    knots: Array
    # The held-out residuals over their predicted sizes, ascending, and their running share.
    ratios: Array
    shares: Array
    # Whether no held-out y was below zero, in which case no bound is.
    non_negative: bool

    @classmethod
    def of(cls, tuned: Tuned) -> Self:
        rows, factors = tuned.held_out, 1 / tuned.lengths
        factors = factors / (np.sqrt((rows.X * factors).var(axis=0).sum()) or 1.0)
        knots = np.unique(np.quantile(tuned.predicted, np.linspace(0, 1, _KNOTS)))
        sizes, weights = np.abs(rows.y - tuned.predicted), rows.weights / rows.weights.mean()
        # The floor keeps the Poisson loss from a model without residuals, or from chasing zeros.
        y = sizes / (np.average(sizes, weights=weights) or 1.0) + 0.01
        rows = replace(
            rows, X=_inputs(rows.X, tuned.predicted, factors, knots), y=y, weights=weights
        )
        small = NystromFeatures(_LANDMARKS, gamma=0.25, kernel="matern", whiten="damped")
        features = built(small, rows.X)
        folds = np.arange(len(rows)) % _N_FOLDS
        paths = [Path("poisson", features, rows[folds != k], rows[folds == k]) for k in set(folds)]
        penalty, predicted = best_penalty(paths, 1.0)
        model = Path("poisson", features, rows, rows).fitted(penalty)
        dealt = np.argsort(folds, kind="stable")
        order = np.argsort(ratios := sizes[dealt] / predicted)
        # A new row counts as one more, of average weight, whose ratio might be the largest.
        shares = weights[dealt][order].cumsum() / (len(y) + 1)
        return cls(model, factors, knots, ratios[order], shares, bool(tuned.held_out.y.min() >= 0))

    def intervals(self, predict: Predictor, coverage: float) -> "Intervals":
        if (rank := int(np.searchsorted(self.shares, coverage - 1e-12))) == len(self.shares):
            raise ValueError(
                f"coverage={coverage} cannot be calibrated on the {len(self.shares):,} rows that "
                f"were held out, which allow at most {np.floor(1e4 * self.shares[-1]) / 1e4}."
            )
        size, multiple = self.model, self.ratios[rank]
        lowest = 0.0 if self.non_negative else -np.inf
        return Intervals(predict, size, self.factors, self.knots, multiple, lowest)


@dataclass(frozen=True, eq=False)
class Intervals:
    """Takes encoded rows to their lower and upper bounds."""

    predict: Predictor
    size: Predictor
    factors: Array
    knots: Array
    multiple: float
    lowest: float

    def __call__(self, X: Array) -> Array:
        return self._around(self.predict.single_output(X), X)

    def after_predictions(self, X: Array) -> Array:
        """Return each row's prediction, and then its bounds."""
        centres = self.predict.single_output(X)
        return np.column_stack([centres, self._around(centres, X)])

    def _around(self, centres: Array, X: Array) -> Array:
        reach = self.multiple * self.size.single_output(
            _inputs(X, centres, self.factors, self.knots)
        )
        return np.maximum(np.column_stack([centres - reach, centres + reach]), self.lowest)


def _inputs(X: Array, predicted: Array, factors: Array, knots: Array) -> Array:
    """Return the rows and the ranks of their predictions, each with a total variance of 1."""
    ranks = np.interp(predicted, knots, np.linspace(0, np.sqrt(12), len(knots)))
    return np.column_stack([X * factors, ranks])
