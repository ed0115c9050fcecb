"""A preconditioner: the Cholesky factor of the curvature of a sample of rows."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dask_rff.features.base import FeatureMap
from dask_rff.numerics import lapack
from dask_rff.numerics.draws import scramble
from dask_rff.numerics.precision import JITTER, MOST_PENALTIES
from dask_rff.utils.arrays import Array, Matrix, on_host, row_slices, spaced_rows, stacked

# Directions that a sample misses get this share of the curvature of one of its rows.
_DAMPING = 0.2
BLOCK_ROWS = 1024


@dataclass(frozen=True, eq=False)
class RowSample:
    """The rows of highest priority, which is a row's curvature over a uniform random number.

    This is priority sampling (Duffield, Lund and Thorup 2007). It needs no total beforehand, and
    gives the same rows however the spans are merged.
    """

    X: Matrix
    # A column for each output, or one for all. A row's priority follows from its largest.
    curvatures: Array
    uniforms: Array
    # The highest priority among the rows that were left out.
    threshold: float = 0.0

    @classmethod
    def of(cls, X: Matrix, curvatures: Array, start: int, size: int) -> Self:
        bits = scramble(start + np.arange(len(curvatures)), 0) >> np.uint64(11)
        return cls(on_host(X), curvatures, (bits + 1.0) / 2.0**53)._highest(size)

    def merged(self, other: Self, size: int) -> Self:
        return type(self)(
            stacked([self.X, other.X]),
            np.concatenate([self.curvatures, other.curvatures]),
            np.concatenate([self.uniforms, other.uniforms]),
            max(self.threshold, other.threshold),
        )._highest(size)

    @property
    def weights(self) -> Array:
        """For each column, weights under which sums estimate those of all rows without bias."""
        is_drawn = self.curvatures / self.uniforms[:, None] > self.threshold
        return np.maximum(self.curvatures, self.threshold) * is_drawn

    def _highest(self, size: int) -> Self:
        threshold, priorities = self.threshold, self.curvatures.max(axis=1) / self.uniforms
        if len(priorities) > size:
            threshold = max(threshold, np.partition(priorities, -size - 1)[-size - 1])
        kept = np.flatnonzero(priorities > threshold)
        return type(self)(self.X[kept], self.curvatures[kept], self.uniforms[kept], threshold)


@dataclass(frozen=True, eq=False)
class Preconditioner:
    """Multiplies a gradient of P×(D + 1), with the intercepts last, by the inverse curvature.

    It has a factor for each output or one for all, of the features about their mean.
    """

    factors: list[Array]
    means: Array
    # The total curvatures by which those of the factors were divided.
    units: Array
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
        totals = np.maximum(totals, 1e-12 * totals.mean())
        units = totals.reshape(sample.curvatures.shape[1], -1).mean(axis=1)
        weights, jitter = sample.weights / units, JITTER * float(np.finfo(dtype).eps)
        while True:
            factors, means = _products(feature_map, sample.X, weights, centred, dtype)
            for H, unit in zip(factors, units, strict=True):
                diagonal = H.diagonal().astype(np.float64)
                if not np.isfinite(diagonal).all():
                    raise ValueError("The squares of the features overflow. Rescale X.")
                damping = _DAMPING * sample.threshold * diagonal.sum()
                added = (penalty + min(damping, MOST_PENALTIES * penalty)) / unit
                added = np.clip(added, np.finfo(dtype).tiny ** 0.5, np.finfo(dtype).max ** 0.5)
                np.fill_diagonal(H, (1 + jitter) * diagonal + added)
            if all(map(lapack.cholesky, factors)):
                return cls(factors, means, units, centred / totals)
            del factors, H
            jitter *= 30

    def __call__(self, gradient: Array) -> Array:
        intercepts = gradient[:, -1]
        centred = gradient[:, :-1] - intercepts[:, None] * self.means
        # Rows of unit size stay inside float32's range.
        size = np.maximum(np.abs(centred).max(axis=1), 1e-300)
        groups = np.split(centred / size[:, None], len(self.factors))
        solved = [
            lapack.solve_lower(factor, lapack.solve_lower(factor, rows, b"N"), b"T")
            for factor, rows in zip(self.factors, groups, strict=True)
        ]
        step = np.vstack(solved) * (size / self.units)[:, None]
        return np.column_stack([step, intercepts * self.intercepts - np.vecdot(step, self.means)])


def _products(
    feature_map: FeatureMap, X: Matrix, weights: Array, centred: bool, dtype: Any
) -> tuple[list[Array], Array]:
    """For each column of weights, return the lower triangle of Σ w (z - mean)'(z - mean).

    Return the means too, which are zero unless `centred`.
    """
    D, raw, mixing = feature_map.n_components, feature_map.raw, feature_map.mixing
    products = [np.zeros((D, D), dtype, order="F") for _ in weights.T]
    sums, totals = np.zeros((len(products), D)), np.maximum(weights.sum(axis=0), 1e-300)
    if len(weights) == 0:
        return products, sums
    shift = centred * raw.transform(spaced_rows(X, 64)).mean(axis=0) / raw.amplitude
    rounded = None if mixing is None else mixing.astype(dtype, copy=False)
    for rows in row_slices(len(weights), BLOCK_ROWS):
        Z = np.empty((rows.stop - rows.start, len(shift)), dtype)
        raw.fill(X[rows], Z, shift)
        Z = Z if rounded is None else Z @ rounded
        sums += raw.amplitude * (weights[rows].T.astype(dtype) @ Z)
        for H, own in zip(products, weights[rows].T, strict=True):
            drawn = Z[own > 0]
            drawn *= (raw.amplitude * np.sqrt(own[own > 0])).astype(dtype)[:, None]
            lapack.add_lower_products(H, drawn)
    for H, own, total in zip(products, centred * sums, totals, strict=True):
        lapack.add_lower_products(H, (own[None] / np.sqrt(total)).astype(dtype), -1.0)
    centre = raw.amplitude * (shift if mixing is None else shift @ mixing)
    return products, centred * sums / totals[:, None] + centre
