"""Between the user's y and the targets that a self-tuning model fits.

Numbers are standardised where the loss allows it, and labels are one-hot. This module takes
scores back to predictions in the units of y, and reports the held-out loss in those units.

`preparation.py` learns it for `AutoKernelRegressor` and `AutoKernelClassifier`.
"""

from dataclasses import dataclass
from typing import NotRequired, Self, TypedDict

import numpy as np

from dask_rff.fit.losses import ClippedLink, Loss, Poisson
from dask_rff.fit.scoring import check_class_labels
from dask_rff.fit.training_rows import ResponseEncoder, TargetSummary, TrainingRows
from dask_rff.tabular.held_out import HeldOutRows
from dask_rff.tabular.rows import EncodedRows
from dask_rff.utils.arrays import Array

# The documented limit. Time and memory grow in proportion to the number of classes.
MAX_CLASSES = 1000
# An extreme of y is a bound, as with censoring, if this share of the rows equal it. A tail that
# merely thins out, by halves, ends in this many equal values with a chance under 1%.
_MIN_SHARE_AT_BOUND = 0.01
_MIN_ROWS_AT_BOUND = 10
_SETTLED_QUANTILE = 0.8
# The deviance of predicting zero is infinite, so a naive forecast has this share of the mean.
_MIN_RELATIVE_MEAN = 0.01
# A new y passes a bound only by more than this relative error, which rounding may cause.
_BOUND_TOLERANCE = 1e-6


class ValidationReport(TypedDict):
    """A fitted model's `validation_`. With several targets, both scores are lists."""

    metric: str
    score: float | list[float]
    # The score of the best constant prediction.
    constant: float | list[float]
    n_rows: int
    split: str
    # For `time=` and numbers, the score of repeating the last season.
    naive: NotRequired[float | list[float]]


@dataclass(frozen=True, eq=False)
class TargetTransform:
    """The scaling of y, with the loss before and after it."""

    user_loss: Loss
    # The same loss for the transformed targets. Huber's delta, for one, is in their units.
    loss: Loss
    scaling: ResponseEncoder
    # The `natural_range` of each numeric target. Labels have none.
    bounds: list[tuple[float, float]]

    @classmethod
    def of(cls, user_loss: Loss, sample: TrainingRows, times: Array) -> Self:
        """Learn the transform from the sample, and refuse labels that cannot be tuned for.

        `times` has a column for each of the sample's dates.
        """
        if sample.classes is not None:
            check_number_of_classes(len(sample.classes), len(sample.y))
        statistics = TargetSummary.of(sample)
        with np.errstate(divide="ignore"):
            loss, scaling = user_loss.prepare(statistics, True)
        if scaling.classes is not None:
            check_class_labels(scaling.classes_with_weight(statistics))
            return cls(user_loss, loss, scaling, [])
        return cls(
            user_loss,
            loss,
            scaling,
            [natural_range(y, times if times.size else None) for y in sample.y.T],
        )

    @property
    def link(self) -> Loss | None:
        """The predictor's inverse link, which also clips numbers to their natural range."""
        if not self.bounds:
            return self.user_loss.predictor_link
        lower, upper = np.transpose(self.bounds)
        return ClippedLink(self.user_loss.predictor_link, lower, upper)

    def inverse(self, Y: Array) -> Array:
        """Return transformed numeric targets (n×P) in the units of y."""
        return Y * self.scaling.unit + self.scaling.centre

    def scores_of_predictions(self, predictions: Array) -> Array:
        """Return the scores (n×P) that predict these numbers. Under a log link none is zero."""
        means = (predictions - self.scaling.centre) / self.scaling.unit
        if isinstance(self.loss, Poisson):
            means = np.maximum(means, _MIN_RELATIVE_MEAN * self.scaling.mean)
        return self.loss.link(means)

    def predictions(self, scores: Array) -> Array:
        """Return the predicted y, or the probability of every class, for these scores (n×P)."""
        link = self.link
        assert link is not None
        if self.bounds:
            return link.mean(self.inverse(scores))
        if scores.shape[1] == 1:
            # Of two classes, the first has the score 0.
            scores = np.pad(scores, ((0, 0), (1, 0)))
        return link.mean(scores)

    def held_out_rows(self, rows: EncodedRows, scores: Array) -> HeldOutRows:
        """Return the targets of these rows beside their predictions, as `held_out_` shows them."""
        if self.bounds:
            y = self.inverse(rows.Y)
        elif rows.Y.shape[1] > 1:
            y = rows.Y.argmax(axis=1)
        else:
            y = rows.Y[:, 0].astype(int)
        return HeldOutRows(y, self.predictions(scores), rows.weights, rows.row_numbers)

    def validation_report(
        self, constant: Array, held_out: EncodedRows, scores: Array, split: str
    ) -> ValidationReport:
        """Score the held-out rows, beside a constant that has these scores (P)."""
        return ValidationReport(
            metric=self.user_loss.metric,
            score=self.metric(held_out, scores),
            constant=self.metric(held_out, np.broadcast_to(constant, scores.shape)),
            n_rows=len(held_out),
            split=split,
        )

    def metric(self, rows: EncodedRows, scores: Array) -> float | list[float]:
        """Return the log loss, or for each target its deviance, RMSE or mean absolute error."""
        power = 2 if self.user_loss.is_quadratic else 1
        if rows.is_classification:
            terms = self.loss.value(rows.Y, scores).sum(axis=1, keepdims=True)
        elif isinstance(self.user_loss, Poisson):
            terms = 2 * self.loss.value(rows.Y, scores)
        else:
            terms = np.abs(self.inverse(rows.Y) - self.predictions(scores)) ** power
        means = np.average(terms, axis=0, weights=rows.weights)
        return np.squeeze(means ** (1 / power)).tolist()


