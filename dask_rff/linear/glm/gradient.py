"""What a task of a gradient pass computes from its piece of the rows."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy.sparse

from dask_rff.features.base import back_project
from dask_rff.fit.losses import Loss
from dask_rff.fit.pieces import Piece, Responses
from dask_rff.linear.glm.preconditioner import RowSample
from dask_rff.utils.arrays import Array, Matrix, Precision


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
    # As `FeatureMap.back_project`, on some route.
    back_project: Any
    amplitude: float
    precision: Precision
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
                kept = piece.kept_strips(number, self.precision)
                scores = self._add_gradient(gradient, piece.X[rows], kept, Y, weights)
                value += float((weights @ self.loss.value(Y, scores)).sum())
                second = weights[:, None] * self.loss.hessian(Y, scores)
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
            return np.multiply(
                self.loss.gradient(Y[rows], scores[rows]), shares[rows], slopes[rows]
            )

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
