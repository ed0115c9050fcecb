"""The preconditioner of L-BFGS: Cholesky factors of Hessians that are estimated from a sample.

For one output, the Hessian of the penalised loss is Σ h z'z + penalty·I over all rows. Here z is a
row's features, and its *curvature* h is its weight times the second derivative of its loss. Tasks
draw a `PrioritySample`, which favours rows of large h, during a gradient pass (`glm/gradient.py`).
`glm/objective.py` then builds the `Preconditioner` from it. Terms between outputs are ignored.

A preconditioner changes how fast the solver converges, and not where to, so it may be rough.

There are P outputs and D features. Each output has its own Cholesky factor, unless the curvature is
the same for all of them, or `glm/cost_model.py` finds P factors too large. Then all share one.

A feature map is z = raw(x) @ mixing. The *mixing* is an optional last matrix, such as the whitening
of Nyström features. The *amplitude* is a constant factor of raw(x), such as √(2/D) for Fourier
features, which is left out when they are evaluated and applied to their sums.

This serves `KernelRegressor` and `KernelClassifier`, and the self-tuning models that build on them.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dask_rff.features.base import FeatureMap
from dask_rff.numerics import lapack
from dask_rff.numerics.draws import hash_integers
from dask_rff.numerics.precision import JITTER_EPSILONS, MAX_PENALTY_INFLATION
from dask_rff.utils.arrays import (
    Array,
    Matrix,
    Precision,
    on_host,
    row_slices,
    spaced_rows,
    stacked,
)

# The random bits that a float64 can hold.
_MANTISSA_BITS = 53
# Keeps a divisor above zero.
_TINY = 1e-300

# The constants below are heuristics.

# The sampled rows whose features are held at once.
HESSIAN_BLOCK_ROWS = 1024
# The rows from which a first estimate of the mean of the features is made.
_N_SHIFT_ROWS = 64
# Directions that the sample misses get this share of the curvature of one sampled row.
_DAMPING = 0.2
# No output's total curvature counts as less than this share of the mean.
_MIN_RELATIVE_CURVATURE = 1e-12
# The factor by which the jitter grows after a Cholesky factorisation fails.
_JITTER_GROWTH = 30


@dataclass(frozen=True, eq=False)
class PrioritySample:
    """The rows of highest priority, which is a row's curvature divided by a uniform random number.

    This is priority sampling (Duffield, Lund and Thorup 2007). It needs no total beforehand, and
    gives the same rows in whatever order the samples of the tasks are merged.
    """

    X: Matrix
    # n × (number of Cholesky factors): a column for each output, or one for all. A row's priority
    # follows from its largest entry.
    curvatures: Array
    # Each row's random number, in (0, 1].
    uniforms: Array
    # The highest priority among the rows that were left out, or 0 if none was.
    threshold: float = 0.0

    @classmethod
    def draw(cls, X: Matrix, curvatures: Array, first_row: int, size: int) -> Self:
        """Sample up to `size` of these rows, which are numbered from `first_row` in the input."""
        row_numbers = first_row + np.arange(len(curvatures))
        # A hash of the row's number, so that any worker draws the same value.
        bits = hash_integers(row_numbers, seed=0) >> np.uint64(64 - _MANTISSA_BITS)
        uniforms = (bits + 1.0) / 2.0**_MANTISSA_BITS
        return cls(on_host(X), curvatures, uniforms)._keep_highest(size)

    def merge(self, other: Self, size: int) -> Self:
        """Return the sample of up to `size` rows that the rows behind both would have given."""
        union = type(self)(
            X=stacked([self.X, other.X]),
            curvatures=np.concatenate([self.curvatures, other.curvatures]),
            uniforms=np.concatenate([self.uniforms, other.uniforms]),
            threshold=max(self.threshold, other.threshold),
        )
        return union._keep_highest(size)

    @property
    def weights(self) -> Array:
        """The weights, shaped as `curvatures`, that give unbiased estimates of sums over all rows.

        A row of curvature h is drawn with the probability min(1, h / threshold), so its weight is
        max(h, threshold). It counts only for the columns in which it passes the threshold.
        """
        is_drawn = self.curvatures / self.uniforms[:, None] > self.threshold
        return np.maximum(self.curvatures, self.threshold) * is_drawn

    def _keep_highest(self, size: int) -> Self:
        """Return the `size` rows of highest priority, and raise the threshold to the next one's."""
        priorities = self.curvatures.max(axis=1) / self.uniforms
        threshold = self.threshold
        if len(priorities) > size:
            first_left_out = -size - 1
            threshold = max(threshold, np.partition(priorities, first_left_out)[first_left_out])
        rows = np.flatnonzero(priorities > threshold)
        return type(self)(self.X[rows], self.curvatures[rows], self.uniforms[rows], threshold)


