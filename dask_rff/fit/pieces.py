"""The pieces of the rows that a fit by passes works on, and what it first learns of their y."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from dask_rff.features.base import FeatureMap
from dask_rff.numerics.microaggregation import central_mean
from dask_rff.numerics.residuals import Residuals
from dask_rff.numerics.targets import Classes, positions_in, unite
from dask_rff.utils.arrays import Array, Matrix, Precision, row_slices
from dask_rff.utils.saved import saved_as

# A task holds the scores of about this many rows times outputs at once, and of no more rows.
_BATCH_SCORES, _BATCH_ROWS = 2**16, 4096


class Piece(NamedTuple):
    """A span's rows of weight above zero, as every pass takes them."""

    start: int
    X: Matrix
    # Numbers (n×P), or each row's position among `classes`, which are this span's own.
    y: Array
    classes: Classes | None
    weights: Array
    # The strips of features of each batch of rows, if they are kept.
    strips: list[list[tuple[slice, Array]]] | None = None

    def weighted(self) -> "Piece":
        """Return the piece without its rows of weight zero."""
        return self if self.weights.all() else self.rows(np.flatnonzero(self.weights))

    def rows(self, which: Array | slice) -> "Piece":
        return self._replace(X=self.X[which], y=self.y[which], weights=self.weights[which])

    def kept_strips(self, batch: int, precision: Precision) -> list[tuple[slice, Array]] | None:
        """Return a batch's features, if they were kept in this precision."""
        strips = self.strips[batch] if self.strips else None
        return strips if strips and strips[0][1].dtype == precision else None


def with_features(feature_map: FeatureMap, precision: Precision, piece: Piece) -> Piece:
    strips = [
        [(rows, Z.copy()) for rows, Z in feature_map.strips(piece.X[batch], precision)]
        for batch in _batches(piece)
    ]
    return piece._replace(strips=strips)


def _batches(piece: Piece) -> list[slice]:
    P = piece.y.shape[1] if piece.classes is None else len(piece.classes)
    return row_slices(len(piece.y), min(max(64, _BATCH_SCORES // max(P, 1)), _BATCH_ROWS))


@dataclass(frozen=True, eq=False)
class Survey:
    """The weight of each class, or the moments of numbers; and a digest of the rows, if asked."""

    classes: dict[Any, float] | None
    numbers: Residuals | None
    rows: int
    # For numbers, the microaggregated median of each span that has rows.
    medians: tuple[Array, ...] = ()

    @classmethod
    def of(cls, piece: Piece, rows: int = 0) -> Self:
        if piece.classes is None:
            medians = (central_mean(piece.y),) if len(piece.y) else ()
            return cls(None, Residuals.of(piece.y, piece.y, piece.weights), rows, medians)
        totals = np.bincount(piece.y, piece.weights, len(piece.classes))
        return cls(dict(zip(piece.classes, totals.tolist(), strict=True)), None, rows)

    def __add__(self, other: "Survey") -> "Survey":
        if self.classes is None or other.classes is None:
            assert self.numbers is not None
            assert other.numbers is not None
            medians = self.medians + other.medians
            return Survey(None, self.numbers + other.numbers, self.rows + other.rows, medians)
        labels = unite(tuple(self.classes), tuple(other.classes))
        totals = {c: self.classes.get(c, 0.0) + other.classes.get(c, 0.0) for c in labels}
        return Survey(totals, None, self.rows + other.rows)


@saved_as("responses", "mean weight centre unit classes class_weights")
@dataclass(frozen=True, eq=False)
class Responses:
    """How a piece's y becomes the Y of the loss: standardised numbers, or one-hot labels."""

    # The weighted mean of Y, or for the Huber loss its median, and the weight of all rows.
    mean: Array
    weight: float
    centre: Array | float = 0.0
    unit: Array | float = 1.0
    classes: Classes | None = None
    class_weights: Array | None = None

    def weighted_classes(self, survey: Survey) -> Classes:
        """Return the classes that have some weight."""
        assert survey.classes is not None
        assert self.class_weights is not None
        pairs = zip(survey.classes.items(), self.class_weights, strict=True)
        return tuple(label for (label, total), factor in pairs if total * factor)

    def whole(self, piece: Piece) -> tuple[Array, Array]:
        """Return the Y and the weights of all the rows of a piece."""
        parts = [own[1:] for own in self.batches(piece)] or [
            (np.empty((0, len(self.mean))), piece.weights)
        ]
        return np.vstack([Y for Y, _ in parts]), np.concatenate([weights for _, weights in parts])

    def batches(self, piece: Piece) -> Iterator[tuple[slice, Array, Array]]:
        """Yield some rows at a time, with their Y and their weights."""
        P = len(self.mean)
        if self.classes is None or self.class_weights is None:
            for rows in _batches(piece):
                yield rows, (piece.y[rows] - self.centre) / self.unit, piece.weights[rows]
            return
        codes = positions_in(self.classes, piece.classes or ())[piece.y]
        # Of two classes, only the second has a score.
        scored = np.arange(len(self.classes))[-P:]
        for rows in _batches(piece):
            Y = (codes[rows, None] == scored).astype(float)
            yield rows, Y, piece.weights[rows] * self.class_weights[codes[rows]]
