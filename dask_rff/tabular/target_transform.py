"""The loss of a self-tuning fit, and the way between its responses and the units of y."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dask_rff.fit.losses import Bounded, Loss, Poisson
from dask_rff.fit.pieces import Piece, Responses, Survey
from dask_rff.fit.scoring import check_class_labels
from dask_rff.tabular.ensemble import Tuned
from dask_rff.tabular.examples import Examples
from dask_rff.tabular.held_out import HeldOutRows
from dask_rff.utils.arrays import Array

_MOST_CLASSES = 1000


@dataclass(frozen=True, eq=False)
class Posing:
    # The loss as the user means it, and as it is for the standardised responses.
    loss: Loss
    posed: Loss
    responses: Responses
    # The natural range of each numeric output.
    bounds: list[tuple[float, float]]

    @classmethod
    def of(cls, loss: Loss, piece: Piece) -> Self:
        if piece.classes is not None and len(piece.classes) > _MOST_CLASSES:
            raise ValueError(
                f"y has {len(piece.classes):,} classes, and at most {_MOST_CLASSES:,} can be tuned "
                "for. If y is not an identifier, use KernelRidgeClassifier."
            )
        if piece.classes is not None and len(piece.classes) == len(piece.y) > 1:
            raise ValueError(
                "Tuning needs rows to hold out, but no two rows have the same label. If y is not "
                "an identifier, use AutoKernelRegressor."
            )
        with np.errstate(divide="ignore"):
            posed, responses = loss.posed(survey := Survey.of(piece), True)
        if responses.classes is not None:
            check_class_labels(responses.weighted_classes(survey))
        bounds = [] if responses.classes else [natural_range(y) for y in piece.y.T]
        return cls(loss, posed, responses, bounds)

    @property
    def link(self) -> Any:
        return (
            Bounded(self.loss.kept, *np.transpose(self.bounds)) if self.bounds else self.loss.kept
        )

    def observed(self, Y: Array) -> Array:
        return Y * self.responses.unit + self.responses.centre

    def predicted(self, scores: Array) -> Array:
        is_binary = not self.bounds and scores.shape[1] == 1
        return self.link.mean(
            np.pad(scores, ((0, 0), (1, 0))) if is_binary else self.observed(scores)
        )

    def held_out(self, rows: Examples, scores: Array) -> HeldOutRows:
        places = rows.Y.argmax(axis=1) if rows.Y.shape[1] > 1 else rows.Y[:, 0].astype(int)
        y = self.observed(rows.Y) if self.bounds else places
        return HeldOutRows(y, self.predicted(scores), rows.weights, rows.row_numbers)

    def validation(self, tuned: Tuned, fitted: Examples) -> dict[str, Any]:
        constant = np.broadcast_to(
            self.posed.constant(fitted.Y, fitted.weights), tuned.scores.shape
        )
        score, baseline = (self._metric(tuned.held_out, own) for own in (tuned.scores, constant))
        return {
            "metric": self.loss.metric,
            "score": score,
            "constant": baseline,
            "n_rows": len(constant),
        }

    def _metric(self, rows: Examples, scores: Array) -> float | list[float]:
        """Return the log loss, or for each output its deviance, mean absolute error or RMSE."""
        power = 2 if self.loss.is_quadratic else 1
        if rows.is_labelled:
            terms = self.posed.value(rows.Y, scores).sum(axis=1, keepdims=True)
        elif isinstance(self.loss, Poisson):
            terms = 2 * self.posed.value(rows.Y, scores)
        else:
            terms = np.abs(self.observed(rows.Y) - self.predicted(scores)) ** power
        return np.squeeze(np.average(terms, axis=0, weights=rows.weights) ** (1 / power)).tolist()


def natural_range(y: Array) -> tuple[float, float]:
    """Return bounds that y seems unable to pass: zero, or an end at which many rows pile up."""
    ends = float(y.min()), float(y.max())
    low, high = (np.count_nonzero(y == end) > 1 + len(y) / 100 for end in ends)
    lowest, highest = 0.0 if ends[0] >= 0 else -np.inf, 0.0 if ends[1] <= 0 else np.inf
    return ends[0] if low else lowest, ends[1] if high else highest


def widened(bounds: tuple[float, float], y: Array) -> tuple[float, float]:
    """Return the natural range, with each bound that these new values pass replaced by theirs."""
    (low, high), own, slack = bounds, natural_range(y), 1e-6 * np.abs(y).max()
    return own[0] if y.min() < low - slack else low, own[1] if y.max() > high + slack else high