def check_number_of_classes(n_classes: int, n_rows: int | None) -> None:
    if n_classes > MAX_CLASSES:
        raise ValueError(
            f"y has {n_classes:,} classes, and at most {MAX_CLASSES:,} can be tuned "
            "for. If y is not an identifier, use KernelRidgeClassifier."
        )
    if 1 < n_classes == n_rows:
        raise ValueError(
            "Tuning needs rows to hold out, but no two rows have the same label. If y is not "
            "an identifier, use AutoKernelRegressor."
        )


def natural_range(y: Array, times: Array | None = None) -> tuple[float, float]:
    """Return the bounds that y seems unable to pass, which may be infinite.

    A bound is the minimum or maximum if many rows equal it, or else zero if y has one sign. Rows
    near the end of any column of `times` do not count, since y may have only just got there.
    """
    minimum = float(y.min())
    maximum = float(y.max())
    lower = 0.0 if minimum >= 0 else -np.inf
    upper = 0.0 if maximum <= 0 else np.inf
    if times is not None:
        y = y[(times <= np.quantile(times, _SETTLED_QUANTILE, axis=0)).all(axis=1)]
    min_ties = max(_MIN_ROWS_AT_BOUND, _MIN_SHARE_AT_BOUND * len(y))
    if np.count_nonzero(y == minimum) >= min_ties:
        lower = minimum
    if np.count_nonzero(y == maximum) >= min_ties:
        upper = maximum
    return lower, upper


def widened_range(bounds: tuple[float, float], new_y: Array) -> tuple[float, float]:
    """Return the natural range, with each bound that the new values pass replaced by theirs."""
    lower, upper = bounds
    new_lower, new_upper = natural_range(new_y)
    tolerance = _BOUND_TOLERANCE * np.abs(new_y).max()
    if new_y.min() < lower - tolerance:
        lower = new_lower
    if new_y.max() > upper + tolerance:
        upper = new_upper
    return lower, upper