@dataclass(frozen=True, eq=False)
class Preconditioner:
    """Multiplies a gradient of P×(D + 1), with the intercepts last, by an inverse Hessian.

    The features are centred about their curvature-weighted mean, which decouples the intercept
    from the coefficients. There are F Cholesky factors: one for each output, or one for all.
    """

    # F lower Cholesky factors (D×D), each of a Hessian divided by its entry of `scales`.
    factors: list[Array]
    # F×D. Zeros for a model without intercepts.
    feature_means: Array
    # F total curvatures. Dividing by them keeps the factors inside float32's range.
    scales: Array
    # P reciprocals of the intercepts' curvatures. Zeros for a model without intercepts.
    inverse_intercept_curvatures: Array

    @classmethod
    def build(
        cls,
        feature_map: FeatureMap,
        sample: PrioritySample,
        total_curvatures: Array,
        *,
        penalty: float,
        centred: bool,
        precision: Precision,
    ) -> Self:
        """Estimate the Hessians from the sample, and factorise them in this precision.

        `total_curvatures` (P) are the exact sums over all rows. `centred` says whether the model
        has intercepts.
        """
        floor = _MIN_RELATIVE_CURVATURE * total_curvatures.mean()
        total_curvatures = np.maximum(total_curvatures, floor)
        n_factors = sample.curvatures.shape[1]
        scales = total_curvatures.reshape(n_factors, -1).mean(axis=1)
        weights = sample.weights / scales

        jitter = JITTER_EPSILONS * float(np.finfo(precision).eps)
        is_retry = False
        while True:
            hessians, means = _weighted_cross_products(
                feature_map, sample.X, weights, centred=centred, precision=precision
            )
            if is_retry:
                _decouple_cancelled_features(hessians)
            if _factorise_in_place(hessians, scales, penalty, sample.threshold, jitter):
                break
            # The failure has overwritten the matrices. They are freed before new ones are made.
            del hessians
            jitter *= _JITTER_GROWTH
            is_retry = True

        inverse_curvatures = 1 / total_curvatures if centred else np.zeros_like(total_curvatures)
        return cls(hessians, means, scales, inverse_curvatures)

    def __call__(self, gradient: Array) -> Array:
        intercept_gradient = gradient[:, -1]
        centred_gradient = gradient[:, :-1] - intercept_gradient[:, None] * self.feature_means

        # Rows of unit size stay inside float32's range.
        row_sizes = np.maximum(np.abs(centred_gradient).max(axis=1), _TINY)
        rows_by_factor = np.split(centred_gradient / row_sizes[:, None], len(self.factors))
        solutions = [
            _cholesky_solve(factor, rows)
            for factor, rows in zip(self.factors, rows_by_factor, strict=True)
        ]
        coef_step = np.vstack(solutions) * (row_sizes / self.scales)[:, None]

        # Convert the intercept back to that of the uncentred features.
        centred_intercept_step = intercept_gradient * self.inverse_intercept_curvatures
        intercept_step = centred_intercept_step - np.vecdot(coef_step, self.feature_means)
        return np.column_stack([coef_step, intercept_step])


def _cholesky_solve(factor: Array, rows: Array) -> Array:
    """Return rows (L L')⁻¹ for the lower triangular factor L."""
    half_solved = lapack.solve_lower(factor, rows, b"N")
    return lapack.solve_lower(factor, half_solved, b"T")


