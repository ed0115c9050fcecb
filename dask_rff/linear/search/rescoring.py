"""Scores that no summary can give: one more pass, in which each row meets its own fold's fits."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from dask_rff.engine.rows import Rows
from dask_rff.fit.predictor import Predictor
from dask_rff.linear.search.folds import Folds
from dask_rff.numerics.targets import Targets, class_array
from dask_rff.utils.arrays import Array, dense

# Takes y and its predictions to a score for each row, or for each row and output.
RowScore: TypeAlias = Callable[[Array, Array], Array]


def _minus(loss: RowScore, y: Array, predicted: Array) -> Array:
    return -np.asarray(loss(y, predicted), dtype=float)


def _absolute_error(y: Array, predicted: Array) -> Array:
    return np.abs(y - predicted)


def row_score(scoring: Any, is_labelled: bool) -> RowScore | None:
    """Return the score that `scoring` asks for, or None if the summaries give it."""
    named: dict[str | None, RowScore | None] = {None: None, "neg_mean_squared_error": None}
    if is_labelled:
        named["accuracy"] = np.equal
    else:
        named["neg_mean_absolute_error"] = partial(_minus, _absolute_error)
    if (scoring is None or isinstance(scoring, str)) and scoring in named:
        return named[scoring]
    try:
        inspect.signature(scoring).bind("y", "predicted")
    except TypeError:
        raise ValueError(
            f"scoring must be one of {list(named)} for this estimator, or a function "
            f"loss(y, predicted) that returns the loss of each row; got {scoring!r}. A score that "
            "is no mean over rows needs scikit-learn's GridSearchCV."
        ) from None
    return partial(_minus, scoring)


@dataclass(frozen=True, eq=False)
class FoldScorer:
    """Sums the rows' weighted scores for each fold and candidate, and last the weights."""

    score: RowScore
    folds: Folds
    targets: Targets
    # For each fold, each family's fits without that fold, with the outputs of all side by side.
    fits: dict[Any, list[Predictor]]
    n_outputs: int
    n_candidates: int

    def __call__(self, rows: Rows) -> Array:
        (names, codes), weights = self.folds.of(rows), rows.weights_or_ones()
        Y = self.targets.responses(rows.y)[0]
        sums = np.zeros((len(self.fits), self.n_candidates + 1))
        for code, name in enumerate(names):
            members = np.flatnonzero((codes == code) & (weights > 0))
            if name in self.fits and len(members):
                X, total = rows.X[members], sums[self.folds.names.index(name)]
                own = Y[members], weights[members]
                total[:-1] = np.concatenate([self._sums(fit, X, *own) for fit in self.fits[name]])
                total[-1] = weights[members].sum()
        return sums

    def _sums(self, fit: Predictor, X: Any, Y: Any, weights: Array) -> Array:
        total = np.zeros(len(fit.coef) // self.n_outputs)
        for rows in fit.steps(X):
            y, outputs = self._as_given(dense(Y[rows])), fit.outputs(X[rows])
            for number, own in enumerate(np.split(outputs, len(total), axis=1)):
                total[number] += weights[rows] @ self._checked(y, self._as_given(own))
        return total

    def _as_given(self, outputs: Array) -> Array:
        """Return outputs in the form of y: labels, a vector or a matrix."""
        if self.targets.classes is not None:
            return class_array(self.targets.classes)[outputs.argmax(axis=1)]
        return outputs[:, 0] if self.targets.flat else outputs

    def _checked(self, y: Array, predicted: Array) -> Array:
        scores = self.score(y, predicted)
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
