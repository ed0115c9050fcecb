"""What the tasks of an iterative fit compute: a survey of y, and then the loss and its gradient."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse

from dask_rff.engine.rows import Rows
from dask_rff.maps.base import FeatureMap, back_project
from dask_rff.maths.losses import Loss
from dask_rff.maths.residuals import Residuals
from dask_rff.maths.targets import Classes, Targets, positions_in, unite
from dask_rff.models.iterative.curvature import RowSample
from dask_rff.routes.base import BackProjector
from dask_rff.summary.provenance import digest
from dask_rff.utils.arrays import Array, Matrix, Precision, RowError, on_host, row_slices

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


def piece_of(targets: Targets, are_counts: bool, rows: Rows) -> Piece:
    (Y, classes), weights = targets.responses(rows.y), rows.weights_or_ones()
    y = Y if classes is None else Y.indices
    if are_counts and (negative := (y.min(axis=1) < 0) & (weights > 0)).any():
        row = int(negative.argmax())
        remedy = "The Poisson loss needs counts or rates, which are at least 0."
        raise RowError(f"y contains the negative value {y[row].min()}", row, remedy)
    used: Any = slice(None) if weights.all() else np.flatnonzero(weights)
    return Piece(rows.start or 0, rows.X[used], y[used], classes, weights[used])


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
    # For numbers, the median of each span that has rows.
    medians: tuple[Array, ...] = ()

    @classmethod
    def of(cls, digests: bool, piece: Piece) -> Self:
        parts = piece.start, on_host(piece.X), piece.y, repr(piece.classes), piece.weights
        rows = int(digest(*parts)[:32], 16) if digests else 0
        if piece.classes is None:
            medians = (np.median(piece.y, axis=0),) if len(piece.y) else ()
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


@dataclass(frozen=True, eq=False)
class Sums:
    """The loss of some rows, its gradient (P×(D + 1)), and each output's total curvature."""

    value: float
    gradient: Array
    curvature: Array
    sample: RowSample | None

    def __sizeof__(self) -> int:
        return self.gradient.nbytes + (0 if self.sample is None else self.sample.X.data.nbytes)

    def to_arrays(self) -> dict[str, Array]:
        arrays = {"value": self.value, "gradient": self.gradient, "curvature": self.curvature}
        if self.sample is not None:
            arrays |= vars(self.sample)
            if scipy.sparse.issparse(X := self.sample.X):
                arrays |= {"X": X.data, "indices": X.indices, "indptr": X.indptr, "shape": X.shape}
        return {name: np.asarray(value) for name, value in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> Self:
        sample, X = None, arrays.get("X")
        if "indptr" in arrays:
            X = scipy.sparse.csr_array((X, arrays["indices"], arrays["indptr"]), arrays["shape"])
        if X is not None:
            threshold = float(arrays["threshold"])
            sample = RowSample(X, arrays["curvatures"], arrays["uniforms"], threshold)
        return cls(float(arrays["value"]), arrays["gradient"], arrays["curvature"], sample)


@dataclass(frozen=True, eq=False)
class GradientTask:
    """Takes a piece to its `Sums` at one point. It holds O(D·P), a strip and a batch of scores."""

    loss: Loss
    responses: Responses
    back_project: BackProjector
    amplitude: float
    # Whether any features that the pieces keep are of this pass's precision.
    takes_kept: bool
    coef: Array
    intercept: Array
    # The rows to draw for a preconditioner, if any.
    sample_size: int
    # Whether all outputs will share one factor, so that only their mean curvature is drawn by.
    is_shared: bool

    def __call__(self, piece: Piece) -> Sums:
        P, D = self.coef.shape
        value, gradient, curvature = 0.0, np.zeros((P, D + 1)), np.zeros(P)
        by_row = np.empty((len(piece.y), 1 if self.is_shared else P))
        with np.errstate(over="ignore", invalid="ignore"):
            for number, (rows, Y, weights) in enumerate(self.responses.batches(piece)):
                kept = piece.strips[number] if piece.strips and self.takes_kept else None
                scores = self._add_gradient(gradient, piece.X[rows], kept, Y, weights)
                value += float((weights @ self.loss.value(Y, scores)).sum())
                second = weights[:, None] * self.loss.curvature(Y, scores)
                curvature += second.sum(axis=0)
                by_row[rows] = second.mean(axis=1, keepdims=True) if self.is_shared else second
            size = self.sample_size
            sample = RowSample.of(piece.X, by_row, piece.start, size) if size else None
        return Sums(value, gradient, curvature, sample)

    def _add_gradient(self, total: Array, X: Matrix, kept: Any, Y: Array, weights: Array) -> Array:
        """Add a batch's gradient to the total, and return its scores."""
        scores, slopes = np.empty((2, *Y.shape))
        # Weights of unit size keep the products inside float32's range.
        shares = (weights / (heaviest := weights.max() or 1.0))[:, None]

        def slope(rows: slice, products: Array) -> Array:
            np.add(products, self.intercept, out=scores[rows])
            return np.multiply(self.loss.slope(Y[rows], scores[rows]), shares[rows], slopes[rows])

        if kept is None:
            total[:, :-1] += heaviest * self.back_project(X, self.coef, slope)
        else:
            total[:, :-1] += heaviest * back_project(kept, self.amplitude, self.coef, slope)
        total[:, -1] += heaviest * slopes.sum(axis=0)
        return scores


def merge_sums(sample_size: int, first: Sums, second: Sums) -> Sums:
    sample = first.sample and second.sample and first.sample.merged(second.sample, sample_size)
    with np.errstate(over="ignore", invalid="ignore"):
        gradient, curvature = first.gradient + second.gradient, first.curvature + second.curvature
    return Sums(first.value + second.value, gradient, curvature, sample)