def _decouple_cancelled_features(hessians: list[Array]) -> None:
    """Leave only a non-negative diagonal entry for each feature whose variance is not positive.

    Centring has cancelled all of such a feature's digits, so its row and column are rounding
    error. The jitter is relative to the diagonal, and so could never outweigh them.
    """
    for hessian in hessians:
        cancelled = np.flatnonzero(hessian.diagonal() <= 0)
        rounding_errors = np.abs(hessian[cancelled, cancelled])
        hessian[cancelled, :] = 0
        hessian[:, cancelled] = 0
        hessian[cancelled, cancelled] = rounding_errors


def _factorise_in_place(
    hessians: list[Array], scales: Array, penalty: float, threshold: float, jitter: float
) -> bool:
    """Regularise each scaled Hessian and overwrite it with its factor. Return whether all succeed.

    The diagonal gets the penalty, a damping for the directions that the sample missed, and a
    relative `jitter` against rounding error. `threshold` is that of the priority sample.
    """
    for hessian, scale in zip(hessians, scales, strict=True):
        diagonal = hessian.diagonal().astype(np.float64)
        if not np.isfinite(diagonal).all():
            raise ValueError("The squares of the features overflow. Rescale X.")
        # The trace is about the mean of ‖z‖², and a sampled row has a weight of about `threshold`.
        damping = _DAMPING * threshold * diagonal.sum()
        # More damping than this would make the solver underestimate its error.
        damping = min(damping, MAX_PENALTY_INFLATION * penalty)
        limits = np.finfo(hessian.dtype)
        ridge = np.clip((penalty + damping) / scale, limits.tiny**0.5, limits.max**0.5)
        np.fill_diagonal(hessian, (1 + jitter) * diagonal + ridge)
    return all(map(lapack.cholesky, hessians))


def _weighted_cross_products(
    feature_map: FeatureMap, X: Matrix, weights: Array, *, centred: bool, precision: Precision
) -> tuple[list[Array], Array]:
    """For each of the F columns of weights, return the lower triangle of Σ w (z - mean)'(z - mean).

    Also return the weighted means (F×D), which are taken as zero unless `centred`.
    """
    n_rows, n_factors = weights.shape
    D = feature_map.n_components
    products = [np.zeros((D, D), precision, order="F") for _ in range(n_factors)]
    sums = np.zeros((n_factors, D))
    if n_rows == 0:
        return products, sums

    # The features are z = raw(x) @ mixing, and `fill` writes raw(x) / amplitude - shift.
    raw_map = feature_map.raw
    amplitude = raw_map.amplitude
    mixing = feature_map.mixing
    rounded_mixing = None if mixing is None else mixing.astype(precision, copy=False)
    # Subtracting a rough mean first avoids cancellation when the exact one is taken out below.
    if centred:
        shift = raw_map.transform(spaced_rows(X, _N_SHIFT_ROWS)).mean(axis=0) / amplitude
    else:
        shift = np.zeros(raw_map.n_components)

    for block in row_slices(n_rows, HESSIAN_BLOCK_ROWS):
        Z = np.empty((block.stop - block.start, len(shift)), precision)
        raw_map.fill(X[block], Z, shift)
        if rounded_mixing is not None:
            Z = Z @ rounded_mixing
        sums += amplitude * (weights[block].T.astype(precision) @ Z)
        for product, row_weights in zip(products, weights[block].T, strict=True):
            is_drawn = row_weights > 0
            weighted_Z = Z[is_drawn]
            weighted_Z *= (amplitude * np.sqrt(row_weights[is_drawn])).astype(precision)[:, None]
            lapack.add_lower_products(product, weighted_Z)
    if not centred:
        return products, np.zeros_like(sums)

    # Σ w (z - mean)'(z - mean) = Σ w z'z - (Σ w z)'(Σ w z) / Σ w.
    total_weights = np.maximum(weights.sum(axis=0), _TINY)
    for product, feature_sums, total_weight in zip(products, sums, total_weights, strict=True):
        correction = (feature_sums[None] / np.sqrt(total_weight)).astype(precision)
        lapack.add_lower_products(product, correction, -1.0)
    rough_mean = amplitude * (shift if mixing is None else shift @ mixing)
    return products, sums / total_weights[:, None] + rough_mean
