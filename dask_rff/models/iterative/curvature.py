"""A preconditioner: the Cholesky factor of the curvature of a sample of rows."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dask_rff.inputs.opening import join
from dask_rff.maps.base import FeatureMap
from dask_rff.maths import lapack
from dask_rff.maths.draws import scramble
from dask_rff.utils.arrays import Array, Matrix, on_host, row_slices, spaced_rows

# Directions that a sample misses get this share of the curvature of one of its rows.
_DAMPING = 0.2
# Whatever is added to the penalty makes the descent seem nearer its goal than it is, by up to the
# root of their ratio. So no more than this many penalties are added.
_MOST_PENALTIES = 100
# A share of the largest diagonal entry, in epsilons, that outweighs the factor's rounding error.
_JITTER = 30
BLOCK_ROWS = 1024


@dataclass(frozen=True, eq=False)
class RowSample:
    """The rows of highest priority, which is a row's curvature over a uniform random number.

    This is priority sampling (Duffield, Lund and Thorup 2007). It needs no total beforehand, and
    gives the same rows however the spans are merged.
    """

    X: Matrix
    curvatures: Array
    priorities: Array
    # The highest priority among the rows that were left out.
    threshold: float = 0.0

    @classmethod
    def of(cls, X: Matrix, curvatures: Array, start: int, size: int) -> Self:
        bits = scramble(start + np.arange(len(curvatures)), 0) >> np.uint64(11)
        return cls(on_host(X), curvatures, curvatures / ((bits + 1.0) / 2.0**53))._highest(size)

    def merged(self, other: Self, size: int) -> Self:
        return type(self)(
            join([self.X, other.X]),
            np.concatenate([self.curvatures, other.curvatures]),
            np.concatenate([self.priorities, other.priorities]),
            max(self.threshold, other.threshold),
        )._highest(size)

    @property
    def weights(self) -> Array:
        """Weights under which a sum over the sample is an unbiased estimate of that over all."""
        return np.maximum(self.curvatures, self.threshold)

    def _highest(self, size: int) -> Self:
        threshold = self.threshold
        if len(self.priorities) > size:
            threshold = max(threshold, np.partition(self.priorities, -size - 1)[-size - 1])
        kept = np.flatnonzero(self.priorities > threshold)
        return type(self)(self.X[kept], self.curvatures[kept], self.priorities[kept], threshold)


@dataclass(frozen=True, eq=False)
class Preconditioner:
    """Multiplies a gradient of P×(D + 1), with the intercepts last, by the inverse curvature.

    All outputs share one factor, of the features about their `mean`.
    """

    factor: Array
    mean: Array
    # The total curvature, by which that of the factor was divided.
    unit: float
    # The inverse of each intercept's curvature, or zeros for a model without intercepts.
    intercepts: Array

    @classmethod
    def of(
        cls,
        feature_map: FeatureMap,
        sample: RowSample,
        totals: Array,
        penalty: float,
        centred: bool,
        dtype: Any,
    ) -> Self:
        """Factorise the sample's curvature. `totals` is that of each output over all rows."""
        unit, jitter = totals.mean(), _JITTER * float(np.finfo(dtype).eps)
        while True:
            H, mean = _products(feature_map, sample.X, sample.weights / unit, centred, dtype)
            diagonal = H.diagonal().astype(np.float64)
            damping = _DAMPING * sample.threshold / unit * diagonal.sum()
            damping = min(damping, _MOST_PENALTIES * penalty / unit)
            diagonal += penalty / unit + damping + jitter * diagonal + np.finfo(dtype).tiny ** 0.5
            np.fill_diagonal(H, diagonal)
            if lapack.cholesky(H):
                return cls(H, mean, unit, centred / np.maximum(totals, 1e-12 * unit))
            if not np.isfinite(diagonal).all():
                raise ValueError("The squares of the features overflow. Rescale X.")
            del H
            jitter *= 30

    def __call__(self, gradient: Array) -> Array:
        own, intercepts = gradient[:, :-1], gradient[:, -1]
        centred = own - np.outer(intercepts, self.mean)
        # Rows of unit size stay inside float32's range.
        size = np.maximum(np.abs(centred).max(axis=1, keepdims=True), 1e-300)
        whitened = lapack.solve_lower(self.factor, centred / size, b"N")
        step = lapack.solve_lower(self.factor, whitened, b"T") * (size / self.unit)
        return np.column_stack([step, intercepts * self.intercepts - step @ self.mean])


def float32_factor_suffices(penalty: float, diagonal: float) -> bool:
    """Whether the jitter of float32 is harmless, given the curvature of one feature."""
    return _JITTER * float(np.finfo(np.float32).eps) * diagonal <= _MOST_PENALTIES * penalty


def _products(
    feature_map: FeatureMap, X: Matrix, weights: Array, centred: bool, dtype: Any
) -> tuple[Array, Array]:
    """Return the lower triangle of Σ w (z - mean)'(z - mean), and the mean or else zeros."""
    D, raw, mixing = feature_map.n_components, feature_map.raw, feature_map.mixing
    H, sums = np.zeros((D, D), dtype, order="F"), np.zeros(D)
    if len(weights) == 0:
        return H, sums
    shift = centred * raw.transform(spaced_rows(X, 64)).mean(axis=0) / raw.amplitude
    rounded = None if mixing is None else mixing.astype(dtype, copy=False)
    for rows in row_slices(len(weights), BLOCK_ROWS):
        Z, roots = np.empty((rows.stop - rows.start, len(shift)), dtype), np.sqrt(weights[rows])
        raw.fill(X[rows], Z, shift)
        Z = Z if rounded is None else Z @ rounded
        Z *= (raw.amplitude * roots).astype(dtype)[:, None]
        sums += roots.astype(dtype) @ Z
        lapack.add_lower_products(H, Z)
    drift = centred * sums / weights.sum()
    lapack.add_lower_products(H, drift[None].astype(dtype), -weights.sum())
    return H, drift + raw.amplitude * (shift if mixing is None else shift @ mixing)
