"""One task of a gradient pass: the loss of some rows, its gradient, and a sample of those rows.

A row's *scores* are z(x) @ coef.T + intercept, one for each of P outputs, and its *curvature* is
its weight times the second derivative of its loss by a score. `glm/objective.py` runs a
`GradientTask` on each task's `TrainingRows`, merges the `GradientSums`, and adds the penalty.

This serves `KernelRegressor` and `KernelClassifier`. D is the number of features.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np
import scipy.sparse

from dask_rff.features.base import ScoreGradient, back_project
from dask_rff.fit.losses import Loss
from dask_rff.fit.training_rows import ResponseEncoder, TrainingRows
from dask_rff.linear.glm.preconditioner import PrioritySample
from dask_rff.numerics.reduction import NamedArrays
from dask_rff.utils.arrays import Array, Matrix, Precision

# Takes rows X, coefficients and a function f to f(Z @ coef.T)' Z, computing each feature once.
# `FeatureMap.back_project` does so on the CPU.
GradientKernel: TypeAlias = Callable[[Matrix, Array, ScoreGradient], Array]


@dataclass(frozen=True, eq=False)
class GradientSums:
    """Weighted sums over some rows, at one point."""

    loss: float
    # P×(D + 1), with the intercepts last.
    gradient: Array
    # P.
    curvature: Array
    # The rows for a new preconditioner, if one was asked for.
    sample: PrioritySample | None

    def __sizeof__(self) -> int:
        # Dask schedules and spills results by this size.
        sample_bytes = 0 if self.sample is None else self.sample.X.data.nbytes
        return self.gradient.nbytes + sample_bytes

    def merge(self, other: Self, sample_size: int) -> Self:
        """Return the sums over the rows of both, with up to `sample_size` sampled rows."""
        sample = None
        if self.sample is not None and other.sample is not None:
            sample = self.sample.merge(other.sample, sample_size)
        # Too long a trial step may overflow. The line search then rejects it.
        with np.errstate(over="ignore", invalid="ignore"):
            gradient = self.gradient + other.gradient
            curvature = self.curvature + other.curvature
        return type(self)(self.loss + other.loss, gradient, curvature, sample)

    def to_arrays(self) -> NamedArrays:
        """Return the arrays that a checkpoint stores. Their names are part of its format."""
        arrays = {
            "value": np.asarray(self.loss),
            "gradient": self.gradient,
            "curvature": self.curvature,
        }
        sample = self.sample
        if sample is None:
            return arrays
        arrays["curvatures"] = sample.curvatures
        arrays["uniforms"] = sample.uniforms
        arrays["threshold"] = np.asarray(sample.threshold)
        if scipy.sparse.issparse(sample.X):
            arrays["X"] = sample.X.data
            arrays["indices"] = sample.X.indices
            arrays["indptr"] = sample.X.indptr
            arrays["shape"] = np.asarray(sample.X.shape)
        else:
            arrays["X"] = np.asarray(sample.X)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> Self:
        """Invert `to_arrays`."""
        sample = None
        if "X" in arrays:
            X = arrays["X"]
            if "indptr" in arrays:
                csr_parts = (X, arrays["indices"], arrays["indptr"])
                X = scipy.sparse.csr_array(csr_parts, shape=arrays["shape"])
            threshold = float(arrays["threshold"])
            sample = PrioritySample(X, arrays["curvatures"], arrays["uniforms"], threshold)
        return cls(float(arrays["value"]), arrays["gradient"], arrays["curvature"], sample)


@dataclass(frozen=True, eq=False)
class GradientTask:
    """Takes the rows of one task to its `GradientSums`.

    Beside those rows, it holds O(D·P) numbers, a few rows of Z and one batch of scores.
    """

    loss: Loss
    # Converts the rows' y to the Y of the loss: standardised numbers, or one-hot labels.
    responses: ResponseEncoder
    kernel: GradientKernel
    # Cached features are stored without this constant factor of the map.
    amplitude: float
    # Cached features are used only if they have this precision.
    precision: Precision
    # The point at which to evaluate: P×D coefficients of the map that tasks compute, and P.
    coef: Array
    intercept: Array
    # The number of rows to sample for a preconditioner, or 0 for none.
    sample_size: int
    # Whether one factor will serve all outputs, so that rows are sampled by their mean curvature.
    shares_factor: bool

    def __call__(self, task_rows: TrainingRows) -> GradientSums:
        n_scores, n_components = self.coef.shape
        loss = 0.0
        gradient = np.zeros((n_scores, n_components + 1))
        total_curvature = np.zeros(n_scores)
        row_curvatures = np.empty((len(task_rows.y), 1 if self.shares_factor else n_scores))
        sample = None

        # Too long a trial step may overflow. The line search then rejects it.
        with np.errstate(over="ignore", invalid="ignore"):
            for batch_number, (rows, Y, weights) in enumerate(
                self.responses.encode_batches(task_rows)
            ):
                cached_strips = task_rows.cached_strips(batch_number, self.precision)
                scores = self._add_gradient(gradient, task_rows.X[rows], cached_strips, Y, weights)
                loss += float((weights @ self.loss.value(Y, scores)).sum())
                curvatures = weights[:, None] * self.loss.hessian(Y, scores)
                total_curvature += curvatures.sum(axis=0)
                if self.shares_factor:
                    curvatures = curvatures.mean(axis=1, keepdims=True)
                row_curvatures[rows] = curvatures
            if self.sample_size:
                sample = PrioritySample.draw(
                    task_rows.X, row_curvatures, task_rows.start, self.sample_size
                )
        return GradientSums(loss, gradient, total_curvature, sample)

    def _add_gradient(
        self,
        gradient: Array,
        X: Matrix,
        cached_strips: list[tuple[slice, Array]] | None,
        Y: Array,
        weights: Array,
    ) -> Array:
        """Add one batch's terms to `gradient` in place, and return its scores (n×P).

        Features are handled a *strip* of a few rows at a time, so that one computation of them
        serves both the scores and the gradient. `cached_strips` holds them if they were cached.
        """
        scores = np.empty(Y.shape)
        score_gradients = np.empty(Y.shape)
        # Weights of at most 1 keep the products inside float32's range.
        max_weight = weights.max() or 1.0
        relative_weights = (weights / max_weight)[:, None]

        def differentiate(strip: slice, products: Array) -> Array:
            """Record a strip's scores, and return the weighted gradient of the loss by them."""
            np.add(products, self.intercept, out=scores[strip])
            unweighted = self.loss.gradient(Y[strip], scores[strip])
            return np.multiply(unweighted, relative_weights[strip], out=score_gradients[strip])

        if cached_strips is None:
            coef_gradient = self.kernel(X, self.coef, differentiate)
        else:
            coef_gradient = back_project(cached_strips, self.amplitude, self.coef, differentiate)
        gradient[:, :-1] += max_weight * coef_gradient
        gradient[:, -1] += max_weight * score_gradients.sum(axis=0)
        return scores
