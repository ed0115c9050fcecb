"""Search scores other than the squared error, such as accuracy, which take one more pass.

Only the squared error can be computed from a fold's cross-products. For any other metric,
`search/method.py` keeps every candidate's fit without each fold, and reads the rows again. A
`FoldScorer` then predicts each row by the fits that left out its fold.

P is the number of outputs.

This is part of `GramSearchCV`.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from dask_rff.engine.rows import Rows
from dask_rff.fit.predictor import Predictor
from dask_rff.linear.search.folds import FoldName, Folds
from dask_rff.numerics.targets import Targets, class_array
from dask_rff.utils.arrays import Array, Matrix, dense

# Takes y and its predictions to a value for each row, or for each row and output.
RowMetric: TypeAlias = Callable[[Array, Array], Array]


def parse_scoring(scoring: Any, *, has_labels: bool) -> RowMetric | None:
    """Return the score of each row that `scoring` asks for, where higher is better.

    Returns None for minus the squared error, which needs no pass over the rows.
    """
    metrics: dict[str | None, RowMetric | None] = {None: None, "neg_mean_squared_error": None}
    if has_labels:
        metrics["accuracy"] = np.equal
    else:
        metrics["neg_mean_absolute_error"] = partial(_negate_loss, _absolute_error)

    is_name = scoring is None or isinstance(scoring, str)
    if is_name and scoring in metrics:
        return metrics[scoring]
    if not _takes_two_arguments(scoring):
        raise ValueError(
            f"scoring must be one of {list(metrics)} for this estimator, or a function "
            f"loss(y, predicted) that returns the loss of each row; got {scoring!r}. A score that "
            "is not a mean over rows needs scikit-learn's GridSearchCV."
        )
    return partial(_negate_loss, scoring)


def _takes_two_arguments(function: Any) -> bool:
    """Whether this can be called as loss(y, predicted). A scikit-learn scorer takes three."""
    try:
        inspect.signature(function).bind("y", "predicted")
    except TypeError:
        return False
    return True


def _negate_loss(loss: RowMetric, y: Array, predicted: Array) -> Array:
    return -np.asarray(loss(y, predicted), dtype=float)


def _absolute_error(y: Array, predicted: Array) -> Array:
    return np.abs(y - predicted)


@dataclass(frozen=True, eq=False)
class FoldScorer:
    """The task of the scoring pass. The results of the tasks add up."""

    metric: RowMetric
    folds: Folds
    targets: Targets
    # For each fold, a predictor for each feature map. It holds the fits without that fold of all
    # the candidates on that map, with their P outputs side by side, so features are computed once.
    predictors: dict[FoldName, list[Predictor]]
    n_outputs: int
    n_candidates: int

    def __call__(self, rows: Rows) -> Array:
        """Return folds × (candidates + 1): the weighted sums of scores, then the total weight."""
        names, fold_of_row = self.folds.assign(rows)
        weights = rows.weights_or_ones()
        Y, _ = self.targets.responses(rows.y)
        sums = np.zeros((len(self.predictors), self.n_candidates + 1))
        for fold_index, name in enumerate(names):
            in_fold = np.flatnonzero((fold_of_row == fold_index) & (weights > 0))
            # Rows that only train have no predictors.
            if name not in self.predictors or len(in_fold) == 0:
                continue
            fold_X = rows.X[in_fold]
            fold_Y = Y[in_fold]
            fold_weights = weights[in_fold]
            score_sums = [
                self._sum_scores(predictor, fold_X, fold_Y, fold_weights)
                for predictor in self.predictors[name]
            ]
            position = self.folds.names.index(name)
            sums[position, :-1] = np.concatenate(score_sums)
            sums[position, -1] = fold_weights.sum()
        return sums

    def _sum_scores(self, predictor: Predictor, X: Matrix, Y: Matrix, weights: Array) -> Array:
        """Return the weighted sum of the rows' scores, for each candidate in this predictor."""
        n_candidates = len(predictor.coef) // self.n_outputs
        totals = np.zeros(n_candidates)
        for batch in predictor.batches(X):
            y = self._in_form_of_y(dense(Y[batch]))
            outputs_by_candidate = np.split(predictor.outputs(X[batch]), n_candidates, axis=1)
            for candidate, outputs in enumerate(outputs_by_candidate):
                predicted = self._in_form_of_y(outputs)
                totals[candidate] += weights[batch] @ self._score_rows(y, predicted)
        return totals

    def _in_form_of_y(self, outputs: Array) -> Array:
        """Convert n×P outputs to the form of the user's y: labels, a vector or a matrix."""
        if self.targets.classes is not None:
            return class_array(self.targets.classes)[outputs.argmax(axis=1)]
        return outputs[:, 0] if self.targets.flat else outputs

    def _score_rows(self, y: Array, predicted: Array) -> Array:
        """Return each row's score, averaged over the outputs. Refuses a malformed metric."""
        scores = self.metric(y, predicted)
        if scores.shape not in (y.shape, y.shape[:1]):
            raise ValueError(
                f"scoring must return the loss of each row, but for y of shape {y.shape} it gave "
                f"shape {scores.shape}. Leave out the mean, as in `lambda y, p: abs(y - p)`."
            )
        if not np.isfinite(scores).all():
            row = np.argwhere(~np.isfinite(scores))[0, 0]
            raise ValueError(
                f"scoring gave no finite loss for y={y[row]} and the prediction {predicted[row]}."
            )
        return scores.reshape(len(y), -1).mean(axis=1)
